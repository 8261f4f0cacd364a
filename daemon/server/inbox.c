#include "server/inbox.h"

static void on_mail(uv_async_t *async)
{
    mailbox_run(&CONTAINER_OF(async, struct inbox, async)->mailbox);
}

gpud_status inbox_open(struct inbox *inbox, uv_loop_t *loop, gpud_error *err)
{
    int code = uv_async_init(loop, &inbox->async, on_mail);
    if (code != 0)
        return error_set(err, GPUD_INTERNAL, "cannot start the event loop: %s", uv_strerror(code));
    return GPUD_OK;
}

void inbox_post(struct inbox *inbox, struct task *task)
{
    mailbox_post(&inbox->mailbox, task);
    uv_async_send(&inbox->async);
}

static void deliver(struct task *task)
{
    struct relay *relay = CONTAINER_OF(task, struct relay, task);
    relay->handler(relay->argument);
}

static void forward(struct task *task)
{
    task->run = deliver;
    inbox_post(CONTAINER_OF(task, struct relay, task)->inbox, task);
}

struct task *relay_init(struct relay *relay, struct inbox *inbox, void (*handler)(void *argument),
                        void *argument)
{
    *relay = (struct relay){{.run = forward}, inbox, handler, argument};
    return &relay->task;
}
