/* kernel_set.h: a schedule's kernels, compiled and loaded on the GPU as they are needed.
 *
 * Thread: the loader that prepares the executable. After that, any may read it.
 * Ownership: all sets share the kernels that have the same source.
 */
#pragma once

#include "backend/cuda/gpu.h"

struct loaded_kernel {
    struct shared_cache_item shared;
    cudaLibrary_t library;
    cudaKernel_t kernel;
};

enum kernel_need {
    KERNEL_UNWANTED,
    KERNEL_OPTIONAL, /* It is one candidate among others, and may fail to compile. */
    KERNEL_FAILED,   /* Such a one did. */
    KERNEL_NEEDED,
};

struct kernel_set {
    const struct schedule *schedule;
    struct loaded_kernel **loaded; /* In the schedule's order. NULL until loaded. */
    enum kernel_need *needs;
};

static inline void kernel_set_want(struct kernel_set *set, size_t index, enum kernel_need need)
{
    set->needs[index] = need > set->needs[index] ? need : set->needs[index];
}

gpud_status kernel_set_init(struct kernel_set *set, struct schedule *schedule, gpud_error *err);

/* Loads all that are wanted, and compiles those that are not cached on several cores. */
gpud_status kernel_set_load(struct gpu *gpu, struct kernel_set *set,
                            const struct compile_watch *watch, gpud_error *err);

/* Accepts a zeroed set. */
void kernel_set_drop(struct gpu *gpu, struct kernel_set *set);
