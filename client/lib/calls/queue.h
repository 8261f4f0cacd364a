/* queue.h: calls that run while their caller does something else.
 *
 * The link's reader moves a call from `running` to `ended`, and whoever collects it copies its
 * outputs. A call that needs another daemon goes to `stranded`, from which the queue's retrier, a
 * thread that starts when first needed, sends it again.
 *
 * Thread: any.
 */
#pragma once

#include "lib/calls/call.h"

struct gpud_queue {
    gpud_client *client;
    unsigned forks; /* The client's, when it was opened. */
    struct list in_client;
    int descriptor; /* An eventfd whose count is 1 while `ended` has a call. */

    pthread_mutex_t lock; /* Taken after a link's. */
    pthread_cond_t call_ended, call_stranded;
    struct list running, stranded, ended, spare;
    pthread_t retrier;
    bool has_retrier;
    atomic_bool closing; /* Set with the lock. */
};

struct queued_call {
    struct list in_queue;
    gpud_queue *queue;
    void *tag;
    atomic_bool cancelled;
    gpud_error failure; /* Unless its status is GPUD_OK, the call has ended with no answer. */
    struct client_call call;
    size_t input_capacity;
    gpud_tensor inputs[]; /* A copy, since the caller need not keep the array. */
};

static inline struct queued_call *call_at(struct list *item)
{
    return item ? CONTAINER_OF(item, struct queued_call, in_queue) : NULL;
}

/* Sends the call on a link. On success, and if it is stranded instead, another thread may already
 * have collected it. */
gpud_status queue_try(struct queued_call *queued, struct link *link, gpud_error *err);

/* With the queue's lock: hands the call to gpud_collect(). */
void queue_end(struct queued_call *queued);

/* queue_retry.c */

/* Hands the call to the retrier. */
void queue_strand(struct queued_call *queued);

/* Afterwards, no call is stranded. */
void queue_stop_retrying(gpud_queue *queue);
