#include "backend/cuda/cubin.h"

#include <nvrtc.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/nvrtc_process.h"
#include "common/thread.h"

static pthread_once_t once = PTHREAD_ONCE_INIT;
static struct digest files_digest;
static sem_t spare_cores;

/* However many plans are compiled at once, a core is left for the device thread. */
static void start(void)
{
    for (int i = 0; i < kernel_file_count; i++)
        digest_add(&files_digest, kernel_file_texts[i], strlen(kernel_file_texts[i]));
    sem_init(&spare_cores, 0, (unsigned)max_i64(core_count() - 1, 2));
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

struct digest kernel_files_digest(void)
{
    pthread_once(&once, start);
    return files_digest;
}

gpud_status cubin_compile(const char *source, int arch, int source_arch, struct cache *cache,
                          const struct compile_watch *watch, void **cubin, gpud_error *err)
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
                                   "--disable-warnings",
                                   "--no-cache"};

    int version[2] = {0};
    nvrtcVersion(&version[0], &version[1]);
    /* From 12.9 on, NVRTC would start the driver, to use a cache that gpud's makes needless. */
    const size_t option_count = ARRAY_LEN(options) - (100 * version[0] + version[1] < 1209);
    struct digest key = kernel_files_digest();
    digest_add(&key, version, sizeof version);
    digest_add(&key, source, strlen(source));
    for (size_t i = 0; i < option_count; i++)
        digest_add(&key, options[i], strlen(options[i]));

    size_t bytes = 0;
    *cubin = cache_read(cache, key, &bytes);
    if (*cubin)
        return GPUD_OK;
    while (sem_wait(&spare_cores) != 0)
        continue;
    gpud_status status = compile_watch_check(watch, err);
    if (status == GPUD_OK)
        status = nvrtc_process_run(source, options, option_count, watch, cubin, &bytes, err);
    sem_post(&spare_cores);
    if (status == GPUD_OK)
        cache_write(cache, key, *cubin, bytes);
    return status;
}
