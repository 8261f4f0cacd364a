/* switches.h: how tests steer the backend, through GPUD_CUDA_TEST. It holds words with commas
 * between them. */
#pragma once

#include "common/error.h"

enum tier {
    TIER_BOTH,
    TIER_QUICK,
    TIER_TUNED,
};

struct switches {
    int arch;       /* arch=80: write the kernels for an older GPU than the one that runs them. */
    char force[32]; /* force=NAME: wherever a candidate's name starts so, only such candidates are
                       tried, on any batch. */
    int check_all;  /* check-all: every candidate is checked, also on a batch that does not fill its
                       bucket, and one of ours that is wrong fails the load. */
    int plant; /* plant: our product kernels drop their last terms, which the check must notice. */
    int units; /* units=N: the only buckets are those of 1, N and the largest batch. */

    /* quick: every plan that the quick tier takes stays on it. tuned: there is no quick tier, as
     * with any switch that steers tuning. */
    enum tier tier;

    int gate_wait_ms; /* gate-wait=N: a batch that was launched ahead waits N ms, so that slow
                         callers get such batches too. */
    int gate_misses;  /* gate-misses: it gives up at once, and the device thread expects it
                       * to wait. */
};

gpud_status switches_read(struct switches *out, gpud_error *err);
