#include "device/scheduling/scheduler.h"

#include <assert.h>
#include <stdlib.h>

#define USAGE_PERIOD_BITS 26 /* 67 ms. */
#define WAITING_DISCOUNT 4   /* Waiting for this many ns offsets 1 ns of usage. */

#define FULL_ENOUGH_PERCENT 85 /* Of a power of two. */

/* One client's jobs in one queue. An empty flow is kept, and reused for any queue. */
struct flow {
    struct flow *next; /* Of the client's. */
    struct queue *queue;
    struct list in_queue;
    struct list jobs;
    int64_t turn_units; /* Taken in its present turn. */
};

void scheduler_init(struct scheduler *s, int eager_batches, int streams)
{
    *s = (struct scheduler){eager_batches, streams};
    for (int level = 0; level < PRIORITY_COUNT; level++)
        list_init(&s->levels[level].queues);
}

void plan_queues_init(struct plan_queues *queues, int64_t max_units, struct usage *model)
{
    for (int level = 0; level < PRIORITY_COUNT; level++) {
        for (int alone = 0; alone < 2; alone++) {
            struct queue *queue = alone ? &queues->alone[level] : &queues->joined[level];
            *queue = (struct queue){.model = model, max_units, level, alone};
            list_init(&queue->in_scheduler);
            list_init(&queue->flows);
        }
    }
}

void plan_queues_delay(struct plan_queues *queues, uint64_t delay_ns)
{
    for (int level = 0; level < PRIORITY_COUNT; level++)
        queues->joined[level].delay_ns = delay_ns;
}

void plan_queues_group(struct plan_queues *queues, struct queue_group *group)
{
    for (int level = 0; level < PRIORITY_COUNT; level++)
        queues->joined[level].group = group;
}

static uint64_t usage_now(const struct usage *usage, uint64_t now_ns)
{
    uint64_t periods = (now_ns >> USAGE_PERIOD_BITS) - usage->period;
    return periods < 64 ? usage->recent_ns >> periods : 0;
}

static void usage_add(struct usage *usage, uint64_t used_ns, uint64_t now_ns)
{
    *usage = (struct usage){usage_now(usage, now_ns) + used_ns, now_ns >> USAGE_PERIOD_BITS};
}

void scheduler_client_free(struct scheduler_client *client)
{
    while (client->flows) {
        struct flow *flow = client->flows;
        assert(!flow->queue);
        client->flows = flow->next;
        free(flow);
    }
}

static struct flow *find_flow(struct scheduler_client *client, struct queue *queue)
{
    struct flow *spare = NULL;
    for (struct flow *flow = client->flows; flow; flow = flow->next) {
        if (flow->queue == queue)
            return flow;
        if (!flow->queue)
            spare = flow;
    }
    if (!spare) {
        spare = malloc(sizeof *spare);
        if (!spare)
            return NULL;
        spare->next = client->flows;
        client->flows = spare;
    }
    spare->queue = queue;
    spare->turn_units = 0;
    list_init(&spare->jobs);
    list_append(&queue->flows, &spare->in_queue);
    return spare;
}

/* What a job adds to its queue's waiting units. The cap keeps the sum from overflowing. */
static int64_t weight_of(const struct job *job)
{
    return min_i64(job->units, job->flow->queue->max_units);
}

bool scheduler_add(struct scheduler *s, struct queue *queue, struct scheduler_client *client,
                   struct job *job, uint64_t now_ns)
{
    assert(job->units > 0 && (queue->alone || job->units <= queue->max_units));
    job->taken_units = 0;
    job->running_pieces = 0;
    job->client = client;
    job->flow = find_flow(client, queue);
    if (!job->flow)
        return false;
    list_append(&job->flow->jobs, &job->in_flow);
    if (queue->waiting_units == 0) {
        list_append(&s->levels[queue->level].queues, &queue->in_scheduler);
        queue->since_ns = now_ns;
        queue->turn_units = 0;
    }
    queue->waiting_units += weight_of(job);
    queue->turn_units = max_i64(queue->turn_units, weight_of(job));
    return true;
}

