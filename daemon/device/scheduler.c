#include "device/scheduler.h"

#include <assert.h>
#include <stdlib.h>

/* One party's jobs in one queue. An empty flow is kept, to serve in any queue. */
struct flow {
    struct flow *next; /* Of the party's. */
    struct queue *queue;
    struct list in_queue;
    struct list jobs;
};

void scheduler_init(struct scheduler *s, int eager_batches)
{
    s->eager_batches = eager_batches;
    list_init(&s->queues);
}

void queue_init(struct queue *queue, int64_t max_units, bool alone)
{
    *queue = (struct queue){.max_units = max_units, .alone = alone};
    list_init(&queue->in_scheduler);
    list_init(&queue->flows);
}

void party_free(struct party *party)
{
    while (party->flows) {
        struct flow *flow = party->flows;
        assert(!flow->queue);
        party->flows = flow->next;
        free(flow);
    }
}

static struct flow *find_flow(struct party *party, struct queue *queue)
{
    struct flow *spare = NULL;
    for (struct flow *flow = party->flows; flow; flow = flow->next) {
        if (flow->queue == queue)
            return flow;
        if (!flow->queue)
            spare = flow;
    }
    if (!spare) {
        spare = malloc(sizeof *spare);
        if (!spare)
            return NULL;
        spare->next = party->flows;
        party->flows = spare;
    }
    spare->queue = queue;
    list_init(&spare->jobs);
    list_append(&queue->flows, &spare->in_queue);
    return spare;
}

/* What a job adds to its queue's waiting units. The cap keeps the sum from overflowing. */
static int64_t weight_of(const struct job *job)
{
    return min_i64(job->units, job->flow->queue->max_units);
}

bool scheduler_add(struct scheduler *s, struct queue *queue, struct party *party, struct job *job)
{
    assert(job->units > 0 && (queue->alone || job->units <= queue->max_units));
    job->taken_units = 0;
    job->running_pieces = 0;
    job->flow = find_flow(party, queue);
    if (!job->flow)
        return false;
    list_append(&job->flow->jobs, &job->in_flow);
    if (queue->waiting_units == 0)
        list_append(&s->queues, &queue->in_scheduler);
    queue->waiting_units += weight_of(job);
    return true;
}

void scheduler_withdraw(struct job *job)
{
    struct flow *flow = job->flow;
    if (!flow)
        return;
    struct queue *queue = flow->queue;
    queue->waiting_units -= weight_of(job);
    if (queue->waiting_units == 0)
        list_remove(&queue->in_scheduler);
    list_remove(&job->in_flow);
    job->flow = NULL;
    if (list_is_empty(&flow->jobs)) {
        list_remove(&flow->in_queue);
        flow->queue = NULL;
    }
}

static bool is_due(const struct scheduler *s, const struct queue *queue)
{
    return queue->alone || queue->running_batches < s->eager_batches ||
           queue->waiting_units >= min_i64(queue->max_units, MAX_PIECES);
}

static void take_piece(struct batch *batch, struct flow *flow, struct job *job, int64_t count)
{
    batch->pieces[batch->piece_count++] = (struct piece){job, job->taken_units, count};
    batch->units += count;
    job->taken_units += count;
    job->running_pieces++;

    list_move_to_end(&batch->queue->flows, &flow->in_queue);
    if (job->taken_units == job->units)
        scheduler_withdraw(job);
    else
        list_move_to_end(&flow->jobs, &job->in_flow);
}

static void fill(struct batch *batch, struct queue *queue, uint64_t now_ns, struct list *expired)
{
    batch->queue = queue;
    batch->units = 0;
    batch->piece_count = 0;
    size_t max_pieces = queue->alone ? 1 : MAX_PIECES;
    while (queue->waiting_units > 0 && batch->piece_count < max_pieces) {
        struct flow *flow = CONTAINER_OF(queue->flows.next, struct flow, in_queue);
        struct job *job = CONTAINER_OF(flow->jobs.next, struct job, in_flow);
        int64_t count = min_i64(job->units - job->taken_units, queue->max_units);
        if (job->deadline_ns <= now_ns) {
            scheduler_withdraw(job);
            list_append(expired, &job->in_flow);
        } else if (batch->units + count <= queue->max_units) {
            take_piece(batch, flow, job, count);
        } else {
            break;
        }
    }
}

bool scheduler_take(struct scheduler *s, uint64_t now_ns, struct batch *out, struct list *expired)
{
    LIST_EACH (link, &s->queues) {
        struct queue *queue = CONTAINER_OF(link, struct queue, in_scheduler);
        if (!is_due(s, queue))
            continue;
        fill(out, queue, now_ns, expired);
        if (out->piece_count == 0)
            continue;
        queue->running_batches++;
        if (queue->waiting_units > 0)
            list_move_to_end(&s->queues, link);
        return true;
    }
    return false;
}

void scheduler_done(const struct batch *batch)
{
    batch->queue->running_batches--;
    for (size_t i = 0; i < batch->piece_count; i++)
        batch->pieces[i].job->running_pieces--;
}
