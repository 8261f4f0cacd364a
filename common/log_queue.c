#include "common/log_queue.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/thread.h"

#define QUEUE_BYTES (256 * KIB)
#define FLUSH_NS NS_PER_S

static atomic_bool is_started;
static _Atomic uint64_t dropped_lines;

/* A ring of whole lines. The first stays in it while it is being written. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t has_lines, is_empty;
    size_t first, bytes;
    char chars[QUEUE_BYTES];
} queue;

static void write_line(const char *line, size_t bytes)
{
    while (bytes > 0) {
        ssize_t written = write(STDERR_FILENO, line, bytes);
        if (written >= 0) {
            line += written;
            bytes -= (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){STDERR_FILENO, POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            dropped_lines++;
            return;
        }
    }
}

static size_t wait_for_line(char line[MAX_LOG_LINE_BYTES])
{
    size_t bytes = 0;
    pthread_mutex_lock(&queue.lock);
    while (queue.bytes == 0)
        pthread_cond_wait(&queue.has_lines, &queue.lock);
    do
        line[bytes] = queue.chars[(queue.first + bytes) % QUEUE_BYTES];
    while (line[bytes++] != '\n');
    pthread_mutex_unlock(&queue.lock);
    return bytes;
}

/* Returns whether the queue is then empty. */
static bool remove_line(size_t bytes)
{
    pthread_mutex_lock(&queue.lock);
    queue.first = (queue.first + bytes) % QUEUE_BYTES;
    queue.bytes -= bytes;
    bool is_empty = queue.bytes == 0;
    if (is_empty)
        pthread_cond_broadcast(&queue.is_empty);
    pthread_mutex_unlock(&queue.lock);
    return is_empty;
}

static void *write_lines(void *unused)
{
    char line[MAX_LOG_LINE_BYTES];
    for (uint64_t reported = 0;;) {
        size_t bytes = wait_for_line(line);
        write_line(line, bytes);
        if (!remove_line(bytes) || dropped_lines == reported)
            continue;
        uint64_t dropped = dropped_lines;
        snprintf(line, sizeof line,
                 "gpud: warning: %" PRIu64 " log lines were dropped, as they were not being read\n",
                 dropped - reported);
        reported = dropped;
        write_line(line, strlen(line));
    }
    return unused;
}

gpud_status log_queue_start(gpud_error *err)
{
    struct stat info;
    if (fstat(STDERR_FILENO, &info) != 0 || S_ISREG(info.st_mode))
        return GPUD_OK;
    pthread_mutex_init(&queue.lock, NULL);
    condition_init(&queue.has_lines);
    condition_init(&queue.is_empty);
    pthread_t thread;
    gpud_status status = thread_start(&thread, "gpud-log", write_lines, NULL, err);
    if (status == GPUD_OK)
        pthread_detach(thread);
    is_started = status == GPUD_OK;
    return status;
}

void log_queue_put(const char *line)
{
    size_t bytes = strlen(line);
    if (!is_started) {
        write_line(line, bytes);
        return;
    }
    pthread_mutex_lock(&queue.lock);
    if (bytes > QUEUE_BYTES - queue.bytes) {
        dropped_lines++;
    } else {
        for (size_t i = 0; i < bytes; i++)
            queue.chars[(queue.first + queue.bytes++) % QUEUE_BYTES] = line[i];
        pthread_cond_signal(&queue.has_lines);
    }
    pthread_mutex_unlock(&queue.lock);
}

void log_queue_flush(void)
{
    if (!is_started)
        return;
    struct timespec until = clock_timespec(clock_now_ns() + FLUSH_NS);
    pthread_mutex_lock(&queue.lock);
    while (queue.bytes > 0 && pthread_cond_timedwait(&queue.is_empty, &queue.lock, &until) == 0)
        continue;
    pthread_mutex_unlock(&queue.lock);
}

uint64_t log_queue_dropped_lines(void)
{
    return dropped_lines;
}
