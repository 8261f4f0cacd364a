#include "backend/cuda/workshop.h"

#include <assert.h>
#include <stdlib.h>

#define assert_owner(shop) assert(pthread_equal((shop)->owner, pthread_self()))

gpud_status workshop_take(struct gpu *gpu, enum workshop_use use, struct workshop **out,
                          gpud_error *err)
{
    gpud_status status = cuda_check(cudaSetDevice(gpu->ordinal), "opening the GPU", err);
    if (status != GPUD_OK)
        return status;
    pthread_mutex_lock(&gpu->idle_lock);
    *out = gpu->idle_workshops[use];
    if (*out)
        gpu->idle_workshops[use] = (*out)->next;
    pthread_mutex_unlock(&gpu->idle_lock);
    if (*out) {
        (*out)->owner = pthread_self();
        return GPUD_OK;
    }

    struct workshop *shop = calloc(1, sizeof *shop);
    if (!shop)
        return error_no_memory(err);
    shop->owner = pthread_self();
    shop->use = use;
    status = cuda_check(cudaStreamCreateWithFlags(&shop->stream, cudaStreamNonBlocking),
                        "making a stream", err);
    if (status == GPUD_OK)
        *out = shop;
    else
        free(shop);
    return status;
}

void workshop_return(struct gpu *gpu, struct workshop *shop)
{
    assert_owner(shop);
    pthread_mutex_lock(&gpu->idle_lock);
    shop->next = gpu->idle_workshops[shop->use];
    gpu->idle_workshops[shop->use] = shop;
    pthread_mutex_unlock(&gpu->idle_lock);
}

static void free_list(struct workshop *shop)
{
    for (struct workshop *next; shop; shop = next) {
        next = shop->next;
        if (shop->blas)
            cublasLtDestroy(shop->blas);
        if (shop->dnn)
            cudnnDestroy(shop->dnn);
        cudaStreamDestroy(shop->stream);
        free(shop);
    }
}

void workshops_free(struct gpu *gpu)
{
    for (int use = 0; use < WORKSHOP_USES; use++)
        free_list(gpu->idle_workshops[use]);
}

gpud_status blas_check(cublasStatus_t error, gpud_error *err)
{
    if (error == CUBLAS_STATUS_SUCCESS)
        return GPUD_OK;
    return error_set(err, error == CUBLAS_STATUS_ALLOC_FAILED ? GPUD_NO_MEMORY : GPUD_INTERNAL,
                     "cuBLASLt: %s", cublasLtGetStatusString(error));
}

gpud_status workshop_blas(struct workshop *shop, cublasLtHandle_t *out, gpud_error *err)
{
    assert_owner(shop);
    gpud_status status = shop->blas ? GPUD_OK : blas_check(cublasLtCreate(&shop->blas), err);
    *out = shop->blas;
    return status;
}

gpud_status workshop_dnn(struct workshop *shop, cudnnHandle_t *out, gpud_error *err)
{
    assert_owner(shop);
    *out = shop->dnn;
    if (*out)
        return GPUD_OK;
    cudnnStatus_t error = cudnnCreate(out);
    if (error == CUDNN_STATUS_SUCCESS)
        error = cudnnSetStream(*out, shop->stream);
    if (error == CUDNN_STATUS_SUCCESS) {
        shop->dnn = *out;
        return GPUD_OK;
    }
    if (*out)
        cudnnDestroy(*out);
    return error_set(err, GPUD_INTERNAL, "cannot start cuDNN: %s", cudnnGetErrorString(error));
}

gpud_status workshop_capture(struct workshop *shop,
                             gpud_status (*enqueue)(void *argument, gpud_error *err),
                             void *argument, cudaGraphExec_t *out, gpud_error *err)
{
    assert_owner(shop);
    /* Relaxed, because a library may load a kernel on its first use. */
    gpud_status status =
        cuda_check(cudaStreamBeginCapture(shop->stream, cudaStreamCaptureModeRelaxed),
                   "capturing a graph", err);
    if (status != GPUD_OK)
        return status;
    status = enqueue(argument, err);

    cudaGraph_t graph = NULL;
    cudaError_t error = cudaStreamEndCapture(shop->stream, &graph);
    cudaGraphExec_t made = NULL;
    if (status == GPUD_OK && error == cudaSuccess)
        error = cudaGraphInstantiate(&made, graph, 0);
    if (made)
        error = cudaGraphUpload(made, shop->stream);
    if (made && error != cudaSuccess)
        cudaGraphExecDestroy(made);
    else
        *out = made;
    if (graph)
        cudaGraphDestroy(graph);
    gpud_status ended = cuda_check(error, "capturing a graph", status == GPUD_OK ? err : NULL);
    return status == GPUD_OK ? ended : status;
}
