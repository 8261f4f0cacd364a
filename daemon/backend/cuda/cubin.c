#include "backend/cuda/cubin.h"

#include <nvrtc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static gpud_status explain(nvrtcProgram program, nvrtcResult result, gpud_error *err)
{
    size_t bytes = 0;
    char *log = NULL;
    if (program && nvrtcGetProgramLogSize(program, &bytes) == NVRTC_SUCCESS)
        log = calloc(bytes + 1, 1);
    if (log)
        nvrtcGetProgramLog(program, log);
    error_format(err, GPUD_INTERNAL, "cannot compile a kernel: %s: %s", nvrtcGetErrorString(result),
                 log ? log : "");
    free(log);
    return GPUD_INTERNAL;
}

static gpud_status run_nvrtc(const char *source, const char *const *options, int option_count,
                             void **cubin, size_t *bytes, gpud_error *err)
{
    nvrtcProgram program = NULL;
    nvrtcResult result = nvrtcCreateProgram(&program, source, "plan.cu", kernel_file_count,
                                            kernel_file_texts, kernel_file_names);
    if (result == NVRTC_SUCCESS)
        result = nvrtcCompileProgram(program, option_count, options);
    if (result == NVRTC_SUCCESS)
        result = nvrtcGetCUBINSize(program, bytes);
    if (result == NVRTC_SUCCESS) {
        *cubin = malloc(*bytes);
        result = *cubin ? nvrtcGetCUBIN(program, *cubin) : NVRTC_ERROR_OUT_OF_MEMORY;
    }
    gpud_status status = result == NVRTC_SUCCESS ? GPUD_OK : explain(program, result, err);
    if (status != GPUD_OK) {
        free(*cubin);
        *cubin = NULL;
    }
    if (program)
        nvrtcDestroyProgram(&program);
    return status;
}

gpud_status cubin_check_arch(int arch, gpud_error *err)
{
    int count = 0, known[128], major = 0, minor = 0;
    if (nvrtcGetNumSupportedArchs(&count) != NVRTC_SUCCESS || count > (int)ARRAY_LEN(known) ||
        nvrtcGetSupportedArchs(known) != NVRTC_SUCCESS)
        return error_set(err, GPUD_UNAVAILABLE, "NVRTC does not say which GPUs it knows");
    for (int i = 0; i < count; i++) {
        if (known[i] == arch)
            return GPUD_OK;
    }
    nvrtcVersion(&major, &minor);
    return error_set(err, GPUD_UNAVAILABLE,
                     "NVRTC %d.%d cannot compile for compute capability %d.%d: install a newer "
                     "CUDA toolkit, and build gpud again if its major version differs",
                     major, minor, arch / 10, arch % 10);
}

static struct digest files_digest;

static void digest_files(void)
{
    for (int i = 0; i < kernel_file_count; i++)
        digest_add(&files_digest, kernel_file_texts[i], strlen(kernel_file_texts[i]));
}

struct digest kernel_files_digest(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, digest_files);
    return files_digest;
}

gpud_status cubin_compile(const char *source, int arch, int source_arch, struct cache *cache,
                          void **cubin, gpud_error *err)
{
    char target[40], level[24];
    snprintf(level, sizeof level, "-DARCH=%d", source_arch);
    snprintf(target, sizeof target, "--gpu-architecture=sm_%d%s", arch, arch == 90 ? "a" : "");
    /* A value computed twice must have the same bits, as in x == max(x). So nothing is contracted
     * unless the source says so. */
    const char *const options[] = {target,
                                   level,
                                   "--minimal",
                                   "--std=c++17",
                                   "--fmad=false",
                                   "--device-as-default-execution-space",
                                   "--disable-warnings"};

    int version[2] = {0};
    nvrtcVersion(&version[0], &version[1]);
    struct digest key = kernel_files_digest();
    digest_add(&key, version, sizeof version);
    digest_add(&key, source, strlen(source));
    for (size_t i = 0; i < ARRAY_LEN(options); i++)
        digest_add(&key, options[i], strlen(options[i]));

    size_t bytes = 0;
    *cubin = cache_read(cache, key, &bytes);
    if (*cubin)
        return GPUD_OK;
    gpud_status status = run_nvrtc(source, options, ARRAY_LEN(options), cubin, &bytes, err);
    if (status == GPUD_OK)
        cache_write(cache, key, *cubin, bytes);
    return status;
}
