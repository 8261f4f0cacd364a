/* executable.h: a plan made ready for the GPU.
 *
 * A batch is the entry kernels, a graph of the stages in the middle, and the exit kernels. The
 * graph names only the stream's arena and the weights. The kernels at either end are launched one
 * by one, with the addresses of that batch's inputs and outputs.
 */
#pragma once

#include "backend/cuda/kernel_set.h"

#define MAX_BUCKETS 16

/* Serves the batches of up to `units` units that no smaller one does. */
struct bucket {
    int64_t units;
    const struct generated *chain; /* If set, it ends the batch instead of the exit kernels. */
    cudaGraphExec_t graphs[MAX_STREAMS]; /* NULL if nothing lies in the middle. */
};

/* An input is copied to the device first, unless reading it from the host costs less. */
struct input_route {
    size_t staging_offset; /* In the arena. */
    size_t read_bytes;     /* For each unit, repeats included. */
};

struct executable {
    const struct gpu *gpu;
    const struct plan *plan;
    struct schedule schedule;
    struct kernel_set *kernel_set;
    void **weights;
    char *arenas[MAX_STREAMS];
    size_t workspace_offset;
    struct input_route *routes;
    size_t bucket_count;
    struct bucket buckets[MAX_BUCKETS];
    size_t product_count;
    struct product **products;
};

/* Where a stage is put, and the memory that it then works on. */
struct launch_context {
    const struct executable *executable;
    cudaStream_t stream;
    char *arena;
    int64_t bucket_units; /* What the arena is laid out for. */
    void *const *inputs, *const *outputs;
    struct call_header header;
    bool overlaps; /* A kernel may start while the one before ends. That slows a batch's first. */
    struct library_context *libraries; /* Whose stream it is, while a graph is captured. */
};

/* NULL for NO_BUFFER. */
void *buffer_address(const struct launch_context *context, int buffer, int64_t offset);
gpud_status launch_kernel(const struct launch_context *context, const struct generated *kernel,
                          gpud_error *err);
