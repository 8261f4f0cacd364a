#include "backend/cuda/nvrtc_process.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backend/cuda/cubin.h"

/* From the folder of the running executable. */
#define PROGRAM_PATH "../lib/gpud/gpud-nvrtc"

#define WATCH_INTERVAL_MS 10

static gpud_status fail(const char *why, gpud_error *err)
{
    return error_set(err, GPUD_INTERNAL, "cannot compile a kernel: %s", why);
}

static bool write_string(int file, const char *text)
{
    const size_t bytes = strlen(text) + 1;
    return write(file, text, bytes) == (ssize_t)bytes;
}

static bool write_request(int file, const char *source, const char *const *options, size_t count)
{
    bool written = write_string(file, source);
    for (size_t i = 0; i <= count && written; i++)
        written = write_string(file, i < count ? options[i] : "");
    for (int i = 0; i < kernel_file_count && written; i++)
        written =
            write_string(file, kernel_file_names[i]) && write_string(file, kernel_file_texts[i]);
    return written;
}

static gpud_status spawn(int input, int output, pid_t *child, gpud_error *err)
{
    char path[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", path, sizeof path - sizeof PROGRAM_PATH);
    char *slash = length > 0 ? memrchr(path, '/', (size_t)length) : NULL;
    if (!slash)
        return fail(strerror(errno), err);
    memcpy(slash + 1, PROGRAM_PATH, sizeof PROGRAM_PATH);

    posix_spawn_file_actions_t actions;
    int error = posix_spawn_file_actions_init(&actions);
    if (error)
        return error_no_memory(err);
    error = posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    if (!error)
        error = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (!error)
        error = posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
    if (!error)
        error = posix_spawn(child, path, &actions, NULL, (char *[]){path, NULL}, environ);
    posix_spawn_file_actions_destroy(&actions);
    return error ? error_set(err, GPUD_INTERNAL, "cannot run %s: %s", path, strerror(error))
                 : GPUD_OK;
}

static gpud_status receive(int pipe, void *data, size_t bytes, const struct compile_watch *watch,
                           gpud_error *err)
{
    for (size_t got = 0; got < bytes;) {
        gpud_status status = compile_watch_check(watch, err);
        if (status != GPUD_OK)
            return status;
        if (poll(&(struct pollfd){pipe, POLLIN}, 1, WATCH_INTERVAL_MS) <= 0)
            continue;
        const ssize_t more = read(pipe, (char *)data + got, bytes - got);
        if (more <= 0)
            return fail("gpud-nvrtc ended early, perhaps for want of memory", err);
        got += (size_t)more;
    }
    return GPUD_OK;
}

static gpud_status receive_cubin(int pipe, const struct compile_watch *watch, void **cubin,
                                 size_t *bytes, gpud_error *err)
{
    struct nvrtc_reply reply;
    gpud_status status = receive(pipe, &reply, sizeof reply, watch, err);
    if (status != GPUD_OK)
        return status;
    char *data = reply.bytes < GIB ? calloc(reply.bytes + 1, 1) : NULL;
    status = data ? receive(pipe, data, reply.bytes, watch, err) : error_no_memory(err);
    if (status == GPUD_OK && reply.has_failed)
        status = fail(data, err);
    if (status != GPUD_OK) {
        free(data);
        return status;
    }
    *cubin = data;
    *bytes = reply.bytes;
    return GPUD_OK;
}

gpud_status nvrtc_process_run(const char *source, const char *const *options, size_t option_count,
                              const struct compile_watch *watch, void **cubin, size_t *bytes,
                              gpud_error *err)
{
    int request = memfd_create("gpud-nvrtc", MFD_CLOEXEC), ends[2];
    if (request < 0 || !write_request(request, source, options, option_count) ||
        pipe2(ends, O_CLOEXEC) != 0) {
        gpud_status status = fail(strerror(errno), err);
        if (request >= 0)
            close(request);
        return status;
    }
    pid_t child = 0;
    gpud_status status = spawn(request, ends[1], &child, err);
    close(request);
    close(ends[1]);
    if (status == GPUD_OK) {
        status = receive_cubin(ends[0], watch, cubin, bytes, err);
        if (status != GPUD_OK)
            kill(child, SIGKILL);
        while (waitpid(child, NULL, 0) < 0 && errno == EINTR)
            continue;
    }
    close(ends[0]);
    return status;
}
