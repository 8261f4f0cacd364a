/* quick_tier.h: keeps the quick tier's kernels loaded, and knows which plans need no quick tier.
 *
 * Thread: any loader, unless a function says otherwise.
 */
#pragma once

#include "backend/cuda/gpu.h"

/* Starts to compile the kernels in the background. Thread: the device thread, for both. Close it
 * even after a failure. */
gpud_status quick_tier_open(struct gpu *gpu, gpud_error *err);
void quick_tier_close(struct gpu *gpu);

/* Notes in the cache that all of the plan's kernels and choices are there. Until it is dropped from
 * the GPU's choices, the item that is returned says so too. It may be NULL. */
struct shared_cache_item *quick_tier_mark_tuned(struct gpu *gpu, const struct plan *plan);

bool gpu_is_slow_to_prepare(struct backend *self, const struct plan *plan);
