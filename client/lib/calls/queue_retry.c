/* The retrier: sends a queue's stranded calls to the next daemon, so that neither gpud_submit() nor
 * gpud_collect() waits for one. */
#include "common/clock.h"
#include "lib/calls/queue.h"

/* While it waits for a daemon, it looks at deadlines and cancellations this often. */
#define LOOK_NS (20 * NS_PER_MS)

static const gpud_error cancelled = {GPUD_CANCELLED, "the call was cancelled"};

/* With the queue's lock. */
static void fail(struct queued_call *queued, const gpud_error *why)
{
    queued->failure = *why;
    queue_end(queued);
}

/* Both run with the queue's lock, and let go of it meanwhile. Only the retrier takes calls off the
 * list, so its first stays the first. */

static void send_first(gpud_queue *queue)
{
    struct queued_call *queued = call_at(queue->stranded.next);
    pthread_mutex_unlock(&queue->lock);
    gpud_error err;
    call_release(&queued->call);
    struct link *link = call_find_link(&queued->call);
    gpud_status status = link ? queue_try(queued, link, &err) : GPUD_OK;
    pthread_mutex_lock(&queue->lock);
    if (status != GPUD_OK)
        fail(queued, &err);
    else if (!link)
        list_move_to_end(&queue->stranded, &queued->in_queue);
}

static void await_daemon(gpud_queue *queue)
{
    pthread_mutex_unlock(&queue->lock);
    struct link *link;
    gpud_error err;
    gpud_status status = client_link(queue->client, clock_now_ns() + LOOK_NS, &link, &err);
    pthread_mutex_lock(&queue->lock);
    uint64_t now_ns = clock_now_ns();
    LIST_EACH (item, &queue->stranded) {
        struct queued_call *queued = call_at(item);
        if (queued->cancelled)
            fail(queued, &cancelled);
        else if (status != GPUD_OK &&
                 (!routes_may_mend(status) || queued->call.pending.deadline_ns <= now_ns))
            fail(queued, &err);
    }
}

static int queue_is_closing(void *queue)
{
    return ((gpud_queue *)queue)->closing;
}

static void *run_retrier(void *argument)
{
    gpud_queue *queue = argument;
    interrupt_replace_for_thread((struct interrupt){queue_is_closing, queue});
    pthread_mutex_lock(&queue->lock);
    while (!queue->closing) {
        size_t count = 0;
        LIST_EACH (item, &queue->stranded)
            count++;
        if (count == 0)
            pthread_cond_wait(&queue->call_stranded, &queue->lock);
        while (count-- > 0 && !queue->closing)
            send_first(queue);
        if (!list_is_empty(&queue->stranded) && !queue->closing)
            await_daemon(queue);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

void queue_strand(struct queued_call *queued)
{
    gpud_queue *queue = queued->queue;
    gpud_error err = cancelled;
    pthread_mutex_lock(&queue->lock);
    if (!queue->has_retrier && !queue->closing)
        queue->has_retrier =
            thread_start(&queue->retrier, "gpud-retrier", run_retrier, queue, &err) == GPUD_OK;
    if (queue->has_retrier && !queue->closing)
        list_move_to_end(&queue->stranded, &queued->in_queue);
    else
        fail(queued, &err);
    pthread_cond_signal(&queue->call_stranded);
    pthread_mutex_unlock(&queue->lock);
}

void queue_stop_retrying(gpud_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->closing = true;
    bool has_retrier = queue->has_retrier;
    pthread_cond_signal(&queue->call_stranded);
    pthread_mutex_unlock(&queue->lock);
    if (has_retrier)
        pthread_join(queue->retrier, NULL);
    pthread_mutex_lock(&queue->lock);
    LIST_EACH (item, &queue->stranded)
        fail(call_at(item), &cancelled);
    pthread_mutex_unlock(&queue->lock);
}
