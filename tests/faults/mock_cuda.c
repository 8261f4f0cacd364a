/* A CUDA runtime with no GPU behind it, to preload into the daemon. Memory is the host's, and a
 * kernel does nothing but say that it has ended. These variables make it fail:
 *
 * MOCK_CUDA_ERROR names a file. Once that exists, nothing ends any more, and every wait returns
 * the error whose number it holds. The next process to start removes it.
 *
 * MOCK_CUDA_TRAP: a kernel whose name contains this makes an illegal access.
 *
 * MOCK_CUDA_BROKEN: a kernel whose name contains this cannot be loaded.
 */
#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/cuda/kernels/call.h"

#define ALIGNMENT 256

static atomic_bool has_trapped;

static cudaError_t failure(void)
{
    const char *path = getenv("MOCK_CUDA_ERROR");
    FILE *file = path ? fopen(path, "re") : NULL;
    char text[16] = "";
    if (file) {
        text[fread(text, 1, sizeof text - 1, file)] = '\0';
        fclose(file);
    }
    return has_trapped ? cudaErrorIllegalAddress : (cudaError_t)strtol(text, NULL, 10);
}

cudaError_t cudaGetDeviceCount(int *count)
{
    const char *path = getenv("MOCK_CUDA_ERROR");
    if (path)
        unlink(path);
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
{
    *properties = (struct cudaDeviceProp){.name = "Mock GPU",
                                          .totalGlobalMem = (size_t)8 << 30,
                                          .major = 8,
                                          .multiProcessorCount = 8,
                                          .sharedMemPerBlockOptin = 99 << 10};
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return "a mock error";
}

cudaError_t cudaMalloc(void **memory, size_t bytes)
{
    return posix_memalign(memory, ALIGNMENT, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags)
{
    return cudaMalloc(memory, bytes);
}

/* A kernel's handle is its name. */
cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *code,
                                enum cudaJitOption *options, void **values, unsigned count,
                                enum cudaLibraryOption *more_options, void **more_values,
                                unsigned more_count)
{
    return cudaMalloc((void **)library, ALIGNMENT);
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t *kernel, cudaLibrary_t library, const char *name)
{
    const char *broken = getenv("MOCK_CUDA_BROKEN");
    if (broken && strstr(name, broken))
        return cudaErrorSymbolNotFound;
    snprintf((char *)library, ALIGNMENT, "%s", name);
    *kernel = (cudaKernel_t)library;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *name,
                                void **arguments)
{
    const struct call_header *call = arguments[0];
    const char *trap = getenv("MOCK_CUDA_TRAP");
    if (trap && strstr(name, trap))
        has_trapped = true;
    if (call->done && failure() == cudaSuccess)
        *call->done = call->sequence;
    return cudaSuccess;
}

/* Defines a function that succeeds after doing `work`. */
#define MOCK(name, parameters, work) \
    cudaError_t name parameters      \
    {                                \
        (void)(work);                \
        return cudaSuccess;          \
    }

MOCK(cudaFree, (void *memory), free(memory))
MOCK(cudaFreeHost, (void *memory), free(memory))
MOCK(cudaLibraryUnload, (cudaLibrary_t library), free(library))
MOCK(cudaHostGetDevicePointer, (void **address, void *host, unsigned flags), *address = host)
MOCK(cudaMemsetAsync, (void *to, int byte, size_t bytes, cudaStream_t stream),
     memset(to, byte, bytes))
MOCK(cudaMemcpyAsync,
     (void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream),
     memmove(to, from, bytes))
MOCK(cudaEventCreate, (cudaEvent_t * event), *event = (cudaEvent_t)&has_trapped)
MOCK(cudaEventElapsedTime, (float *ms, cudaEvent_t start, cudaEvent_t end), *ms = 1)
MOCK(cudaSetDevice, (int device), 0)
MOCK(cudaGetLastError, (void), 0)
MOCK(cudaDeviceGetAttribute, (int *value, enum cudaDeviceAttr which, int device), *value = 0)
MOCK(cudaHostRegister, (void *host, size_t bytes, unsigned flags), 0)
MOCK(cudaHostUnregister, (void *host), 0)
MOCK(cudaFuncGetAttributes, (struct cudaFuncAttributes * attributes, const void *kernel), 0)
MOCK(cudaKernelSetAttributeForDevice,
     (cudaKernel_t kernel, enum cudaFuncAttribute which, int value, int device), 0)
MOCK(cudaStreamCreateWithFlags, (cudaStream_t * stream, unsigned flags), *stream = NULL)
MOCK(cudaStreamCreateWithPriority, (cudaStream_t * stream, unsigned flags, int priority),
     *stream = NULL)
MOCK(cudaStreamDestroy, (cudaStream_t stream), 0)
MOCK(cudaStreamBeginCapture, (cudaStream_t stream, enum cudaStreamCaptureMode mode), 0)
MOCK(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t *graph), 0)
MOCK(cudaGraphInstantiate, (cudaGraphExec_t * out, cudaGraph_t graph, unsigned long long flags),
     *out = NULL)
MOCK(cudaGraphLaunch, (cudaGraphExec_t graph, cudaStream_t stream), 0)
MOCK(cudaGraphExecDestroy, (cudaGraphExec_t graph), 0)
MOCK(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), 0)
MOCK(cudaEventDestroy, (cudaEvent_t event), 0)

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    return failure();
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    return failure();
}
