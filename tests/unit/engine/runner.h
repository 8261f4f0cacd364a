/* runner.h: runs a plan on a backend in this process, with guard bytes around every output.
 *
 * A call is split into batches of 1, 4, 13, 40... units, so that it meets many buckets.
 */
#pragma once

#include "compiler/compiler.h"

/* `inputs` and `outputs` are a call's tensors. A unit's fault is GPUD_INVALID, and a write outside
 * an output is GPUD_INTERNAL. */
gpud_status run_plan(struct backend *backend, const struct plan *plan, int64_t units,
                     const void *const *inputs, void *const *outputs, gpud_error *err);
