/* callers.h: threads that call a model over and over, and time each blocking call. */
#pragma once

#include <stdbool.h>

#include "cli/timings.h"
#include "gpud/gpud.h"

#define MAX_CALLERS 4096

struct answer {
    size_t case_index;
    uint64_t call; /* How many the caller made before this one. */
    const gpud_tensor *outputs;
    uint64_t version; /* Of the model. */
};

struct callers {
    gpud_client *client;
    gpud_model *model;

    /* A case is one call's inputs. Cases follow each other in `inputs`, have the same shapes, and
     * are sent in turn. The threads start at even distances, from `first_case`. */
    const gpud_tensor *inputs;
    size_t case_count, first_case;
    bool use_buffers; /* Tensors lie in a library buffer rather than in malloc() memory. */

    size_t threads;
    double warm_seconds, seconds;
    uint64_t least_calls; /* A thread goes on past `seconds` until it has timed this many. */

    /* May be NULL. Runs on the caller's thread after each call, outside its timing. */
    void (*on_answer)(void *context, const struct answer *answer);
    void *context;
};

/* Adds the calls after the warm-up to `timings`. The first call that fails ends the run. */
gpud_status callers_run(const struct callers *callers, struct timings *timings, gpud_error *err);
