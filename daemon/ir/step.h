/* step.h: what a backend runs. A program is a list of steps over numbered buffers.
 *
 * A step describes the work of one *unit*: a row, or a whole request where rows are not
 * independent. A batch runs each step for all its units, which never see each other's data.
 * Indices and strides count elements. No step is empty, and none writes a buffer that it reads,
 * except a scatter, and a kernel without rows that reads each element where it then stores it.
 */
#pragma once

#include "common/digest.h"
#include "common/shape.h"
#include "ir/kernel.h"

#define NO_BUFFER (-1)

enum storage {
    STORAGE_INPUT,
    STORAGE_OUTPUT,
    STORAGE_ARENA,
    STORAGE_WEIGHT, /* One copy serves all units. */
    STORAGE_NONE,   /* Inside a region that the target always runs as one kernel. */
};

/* A batch's units lie one after another, `count` elements apart. */
struct buffer {
    enum storage storage;
    gpud_dtype dtype;
    int64_t count;
    size_t index;       /* Which input, output or weight. */
    size_t offset;      /* In an arena laid out for N units, it starts at byte offset * N. */
    struct shape shape; /* Only for printing. */
};

static inline int64_t buffer_unit_stride(const struct buffer *buffer)
{
    return buffer->storage == STORAGE_WEIGHT ? 0 : buffer->count;
}

static inline size_t buffer_bytes(const struct buffer *buffer)
{
    return (size_t)buffer->count * dtype_size(buffer->dtype);
}

/* The end of a product that libraries know: out = activation(product + bias + addend). Any other
 * follows as a kernel, in a REGION_EPILOGUE. These three buffers have one float type, and the two
 * operands have one too: the same or, in a matmul, a half type where this is float32. Sums are in
 * float32, or float64 for float64. */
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

    /* Only in an attention. Unless 0, `group` batches are `batch_stride` apart, and such groups
     * `group_stride`. That serves windows, and heads that share their keys. */
    int64_t group, group_stride;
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

static inline bool conv_pads_evenly(const struct conv *c)
{
    const int64_t *more = c->geometry.more_after;
    return !more[0] && !more[1] && !more[2];
}

/* Has it only two spatial axes? */
static inline bool conv_is_flat(const struct conv *c)
{
    return c->in_size[0] == 1 && c->filter_size[0] == 1 && c->out_size[0] == 1 &&
           c->geometry.pads[0] == 0;
}

/* A GPU applies up to this many of a scatter's updates in order. More get a thread each. */
#define MAX_ORDERED_UPDATES 32

/* As ir_scatter(), in place: `out` is [outer, size, inner]; `updates` are
 * [outer, count, inner], perhaps in a half type where `out` is float32. The int64 `indices` have
 * that shape too, with any strides. A bad index sets the unit's fault, and is skipped. */
struct scatter {
    int out;
    struct matrix indices;
    int updates;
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

/* Which rows of an attention get weights of 0 where the softmax gives NaN. */
enum attention_zeroing {
    ZEROES_NONE,
    ZEROES_MASKED, /* Those whose scores are all -inf. */
    ZEROES_NAN,    /* All. */
};

/* The keys whose number less their query's is within these. */
struct band {
    int64_t first, last;
};

/* For each head: out = softmax(score(query times key transposed)) times value. */
struct attention {
    int64_t heads, queries, keys, depth, width;
    struct matrix query, key, value, out; /* Their rows are contiguous and aligned to 16 bytes. */
    bool tf32;

