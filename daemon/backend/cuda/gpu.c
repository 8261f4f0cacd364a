/* gpu.c: opens a GPU, and gives out its memory. */
#include "backend/cuda/gpu.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "backend/cuda/cache.h"
#include "backend/cuda/cubin.h"
#include "backend/cuda/libraries/library_context.h"
#include "backend/cuda/monitor.h"
#include "backend/cuda/quick_tier.h"
#include "backend/module.h"
#include "common/clock.h"

#define OLDEST_ARCH 75
#define OLDEST_BFLOAT16_ARCH 80
#define GATE_WAIT_NS (500 * NS_PER_US)

static atomic_bool context_is_poisoned;

/* These last as long as the process. They are numbers, since older toolkits lack some names. */
static bool poisons_context(cudaError_t error)
{
    static const int codes[] = {214, 220, 226, 700, 702, 710, 714, 715,
                                716, 717, 718, 719, 721, 810, 911, 999};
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

gpud_status cuda_check_wait(cudaError_t error, const char *doing, gpud_error *err)
{
    if (error == cudaSuccess)
        return GPUD_OK;
    context_is_poisoned = true;
    return error_set(err, GPUD_UNAVAILABLE, "%s: %s (CUDA error %d)", doing,
                     cudaGetErrorString(error), error);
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
    const char *doing = from ? "copying GPU memory" : "zeroing GPU memory";
    status = error == cudaSuccess
                 ? cuda_check_wait(cudaStreamSynchronize(libraries->stream), doing, err)
                 : cuda_check(error, doing, err);
    library_context_return(gpu_of(self), libraries);
    return status;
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
    quick_tier_close(gpu);
    for (int i = 0; i < MAX_STREAMS; i++) {
        struct gpu_stream *stream = &gpu->streams[i];
        if (stream->handle)
            cudaStreamDestroy(stream->handle);
        cudaFree(stream->memory);
        cudaFreeHost(stream->signals);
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
    .scratch_bytes = gpu_scratch_bytes,
    .prepare = gpu_prepare,
    .is_slow_to_prepare = gpu_is_slow_to_prepare,
    .prepare_quick = gpu_prepare_quick,
    .profile = gpu_profile,
    .destroy = gpu_destroy,
    .launch = gpu_launch,
    .poll = gpu_poll,
    .launch_ahead = gpu_launch_ahead,
    .decide_gate = gpu_decide_gate,
    .missed_gate = gpu_missed_gate,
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
    /* CUDA shows a MIG instance only by this variable, which it reads at its first call. */
    if (strncmp(device, "MIG-", 4) == 0) {
        setenv("CUDA_VISIBLE_DEVICES", device, 1);
        device = "";
    }
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    int driver = 0;
    if (error == cudaErrorInsufficientDriver && cudaDriverGetVersion(&driver) == cudaSuccess &&
        driver > 0)
        return error_set(err, GPUD_UNAVAILABLE,
                         "NVIDIA's driver is for CUDA %d.%d, and this gpud was built for CUDA %d: "
                         "update the driver, or build gpud with an older toolkit",
                         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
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
        error =
            cudaHostAlloc((void **)&stream->signals, sizeof *stream->signals, cudaHostAllocMapped);
    if (error == cudaSuccess)
        *stream->signals = (struct stream_signals){0};
    return error;
}

static double attribute(enum cudaDeviceAttr which, int ordinal)
{
    int value = 0;
    cudaDeviceGetAttribute(&value, which, ordinal);
    return value;
}

/* From what a multiprocessor does in a cycle, with float32 sums. */
static double peak_flops(const struct cudaDeviceProp *properties, int ordinal,
                         enum precision precision)
{
    const int major = properties->major;
    const double of_halves = major == 10                            ? 8192
                             : major == 9                           ? 4096
                             : major == 8 && properties->minor == 0 ? 2048
                                                                    : 512;
    const double each = precision == PRECISION_FP32   ? 256
                        : precision == PRECISION_TF32 ? of_halves / 2
                                                      : of_halves;
    return each * properties->multiProcessorCount * 1e3 * attribute(cudaDevAttrClockRate, ordinal);
}

static void describe(struct gpu *gpu, const struct cudaDeviceProp *properties,
                     enum precision precision)
{
    gpu->arch = 10 * properties->major + properties->minor;
    gpu->traits = (struct gpu_traits){gpu->arch, properties->multiProcessorCount,
                                      properties->sharedMemPerBlockOptin};
    if (gpu->switches.arch)
        gpu->traits = gpu_traits_like(gpu->switches.arch, properties->multiProcessorCount);
    gpu->backend = (struct backend){
        .ops = &gpu_ops,
        .kind = "cuda",
        .streams = MAX_STREAMS,
        /* An integrated GPU's memory is also all that the host has. */
        .memory_bytes = properties->totalGlobalMem / (properties->integrated ? 2 : 1),
        .target = gpu_target(&gpu->traits, precision),
        .gate_wait_ns = gpu->switches.gate_wait_ms
                            ? (uint64_t)gpu->switches.gate_wait_ms * NS_PER_MS
                            : GATE_WAIT_NS,
        .peak_flops = peak_flops(properties, gpu->ordinal, precision),
        .peak_bytes_per_s = 2e3 * attribute(cudaDevAttrMemoryClockRate, gpu->ordinal) *
                            properties->memoryBusWidth / 8,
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
    status = switches_read(&gpu->switches, err);
    describe(gpu, &properties, options->precision);
    pthread_mutex_init(&gpu->idle_lock, NULL);
    pthread_mutex_init(&gpu->timing_lock, NULL);
    gpu->kernels = gpu->choices = EMPTY_SHARED_CACHE;
    gpu->cache = cache_open(options->cache_dir, CACHE_LIMIT_BYTES);
    gpu->monitor = monitor_open(uuid_label(&properties).chars);

    if (status == GPUD_OK)
        status = gpu_check_age(gpu, options->precision == PRECISION_BF16, err);
    if (status == GPUD_OK)
        status = cubin_check_arch(gpu->arch, err);
    if (status == GPUD_OK)
        status = cuda_check(cudaSetDevice(ordinal), "opening the GPU", err);
    for (int i = 0; i < MAX_STREAMS && status == GPUD_OK; i++)
        status = cuda_check(open_stream(&gpu->streams[i]), "making a stream", err);
    if (status == GPUD_OK)
        status = quick_tier_open(gpu, err);
    if (status == GPUD_OK)
        *out = &gpu->backend;
    else
        gpu_close(&gpu->backend);
    return status;
}
