/* log_queue.h: keeps a standard error that nobody reads from stopping the daemon.
 *
 * Thread: any. Once it has started, lines wait in a bounded queue for a thread that writes them,
 * and one that finds the queue full is dropped and counted.
 */
#pragma once

#include "common/error.h"

#define MAX_LOG_LINE_BYTES 2560

/* Does nothing if standard error is a regular file, which has no reader to wait for. */
gpud_status log_queue_start(gpud_error *err);

/* `line` ends with a newline. The daemon exports this function, so that the CUDA module's calls
 * reach the daemon's queue and not the module's own copy. */
__attribute__((visibility("default"))) void log_queue_put(const char *line);

/* Waits up to a second for the queue to empty. Call it before the process ends or is replaced. */
void log_queue_flush(void);

uint64_t log_queue_dropped_lines(void);
