/* http.h: the HTTP listener, with /metrics and the health checks.
 *
 * Thread: the loop. Device readings are taken on one of libuv's workers.
 * Ownership: `stats` and the backend must last until the loop has ended after http_close().
 */
#pragma once

#include <uv.h>

#include "backend/backend.h"
#include "device/stats.h"

struct http;

/* Takes `listener`, a listening socket, even on failure. The server starts as not ready. */
gpud_status http_open(uv_loop_t *loop, int listener, const struct stats *stats,
                      struct backend *backend, struct http **out, gpud_error *err);

/* What /v2/health/ready answers. Accepts NULL. */
void http_set_ready(struct http *http, bool ready);

/* Drops the connections. The rest is freed as the loop runs on. Accepts NULL. */
void http_close(struct http *http);