bool scheduler_extend(struct scheduler *s, struct queue *queue, struct scheduler_client *client,
                      struct job *job, int64_t units, uint64_t now_ns)
{
    assert(queue->alone && units > job->units);
    const struct job before = *job;
    scheduler_withdraw(job);
    job->units = units;
    bool added = scheduler_add(s, queue, client, job, now_ns);
    job->taken_units = before.taken_units;
    job->running_pieces = before.running_pieces;
    return added;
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

static bool is_ample(const struct queue *queue, int64_t units)
{
    return queue->ample_units > 0 && units >= queue->ample_units;
}

static bool is_due(const struct scheduler *s, const struct queue *queue, uint64_t now_ns)
{
    /* A large job would fill every stream, and small ones would each wait for a part to end. */
    if (queue->alone)
        return now_ns >= s->clear_until_ns || s->running_alone < max_i64(s->streams - 1, 1);
    bool is_delayed = queue->delay_ns > 0 && now_ns < queue->since_ns + queue->delay_ns;
    const int eager_batches = s->eager_batches + is_ample(queue, queue->waiting_units);
    return (queue->running_batches < eager_batches && !is_delayed) ||
           queue->waiting_units >= min_i64(queue->max_units, MAX_PIECES);
}

static bool may_mix(const struct queue *queue)
{
    return queue->group && queue->group->max_units > 0 &&
           queue->waiting_units <= queue->group->small_units;
}

/* The small queues of a group count as one, so that their jobs gather. */
static bool waits_for_group(const struct scheduler *s, const struct queue *queue)
{
    return may_mix(queue) && queue->group->running_batches[queue->level] >= s->eager_batches;
}

uint64_t scheduler_next_due_ns(const struct scheduler *s)
{
    uint64_t due_ns = UINT64_MAX;
    for (int level = 0; level < PRIORITY_COUNT; level++) {
        LIST_EACH (link, &s->levels[level].queues) {
            const struct queue *queue = CONTAINER_OF(link, struct queue, in_scheduler);
            if (queue->delay_ns > 0)
                due_ns = min_size(due_ns, queue->since_ns + queue->delay_ns);
        }
    }
    return due_ns;
}

static struct flow *next_flow(const struct queue *queue)
{
    return CONTAINER_OF(queue->flows.next, struct flow, in_queue);
}

static struct job *next_job(const struct flow *flow)
{
    return CONTAINER_OF(flow->jobs.next, struct job, in_flow);
}

/* The lowest goes first. Usage is bounded and waiting is not, so every queue gets its turn. */
static uint64_t rank_of(const struct queue *queue, uint64_t now_ns)
{
    const struct scheduler_client *client = next_job(next_flow(queue))->client;
    return queue->since_ns / WAITING_DISCOUNT + usage_now(queue->model, now_ns) +
           usage_now(&client->usage, now_ns);
}

static struct queue *first_of_level(struct scheduler *s, int level, uint64_t now_ns)
{
    struct queue *first = NULL;
    uint64_t first_rank = 0;
    LIST_EACH (link, &s->levels[level].queues) {
        struct queue *queue = CONTAINER_OF(link, struct queue, in_scheduler);
        if (waits_for_group(s, queue) || !is_due(s, queue, now_ns))
            continue;
        const uint64_t rank = rank_of(queue, now_ns);
        if (!first || rank < first_rank) {
            first = queue;
            first_rank = rank;
        }
    }
    return first;
}

/* NULL if none is due. */
static struct queue *choose_queue(struct scheduler *s, uint64_t now_ns)
{
    struct queue *chosen = NULL;
    for (int level = 0; level < PRIORITY_COUNT; level++) {
        struct queue *first = first_of_level(s, level, now_ns);
        if (first && (!chosen || s->levels[level].times_passed++ >= MAX_TIMES_PASSED))
            chosen = first;
    }
    if (chosen)
        s->levels[chosen->level].times_passed = 0;
    return chosen;
}

static void take_piece(struct batch *batch, struct flow *flow, struct job *job, int64_t count)
{
    batch->pieces[batch->piece_count++] = (struct piece){job, job->taken_units, count};
    batch->units += count;
    job->taken_units += count;
    job->running_pieces++;

    struct queue *queue = flow->queue;
    flow->turn_units += count;
    if (queue->alone || flow->turn_units >= queue->turn_units) {
        flow->turn_units = max_i64(flow->turn_units - queue->turn_units, 0);
        list_move_to_end(&queue->flows, &flow->in_queue);
    }
    if (job->taken_units == job->units)
        scheduler_withdraw(job);
    else
        list_move_to_end(&flow->jobs, &job->in_flow);
}

/* A GPU's batch takes about as long as that of the next power of two. So a batch stops at the power
 * below, if that is ample, and leaves the rest to the next one, unless they would wait out another
 * delay. */
static int64_t units_to_take(const struct queue *queue)
{
    const int64_t waiting = queue->waiting_units;
    const int64_t below = INT64_C(1) << (63 - __builtin_clzll((uint64_t)waiting));
    const int64_t above = min_i64(2 * below, queue->max_units);
    const bool is_sparse = 100 * waiting < FULL_ENOUGH_PERCENT * above;
    return is_sparse && is_ample(queue, below) && queue->delay_ns == 0 ? below : queue->max_units;
}

/* Adds a share, unless all of the queue's jobs are late. */
static void fill(struct batch *batch, struct queue *queue, uint64_t now_ns, struct list *expired)
{
    const size_t first_piece = batch->piece_count;
    const int64_t first_unit = batch->units;
    const int64_t end_unit = min_i64(first_unit + units_to_take(queue), queue->max_units);
    size_t max_pieces = queue->alone ? 1 : MAX_PIECES;
    while (queue->waiting_units > 0 && batch->piece_count < max_pieces) {
        struct flow *flow = next_flow(queue);
        struct job *job = next_job(flow);
        int64_t count = min_i64(job->units - job->taken_units, queue->max_units);
        if (job->deadline_ns <= now_ns) {
            scheduler_withdraw(job);
            list_append(expired, &job->in_flow);
        } else if (batch->units == 0 || batch->units + count <= end_unit) {
            take_piece(batch, flow, job, count);
        } else {
            break;
        }
    }
    if (batch->piece_count > first_piece)
        batch->shares[batch->share_count++] =
            (struct share){queue, batch->pieces + first_piece, batch->piece_count - first_piece,
                           batch->units - first_unit};
}

/* Adds the small queues of the first one's group, longest waiting first. Returns whether
 * all fit. */
static bool mix(struct scheduler *s, struct batch *batch, uint64_t now_ns, struct list *expired)
{
    const struct queue *first = batch->shares[0].queue;
    LIST_EACH (link, &s->levels[first->level].queues) {
        struct queue *queue = CONTAINER_OF(link, struct queue, in_scheduler);
        if (queue->group != first->group || !may_mix(queue) || !is_due(s, queue, now_ns))
            continue;
        if (batch->units + queue->waiting_units > first->group->max_units)
            return false;
        fill(batch, queue, now_ns, expired);
    }
    return true;
}

bool scheduler_take(struct scheduler *s, uint64_t now_ns, struct batch *out, struct list *expired)
{
    for (struct queue *queue; (queue = choose_queue(s, now_ns));) {
        const bool mixes = may_mix(queue);
        out->taken_ns = now_ns;
        out->units = 0;
        out->piece_count = out->share_count = 0;
        fill(out, queue, now_ns, expired);
        if (out->piece_count == 0)
            continue;
        out->counts_in_group = mixes && mix(s, out, now_ns, expired);
        if (out->counts_in_group)
            queue->group->running_batches[queue->level]++;
        queue->running_batches++;
        queue->since_ns = now_ns;
        if (queue->alone)
            s->running_alone++;
        else
            s->clear_until_ns = now_ns + CLEAR_STREAM_NS;
        if (queue->waiting_units > 0)
            list_move_to_end(&s->levels[queue->level].queues, &queue->in_scheduler);
        return true;
    }
    return false;
}

void scheduler_done(struct scheduler *s, const struct batch *batch, uint64_t now_ns)
{
    struct queue *queue = batch->shares[0].queue;
    queue->running_batches--;
    if (batch->counts_in_group)
        queue->group->running_batches[queue->level]--;
    s->running_alone -= queue->alone;
    const double unit_ns = (double)(now_ns - batch->taken_ns) / (double)batch->units;
    for (const struct share *share = batch->shares; share < batch->shares + batch->share_count;
         share++)
        usage_add(share->queue->model, (uint64_t)(unit_ns * (double)share->units), now_ns);
    for (size_t i = 0; i < batch->piece_count; i++) {
        const struct piece *piece = &batch->pieces[i];
        piece->job->running_pieces--;
        usage_add(&piece->job->client->usage, (uint64_t)(unit_ns * (double)piece->count), now_ns);
    }
}
