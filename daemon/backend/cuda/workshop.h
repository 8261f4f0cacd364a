/* workshop.h: a stream and library handles for one loader thread at a time.
 *
 * Library calls are only ever captured here into graphs, which the device thread launches. So no
 * handle is used by two threads, or by running work.
 */
#pragma once

#include <cublasLt.h>
#include <cudnn.h>

#include "backend/cuda/gpu.h"

struct workshop {
    cudaStream_t stream;
    cublasLtHandle_t blas; /* Made by their first user. */
    cudnnHandle_t dnn;
    pthread_t owner; /* From taking to returning. */
    enum workshop_use use;
    struct workshop *next;
};

/* Also makes the GPU the calling thread's. */
gpud_status workshop_take(struct gpu *gpu, enum workshop_use use, struct workshop **out,
                          gpud_error *err);
void workshop_return(struct gpu *gpu, struct workshop *shop);
void workshops_free(struct gpu *gpu);

/* The handles are for the workshop's holder alone. */
gpud_status workshop_blas(struct workshop *shop, cublasLtHandle_t *out, gpud_error *err);
gpud_status workshop_dnn(struct workshop *shop, cudnnHandle_t *out, gpud_error *err);
gpud_status blas_check(cublasStatus_t error, gpud_error *err);

/* Makes a graph of what `enqueue` puts on the workshop's stream. */
gpud_status workshop_capture(struct workshop *shop,
                             gpud_status (*enqueue)(void *argument, gpud_error *err),
                             void *argument, cudaGraphExec_t *out, gpud_error *err);
