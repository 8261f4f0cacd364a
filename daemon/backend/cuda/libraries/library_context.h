/* library_context.h: a stream and library handles for one loader thread at a time.
 *
 * Library calls are only ever captured here into graphs, which the device thread launches. So no
 * handle is used by two threads, or by running work.
 */
#pragma once

#include <cublasLt.h>
#include <cudnn.h>

#include "backend/cuda/gpu.h"

struct library_context {
    cudaStream_t stream;
    cublasLtHandle_t blas; /* Made by their first user. */
    cudnnHandle_t dnn;
    pthread_t owner; /* From taking to returning. */
    enum library_context_use use;
    struct library_context *next;
};

/* Also makes the GPU the calling thread's. */
gpud_status library_context_take(struct gpu *gpu, enum library_context_use use,
                                 struct library_context **out, gpud_error *err);
void library_context_return(struct gpu *gpu, struct library_context *libraries);
void library_contexts_free(struct gpu *gpu);

/* The handles are for the library context's holder alone. */
gpud_status library_context_blas(struct library_context *libraries, cublasLtHandle_t *out,
                                 gpud_error *err);
gpud_status library_context_dnn(struct library_context *libraries, cudnnHandle_t *out,
                                gpud_error *err);
gpud_status blas_check(cublasStatus_t error, gpud_error *err);

/* Makes a graph of what `enqueue` puts on the library context's stream. */
gpud_status library_context_capture(struct library_context *libraries,
                                    gpud_status (*enqueue)(void *argument, gpud_error *err),
                                    void *argument, cudaGraphExec_t *out, gpud_error *err);
