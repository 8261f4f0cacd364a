/* restart.h: replaces the process with a new run of its program, which keeps only the listeners.
 *
 * A poisoned CUDA context stays so for the life of a process image, and exec ends that life without
 * changing the process's id or closing the sockets that callers wait at.
 *
 * Thread: the main thread.
 */
#pragma once

#include <limits.h>

#include "server/listener.h"

struct restart {
    char program[PATH_MAX];
    char *const *argv;
    unsigned count;      /* How many restarts this process has behind it. */
    char device_kind[8]; /* What it ran on before the last of them; or empty. */
    int versions;        /* A descriptor that the last image passed on for its registry; or -1. */
};

/* Adopts the listeners that the last image left. Call it before any thread starts, because it
 * changes the environment. */
gpud_status restart_init(struct restart *restart, char *const *argv, struct listeners *listeners,
                         gpud_error *err);

/* Exits with a failure if the program cannot be run. */
_Noreturn void restart_now(const struct restart *restart, const struct listeners *listeners,
                           const char *device_kind, int versions);
