/* transfers.h: takes a batch's inputs to the device, and its outputs to where they belong.
 *
 * Kernels use a small port in host memory where it lies. Any other has a copy in the arena. One
 * kernel moves all of those in one direction, except that the copy engine takes the large ones.
 *
 * Thread: device thread only.
 */
#pragma once

#include "backend/cuda/executable.h"

/* A mixed batch's weights, for each unit. */
static inline void *weight_table_of(const struct launch_context *context)
{
    return context->arena + context->executable->workspace_offset;
}

/* Can the batch go without the copy engine, which would not wait at a gate? */
bool transfers_can_wait(const struct plan *plan, int64_t units);

/* Gives the addresses at which the kernels find the inputs, and says in `context` whether the first
 * of them may start early. */
gpud_status transfers_fetch_inputs(struct launch_context *context, const struct launch *launch,
                                   void **inputs, gpud_error *err);

/* Gives the addresses that the kernels write. Returns whether any output must then be sent. */
bool transfers_place_outputs(const struct launch_context *context, const struct launch *launch,
                             void **outputs);

/* Its last kernel sets `done`. */
gpud_status transfers_send_outputs(struct launch_context *context, const struct launch *launch,
                                   unsigned *done, gpud_error *err);