    /* The softmax's kernel, whose iterations are [heads, queries, keys]. Instruction `score` is its
     * input, which takes no reduction and finds the products in buffer `products`. */
    struct kernel softmax;
    int score, products;
    enum attention_zeroing zeroing;
    struct band band; /* Each query has a key in it, and the score gives no weight to the others. */
};

enum region_kind {
    /* A product, and a kernel without rows that reads each element of its result once, in
     * order. So the kernel can run on the accumulator. Later steps may read the result too. */
    REGION_EPILOGUE,
    /* Two products around a softmax, and any copies that lay out their operands and result. */
    REGION_ATTENTION,
    /* 3 x 3 convolutions that keep the shape of one small image. Each reads the one before and may
     * add that one's input, and only the last one's result is used outside. */
    REGION_TOWER,
    /* Narrow dense layers and kernels, which all work on the same rows. What one writes for another
     * is written once and read in the same order, and rows are whole packets of 16 bytes. The last
     * step may be a scatter that adds those rows to float32 ones. */
    REGION_ROWS,
    /* Likewise in a half type, with weights of any size. A layer of more than MAX_HELD_COLUMNS ends
     * the region, or is the *hidden* layer of a pair: its result, after any epilogue, is only the
     * left operand of the next, which is within that limit. Of what the region writes, such a layer
     * reads only its left operand. */
    REGION_WIDE_ROWS,
    /* Dense layers of one row and small kernels, or one or two loops of those. It either lies in
     * the middle of the program or runs to its end. */
    REGION_CHAIN,
};

/* What a wide region holds of a row on the chip: an operand, a result or a kernel's values. */
#define MAX_HELD_COLUMNS 256
#define MAX_WIDE_LAYERS 12

/* A run of steps that a backend may claim as one kernel. Otherwise it runs them one by one. */
struct step_region {
    enum region_kind kind;
    const struct attention *attention; /* Only of REGION_ATTENTION. */
    int64_t rows;                      /* Only of REGION_ROWS and REGION_WIDE_ROWS. */
};

/* Runs its body `trips` times, or until no unit's bool in `active` is true. A carried value is a
 * buffer that is written before the loop and again by the last kernels of the body.
 *
 * A loop with `active` also ends when a turn finishes after the launch's `deadline_ns`. Each unit
 * that is still active then gets the program's `loop_fault`, and the steps after the loop run as
 * usual. The first turn always runs, and the clock may be read only every few turns. */
struct loop {
    int64_t trips;
    int active; /* May be NO_BUFFER. */
};

/* How long a batch may loop if its calls set no earlier deadline. It is well within the time after
 * which systemd's watchdog takes the device thread for hung. */
#define MAX_LOOPING_NS UINT64_C(10000000000)

enum step_kind {
    STEP_KERNEL,
    STEP_MATMUL,
    STEP_CONV,
    STEP_SCATTER,
    STEP_SORT,
    STEP_SCAN,
    STEP_LOOP,
    STEP_REGION,
};

struct step {
    enum step_kind kind;
    bool joins_previous; /* Both are kernels, and may run at the same time. */

    /* The body of a loop or a region is the next `body_count` steps, those of inner bodies
     * included. A buffer that is used both inside and outside a body lives all through it. */
    size_t body_count;
    const char *nodes; /* The model's nodes that it comes from, for people. May be NULL. */

    union {
        struct kernel kernel;
        struct matmul matmul;
        struct conv conv;
        struct scatter scatter;
        struct lines lines;
        struct loop loop;
        struct step_region region;
    };
};

/* The step that follows this one and its body. */
static inline const struct step *step_after(const struct step *step)
{
    return step + 1 + step->body_count;
}

/* NULL unless the step is a product. */
static inline const struct epilogue *step_epilogue(const struct step *step)
{
    if (step->kind == STEP_MATMUL)
        return &step->matmul.epilogue;
    return step->kind == STEP_CONV ? &step->conv.epilogue : NULL;
}

/* The buffer of a product's left or right operand. */
static inline int step_operand(const struct step *product, bool right)
{
    if (product->kind == STEP_MATMUL)
        return right ? product->matmul.right.buffer : product->matmul.left.buffer;
    return right ? product->conv.filters : product->conv.in;
}

#define MAX_TOWER_LENGTH 64

/* The most buffers that one step reads. */
#define MAX_STEP_READS 128

#define MAX_STEP_BUFFERS (MAX_STEP_READS + MAX_STORES)

/* Roughly, for one unit, with the body's. */
double step_flops(const struct step *step);

/* Each fills `buffers`, without repeats, and returns how many there are. A body is not counted. */
int step_reads(const struct step *step, int buffers[MAX_STEP_READS]);
int step_writes(const struct step *step, int buffers[MAX_STORES]);
int step_buffers(const struct step *step, int buffers[MAX_STEP_BUFFERS]);

struct program {
    size_t buffer_count, step_count;
    struct buffer *buffers;
    struct step *steps;
    size_t arena_bytes; /* For each unit. Offsets and this are multiples of ARENA_ALIGNMENT. */

    /* Only the first `entry_count` and the last `exit_count` steps touch inputs and outputs. They
     * are all kernels, and those of one group do not depend on each other. */
    size_t entry_count, exit_count;

    /* Unless 0, the fault of a unit in which a value that was narrowed to float16 is not finite. */
    uint32_t overflow_fault;

    uint32_t loop_fault; /* 0 unless a loop has `active`. */
    uint32_t
        bound_fault; /* 0, or the fault of every CHECK_BOUND. It is a gather's like any other. */
};

/* Adds what the steps do to a digest. Buffers count by type, size and order of first use, so the
 * like layers of a model agree. False if out of memory. */
bool steps_digest(const struct program *program, const struct step *steps, size_t count,
                  struct digest *d);

#define ARENA_ALIGNMENT 256
