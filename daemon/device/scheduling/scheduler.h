/* scheduler.h: decides which waiting jobs run together, and when.
 *
 * Unless a model asks for a delay, a free stream takes what waits in one queue. That queue is of
 * the highest priority, unless a lower one has been passed over too often. Among equals, it is the
 * one whose model and next client have lately had the least of the device. Within a queue, clients
 * take turns. If that queue holds little and is in a group, the group's other small queues join the
 * batch, which is then *mixed*.
 *
 * Thread: device thread only. Time arrives as an argument, so tests never sleep.
 * Ownership: the caller owns every struct here, and keeps it while it has jobs waiting
 * or running. */
#pragma once

#include "common/choices.h"
#include "common/list.h"
#include "gpud/gpud.h"

#define MAX_PIECES 1024
#define MAX_MIXED_UNITS 128

/* So a priority that waits gets about one batch in 16 at the least. */
#define MAX_TIMES_PASSED 15

/* How long after a joined batch one stream stays clear of the jobs that run alone. */
#define CLEAR_STREAM_NS UINT64_C(100000000)

/* The time that something has lately had on the streams. A zeroed struct has had none. */
struct usage {
    uint64_t recent_ns; /* Halved in each period. */
    uint64_t period;
};

struct job {
    int64_t units;
    uint64_t deadline_ns;

    /* The scheduler's own. */
    struct list in_flow;
    struct flow *flow; /* NULL unless some units wait. */
    struct scheduler_client *client;
    int64_t taken_units;
    int running_pieces;
};

/* The queues of the plans that differ only in their weights. */
struct queue_group {
    int64_t max_units; /* Of a mixed batch: up to MAX_MIXED_UNITS, or 0 while there can be none. */
    int64_t small_units; /* Fewer than that. A queue with more waiting has a batch of its own. */

    /* The scheduler's own: the batches of small queues that left none of them waiting. */
    int running_batches[PRIORITY_COUNT];
};

struct queue {
    /* A batch of this many units is so much work that its launch costs little. 0 if none is. */
    int64_t ample_units;

    /* The scheduler's own. */
    struct usage *model;
    int64_t max_units;
    int level;  /* 0 is the highest priority. */
    bool alone; /* Each batch holds one job, or a part of one. Otherwise jobs are never split. */

    uint64_t delay_ns; /* How long a batch that is not full waits to fill. */

    struct queue_group *group; /* May be NULL. */

    struct list in_scheduler;
    struct list flows;
    uint64_t since_ns; /* When it began to wait for its next batch. */
    int64_t waiting_units;
    int64_t turn_units; /* What a client takes in one turn: the largest job since it was empty. */
    int running_batches;
};

/* The jobs that one plan serves. */
struct plan_queues {
    struct queue joined[PRIORITY_COUNT], alone[PRIORITY_COUNT];
};

/* A client. A zeroed struct has no jobs. */
struct scheduler_client {
    struct flow *flows;
    struct usage usage;
};

struct piece {
    struct job *job;
    int64_t first, count; /* Units. */
};

/* Neighbouring pieces that come from one queue. */
struct share {
    struct queue *queue;
    const struct piece *pieces;
    size_t piece_count;
    int64_t units;
};

struct batch {
    uint64_t taken_ns;
    int64_t units;
    size_t piece_count, share_count; /* With several shares, the batch is mixed. */
    bool counts_in_group;
    struct piece pieces[MAX_PIECES];
    struct share shares[MAX_MIXED_UNITS];
};

struct scheduler {
    /* While this many of a queue's batches run, it starts only full ones. A launch has a fixed
     * cost, so callers of one row each would otherwise spread thinly over all the streams. An
     * ample batch may start as one more. */
    int eager_batches;
    int streams;
    int running_alone;
    uint64_t clear_until_ns;
    struct level {
        struct list queues; /* Those with waiting jobs. */
        int times_passed;
    } levels[PRIORITY_COUNT];
};

void scheduler_init(struct scheduler *s, int eager_batches, int streams);
void scheduler_client_free(struct scheduler_client *client);

/* All the plans of one model have the same `model`, which is borrowed. */
void plan_queues_init(struct plan_queues *queues, int64_t max_units, struct usage *model);

/* Has the batches that join jobs wait this long for more, unless they are full. */
void plan_queues_delay(struct plan_queues *queues, uint64_t delay_ns);

/* Lets the batches that join jobs be mixed with others of the group, which may be NULL. */
void plan_queues_group(struct plan_queues *queues, struct queue_group *group);

/* `priority` is one of GPUD_PRIORITY_*. */
static inline struct queue *plan_queue(struct plan_queues *queues, int priority, bool alone)
{
    return &(alone ? queues->alone : queues->joined)[GPUD_PRIORITY_HIGH - priority];
}

/* Set the job's units and deadline first. A client's first job in a queue may allocate, and returns
 * false if it cannot. */
bool scheduler_add(struct scheduler *s, struct queue *queue, struct scheduler_client *client,
                   struct job *job, uint64_t now_ns);

/* Raises the units of a job that runs alone, whether it is new, waiting or running. */
bool scheduler_extend(struct scheduler *s, struct queue *queue, struct scheduler_client *client,
                      struct job *job, int64_t units, uint64_t now_ns);

/* Drops the units of the job that still wait, if any do. */
void scheduler_withdraw(struct job *job);

/* Fills a batch for a free stream, or returns false while none is due. Either way, the jobs that it
 * finds past their deadlines are withdrawn, and put on `expired` by their `in_flow`. */
bool scheduler_take(struct scheduler *s, uint64_t now_ns, struct batch *out, struct list *expired);

/* When the first queue that waits out a delay will be due; UINT64_MAX if none does. */
uint64_t scheduler_next_due_ns(const struct scheduler *s);

/* Charges the batch's time to its models and its clients. */
void scheduler_done(struct scheduler *s, const struct batch *batch, uint64_t now_ns);

/* Has every unit either run or been withdrawn? */
static inline bool job_is_over(const struct job *job)
{
    return !job->flow && job->running_pieces == 0;
}
