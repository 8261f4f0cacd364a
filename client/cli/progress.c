#include "cli/progress.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/thread.h"

#define PERIOD_NS (250 * NS_PER_MS)
#define ERASE_LINE "\r\033[K"

static void *show(void *argument)
{
    struct progress *progress = argument;
    uint64_t start_ns = clock_now_ns();
    for (;;) {
        struct timespec until = clock_timespec(clock_now_ns() + PERIOD_NS);
        if (sem_clockwait(&progress->ended, CLOCK_MONOTONIC, &until) == 0)
            return NULL;
        double share = progress->share_done;
        char percent[16] = "";
        if (share > 0)
            snprintf(percent, sizeof percent, "%.0f%%, ", 100 * share);
        fprintf(stderr, ERASE_LINE "%.60s: %s%.1f s", progress->title.chars, percent,
                (double)(clock_now_ns() - start_ns) / NS_PER_S);
    }
}

void progress_begin(struct progress *progress, const char *format, ...)
{
    *progress = (struct progress){0};
    va_list args;
    va_start(args, format);
    vsnprintf(progress->title.chars, sizeof progress->title.chars, format, args);
    va_end(args);
    text_mend_for_terminal(progress->title.chars);
    sem_init(&progress->ended, 0, 0);
    progress->runs = isatty(STDERR_FILENO) &&
                     thread_start(&progress->thread, "progress", show, progress, NULL) == GPUD_OK;
}

void progress_end(struct progress *progress)
{
    if (progress->runs) {
        sem_post(&progress->ended);
        pthread_join(progress->thread, NULL);
        fputs(ERASE_LINE, stderr);
    }
    sem_destroy(&progress->ended);
}
