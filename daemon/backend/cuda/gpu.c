/* gpu.c: opens a GPU, and gives out its memory. */
#include "backend/cuda/gpu.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "backend/cuda/cache.h"
#include "backend/cuda/library_context.h"
#include "backend/cuda/monitor.h"
#include "backend/module.h"

#define OLDEST_ARCH 75
#define OLDEST_BFLOAT16_ARCH 80
#define CACHE_LINE_BYTES 128

/* About a millisecond of a large GPU's time. */
#define BATCH_FLOPS_PER_MULTIPROCESSOR 2.5e9

static atomic_bool context_is_poisoned;

/* These last as long as the process. They are numbers, since older toolkits lack some names. */
static bool poisons_context(cudaError_t error)
{
    static const int codes[] = {214, 220, 226, 700, 702, 710, 714, 715,
                                716, 717, 718, 719, 721, 810, 911};
    for (size_t i = 0; i < ARRAY_LEN(codes); i++) {
        if ((int)error == codes[i])
            return true;
    }
    return false;
}

static bool gpu_is_lost(const struct backend *self)
{
    (void)self;
    return context_is_poisoned;
}

gpud_status cuda_check(cudaError_t error, const char *doing, gpud_error *err)
{
    if (error == cudaSuccess)
        return GPUD_OK;
    cudaGetLastError();
    gpud_status status = error == cudaErrorMemoryAllocation ? GPUD_NO_MEMORY : GPUD_INTERNAL;
    if (poisons_context(error)) {
        context_is_poisoned = true;
        status = GPUD_UNAVAILABLE;
    }
    return error_set(err, status, "%s: %s (CUDA error %d)", doing, cudaGetErrorString(error),
                     error);
}

static gpud_status gpu_allocate(struct backend *self, size_t bytes, void **memory, gpud_error *err)
{
    (void)self;
    cudaError_t error = cudaMalloc(memory, bytes);
    gpud_status status = cuda_check(error, "allocating GPU memory", err);
    size_t free_bytes, total_bytes;
    if (status == GPUD_NO_MEMORY && cudaMemGetInfo(&free_bytes, &total_bytes) == cudaSuccess)
        return error_set(err, status, "%s of GPU memory is needed, and %s of %s is free",
                         bytes_label(bytes).chars, bytes_label(free_bytes).chars,
                         bytes_label(total_bytes).chars);
    return status;
}

static void gpu_release(struct backend *self, void *memory)
{
    (void)self;
    cudaFree(memory);
}

static gpud_status gpu_pin(struct backend *self, void *host, size_t bytes, void **address,
                           gpud_error *err)
{
    cudaSetDevice(gpu_of(self)->ordinal);
    cudaError_t error = cudaHostRegister(host, bytes, cudaHostRegisterMapped);
    if (error == cudaSuccess) {
        error = cudaHostGetDevicePointer(address, host, 0);
        if (error != cudaSuccess)
            cudaHostUnregister(host);
    }
    return cuda_check(error, "pinning host memory", err);
}

static void gpu_unpin(struct backend *self, void *host)
{
    cudaSetDevice(gpu_of(self)->ordinal);
    cudaHostUnregister(host);
}

/* With no `from`, it writes zeros. */
static gpud_status write_bytes(struct backend *self, void *to, const void *from, size_t bytes,
                               enum cudaMemcpyKind kind, gpud_error *err)
{
    struct library_context *libraries;
    gpud_status status = library_context_take(gpu_of(self), FOR_COPIES, &libraries, err);
    if (status != GPUD_OK)
        return status;
    cudaError_t error = from ? cudaMemcpyAsync(to, from, bytes, kind, libraries->stream)
                             : cudaMemsetAsync(to, 0, bytes, libraries->stream);
    if (error == cudaSuccess)
        error = cudaStreamSynchronize(libraries->stream);
    library_context_return(gpu_of(self), libraries);
    return cuda_check(error, from ? "copying GPU memory" : "zeroing GPU memory", err);
}

static gpud_status gpu_upload(struct backend *self, void *memory, const void *host, size_t bytes,
                              gpud_error *err)
{
    return write_bytes(self, memory, host, bytes, cudaMemcpyHostToDevice, err);
}

static gpud_status gpu_download(struct backend *self, void *host, const void *memory, size_t bytes,
                                gpud_error *err)
{
    return write_bytes(self, host, memory, bytes, cudaMemcpyDeviceToHost, err);
}

static gpud_status gpu_zero(struct backend *self, void *memory, size_t bytes, gpud_error *err)
{
    return write_bytes(self, memory, NULL, bytes, cudaMemcpyDefault, err);
}

static void gpu_read_device(struct backend *self, struct device_readings *readings)
{
    monitor_read(gpu_of(self)->monitor, readings);
}

static void gpu_close(struct backend *self)
{
    struct gpu *gpu = gpu_of(self);
    for (int i = 0; i < MAX_STREAMS; i++) {
        struct gpu_stream *stream = &gpu->streams[i];
        if (stream->handle)
            cudaStreamDestroy(stream->handle);
        cudaFree(stream->memory);
        cudaFreeHost(stream->done);
    }
    library_contexts_free(gpu);
    monitor_close(gpu->monitor);
    pthread_mutex_destroy(&gpu->idle_lock);
    pthread_mutex_destroy(&gpu->timing_lock);
    free(gpu->cache);
    free(gpu);
}

