#include "server/restart.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/log.h"
#include "common/log_queue.h"

/* Its words are the process's id, the count of restarts, the kind of device and the descriptor of
 * the version numbers; and then, for each listener, its role, its descriptor and whether it
 * unlinks. A later release may have to read it.
 */
#define VARIABLE "GPUD_RESTART"
#define MAX_VARIABLE_BYTES (64 + 32 * MAX_LISTENERS)

static const char *next_word(char **rest)
{
    const char *word = strsep(rest, " ");
    return word ? word : "";
}

static int next_number(char **rest)
{
    return (int)strtol(next_word(rest), NULL, 10);
}

gpud_status restart_init(struct restart *restart, char *const *argv, struct listeners *listeners,
                         gpud_error *err)
{
    *restart = (struct restart){.argv = argv, .versions = -1};
    /* The path and not the file, since an upgrade replaces the CUDA module too. */
    if (readlink("/proc/self/exe", restart->program, sizeof restart->program - 1) < 0)
        snprintf(restart->program, sizeof restart->program, "%s", argv[0]);

    char words[MAX_VARIABLE_BYTES], *rest = words;
    const char *left = getenv(VARIABLE);
    snprintf(words, sizeof words, "%s", left ? left : "");
    unsetenv(VARIABLE);
    if (next_number(&rest) != getpid())
        return GPUD_OK;
    restart->count = (unsigned)next_number(&rest);
    snprintf(restart->device_kind, sizeof restart->device_kind, "%s", next_word(&rest));
    restart->versions = next_number(&rest);
    gpud_status status = GPUD_OK;
    while (rest && status == GPUD_OK) {
        const char *role = next_word(&rest);
        int socket = next_number(&rest);
        fcntl(socket, F_SETFD, FD_CLOEXEC);
        status = listeners_adopt(listeners, role, socket, next_number(&rest), err);
    }
    return status;
}

/* A descriptor of the GPU's driver that stayed open would keep the old context's memory. */
static void close_all_on_exec(void)
{
    if (close_range(STDERR_FILENO + 1, UINT_MAX, CLOSE_RANGE_CLOEXEC) == 0)
        return;
    DIR *listing = opendir("/proc/self/fd");
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        int descriptor = (int)strtol(entry->d_name, NULL, 10);
        if (descriptor > STDERR_FILENO)
            fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    }
    if (listing)
        closedir(listing);
}

/* A copy, because other threads may be reading the environment. NULL if there is no memory. */
static char **environment_with(char *setting)
{
    size_t count = 0;
    while (environ[count])
        count++;
    char **copy = malloc((count + 2) * sizeof *copy);
    if (copy) {
        copy[0] = setting;
        memcpy(copy + 1, environ, (count + 1) * sizeof *copy);
    }
    return copy;
}

void restart_now(const struct restart *restart, const struct listeners *listeners,
                 const char *device_kind, int versions)
{
    struct text setting = {0};
    text_printf(&setting, VARIABLE "=%d %u %s %d", (int)getpid(), restart->count + 1, device_kind,
                versions);
    log_queue_flush();
    close_all_on_exec();
    if (versions >= 0)
        fcntl(versions, F_SETFD, 0);
    for (const struct listening *l = listeners->all; l < listeners->all + listeners->count; l++) {
        text_printf(&setting, " %s %d %d", l->role, l->socket, l->unlinks);
        fcntl(l->socket, F_SETFD, 0);
    }
    char **environment = setting.failed ? NULL : environment_with(setting.chars);
    if (environment)
        execve(restart->program, restart->argv, environment);
    log_error("cannot run %s again: %s", restart->program, strerror(errno));
    log_queue_flush();
    _exit(EXIT_FAILURE);
}
