/* choice.h: autotuning. For each node and bucket, it finds the fastest way that gives the right
 * result.
 *
 * Thread: the loader that holds the library context. It only captures graphs; the device thread
 * launches them. Ownership: executables share choices, so a choice refers to no plan. Each is also
 * cached on disk.
 */
#pragma once

#include "backend/cuda/tuning/prefetch.h"

enum way_kind {
    WAY_PLAIN,   /* The node's own kernel. */
    WAY_STEPS,   /* Its children, each as chosen for it. */
    WAY_VARIANT, /* One of its variants. */
    WAY_LIBRARY, /* One of the library's algorithms. */
};

struct way {
    enum way_kind kind;
    int index;
};

/* The way that needs no check. For children, that holds because each has been checked. */
static inline struct way plain_way(const struct node *node)
{
    return (struct way){node->children ? WAY_STEPS : WAY_PLAIN};
}

struct choice {
    struct shared_cache_item shared;
    struct way way;
    const struct library *library;
    void *state;          /* The library's. */
    pthread_mutex_t lock; /* Enqueueing writes to the state. */
};

/* What preparing an executable has at hand. */
struct preparation {
    struct gpu *gpu;
    struct library_context *libraries;
    struct executable *executable;
    const struct binding *binding;
    struct prefetch *prefetch; /* Only while choices are made. */
};

/* Adds all that a choice depends on beside its steps: the GPU, the libraries and gpud itself. */
void choices_digest_gpu(const struct gpu *gpu, struct digest *key);

/* Marks the kernels and the libraries that choosing will need, so that they can be made together.
 */
void choices_want_kernels(const struct preparation *p, const struct bucket *bucket);

/* Fills in the bucket's choices and its tail, and loads their kernels. */
gpud_status choices_make(const struct preparation *p, struct bucket *bucket, gpud_error *err);
void choices_drop(struct executable *e, struct bucket *bucket);

/* Such as "mma_64x32" or "cublas_2". */
struct label way_label(const struct node *node, struct way way);

/* enqueue.c. `state` is the library's, with the way's algorithm selected. */
gpud_status enqueue_way(const struct launch_context *context, const struct node *node,
                        struct way way, void *state, gpud_error *err);
