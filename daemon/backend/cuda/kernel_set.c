#include "backend/cuda/kernel_set.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/cubin.h"
#include "common/log.h"
#include "common/thread.h"

#define MAX_COMPILERS 32

gpud_status kernel_set_init(struct kernel_set *set, struct schedule *schedule, gpud_error *err)
{
    *set = (struct kernel_set){
        schedule,
        (struct loaded_kernel **)region_alloc(&schedule->memory, schedule->kernel_count,
                                              sizeof(void *)),
        region_alloc(&schedule->memory, schedule->kernel_count, sizeof *set->needs)};
    return set->loaded && set->needs ? GPUD_OK : error_no_memory(err);
}

static void free_kernel(struct shared_cache_item *item)
{
    struct loaded_kernel *loaded = CONTAINER_OF(item, struct loaded_kernel, shared);
    if (loaded->library)
        cudaLibraryUnload(loaded->library);
    free(loaded);
}

static struct digest key_of(const struct kernel_source *source)
{
    struct digest key = {0};
    digest_add(&key, source->text, strlen(source->text));
    digest_add_word(&key, source->shared_bytes);
    return key;
}

static gpud_status load(struct gpu *gpu, const struct kernel_source *source, const void *cubin,
                        struct loaded_kernel **out, gpud_error *err)
{
    struct loaded_kernel *loaded = calloc(1, sizeof *loaded);
    if (!loaded)
        return error_no_memory(err);
    loaded->shared = (struct shared_cache_item){key_of(source), 1, free_kernel};
    cudaError_t error = cudaSetDevice(gpu->ordinal);
    if (error == cudaSuccess)
        error = cudaLibraryLoadData(&loaded->library, cubin, NULL, NULL, 0, NULL, NULL, 0);
    if (error == cudaSuccess)
        error = cudaLibraryGetKernel(&loaded->kernel, loaded->library, source->name);
    /* Asking loads the kernel now, rather than on the device thread at its first launch. */
    struct cudaFuncAttributes attributes;
    if (error == cudaSuccess)
        error = cudaFuncGetAttributes(&attributes, loaded->kernel);
    if (error == cudaSuccess && source->shared_bytes)
        error = cudaKernelSetAttributeForDevice(loaded->kernel,
                                                cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                (int)source->shared_bytes, gpu->ordinal);
    if (error != cudaSuccess) {
        free_kernel(&loaded->shared);
        return cuda_check(error, "loading kernels", err);
    }
    shared_cache_offer(&gpu->kernels, &loaded->shared);
    *out = loaded;
    return GPUD_OK;
}

struct compilation {
    struct gpu *gpu;
    const struct kernel_set *set;
    const struct compile_watch *watch;
    atomic_size_t next;
    atomic_bool failed;
    gpud_error error; /* The first. */
};

static bool is_missing(const struct kernel_set *set, size_t index)
{
    return (set->needs[index] == KERNEL_OPTIONAL || set->needs[index] == KERNEL_NEEDED) &&
           !set->loaded[index];
}

static bool take_loaded(struct gpu *gpu, const struct kernel_set *set, size_t index)
{
    struct shared_cache_item *found =
        shared_cache_take(&gpu->kernels, key_of(&set->schedule->kernels[index]));
    if (found)
        set->loaded[index] = CONTAINER_OF(found, struct loaded_kernel, shared);
    return found != NULL;
}

static gpud_status compile_and_load(const struct compilation *c, size_t index, gpud_error *err)
{
    struct gpu *gpu = c->gpu;
    const struct kernel_source *source = &c->set->schedule->kernels[index];
    const struct digest key = key_of(source);
    gpud_status status = GPUD_OK;
    shared_cache_reserve(&gpu->kernels, &key);
    if (!take_loaded(gpu, c->set, index)) {
        void *cubin = NULL;
        status = cubin_compile(source->text, gpu->arch, gpu->traits.arch, gpu->cache, c->watch,
                               &cubin, err);
        if (status == GPUD_OK)
            status = load(gpu, source, cubin, &c->set->loaded[index], err);
        free(cubin);
    }
    shared_cache_release(&gpu->kernels, &key);
    return status;
}

static void *compile_missing(void *argument)
{
    struct compilation *c = argument;
    for (size_t i; !c->failed && (i = c->next++) < c->set->schedule->kernel_count;) {
        gpud_error error;
        if (!is_missing(c->set, i) || compile_and_load(c, i, &error) == GPUD_OK)
            continue;
        if (error.status == GPUD_INTERNAL && c->set->needs[i] == KERNEL_OPTIONAL) {
            log_warning("%s is left out: %s", c->set->schedule->kernels[i].name, error.message);
            c->set->needs[i] = KERNEL_FAILED;
        } else if (!atomic_exchange(&c->failed, true)) {
            c->error = error;
        }
    }
    return NULL;
}

/* The loader works too, and a core is left for the device thread. */
static void compile_side_by_side(struct compilation *c, size_t missing)
{
    pthread_t threads[MAX_COMPILERS];
    size_t started = 0,
           wanted = min_size(min_size(missing + 1, (size_t)core_count()), MAX_COMPILERS);
    while (started + 2 < wanted && pthread_create(&threads[started], NULL, compile_missing, c) == 0)
        started++;
    compile_missing(c);
    while (started > 0)
        pthread_join(threads[--started], NULL);
}

gpud_status kernel_set_load(struct gpu *gpu, struct kernel_set *set,
                            const struct compile_watch *watch, gpud_error *err)
{
    size_t missing = 0;
    for (size_t i = 0; i < set->schedule->kernel_count; i++)
        missing += is_missing(set, i) && !take_loaded(gpu, set, i);
    struct compilation c = {gpu, set, watch};
    if (missing > 0)
        compile_side_by_side(&c, missing);
    return c.failed ? error_set(err, c.error.status, "%s", c.error.message) : GPUD_OK;
}

void kernel_set_drop(struct gpu *gpu, struct kernel_set *set)
{
    for (size_t i = 0; set->loaded && i < set->schedule->kernel_count; i++) {
        if (set->loaded[i])
            shared_cache_drop(&gpu->kernels, &set->loaded[i]->shared);
    }
}
