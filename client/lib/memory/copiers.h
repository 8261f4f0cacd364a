/* copiers.h: threads that help a caller with a large copy, which one core is too slow for.
 *
 * They start at the first such copy, and help one caller at a time. Others copy by themselves.
 * While copies come in quick succession, the threads poll for the next one. They then help with
 * copies that would be over before a sleeping thread woke.
 *
 * Thread: any.
 */
#pragma once

#include "common/thread.h"
#include "proto/lane.h"

#define MAX_COPIERS 15
#define MAX_CHUNKS 1024

struct copy_part {
    void *to;
    const void *from;
    size_t bytes;
};

/* The parts are copied side by side, from their starts. */
struct shared_copy {
    const struct copy_part *parts;
    size_t part_count;

    /* May be NULL. Called by the caller's thread, as `steps` in STREAM_STEPS have been copied. */
    void (*progressed)(void *context, uint32_t steps);
    void *context;

    bool is_for_device; /* No core is going to read the copy soon. */
};

struct copiers {
    atomic_bool is_taken;

    /* These belong to the caller that has taken them. */
    int count, quick_copies;
    uint64_t last_end_ns;

    /* Shared with the threads. */
    _Atomic uint32_t unclaimed;
    struct chunked_copy *copy; /* Valid while one of its chunks is claimed and not yet copied. */
    _Atomic uint64_t spin_ns;
    atomic_bool stopping;
    struct copier {
        sem_t wake;
        struct copiers *all;
        pthread_t thread;
    } threads[MAX_COPIERS];
};

/* Also in a forked child, which has none of the threads. */
void copiers_init(struct copiers *copiers);
void copiers_stop(struct copiers *copiers);

/* How many threads help with a copy. The daemon's recent `callers` get equal shares of
 * the cores. */
int copiers_wanted(size_t bytes, bool polls, int cores, int callers);

/* Returns when all is copied. */
void copiers_run(struct copiers *copiers, const struct shared_copy *whole, int callers);
