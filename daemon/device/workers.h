/* workers.h: threads for tasks that may block. Tasks start in the order of their posting.
 *
 * A task goes to the thread that worked last. malloc() keeps freed memory for each thread, so tasks
 * that took turns among the threads would leave each of them holding as much as one task needs.
 *
 * Thread: any may post.
 */
#pragma once

#include "common/error.h"
#include "device/task.h"

struct workers;

gpud_status workers_start(const char *name, int count, struct workers **out, gpud_error *err);

/* Has a thread poll for this long after each task, before it sleeps. */
void workers_spin(struct workers *workers, uint64_t spin_ns);

void workers_post(struct workers *workers, struct task *task);

/* Runs the tasks that are left, ends the threads and frees them. Accepts NULL. */
void workers_stop(struct workers *workers);
