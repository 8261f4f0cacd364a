#include "backend/cuda/kernel_set.h"

#include <stdlib.h>

#include "backend/cuda/cubin.h"

static void free_set(struct shared_cache_item *item)
{
    struct kernel_set *set = CONTAINER_OF(item, struct kernel_set, shared);
    if (set->library)
        cudaLibraryUnload(set->library);
    free(set);
}

static gpud_status load(struct gpu *gpu, const struct schedule *s, struct kernel_set *set,
                        gpud_error *err)
{
    void *cubin = NULL;
    gpud_status status = cubin_compile(s->source.chars, gpu->traits.arch, gpu->cache, &cubin, err);
    if (status != GPUD_OK)
        return status;
    cudaError_t error = cudaLibraryLoadData(&set->library, cubin, NULL, NULL, 0, NULL, NULL, 0);
    for (size_t i = 0; i < s->kernel_count && error == cudaSuccess; i++) {
        error = cudaLibraryGetKernel(&set->kernels[i], set->library, s->kernels[i].chars);
        /* Asking loads the kernel now, rather than on the device thread at its first launch. */
        struct cudaFuncAttributes attributes;
        if (error == cudaSuccess)
            error = cudaFuncGetAttributes(&attributes, set->kernels[i]);
        if (error == cudaSuccess && s->kernels[i].shared_bytes)
            error = cudaKernelSetAttributeForDevice(set->kernels[i],
                                                    cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                    (int)s->kernels[i].shared_bytes, gpu->ordinal);
    }
    free(cubin);
    return cuda_check(error, "loading kernels", err);
}

gpud_status kernel_set_take(struct gpu *gpu, const struct schedule *schedule,
                            struct kernel_set **out, gpud_error *err)
{
    struct digest key = {0};
    digest_add(&key, schedule->source.chars, schedule->source.length);
    for (size_t i = 0; i < schedule->kernel_count; i++)
        digest_add_word(&key, schedule->kernels[i].shared_bytes);
    struct shared_cache_item *found = shared_cache_take(&gpu->kernel_sets, key);
    if (found) {
        *out = CONTAINER_OF(found, struct kernel_set, shared);
        return GPUD_OK;
    }

    struct kernel_set *set = calloc(1, sizeof *set + schedule->kernel_count * sizeof(cudaKernel_t));
    if (!set)
        return error_no_memory(err);
    set->shared = (struct shared_cache_item){key, 1, free_set};
    gpud_status status = load(gpu, schedule, set, err);
    if (status != GPUD_OK) {
        free_set(&set->shared);
        return status;
    }
    shared_cache_offer(&gpu->kernel_sets, &set->shared);
    *out = set;
    return GPUD_OK;
}

void kernel_set_drop(struct gpu *gpu, struct kernel_set *set)
{
    if (set)
        shared_cache_drop(&gpu->kernel_sets, &set->shared);
}
