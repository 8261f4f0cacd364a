/* copiers.h: threads that help a caller with a large copy, which one core is too slow for.
 *
 * They start at the first such copy, and help one caller at a time. Others copy by themselves.
 *
 * Thread: any.
 */
#pragma once

#include "common/thread.h"
#include "proto/lane.h"

/* Below this, waking a thread takes as long as the copy. */
#define MIN_SHARED_COPY_BYTES (2 * MIB)
#define MAX_COPIERS 7

struct copy_part {
    void *to;
    const void *from;
    size_t bytes;
};

/* The parts are copied side by side, in STREAM_STEPS steps. */
struct shared_copy {
    const struct copy_part *parts;
    size_t part_count;

    /* May be NULL. Called from any thread, one at a time, as the first `steps` have been copied. */
    void (*progressed)(void *context, uint32_t steps);
    void *context;
};

struct copiers {
    pthread_mutex_t lock;
    pthread_cond_t work_came, work_ended;
    const struct shared_copy *copy; /* Or NULL. */
    uint32_t taken_steps, copied_steps;
    bool is_copied[STREAM_STEPS];
    bool stopping;
    int count;
    pthread_t threads[MAX_COPIERS];
};

/* Also in a forked child, which has none of the threads. */
void copiers_init(struct copiers *copiers);
void copiers_stop(struct copiers *copiers);

/* Returns when all is copied. `busy_cores` are left to other callers. */
void copiers_run(struct copiers *copiers, const struct shared_copy *copy, int busy_cores);
