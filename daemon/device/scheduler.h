/* scheduler.h: decides which waiting jobs run together, and when.
 *
 * There is no timer: a free stream takes what waits in one queue. Queues take turns batch by batch,
 * and within a queue, parties take turns job by job.
 *
 * Thread: device thread only. Time arrives as an argument, so tests never sleep.
 * Ownership: the caller owns every struct here, and keeps it while it has jobs waiting or running.
 */
#pragma once

#include "base/list.h"

#define MAX_PIECES 1024

struct job {
    int64_t units;
    uint64_t deadline_ns;

    /* The scheduler's own. */
    struct list in_flow;
    struct flow *flow; /* NULL unless some units wait. */
    int64_t taken_units;
    int running_pieces;
};

/* Jobs that the same plan serves. */
struct queue {
    int64_t max_units;
    bool alone; /* Each batch holds one job, or a part of one. Otherwise jobs are never split. */

    /* The scheduler's own. */
    struct list in_scheduler;
    struct list flows;
    int64_t waiting_units;
    int running_batches;
};

/* A client. A zeroed struct has no jobs. */
struct party {
    struct flow *flows;
};

struct piece {
    struct job *job;
    int64_t first, count; /* Units. */
};

struct batch {
    struct queue *queue;
    int64_t units;
    size_t piece_count;
    struct piece pieces[MAX_PIECES];
};

struct scheduler {
    /* While this many of a queue's batches run, it starts only full ones. A launch has a fixed
     * cost, so callers of one row each would otherwise spread thinly over all the streams. */
    int eager_batches;
    struct list queues; /* Those with waiting jobs; the first has the next turn. */
};

void scheduler_init(struct scheduler *s, int eager_batches);
void queue_init(struct queue *queue, int64_t max_units, bool alone);
void party_free(struct party *party);

/* Set the job's units and deadline first. A party's first job in a queue may allocate, and returns
 * false if it cannot. */
bool scheduler_add(struct scheduler *s, struct queue *queue, struct party *party, struct job *job);

/* Drops the units of the job that still wait, if any do. */
void scheduler_withdraw(struct job *job);

/* Fills a batch for a free stream, or returns false while none is due. Either way, the jobs that it
 * finds past their deadlines are withdrawn, and put on `expired` by their `in_flow`. */
bool scheduler_take(struct scheduler *s, uint64_t now_ns, struct batch *out, struct list *expired);

void scheduler_done(const struct batch *batch);

/* Has every unit either run or been withdrawn? */
static inline bool job_is_over(const struct job *job)
{
    return !job->flow && job->running_pieces == 0;
}
