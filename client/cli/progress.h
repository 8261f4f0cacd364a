/* progress.h: a line on a terminal's standard error that shows how long the work has taken.
 *
 * Thread: the one that begins it. Work that ends within a moment shows nothing.
 */
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "common/text.h"

struct progress {
    _Atomic double share_done; /* From 0 to 1. The caller may set it; at 0 it is not shown. */
    struct label title;
    pthread_t thread;
    sem_t ended;
    bool runs;
};

void progress_begin(struct progress *progress, const char *format, ...) PRINTF_LIKE(2, 3);

/* Erases the line. Print nothing before this. */
void progress_end(struct progress *progress);
