/* cached_rows.h: spares the device the rows that a model's result cache knows, and the repeats
 * within a batch.
 *
 * A row enters the cache from the staging, where no client can change it, while the device works. A
 * batch goes without the cache if it has device tensors, or a call that wants a sampled output.
 *
 * Thread: the device thread, unless a function says otherwise.
 */
#pragma once

#include "device/plans/runner.h"
#include "device/state.h"

/* Sets `is_sampled` for each output that depends on a random draw. Thread: any. */
gpud_status find_sampled_outputs(const struct plan *plan, bool *is_sampled, gpud_error *err);

bool cached_rows_apply(const struct stream *stream);

/* Once the inputs are in the staging, but for those of requests that are hashed: moves the units
 * that must be computed to its front, and returns how many they are. That may be 0. */
int64_t cached_rows_remove(struct stream *stream, uint64_t batch_id);

/* Once they are launched: starts to copy their inputs to their entries, on the stream's list. */
void cached_rows_keep_inputs(struct stream *stream, struct workers *helpers);

/* Once they have run and those copies have ended: keeps their outputs, and gives every unit its
 * outputs and fault in its own place. */
void cached_rows_restore(struct stream *stream);

/* However the batch has ended. */
void cached_rows_release(struct stream *stream);
