/* product.h: a matmul or a convolution, with the fastest algorithm to run it on one bucket.
 *
 * Thread: the loader that holds the library context. The algorithms are timed once, and the winner
 * is cached. Ownership: executables share products, so a tuned one refers to no plan, and is
 * enqueued with the handles of the launch context's library context.
 */
#pragma once

#include "backend/cuda/executable.h"
#include "backend/cuda/library_context.h"

#define MAX_ALGORITHMS 24

/* A library's side. `state` is its own, and serves every step with the same description. */
struct product_library {
    int algorithms; /* At most MAX_ALGORITHMS, in the order of the library's own preference. */

    /* All that the state and the choice of an algorithm depend on, apart from the GPU and the
     * bucket. */
    void (*describe)(const struct program *program, const struct stage *stage, struct text *out);
    gpud_status (*open)(struct library_context *libraries, const struct program *program,
                        const struct stage *stage, int64_t units, void **state, gpud_error *err);

    /* Only while the library context that opened it is held. False if the algorithm does not exist
     * or apply. */
    bool (*select)(void *state, int algorithm);
    gpud_status (*enqueue)(void *state, const struct stage *stage,
                           const struct launch_context *context, gpud_error *err);
    void (*close)(void *state);
};

extern const struct product_library blas_library, dnn_library, tower_library;

struct product {
    struct shared_cache_item shared;
    const struct product_library *library;
    void *state;
    pthread_mutex_t lock; /* Enqueueing writes to the state. */
};

/* What preparing an executable has at hand. */
struct preparation {
    struct gpu *gpu;
    struct library_context *libraries;
    struct executable *executable;
    const struct binding *binding;
};

/* Gives the executable a tuned product for the stage, unless it has one like it. */
gpud_status product_prepare(const struct preparation *p, const struct product_library *library,
                            const struct stage *stage, int64_t units, gpud_error *err);

/* After product_prepare() for the launch context's bucket. */
gpud_status product_enqueue(const struct product_library *library, const struct stage *stage,
                            const struct launch_context *context, gpud_error *err);

void products_drop(struct gpu *gpu, struct executable *e);

void epilogue_describe(const struct program *program, const struct epilogue *epilogue,
                       struct text *out);

/* timing.c: the product's fastest algorithm, or -1 if none runs. */
int find_best_algorithm(const struct preparation *p, const struct product *product,
                        const struct stage *stage, int64_t units, const char *description);
