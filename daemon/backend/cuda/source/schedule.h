/* schedule.h: divides a program into GPU launches, and writes the CUDA source of every kernel that
 * might run them. Nothing in this folder needs a GPU or NVIDIA's libraries.
 */
#pragma once

#include "backend/backend.h"
#include "backend/cuda/kernels/call.h"
#include "common/region.h"
#include "common/text.h"
#include "ir/lifetimes.h"

/* A kernel's arguments must fit in 4 KiB. */
#define MAX_POINTERS 400
#define MAX_PARTS 16

/* Beyond this, a copy's start-up costs less than a kernel's reads across the bus. */
#define MAX_DIRECT_READ_BYTES (256 * KIB)

struct gpu_traits {
    int arch; /* 90 for compute capability 9.0. Tests may set it lower than the GPU's. */
    int multiprocessors;
    size_t shared_bytes; /* The most that a block may have. */
};

/* Those of a usual GPU of that generation. */
struct gpu_traits gpu_traits_like(int arch, int multiprocessors);

/* What the compiler needs to know about such a GPU. */
struct target gpu_target(const struct gpu_traits *gpu, enum precision precision);

/* An element of a buffer, in the batch's first unit and a loop's first turn. */
struct pointer {
    int buffer;
    int64_t offset, turn_stride;
};

#define MAX_BOX_MAPS MAX_WIDE_LAYERS
#define BOX_AXES 5

/* How the copy engine sees an array of halves, innermost axis first. It copies a box at a time, to
 * lines that are swizzled by their length. */
struct box_map {
    struct pointer start;
    int64_t sizes[BOX_AXES], strides[BOX_AXES]; /* A size of 0 is the batch's units. */
    int box[BOX_AXES];
};

struct weights_shape {
    int64_t depth, columns, column_stride;
    bool is_ragged;
};

/* Orders the weights such that a thread of wgmma gets 8 neighbouring columns:
 * of each 32, shared memory has 0, 1, 8, 9, 16, 17, 24, 25, 2, 3 and so on. Ragged columns are
 * copied 32 at a time, so that the engine knows where they end. */
struct box_map box_map_in_packets(struct pointer start, struct weights_shape shape, int box_depth,
                                  int box_columns);

/* A launch of a generated kernel. */
struct generated {
    size_t kernel; /* Which of the schedule's. */
    int pointer_count;
    struct pointer *pointers;
    const struct product_call *product; /* The second argument. May be NULL. */

    /* Unless 0, the third argument is tensor maps of the first two pointers, for tiles of this
     * size. */
    int map_rows, map_columns;
    bool map_rounds; /* Floats are rounded to tf32 on their way. */

    /* If there are any, they are the second argument. */
    int box_map_count;
    struct box_map *box_maps;

    uint32_t first_fault; /* As in struct call_header. */

    /* Either parts, each with some threads for every unit; or some blocks for every tile. */
    int part_count;
    int64_t part_threads[MAX_PARTS];
    struct {
        int64_t unit_items, tile_items, tile_blocks;
    } tiling;
    int64_t max_blocks; /* Unless 0, this many blocks take the tiles in turn. */
    bool spreads_tiles; /* Every block takes a part of the work, however few tiles there are. */
    int block_threads, cluster_blocks;
    size_t shared_bytes;

    /* Of a variant: its name, such as "mma_64x32", and the batches for which it is worth timing. */
    char name[40];
    int64_t min_units, max_units;
};

enum node_kind {
    NODE_LAUNCH, /* `own` runs the steps. */
    NODE_PRODUCT,
    NODE_REGION,
    NODE_LOOP,
};

/* Some steps, and all the candidates for running them. The autotuner chooses among a product's
 * variants and a library, and among a region's variants and its children one by one. */
struct node {
    enum node_kind kind;
    size_t id; /* From 0 to the schedule's `node_total`. */
    const struct step *steps;
    size_t step_count;
    struct digest digest; /* Equal for nodes among whose candidates the same choice holds. */

    /* Of a product or an attention: the plain kernel, which is the reference for all other
     * candidates. */
    struct generated own;
    struct generated *for_few; /* NULL, or what replaces `own` up to its `max_units`. */
    struct generated
        *finish; /* A convolution's bias, addend and ReLU alone, in place. May be NULL. */

    int variant_count;
    struct generated *variants;
    size_t child_count;
    struct node *children;
};

static inline const struct generated *own_launch(const struct node *node, int64_t units)
{
    return node->for_few && units <= node->for_few->max_units ? node->for_few : &node->own;
}

/* A complete unit of compilation, with one kernel. */
struct kernel_source {
    char name[96];
    const char *text; /* Until schedule_drop_sources(). */
    size_t shared_bytes;
};

enum service_kernel {
    SERVICE_FILL,
    SERVICE_MEASURE,
    SERVICE_COMPARE,
    SERVICE_MOVE,
    SERVICE_STEER,
    SERVICE_KERNELS,
};

struct schedule {
    struct region memory, sources;
    size_t kernel_count;
    struct kernel_source *kernels; /* The first are those of enum service_kernel. */
    struct lifetime *lives;        /* Of each of the program's buffers. */

    /* The first `entry_count` and the last `exit_count` touch inputs and outputs. The latter are
     * never none, and the former only if no node lies between. */
    size_t node_count, entry_count, exit_count, node_total;
    struct node *nodes;

    /* NULL, or a chain whose children are the last of those nodes: the exit ones and more. */
    struct node *tail;
};

/* `out` must be freed even on failure, and refers to the plan. */
gpud_status schedule_make(const struct plan *plan, const struct gpu_traits *gpu,
                          struct schedule *out, gpud_error *err);
void schedule_drop_sources(struct schedule *schedule);
void schedule_free(struct schedule *schedule);

int64_t generated_blocks(const struct generated *launch, int64_t units);
struct block_order generated_block_order(const struct generated *launch);

/* The sizes of a product step, without those that depend on a kernel's tiles. */
struct product_numbers product_numbers_of(const struct program *program, const struct step *step);

/* Can both of a product's operands be read 16 bytes at a time along k? */
bool product_has_packets(const struct program *program, const struct step *step);

/* Counted from the last pixel. */
static inline int64_t last_window_start(const struct conv_axis *axis)
{
    return ((int64_t)axis->out.value - 1) * axis->stride - axis->pad - (axis->in - 1);
}

/* How many spatial axes a convolution has, without the first ones that change nothing. It is 0 for
 * a matmul, and for a convolution that is one for each group. */
int product_axes(const struct product_numbers *p);
