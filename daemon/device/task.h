/* task.h: how threads pass work, and what it owns, to one another.
 *
 * A task lives inside the object that it is about, so posting one never fails.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

struct task {
    struct task *next;
    void (*run)(struct task *self); /* May free the task, or post it again. */
};

/* Any thread may post, and never waits; one thread runs. A zeroed struct is empty. */
struct mailbox {
    _Atomic(struct task *) newest;
};

static inline void mailbox_post(struct mailbox *box, struct task *task)
{
    struct task *newest = atomic_load_explicit(&box->newest, memory_order_relaxed);
    do
        task->next = newest;
    while (!atomic_compare_exchange_weak(&box->newest, &newest, task));
}

static inline bool mailbox_is_empty(const struct mailbox *box)
{
    return !atomic_load(&box->newest);
}

/* Runs what was posted, oldest first. Returns false if there was nothing. */
static inline bool mailbox_run(struct mailbox *box)
{
    if (mailbox_is_empty(box))
        return false;
    struct task *oldest = NULL;
    for (struct task *task = atomic_exchange(&box->newest, NULL), *next; task; task = next) {
        next = task->next;
        task->next = oldest;
        oldest = task;
    }
    for (struct task *task = oldest, *next; task; task = next) {
        next = task->next;
        task->run(task);
    }
    return true;
}
