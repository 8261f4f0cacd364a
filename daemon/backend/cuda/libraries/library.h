/* library.h: cuBLASLt and cuDNN, as the autotuner sees them.
 *
 * Thread: the loader that holds the library context.
 * Ownership: executables share a library's state, so it refers to no plan, and is enqueued with the
 * handles of whichever library context is capturing.
 */
#pragma once

#include "backend/cuda/executable.h"
#include "backend/cuda/libraries/library_context.h"

struct library {
    const char *name;
    int algorithms; /* In the order of the library's own preference. */

    /* Even on failure, `*state` is NULL or must be closed. */
    gpud_status (*open)(const struct gpu *gpu, struct library_context *libraries,
                        const struct program *program, const struct step *step, int64_t units,
                        void **state, gpud_error *err);

    /* Only while the context that opened it is held, unless the algorithm has been selected before.
     * False if the algorithm does not exist, does not apply, or is known to be faulty. */
    bool (*select)(void *state, int algorithm);
    gpud_status (*enqueue)(void *state, const struct node *node,
                           const struct launch_context *context, gpud_error *err);
    void (*close)(void *state);
};

extern const struct library blas_library, dnn_library;

static inline const struct library *library_for(const struct step *product)
{
    return product->kind == STEP_MATMUL ? &blas_library : &dnn_library;
}
