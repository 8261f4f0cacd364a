/* metrics.h: the daemon's numbers in Prometheus's text format.
 *
 * Thread: the loop, because it walks the list of models.
 */
#pragma once

#include "backend/backend.h"
#include "common/text.h"
#include "device/stats.h"

#define METRICS_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* Appends every metric to `out`. `readings` is NULL if there are none. */
void metrics_write(struct text *out, const struct stats *stats, const struct backend *backend,
                   const struct device_readings *readings);
