/* own_daemon.h: the real gpud, in a temporary folder, with one model.
 *
 * "net" takes float32 a and b of shape [n, 4], and gives sum = a + b and negated = -a.
 */
#pragma once

#include <sys/types.h>

struct own_daemon {
    char folder[32], socket[64];
    char tcp[32];
    pid_t pid;
    int log; /* Its standard error. */
};

/* Returns once it is ready. A zeroed struct gets a folder; after that, it starts again there. */
void own_daemon_start(struct own_daemon *d);

/* Returns once it has stopped running, for SIGCONT to undo. */
void own_daemon_freeze(const struct own_daemon *d);

/* Sends the signal and waits. After SIGTERM it must exit with 0. A frozen daemon is resumed
 * first, unless the signal is SIGKILL. */
void own_daemon_end(struct own_daemon *d, int signal);

void own_daemon_remove(struct own_daemon *d);
