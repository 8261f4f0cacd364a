/* inbox.h: how other threads hand work to the loop.
 *
 * Ownership: close the inbox only after the threads that post to it have ended.
 */
#pragma once

#include <uv.h>

#include "common/error.h"
#include "device/task.h"

struct inbox {
    uv_async_t async;
    struct mailbox mailbox;
};

gpud_status inbox_open(struct inbox *inbox, uv_loop_t *loop, gpud_error *err);

/* Thread: any. */
void inbox_post(struct inbox *inbox, struct task *task);

/* A task that any thread may run, and whose effect is to have the loop call `handler`. */
struct relay {
    struct task task;
    struct inbox *inbox;
    void (*handler)(void *argument);
    void *argument;
};

/* Returns the task, which is good for one run. */
struct task *relay_init(struct relay *relay, struct inbox *inbox, void (*handler)(void *argument),
                        void *argument);
