/* open.c: chooses a backend. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "backend/cpu/cpu.h"
#include "backend/module.h"
#include "common/log.h"

static gpud_status find_module(char *path, size_t size, gpud_error *err)
{
    ssize_t length = readlink("/proc/self/exe", path, size - sizeof CUDA_MODULE_PATH);
    char *slash = length > 0 ? memrchr(path, '/', (size_t)length) : NULL;
    if (!slash)
        return error_set(err, GPUD_UNAVAILABLE, "cannot find the executable: %s", strerror(errno));
    memcpy(slash + 1, CUDA_MODULE_PATH, sizeof CUDA_MODULE_PATH);
    if (access(path, F_OK) != 0)
        return error_set(err, GPUD_UNAVAILABLE, "this build has no CUDA backend (%s is missing)",
                         path);
    return GPUD_OK;
}

static gpud_status open_cuda(const char *device, const struct backend_options *options,
                             struct backend **out, gpud_error *err)
{
    char path[PATH_MAX];
    gpud_status status = find_module(path, sizeof path, err);
    if (status != GPUD_OK)
        return status;

    /* Loading NVIDIA's other libraries takes a while, and is useless without the driver's.
     * Nothing here is ever unloaded, since the driver starts threads. */
    if (!dlopen("libcuda.so.1", RTLD_NOW))
        return error_set(err, GPUD_UNAVAILABLE, "no NVIDIA driver is installed (%s)", dlerror());
    void *module = dlopen(path, RTLD_NOW);
    cuda_open_function *open =
        module ? (cuda_open_function *)dlsym(module, CUDA_MODULE_ENTRY) : NULL;
    if (!open)
        return error_set(err, GPUD_UNAVAILABLE, "cannot load the CUDA backend: %s", dlerror());
    return open(device, options, log_get_level(), out, err);
}

gpud_status backend_open(const struct backend_options *options, struct backend **out,
                         gpud_error *err)
{
    const char *device = options->device;
    if (strcmp(device, "cuda") == 0)
        return open_cuda("", options, out, err);
    if (strncmp(device, "cuda:", strlen("cuda:")) == 0)
        return open_cuda(device + strlen("cuda:"), options, out, err);

    if (strcmp(device, "auto") == 0) {
        gpud_error why;
        if (open_cuda("", options, out, &why) == GPUD_OK)
            return GPUD_OK;
        log_warning("RUNNING ON THE CPU, because no GPU can be used: %s", why.message);
    } else if (strcmp(device, "cpu") != 0) {
        return error_set(err, GPUD_INVALID,
                         "device '%s' is not auto, cpu, cuda, cuda:N or cuda:UUID", device);
    }
    return cpu_backend_open(options->precision, out, err);
}
