/* traffic.h: how many bytes some steps must move if they run as one kernel. Thread: any.
 *
 * A buffer counts once, and only if it is a port or a weight or if other steps use it too. Where a
 * kernel reaches only part of one, as a gather from a table does, only that part counts.
 */
#pragma once

#include "ir/step.h"

struct traffic;

/* NULL if out of memory. It refers to the program, and is released with free(). */
struct traffic *traffic_new(const struct program *program);

/* For one run of `count` neighbouring steps, those of bodies included. */
double traffic_bytes(struct traffic *traffic, const struct step *steps, size_t count,
                     int64_t units);
