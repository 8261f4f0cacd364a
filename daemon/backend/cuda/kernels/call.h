/* call.h: the argument of every generated kernel. Both the host's C and the device's C++ read it.
 *
 * The kernel's pointers follow this header directly.
 */
#pragma once

#define BLOCK_THREADS 256
#define CHAIN_THREADS 512

/* What differs from one batch to the next, and so cannot be baked into a graph. */
struct batch_facts {
    unsigned long long seed;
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
    unsigned finished_blocks;
};

struct call_header {
    struct batch_facts facts;
    struct stream_memory *stream;
    unsigned *done; /* If set, it is in host memory, and gets `sequence` when the kernel ends. */
    unsigned sequence;
    enum call_role role;
};

/* Follows the pointers of a tiled convolution, so that one kernel serves every geometry. */
struct conv_numbers {
    int images, channels, filters, relu;
    int height, width, out_height, out_width, filter_height, filter_width;
    int stride_y, stride_x, dilation_y, dilation_x, pad_y, pad_x;
};
