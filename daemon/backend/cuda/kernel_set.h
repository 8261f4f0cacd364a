/* kernel_set.h: the generated kernels of a schedule, compiled and loaded on the GPU.
 *
 * Thread: any loader. Schedules with the same source share one set.
 */
#pragma once

#include "backend/cuda/gpu.h"

struct kernel_set {
    struct shared_cache_item shared;
    cudaLibrary_t library;
    cudaKernel_t kernels[]; /* In the schedule's order. */
};

gpud_status kernel_set_take(struct gpu *gpu, const struct schedule *schedule,
                            struct kernel_set **out, gpud_error *err);

/* Accepts NULL. */
void kernel_set_drop(struct gpu *gpu, struct kernel_set *set);
