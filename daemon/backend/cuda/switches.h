/* switches.h: how tests steer the backend, through GPUD_CUDA_TEST. It holds words with commas
 * between them. */
#pragma once

#include "common/error.h"

struct switches {
    int arch;       /* arch=80: write the kernels for an older GPU than the one that runs them. */
    char force[32]; /* force=NAME: wherever a way's name starts so, only such ways are tried, on any
                       batch. */
    int check_all; /* check-all: every candidate is checked, and one of ours that is wrong fails the
                      load. */
    int plant; /* plant: our product kernels drop their last terms, which the check must notice. */
    int units; /* units=N: the only buckets are those of 1, N and the largest batch. */
};

gpud_status switches_read(struct switches *out, gpud_error *err);
