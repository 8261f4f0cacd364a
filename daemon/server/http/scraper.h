/* scraper.h: answers /metrics. Scrapes that arrive together share one reading of the device.
 *
 * Thread: the loop. The device is read on one of libuv's workers.
 * Ownership: `stats` and the backend must last until the loop has ended.
 */
#pragma once

#include "backend/backend.h"
#include "server/http/exchange.h"

/* NULL if there is no memory. */
struct scraper *scraper_open(uv_loop_t *loop, const struct stats *stats, struct backend *backend);

/* Leaves the waiting exchanges suspended. It frees itself as the loop runs on. */
void scraper_close(struct scraper *scraper);

route_function route_metrics;
