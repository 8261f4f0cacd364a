/* prefetch.h: opens the libraries for the products that are to be tuned, on other threads, while
 * the kernels compile. Starting cuDNN and making its plans takes longer than all the trials.
 *
 * Thread: the loader that prepares the executable.
 */
#pragma once

#include "backend/cuda/libraries/library.h"

#define MAX_PREFETCHERS 3

/* A library that is open for one product and one size of batch. */
struct opened_library {
    void *state;
    unsigned algorithms; /* Bit i is set if algorithm i can be selected, now on any thread. */
};

/* Set `executable`, and zero the rest. */
struct prefetch {
    const struct executable *executable;
    struct region memory;
    size_t job_count, thread_count;
    struct prefetch_job *jobs;
    pthread_t threads[MAX_PREFETCHERS];
    pthread_mutex_t lock;
    pthread_cond_t job_ended;
    size_t next_job;
};

/* Only before prefetch_start(). A job for which there is no memory is left for prefetch_take(). */
void prefetch_add(struct prefetch *f, struct digest key, const struct node *node, int64_t units);
void prefetch_start(struct prefetch *f);

/* Opens it with `libraries`, unless a prefetcher has begun to. Even on failure, `out->state` is
 * NULL or must be closed. */
gpud_status prefetch_take(struct prefetch *f, struct digest key, const struct node *node,
                          int64_t units, struct library_context *libraries,
                          struct opened_library *out, gpud_error *err);

/* After prefetch_start(). It closes what nobody took. */
void prefetch_stop(struct prefetch *f);
