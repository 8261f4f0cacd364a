/* choice.h: autotuning. For each node and bucket, it finds the fastest candidate that gives the
 * right result.
 *
 * Thread: the loader that holds the library context. It only captures graphs; the device thread
 * launches them. Ownership: executables share choices, so a choice refers to no plan. Each is also
 * cached on disk.
 */
#pragma once

#include "backend/cuda/tuning/prefetch.h"

enum candidate_kind {
    CANDIDATE_PLAIN,   /* The node's own kernel. */
    CANDIDATE_STEPS,   /* Its children, each as chosen for it. */
    CANDIDATE_VARIANT, /* One of its variants. */
    CANDIDATE_LIBRARY, /* One of the library's algorithms. */
};

struct candidate {
    enum candidate_kind kind;
    int index;
};

/* The candidate that needs no check. For children, that holds because each has been checked. */
static inline struct candidate plain_candidate(const struct node *node)
{
    return (struct candidate){node->children ? CANDIDATE_STEPS : CANDIDATE_PLAIN};
}

/* The fastest candidate often takes every multiprocessor, and keeps other batches waiting. So
 * where they share the GPU, a variant with fewer blocks may run in its place. */
struct winners {
    struct candidate alone, crowded;
};

struct choice {
    struct shared_cache_item shared;
    struct winners winners;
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

/* Marks the kernels and the libraries that choosing will need, so that they can be
 * made together. */
void choices_want_kernels(const struct preparation *p, const struct bucket *bucket);

/* Fills in the bucket's choices and its tail, and loads their kernels. */
gpud_status choices_make(const struct preparation *p, struct bucket *bucket, gpud_error *err);
void choices_drop(struct executable *e, struct bucket *bucket);

/* Such as "mma_64x32" or "cublas_2". */
struct label candidate_label(const struct node *node, struct candidate candidate);

/* enqueue.c. `state` is the library's, with the candidate's algorithm selected. */
gpud_status enqueue_candidate(const struct launch_context *context, const struct node *node,
                              struct candidate candidate, void *state, gpud_error *err);
