#include "backend/cuda/libraries/library_context.h"

#include <assert.h>
#include <stdlib.h>

#define assert_owner(libraries) assert(pthread_equal((libraries)->owner, pthread_self()))

gpud_status library_context_take(struct gpu *gpu, enum library_context_use use,
                                 struct library_context **out, gpud_error *err)
{
    gpud_status status = cuda_check(cudaSetDevice(gpu->ordinal), "opening the GPU", err);
    if (status != GPUD_OK)
        return status;
    pthread_mutex_lock(&gpu->idle_lock);
    *out = gpu->idle_contexts[use];
    if (*out)
        gpu->idle_contexts[use] = (*out)->next;
    pthread_mutex_unlock(&gpu->idle_lock);
    if (*out) {
        (*out)->owner = pthread_self();
        return GPUD_OK;
    }

    struct library_context *libraries = calloc(1, sizeof *libraries);
    if (!libraries)
        return error_no_memory(err);
    libraries->owner = pthread_self();
    libraries->use = use;
    /* A trial's many short kernels would otherwise each wait behind the batches' long ones. */
    status = cuda_check(cudaStreamCreateWithPriority(&libraries->stream, cudaStreamNonBlocking,
                                                     use == FOR_GRAPHS ? -1 : 0),
                        "making a stream", err);
    if (status == GPUD_OK)
        *out = libraries;
    else
        free(libraries);
    return status;
}

void library_context_return(struct gpu *gpu, struct library_context *libraries)
{
    assert_owner(libraries);
    pthread_mutex_lock(&gpu->idle_lock);
    libraries->next = gpu->idle_contexts[libraries->use];
    gpu->idle_contexts[libraries->use] = libraries;
    pthread_mutex_unlock(&gpu->idle_lock);
}

static void free_list(struct library_context *libraries)
{
    for (struct library_context *next; libraries; libraries = next) {
        next = libraries->next;
        if (libraries->blas)
            cublasLtDestroy(libraries->blas);
        if (libraries->dnn)
            cudnnDestroy(libraries->dnn);
        cudaStreamDestroy(libraries->stream);
        free(libraries);
    }
}

void library_contexts_free(struct gpu *gpu)
{
    for (int use = 0; use < LIBRARY_CONTEXT_USES; use++)
        free_list(gpu->idle_contexts[use]);
}

gpud_status blas_check(cublasStatus_t error, gpud_error *err)
{
    if (error == CUBLAS_STATUS_SUCCESS)
        return GPUD_OK;
    return error_set(err, error == CUBLAS_STATUS_ALLOC_FAILED ? GPUD_NO_MEMORY : GPUD_INTERNAL,
                     "cuBLASLt: %s", cublasLtGetStatusString(error));
}

gpud_status library_context_blas(struct library_context *libraries, cublasLtHandle_t *out,
                                 gpud_error *err)
{
    assert_owner(libraries);
    gpud_status status =
        libraries->blas ? GPUD_OK : blas_check(cublasLtCreate(&libraries->blas), err);
    *out = libraries->blas;
    return status;
}

gpud_status library_context_dnn(struct library_context *libraries, cudnnHandle_t *out,
                                gpud_error *err)
{
    assert_owner(libraries);
    *out = libraries->dnn;
    if (*out)
        return GPUD_OK;
    cudnnStatus_t error = cudnnCreate(out);
    if (error == CUDNN_STATUS_SUCCESS)
        error = cudnnSetStream(*out, libraries->stream);
    if (error == CUDNN_STATUS_SUCCESS) {
        libraries->dnn = *out;
        return GPUD_OK;
    }
    if (*out)
        cudnnDestroy(*out);
    return error_set(err, GPUD_INTERNAL, "cannot start cuDNN: %s", cudnnGetErrorString(error));
}

gpud_status library_context_capture(struct library_context *libraries,
                                    gpud_status (*enqueue)(void *argument, gpud_error *err),
                                    void *argument, cudaGraphExec_t *out, gpud_error *err)
{
    assert_owner(libraries);
    /* Relaxed, because a library may load a kernel on its first use. */
    gpud_status status =
        cuda_check(cudaStreamBeginCapture(libraries->stream, cudaStreamCaptureModeRelaxed),
                   "capturing a graph", err);
    if (status != GPUD_OK)
        return status;
    status = enqueue(argument, err);

    cudaGraph_t graph = NULL;
    cudaError_t error = cudaStreamEndCapture(libraries->stream, &graph);
    cudaGraphExec_t made = NULL;
    if (status == GPUD_OK && error == cudaSuccess)
        error = cudaGraphInstantiate(&made, graph, 0);
    if (made)
        error = cudaGraphUpload(made, libraries->stream);
    if (made && error != cudaSuccess)
        cudaGraphExecDestroy(made);
    else
        *out = made;
    if (graph)
        cudaGraphDestroy(graph);
    gpud_status ended = cuda_check(error, "capturing a graph", status == GPUD_OK ? err : NULL);
    return status == GPUD_OK ? ended : status;
}
