/* trial.h: runs one node on made-up data in the scratch memory, to time its candidates and check
 * their results.
 *
 * The data are random signs times powers of two. A product's sums are then exact in any order, so
 * that one dropped term shows, however long the sum. Results start as NaN, so that an element which
 * is not written, or is read first, shows too.
 *
 * Thread: the loader that holds the library context.
 */
#pragma once

#include "backend/cuda/tuning/choice.h"

struct trial_buffer {
    int id;
    float scale;    /* Unless 0, it is filled with this, in either sign. */
    char *expected; /* Unless NULL, it is a result, and the reference's is kept here. */
};

struct trial {
    const struct preparation *p;
    const struct node *node;
    struct launch_context context;
    struct region memory;
    void *inputs[MAX_PORTS], *outputs[MAX_PORTS];
    size_t buffer_count;
    struct trial_buffer *buffers;
    struct comparison *comparisons; /* On the device, one for each buffer. */
    float term;                     /* The size of a term of the node's only product, or 0. */
    bool is_filled, has_reference;
    bool lost_device; /* While one of its own graphs ran. */
};

/* What a trial of any of the plan's nodes needs, beyond an arena. */
size_t trial_bytes(const struct plan *plan);

/* Close it even on failure. */
gpud_status trial_open(struct trial *t, const struct preparation *p, const struct node *node,
                       const struct bucket *bucket, gpud_error *err);
void trial_close(struct trial *t);

/* `state` is as for enqueue_candidate(). */
gpud_status trial_time(struct trial *t, struct candidate candidate, void *state, float *us,
                       gpud_error *err);
gpud_status trial_check(struct trial *t, struct candidate candidate, void *state, bool *is_right,
                        gpud_error *err);
