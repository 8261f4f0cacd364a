/* schedule.h: divides a program into GPU launches, and writes the CUDA source of those that no
 * library runs. Nothing in this folder needs a GPU or NVIDIA's libraries.
 */
#pragma once

#include "backend/cuda/kernels/call.h"
#include "common/region.h"
#include "common/text.h"
#include "ir/plan.h"

/* A kernel's argument must fit in 4 KiB. */
#define MAX_POINTERS 480
#define MAX_PARTS 16
#define MAX_VARIANTS 4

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

    const struct conv_numbers *numbers; /* May be NULL. */

    /* Either parts, each with some threads for every unit; or some blocks for every tile. */
    int part_count;
    int64_t part_threads[MAX_PARTS];
    struct {
        int64_t unit_items, tile_items, tile_blocks;
    } tiling;
    int block_threads, cluster_blocks;
    size_t shared_bytes;
};

/* Kernels that do the same work with different tiles. */
struct variants {
    int count;
    struct generated *list;
};

struct stage {
    const struct step *steps; /* Several only if they are kernels. */
    size_t step_count;
    bool is_attention;    /* `own` runs the whole attention that the step ends. */
    struct generated own; /* Unless it is a matmul. For a convolution, the direct form. */

    /* Only for a convolution: its epilogue alone; its tiled forms; and the kernels that run all the
     * stages of the tower that it starts. */
    struct generated finish;
    struct variants tiled, towers;
};

struct kernel_name {
    char chars[40];
    size_t shared_bytes; /* That a kernel is launched with. */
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
    struct variants chains;
    size_t chain_start;
};

/* `out` must be freed even on failure, and refers to the plan. */
gpud_status schedule_make(const struct plan *plan, const struct gpu_traits *gpu,
                          struct schedule *out, gpud_error *err);
void schedule_free(struct schedule *schedule);

/* The chain that suits a batch, or NULL if separate stages are faster. */
const struct generated *schedule_chain(const struct schedule *schedule,
                                       const struct gpu_traits *gpu, int64_t units);

int64_t generated_blocks(const struct generated *launch, int64_t units);