static const struct backend_ops gpu_ops = {
    .allocate = gpu_allocate,
    .release = gpu_release,
    .pin = gpu_pin,
    .unpin = gpu_unpin,
    .upload = gpu_upload,
    .download = gpu_download,
    .zero = gpu_zero,
    .arena_bytes = gpu_arena_bytes,
    .prepare = gpu_prepare,
    .destroy = gpu_destroy,
    .launch = gpu_launch,
    .poll = gpu_poll,
    .is_lost = gpu_is_lost,
    .read_device = gpu_read_device,
    .close = gpu_close,
};

/* As nvidia-smi writes it. */
static struct label uuid_label(const struct cudaDeviceProp *properties)
{
    struct label label = {"GPU"};
    for (int i = 0, length = 3; i < 16; i++) {
        bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        length += sprintf(label.chars + length, dash ? "-%02x" : "%02x",
                          (unsigned char)properties->uuid.bytes[i]);
    }
    return label;
}

static gpud_status find_device(const char *device, int *ordinal, struct cudaDeviceProp *properties,
                               gpud_error *err)
{
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess)
        return error_set(err, GPUD_UNAVAILABLE, "%s (CUDA error %d)", cudaGetErrorString(error),
                         error);
    for (*ordinal = 0; *ordinal < count; ++*ordinal) {
        char number[16];
        snprintf(number, sizeof number, "%d", *ordinal);
        if (cudaGetDeviceProperties(properties, *ordinal) != cudaSuccess)
            continue;
        struct label uuid = uuid_label(properties);
        if (!*device || strcmp(device, number) == 0 || strcasecmp(device, uuid.chars) == 0 ||
            strcasecmp(device, uuid.chars + strlen("GPU-")) == 0)
            return GPUD_OK;
    }
    return error_set(err, GPUD_UNAVAILABLE, "none of the %d GPUs has the number or UUID '%s'",
                     count, device);
}

static cudaError_t open_stream(struct gpu_stream *stream)
{
    cudaError_t error = cudaStreamCreateWithFlags(&stream->handle, cudaStreamNonBlocking);
    if (error == cudaSuccess)
        error = cudaMalloc((void **)&stream->memory, sizeof *stream->memory);
    if (error == cudaSuccess)
        error = cudaMemsetAsync(stream->memory, 0, sizeof *stream->memory, stream->handle);
    if (error == cudaSuccess)
        error = cudaHostAlloc((void **)&stream->done, CACHE_LINE_BYTES, cudaHostAllocMapped);
    if (error == cudaSuccess)
        *stream->done = 0;
    return error;
}

static void describe(struct gpu *gpu, const struct cudaDeviceProp *properties,
                     enum precision precision)
{
    gpu->traits =
        (struct gpu_traits){10 * properties->major + properties->minor,
                            properties->multiProcessorCount, properties->sharedMemPerBlockOptin};
    gpu->backend = (struct backend){
        .ops = &gpu_ops,
        .kind = "cuda",
        .streams = MAX_STREAMS,
        .memory_bytes = properties->totalGlobalMem,
        .target = {precision, true,
                   BATCH_FLOPS_PER_MULTIPROCESSOR * properties->multiProcessorCount},
    };
    snprintf(gpu->backend.name, sizeof gpu->backend.name, "%.127s", properties->name);
}

gpud_status gpu_check_age(const struct gpu *gpu, bool with_bfloat16, gpud_error *err)
{
    int arch = gpu->traits.arch, needed = with_bfloat16 ? OLDEST_BFLOAT16_ARCH : OLDEST_ARCH;
    if (arch >= needed)
        return GPUD_OK;
    return error_set(err, GPUD_UNSUPPORTED, "%s has compute capability %d.%d, and %s needs %d.%d",
                     gpu->backend.name, arch / 10, arch % 10, with_bfloat16 ? "bf16" : "gpud",
                     needed / 10, needed % 10);
}

gpud_status gpud_cuda_open(const char *device, const struct backend_options *options,
                           enum log_level log_level, struct backend **out, gpud_error *err)
{
    log_set_level(log_level);
    struct cudaDeviceProp properties;
    int ordinal;
    gpud_status status = find_device(device, &ordinal, &properties, err);
    if (status != GPUD_OK)
        return status;
    struct gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return error_no_memory(err);
    gpu->ordinal = ordinal;
    describe(gpu, &properties, options->precision);
    pthread_mutex_init(&gpu->idle_lock, NULL);
    pthread_mutex_init(&gpu->timing_lock, NULL);
    gpu->kernel_sets = gpu->products = EMPTY_SHARED_CACHE;
    gpu->cache = cache_open(options->cache_dir, CACHE_LIMIT_BYTES);
    gpu->monitor = monitor_open(uuid_label(&properties).chars);

    status = gpu_check_age(gpu, options->precision == PRECISION_BF16, err);
    if (status == GPUD_OK)
        status = cuda_check(cudaSetDevice(ordinal), "opening the GPU", err);
    for (int i = 0; i < MAX_STREAMS && status == GPUD_OK; i++)
        status = cuda_check(open_stream(&gpu->streams[i]), "making a stream", err);
    if (status == GPUD_OK)
        *out = &gpu->backend;
    else
        gpu_close(&gpu->backend);
    return status;
}
