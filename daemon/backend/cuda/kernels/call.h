/* call.h: the arguments of generated kernels. Both the host's C and the device's C++ read it. */
#pragma once

#define BLOCK_THREADS 256
#define CHAIN_THREADS 512
#define MAX_LOOP_DEPTH 8

/* In a block with a multiprocessor to itself, the warpgroup that only copies leaves most of its
 * registers to the 2 to 4 that multiply. These are a thread's. */
#define COPIER_REGISTERS(workers) ((workers) == 2 ? 40 : 32)
#define WORKER_REGISTERS(workers) ((workers) == 2 ? 232 : (workers) == 3 ? 160 : 112)

/* What differs from one batch to the next, and so cannot be baked into a graph. */
struct batch_facts {
    unsigned long long seed;
    const unsigned long long *unit_seeds; /* May be NULL. */
    unsigned long long time_left_ns;      /* For loops that can go on without end. */
    unsigned *faults;
    unsigned units;
};

enum call_role {
    ROLE_PLAIN,
    ROLE_SAVES_FACTS, /* It runs before a graph, and leaves `facts` in the stream's memory. */
    ROLE_IN_GRAPH,    /* `facts.units` is the graph's bucket. The true facts are those saved. */
};

/* In device memory, one for each stream. */
struct stream_memory {
    struct batch_facts facts;
    unsigned long long started_ns;
    unsigned long long verdict; /* A copy of the gate's, or the kernel's own if none came. */
    unsigned finished_blocks;
    unsigned turns[MAX_LOOP_DEPTH];
};

/* In host memory, one for each stream. A batch that was launched ahead waits here. Such batches are
 * numbered from 1, and at most two of them have yet to be seen to end. */
struct gate {
    unsigned long long verdict;   /* Twice a batch's number, and 1 more if it is to run. */
    unsigned long long missed[2]; /* By parity: the number of the last that gave up waiting. */
};

/* Divides a number below 2^31 by `value`: (the high word of x * multiplier + x) >> shift. */
struct divisor {
    unsigned value, multiplier, shift;
};

/* Each tile of `tile_items` has the next `tile_blocks` blocks. All zeros if that is not so. */
struct block_order {
    unsigned long long unit_items;
    unsigned tile_items;
    struct divisor tile_blocks;
};

/* The first argument of every kernel is this, and then the kernel's pointers. */
struct call_header {
    struct batch_facts facts;
    struct stream_memory *stream;
    unsigned *done;    /* If set, it is in host memory, and gets `sequence` when the kernel ends. */
    struct gate *gate; /* If set, the batch was launched ahead, and the next two hold. */
    unsigned long long gate_number;
    unsigned gate_wait_ns;
    const unsigned
        *turn_counter;    /* If set, it counts the innermost loop's turns in place of `turn`. */
    const char *upcoming; /* The weight that the next kernel reads, to be fetched into L2. */
    unsigned upcoming_bytes;
    unsigned sequence, turn;
    unsigned overflow_fault;
    unsigned first_fault; /* Kernels that hold rows count their faults from it. */
    enum call_role role;
    int trims; /* The grid is for a bucket, and the kernel works only on the saved count
                * of units. */
    struct block_order order; /* Only if it trims. */
};

/* In a mixed batch, these two take the place of a kernel's pointers. See frame.cuh. */
struct weight_table {
    char *const *addresses; /* `count` for each unit, in device memory. */
    unsigned count;
};

struct unit_pointer {
    long long start;  /* An address; or, with a `weight`, an offset in it. */
    long long stride; /* From unit to unit. Both are in bytes. */
    int weight;       /* Its place in a unit's part of the table, or -1. */
};

/* One of a convolution's spatial axes. */
struct conv_axis {
    int in, stride, dilation, pad;
    struct divisor out, filter;
};

/* The sizes of a product. They are arguments, so that one kernel serves many layers. A row of a
 * convolution is an output pixel, and a matmul's left operand has one pixel of `depth` channels. */
struct product_numbers {
    struct divisor unit_rows, channels; /* The channels are those of one group. */
    struct divisor column_tiles;        /* Of one group. */
    int columns, depth, groups;         /* Likewise, the first two. */
    int pitch;                          /* Between the left operand's rows or pixels. */
    struct conv_axis axes[3];

    /* Only for the plain kernels. */
    int batches, relu;
    int left_strides[4], right_strides[4]; /* By unit, batch, row and column. */

    /* Only for a depthwise convolution: a block's threads across channels. For it and for halo
     * patches: the strips or patches along each axis. */
    struct divisor channel_threads, strips[3];

    /* Only for images that lie on a line, as in tile_feed.cuh: the positions of a padded row and
     * of an image, and those that a tile's windows reach. */
    struct divisor line_row, line_image;
    int line_reach;
};

#define MAX_INDEX_NUMBERS 96

/* The second argument of a product's kernel. */
struct product_call {
    struct product_numbers product;
    int numbers[MAX_INDEX_NUMBERS]; /* The sizes and strides by which its epilogue indexes. */
};

/* The second argument of the kernel that decides whether a loop goes on. */
struct loop_call {
    unsigned long long condition; /* The graph's handle. */
    unsigned depth, trips, starts, fault;
};

#define MAX_MOVES 16
#define MOVE_PART_BYTES 16384

/* A port's units, between their own addresses and a batch in the arena. A block moves one part. */
struct move {
    char *const *table; /* Each unit's address, or NULL for its place in `port`. May be NULL. */
    char *port, *batch;
    unsigned long long unit_bytes;
    unsigned unit_parts, end_block;
};

/* The second argument of the kernel that moves inputs or outputs. */
struct move_call {
    int is_outwards, count;
    struct move moves[MAX_MOVES];
};

/* The second argument of the kernels that check a candidate. */
struct array_call {
    unsigned long long count;
    int element_bytes, kind;
    unsigned seed;
    float scale, relative, absolute, of_spread;
};

enum array_kind {
    ARRAY_INTEGERS,
    ARRAY_FLOAT16,
    ARRAY_BFLOAT16,
    ARRAY_FLOAT32,
    ARRAY_FLOAT64,
};

/* What comparing two arrays leaves in device memory. */
struct comparison {
    float squares; /* The sum over the reference's finite elements. */
    unsigned mismatches;
};
