#include "lib/calls/queue.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/clock.h"

static bool is_inherited(const gpud_queue *queue)
{
    return queue->forks != queue->client->forks;
}

static gpud_status refuse_inherited(gpud_error *err)
{
    return error_set(err, GPUD_INVALID, "this queue is the parent process's; open another");
}

gpud_status gpud_queue_open(gpud_client *client, gpud_queue **queue, gpud_error *err)
{
    if (queue)
        *queue = NULL;
    if (!client || !queue)
        return missing(err, "client or queue");
    gpud_queue *made = malloc(sizeof *made);
    if (!made)
        return error_no_memory(err);
    *made = (gpud_queue){client, client->forks, .lock = PTHREAD_MUTEX_INITIALIZER,
                         .descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    if (made->descriptor < 0) {
        error_format(err, GPUD_NO_MEMORY, "cannot open a descriptor: %s", strerror(errno));
        free(made);
        return GPUD_NO_MEMORY;
    }
    condition_init(&made->call_ended);
    condition_init(&made->call_stranded);
    list_init(&made->stranded);
    list_init(&made->running);
    list_init(&made->ended);
    list_init(&made->spare);
    client_adopt(client, &client->queues, &made->in_client);
    *queue = made;
    return GPUD_OK;
}

static struct queued_call *first_running(gpud_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    struct list *item = list_is_empty(&queue->running) ? NULL : queue->running.next;
    pthread_mutex_unlock(&queue->lock);
    return call_at(item);
}

static void on_ended(struct pending *pending);

static bool is_cancelled(struct pending *pending, const void *queue)
{
    if (pending->ended != on_ended)
        return false;
    const struct queued_call *queued = CONTAINER_OF(pending, struct queued_call, call.pending);
    return queued->queue == queue && queued->cancelled;
}

/* Those with the tag, or all for NULL. Returns false if there are none. */
static bool cancel_calls(gpud_queue *queue, const void *tag)
{
    struct list *lists[] = {&queue->running, &queue->stranded, &queue->ended};
    bool any = false;
    pthread_mutex_lock(&queue->lock);
    for (size_t i = 0; i < ARRAY_LEN(lists); i++) {
        LIST_EACH (item, lists[i]) {
            if (!tag || call_at(item)->tag == tag)
                call_at(item)->cancelled = any = true;
        }
    }
    pthread_mutex_unlock(&queue->lock);
    for (size_t i = 0; any && i < queue->client->route_count; i++) {
        struct link *link = queue->client->routes[i].link;
        if (link)
            link_withdraw(link, is_cancelled, queue);
    }
    return any;
}

gpud_status gpud_cancel(gpud_queue *queue, void *tag, gpud_error *err)
{
    if (!queue || !tag)
        return missing(err, "queue or tag");
    if (is_inherited(queue))
        return refuse_inherited(err);
    if (!cancel_calls(queue, tag))
        return error_set(err, GPUD_NOT_FOUND, "no call in this queue has the tag %p", tag);
    return GPUD_OK;
}

static void give_up_calls(gpud_queue *queue)
{
    cancel_calls(queue, NULL);
    queue_stop_retrying(queue);
    struct queued_call *queued;
    while ((queued = first_running(queue)))
        link_cancel(queued->call.link, &queued->call.pending);
    while ((queued = call_at(list_pop(&queue->ended)))) {
        call_end(&queued->call);
        free(queued);
    }
    while ((queued = call_at(list_pop(&queue->spare))))
        free(queued);
    pthread_cond_destroy(&queue->call_ended);
    pthread_cond_destroy(&queue->call_stranded);
    pthread_mutex_destroy(&queue->lock);
}

void gpud_queue_close(gpud_queue *queue)
{
    if (!queue)
        return;
    client_forget(queue->client, &queue->in_client);
    if (!is_inherited(queue))
        give_up_calls(queue);
    close(queue->descriptor);
    free(queue);
}

void queue_close_item(struct list *in_client)
{
    gpud_queue_close(CONTAINER_OF(in_client, gpud_queue, in_client));
}

int gpud_queue_fd(const gpud_queue *queue)
{
    return queue ? queue->descriptor : -1;
}

void queue_end(struct queued_call *queued)
{
    gpud_queue *queue = queued->queue;
    if (list_is_empty(&queue->ended))
        eventfd_write(queue->descriptor, 1);
    list_move_to_end(&queue->ended, &queued->in_queue);
    pthread_cond_signal(&queue->call_ended);
}

static gpud_status status_of(const struct pending *pending)
{
    if (pending->outcome != GPUD_OK)
        return pending->outcome;
    return pending->client_slot ? pending->client_slot->shared->status : pending->reply->status;
}

static void on_ended(struct pending *pending)
{
    struct queued_call *queued = CONTAINER_OF(pending, struct queued_call, call.pending);
    gpud_queue *queue = queued->queue;
    if (call_is_retried(&queued->call, status_of(pending))) {
        queue_strand(queued);
        return;
    }
    pthread_mutex_lock(&queue->lock);
    queue_end(queued);
    pthread_mutex_unlock(&queue->lock);
}

static void move_call(struct queued_call *queued, struct list *to)
{
    pthread_mutex_lock(&queued->queue->lock);
    list_move_to_end(to, &queued->in_queue);
    pthread_mutex_unlock(&queued->queue->lock);
}

static struct queued_call *new_call(gpud_queue *queue, size_t input_count)
{
    pthread_mutex_lock(&queue->lock);
    struct queued_call *queued = call_at(list_pop(&queue->spare));
    pthread_mutex_unlock(&queue->lock);
    if (queued && queued->input_capacity >= input_count)
        return queued;
    free(queued);
    queued = malloc(sizeof *queued + input_count * sizeof *queued->inputs);
    if (!queued)
        return NULL;
    list_init(&queued->in_queue);
    queued->queue = queue;
    queued->input_capacity = input_count;
    return queued;
}

static void recycle(struct queued_call *queued)
{
    call_end(&queued->call);
    move_call(queued, &queued->queue->spare);
}

/* On success, another thread may already have collected it. */
static gpud_status start(struct queued_call *queued, gpud_error *err)
{
    struct client_call *call = &queued->call;
    if (queued->cancelled)
        return error_set(err, GPUD_CANCELLED, "the call was cancelled");
    call->pending.ended = on_ended;
    move_call(queued, &queued->queue->running);
    if (!call_takes_lane(call))
        return call_send(call, false, err);
    gpud_status status = call_fill_slot(call, err);
    if (status != GPUD_OK)
        return status;
    return link_watch(call->link, call->pending.client_slot, &call->pending, err);
}

/* If start() failed in a way that another try may cure, hands the call to the retrier and reports
 * success. */
static gpud_status strand_if_retried(struct queued_call *queued, gpud_status status)
{
    if (status == GPUD_OK || !call_is_retried(&queued->call, status))
        return status;
    queue_strand(queued);
    return GPUD_OK;
}

gpud_status queue_try(struct queued_call *queued, struct link *link, gpud_error *err)
{
    gpud_status status = call_begin_try(&queued->call, link, err);
    return strand_if_retried(queued, status == GPUD_OK ? start(queued, err) : status);
}

gpud_status gpud_submit(gpud_queue *queue, gpud_model *model, const gpud_tensor *inputs,
                        size_t input_count, gpud_tensor *outputs, size_t output_count,
                        const gpud_call_options *options, void *tag, gpud_error *err)
{
    if (!queue || !model || !tag)
        return missing(err, "queue, model or tag");
    if (is_inherited(queue))
        return refuse_inherited(err);
    if (model->client != queue->client)
        return error_set(err, GPUD_INVALID, "the queue and the model are of different clients");
    struct queued_call *queued = new_call(queue, model->input_count);
    if (!queued)
        return error_no_memory(err);
    queued->tag = tag;
    queued->cancelled = false;
    queued->failure.status = GPUD_OK;
    gpud_status status = call_prepare(&queued->call, model, inputs, input_count, outputs,
                                      output_count, options, err);
    if (status == GPUD_OK) {
        for (size_t i = 0; i < model->input_count; i++)
            queued->inputs[i] = queued->call.inputs[i];
        queued->call.inputs = queued->inputs;
        struct link *link = call_find_link(&queued->call);
        if (link)
            status = queue_try(queued, link, err);
        else
            queue_strand(queued);
    }
    if (status != GPUD_OK) {
        status = call_give_up(&queued->call, status, err);
        recycle(queued);
    }
    return status;
}

static struct queued_call *take_ended(gpud_queue *queue, uint64_t deadline_ns)
{
    struct timespec deadline = clock_timespec(deadline_ns);
    pthread_mutex_lock(&queue->lock);
    while (list_is_empty(&queue->ended) && clock_left_ns(deadline_ns) > 0)
        pthread_cond_timedwait(&queue->call_ended, &queue->lock, &deadline);
    struct queued_call *queued = call_at(list_pop(&queue->ended));
    eventfd_t count;
    if (queued && list_is_empty(&queue->ended))
        eventfd_read(queue->descriptor, &count);
    pthread_mutex_unlock(&queue->lock);
    return queued;
}

static struct queued_call *wait_for_call(gpud_queue *queue, uint64_t deadline_ns)
{
    struct interrupt interrupt = queue->client->interrupt;
    for (uint64_t ask_ns = interrupt_due_ns(interrupt);;) {
        struct queued_call *queued = take_ended(queue, min_size(deadline_ns, ask_ns));
        if (queued || clock_left_ns(deadline_ns) == 0 || interrupt_is_asked(interrupt, &ask_ns))
            return queued;
    }
}

/* Returns false if the call had to be started again, with more room. */
static bool finish(struct queued_call *queued, gpud_status *status, gpud_error *err)
{
    struct client_call *call = &queued->call;
    if (queued->failure.status != GPUD_OK) {
        *status = error_set(err, queued->failure.status, "%s", queued->failure.message);
    } else if (call->pending.outcome != GPUD_OK) {
        *status = link_failure(call->link, call->pending.outcome, err);
    } else if (!call->pending.client_slot) {
        *status = call_read_reply(call, err);
    } else if (!call_needs_room(call)) {
        *status = call_read_slot(call, err);
    } else {
        *status = strand_if_retried(queued, start(queued, err));
        return *status != GPUD_OK;
    }
    return true;
}

gpud_status gpud_collect(gpud_queue *queue, uint64_t wait_us, void **tag, gpud_error *err)
{
    if (tag)
        *tag = NULL;
    if (!queue || !tag)
        return missing(err, "queue or tag");
    if (is_inherited(queue))
        return refuse_inherited(err);
    uint64_t deadline_ns = clock_after_us(clock_now_ns(), wait_us);
    for (struct queued_call *queued; (queued = wait_for_call(queue, deadline_ns));) {
        gpud_status status;
        if (finish(queued, &status, err)) {
            *tag = queued->tag;
            if (status != GPUD_OK)
                status = call_give_up(&queued->call, status, err);
            recycle(queued);
            return status;
        }
    }
    return GPUD_OK;
}
