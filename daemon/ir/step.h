/* step.h: what a backend runs. A program is a list of steps over numbered buffers.
 *
 * A step describes the work of one *unit*: a row, or a whole request where rows are not
 * independent. A batch runs each step for all its units, which never see each other's data.
 * Indices and strides count elements. No step is empty, and none writes a buffer that it reads,
 * except a scatter.
 */
#pragma once

#include "common/digest.h"
#include "ir/kernel.h"

#define NO_BUFFER (-1)

enum storage {
    STORAGE_INPUT,
    STORAGE_OUTPUT,
    STORAGE_ARENA,
    STORAGE_WEIGHT, /* One copy serves all units. */
};

/* A batch's units lie one after another, `count` elements apart. */
struct buffer {
    enum storage storage;
    gpud_dtype dtype;
    int64_t count;
    size_t index;  /* Which input, output or weight. */
    size_t offset; /* In an arena laid out for N units, it starts at byte offset * N. */
};

static inline int64_t buffer_unit_stride(const struct buffer *buffer)
{
    return buffer->storage == STORAGE_WEIGHT ? 0 : buffer->count;
}

static inline size_t buffer_bytes(const struct buffer *buffer)
{
    return (size_t)buffer->count * dtype_size(buffer->dtype);
}

/* How a product ends: out = activation(product + bias + addend). All buffers of a product have
 * one float type. Sums are in float32, or float64 for float64. */
struct epilogue {
    int out;
    int bias;               /* A weight along the last axis, or NO_BUFFER. */
    int addend;             /* Laid out like `out`, in the arena; or NO_BUFFER. */
    enum map_op activation; /* MAP_NONE or MAP_RELU. */
    bool tf32;              /* The float32 operands may be rounded to 10 bits of mantissa. */
};

/* Element (batch, row, column) is at offset + the three products. Either row_stride or
 * column_stride is 1, and the other is at least the size of the axis with stride 1. */
struct matrix {
    int buffer;
    int64_t offset, batch_stride, row_stride, column_stride;
};

/* out[batch] = left[batch] (m by k) times right[batch] (k by n); `out` is dense. */
struct matmul {
    int64_t batches, m, n, k;
    struct matrix left, right;
    struct epilogue epilogue;
};

/* As ir_conv(). All buffers are dense. The filters are usually, but not always, a weight. */
struct conv {
    int in, filters;
    int64_t images, in_channels, out_channels;
    int64_t in_size[CONV_AXES], filter_size[CONV_AXES], out_size[CONV_AXES];
    struct conv_geometry geometry;
    struct epilogue epilogue;
};

/* Has it only two spatial axes? */
static inline bool conv_is_flat(const struct conv *c)
{
    return c->in_size[0] == 1 && c->filter_size[0] == 1 && c->geometry.pads[0] == 0;
}

/* As ir_scatter(), in place: `out` is [outer, size, inner]; `indices`, which are int64, and
 * `updates` are [outer, count, inner]. A bad index sets the unit's fault, and is skipped. */
struct scatter {
    int out, indices, updates;
    int64_t outer, size, count, inner;
    enum map_op op;
    uint32_t fault;
};

/* As ir_argsort() or ir_cumsum(): both buffers are [lines, length]. */
struct lines {
    int in, out;
    int64_t lines, length;
    bool descending;
};

/* Steps that together compute, for each head, out = weigh(query times key transposed) times value.
 * Nothing else reads what passes between them, and all that they read outlives the last, so a
 * backend may run them as one, in the place of the last. */
struct attention {
    int64_t heads, queries, keys, depth, width;
    const struct kernel *weigh; /* Each of its rows is one query's scores, and gives its weights. */
    int scores;                 /* The buffer that `weigh` finds them in. */
    struct matrix query, key, value, out; /* Their strides are any. */
    const struct step *last;
};

enum step_kind {
    STEP_KERNEL,
    STEP_MATMUL,
    STEP_CONV,
    STEP_SCATTER,
    STEP_SORT,
    STEP_SCAN,
};

struct step {
    enum step_kind kind;
    bool joins_previous; /* Both are kernels, and may run at the same time. */

    /* Unless 0, this many steps from here are 3 x 3 convolutions that keep the shape of one small
     * image. Each reads the one before and may add that one's input, and nothing else reads them
     * but the last. A backend may run them as one, since their input outlives them all. */
    int tower_length;
    const struct attention *attention; /* That it is part of, or NULL. */

    union {
        struct kernel kernel;
        struct matmul matmul;
        struct conv conv;
        struct scatter scatter;
        struct lines lines;
    };
};

#define MAX_TOWER_LENGTH 64

/* The most buffers that one step reads. */
#define MAX_STEP_READS 128

/* Roughly, for one unit. */
double step_flops(const struct step *step);

int step_writes(const struct step *step);

/* Fills `buffers`, without repeats, and returns how many there are. */
int step_reads(const struct step *step, int buffers[MAX_STEP_READS]);

struct program {
    size_t buffer_count, step_count;
    struct buffer *buffers;
    struct step *steps;
    size_t arena_bytes; /* For each unit. Offsets and this are multiples of ARENA_ALIGNMENT. */

    /* Only the first `entry_count` and the last `exit_count` steps touch inputs and outputs. They
     * are all kernels, and those of one group do not depend on each other. */
    size_t entry_count, exit_count;
};

#define ARENA_ALIGNMENT 256
