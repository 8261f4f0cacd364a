/* schedule.h: divides a program into GPU launches, and writes the CUDA source of those that no
 * library runs. Nothing in this folder needs a GPU or NVIDIA's libraries.
 */
#pragma once

#include "backend/cuda/kernels/call.h"
#include "base/region.h"
#include "base/text.h"
#include "ir/plan.h"

/* A kernel's argument must fit in 4 KiB. */
#define MAX_POINTERS 480
#define MAX_PARTS 16
#define MAX_CHAINS 2

struct gpu_traits {
    int arch; /* 90 for compute capability 9.0. */
    int multiprocessors;
    size_t shared_bytes; /* The most that a block may have. */
};

/* An element of a buffer, in the batch's first unit. */
struct pointer {
    int buffer;
    int64_t offset;
};

/* A launch of a generated kernel. */
struct generated {
    size_t kernel; /* Which of the schedule's. */
    int pointer_count;
    struct pointer *pointers;

    /* Either parts, each with some threads for every unit; or a cluster for every tile of units. */
    int part_count;
    int64_t part_threads[MAX_PARTS];
    int tile_units, cluster_blocks;
    int block_threads;
    size_t shared_bytes;
};

struct stage {
    const struct step *steps; /* Several only if they are kernels. */
    size_t step_count;
    struct generated own;    /* Unless it is a matmul. For a convolution, the direct form. */
    struct generated finish; /* A convolution's epilogue alone. */
};

struct kernel_name {
    char chars[40];
};

struct schedule {
    struct region memory;
    struct text source;
    size_t kernel_count;
    struct kernel_name *kernels;

    /* The first `entry_count` and the last `exit_count` touch inputs and outputs. The latter are
     * never none, and the former only if no stage lies between. */
    size_t stage_count, entry_count, exit_count;
    struct stage *stages;

    /* One launch that can replace all stages from `chain_start` on, by rising size of tile. */
    size_t chain_count, chain_start;
    struct generated chains[MAX_CHAINS];
};

/* `out` must be freed even on failure, and refers to the plan. */
gpud_status schedule_make(const struct plan *plan, const struct gpu_traits *gpu,
                          struct schedule *out, gpud_error *err);
void schedule_free(struct schedule *schedule);

/* The chain that suits a batch, or NULL if separate stages are faster. */
const struct generated *schedule_chain(const struct schedule *schedule,
                                       const struct gpu_traits *gpu, int64_t units);

int64_t generated_blocks(const struct generated *launch, int64_t units);
