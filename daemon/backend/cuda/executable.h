/* executable.h: a plan made ready for the GPU.
 *
 * A batch is the entry kernels, a graph of the nodes in the middle, and the exit kernels. The
 * graph names only the stream's arena and the weights. The kernels at either end are launched one
 * by one, with the addresses of that batch's inputs and outputs.
 */
#pragma once

#include "backend/cuda/kernel_set.h"

#define MAX_BUCKETS 20

/* Serves the batches of up to `units` units that no smaller one does. */
struct bucket {
    int64_t units;
    struct choice *
        *choices; /* By node. NULL for those that need none, or that another's choice leaves out. */
    const struct generated
        *tail; /* If set, this chain ends the batch instead of the exit kernels. */
    cudaGraphExec_t graphs[MAX_STREAMS]; /* NULL if nothing lies in the middle. */
    cudaGraphExec_t lone_graph;          /* If set, the first stream's while the others are idle. */
};

struct executable {
    struct gpu *gpu;
    const struct plan *plan;
    struct schedule schedule;
    struct kernel_set kernels;
    bool is_quick; /* It then has one bucket, and nothing to choose. */
    struct shared_cache_item *tuned_mark;
    void **weights;
    bool streams_weights; /* They are too large to stay in L2 from one batch to the next. */
    char *arenas[MAX_STREAMS];

    /* An arena holds the activations, then a copy of each input and output, then the libraries'
     * workspace, or a mixed batch's table of weights. */
    size_t *input_offsets, *output_offsets, workspace_offset;
    size_t *input_read_bytes; /* For each unit, repeats included. */

    size_t bucket_count;
    struct bucket buckets[MAX_BUCKETS];
};

/* Where nodes are enqueued, and the memory that they then work on. */
struct launch_context {
    const struct executable *executable;
    const struct bucket *bucket; /* The arena is laid out for its units. */
    cudaStream_t stream;
    char *arena;
    void *const *weights, *const *inputs, *const *outputs;
    struct call_header header;
    bool overlaps; /* A kernel may start while the one before ends. That slows a batch's first. */

    /* While a graph is captured. */
    struct library_context *libraries;
    bool is_crowded;   /* Other batches will share the GPU. */
    bool runs_plainly; /* Every node runs as its reference does. */
    unsigned loop_depth;
    int64_t repeats; /* How often the loops around have been unrolled, less one. */
};

/* launch.c. NULL for NO_BUFFER. */
void *buffer_address(const struct launch_context *context, int buffer, int64_t offset);
gpud_status launch_kernel(const struct launch_context *context, const struct generated *kernel,
                          gpud_error *err);
bool can_launch_mixed(const struct gpu *gpu, const struct generated *kernel);

/* `more` is the kernel's second argument, and the pointers end with the first NULL or the third. */
gpud_status launch_service(const struct launch_context *context, enum service_kernel kernel,
                           int64_t blocks, void *const pointers[3], const void *more,
                           gpud_error *err);

#define TENSOR_MAP_BYTES 128

/* tensor_maps.c: describes a product's two operands, or a kernel's box maps, to the copy engine. */
gpud_status tensor_maps_encode(const struct launch_context *context, const struct generated *kernel,
                               void *maps, gpud_error *err);

/* enqueue.c: runs nodes as the bucket's choices say. */
gpud_status enqueue_nodes(const struct launch_context *context, const struct node *nodes,
                          size_t count, gpud_error *err);
