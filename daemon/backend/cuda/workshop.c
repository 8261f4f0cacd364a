#include "backend/cuda/workshop.h"

#include <stdlib.h>

gpud_status workshop_take(struct gpu *gpu, struct workshop **out, gpud_error *err)
{
    gpud_status status = cuda_check(cudaSetDevice(gpu->ordinal), "opening the GPU", err);
    if (status != GPUD_OK)
        return status;
    pthread_mutex_lock(&gpu->idle_lock);
    *out = gpu->idle_workshops;
    if (*out)
        gpu->idle_workshops = (*out)->next;
    pthread_mutex_unlock(&gpu->idle_lock);
    if (*out) {
        (*out)->owner = pthread_self();
        return GPUD_OK;
    }

    struct workshop *shop = calloc(1, sizeof *shop);
    if (!shop)
        return error_no_memory(err);
    shop->owner = pthread_self();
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
    workshop_assert_owner(shop);
    pthread_mutex_lock(&gpu->idle_lock);
    shop->next = gpu->idle_workshops;
    gpu->idle_workshops = shop;
    pthread_mutex_unlock(&gpu->idle_lock);
}

void workshops_free(struct gpu *gpu)
{
    while (gpu->idle_workshops) {
        struct workshop *shop = gpu->idle_workshops;
        gpu->idle_workshops = shop->next;
        if (shop->blas)
            cublasLtDestroy(shop->blas);
        if (shop->dnn)
            cudnnDestroy(shop->dnn);
        cudaStreamDestroy(shop->stream);
        free(shop);
    }
}

gpud_status workshop_capture(struct workshop *shop,
                             gpud_status (*enqueue)(void *argument, gpud_error *err),
                             void *argument, cudaGraphExec_t *out, gpud_error *err)
{
    workshop_assert_owner(shop);
    /* Relaxed, because a library may load a kernel on its first use. */
    gpud_status status =
        cuda_check(cudaStreamBeginCapture(shop->stream, cudaStreamCaptureModeRelaxed),
                   "capturing a graph", err);
    if (status != GPUD_OK)
        return status;
    status = enqueue(argument, err);

    cudaGraph_t graph = NULL;
    cudaError_t error = cudaStreamEndCapture(shop->stream, &graph);
    if (status == GPUD_OK && error == cudaSuccess)
        error = cudaGraphInstantiate(out, graph, 0);
    if (status == GPUD_OK && error == cudaSuccess)
        error = cudaGraphUpload(*out, shop->stream);
    if (graph)
        cudaGraphDestroy(graph);
    gpud_status ended = cuda_check(error, "capturing a graph", status == GPUD_OK ? err : NULL);
    return status == GPUD_OK ? ended : status;
}
