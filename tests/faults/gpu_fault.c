#include "gpu_fault.h"

#include <stdlib.h>

#include "backend/cuda/cubin.h"
#include "backend/cuda/gpu.h"

static const char source[] = "extern \"C\" __global__ void fault(int sticks)\n"
                             "{\n"
                             "    if (!sticks)\n"
                             "        __trap();\n"
                             "    for (int i = 0; i < 40000; i++)\n"
                             "        __nanosleep(500000);\n"
                             "}\n";

gpud_status gpu_fault(struct backend *backend, int stream, bool sticks, gpud_error *err)
{
    const struct gpu *gpu = gpu_of(backend);
    void *cubin;
    gpud_status status = cubin_compile(source, gpu->arch, gpu->arch, gpu->cache, NULL, &cubin, err);
    if (status != GPUD_OK)
        return status;
    cudaLibrary_t library;
    cudaKernel_t kernel;
    int argument = sticks;
    cudaError_t error = cudaLibraryLoadData(&library, cubin, NULL, NULL, 0, NULL, NULL, 0);
    if (error == cudaSuccess)
        error = cudaLibraryGetKernel(&kernel, library, "fault");
    if (error == cudaSuccess)
        error = cudaLaunchKernel(kernel, (dim3){1, 1, 1}, (dim3){1, 1, 1}, (void *[]){&argument}, 0,
                                 gpu->streams[stream].handle);
    free(cubin);
    /* An earlier fault may have struck already. */
    if (error == cudaSuccess || error == cudaErrorLaunchFailure)
        return GPUD_OK;
    return error_set(err, GPUD_INTERNAL, "%s", cudaGetErrorString(error));
}
