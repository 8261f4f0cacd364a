/* runner.h: a plan that is ready to run, with the memory that it runs in.
 *
 * Runners of one model share their weights. All runners share arenas and staging, since a stream
 * runs one batch at a time. None of that memory ever moves.
 *
 * Thread: a loader makes and frees a runner, and makes one at a time for each model. In between,
 * it is the device thread's.
 */
#pragma once

#include "device/memory/pool.h"
#include "device/plans/model.h"
#include "device/scheduling/request.h"

struct runner {
    struct served_model *model;
    struct plan *plan; /* Its own, without the graph, so it refers to no version's weights. */
    struct digest digest;
    struct executable *executable;
    struct tuning tuning;
    bool is_sampled[MAX_PORTS]; /* Of each output: it depends on a random draw. */
    size_t unit_bytes;          /* Of all the ports together. */
    size_t weight_bytes;        /* With those that it shares. */

    /* Where a batch's ports and faults lie in its stream's staging. */
    const struct span *staging; /* One for each stream. */
    size_t *input_offsets, *output_offsets;
    size_t faults_offset, seeds_offset;
    size_t tables_offset; /* Of max_units addresses for each input, and then for each output. */
    size_t unit_weights_offset;

    struct list in_model;
    struct plan_queues queues;
    struct plan_group *group; /* NULL if it has no weights. */
    size_t open_requests;
    struct runner_use use;

    struct weight **weights;
    void **weight_addresses;
    struct block *arena_block, *staging_block;
};

/* Takes the plan, even on failure. */
gpud_status runner_new(struct served_model *model, struct plan *plan, struct patience patience,
                       struct runner **out, gpud_error *err);

/* Moves a runner from a spare to a model that is starting, to run a plan with the same digest. It
 * is then in no list, and needs runner_upload(). False if the spare's runners share their weights
 * in a way that the model's plans do not. */
bool runner_hand_over(struct runner *runner, struct served_model *model, const struct plan *plan);

/* Computes those of the plan's weights that the runner does not have yet. */
gpud_status runner_upload(struct runner *runner, const struct plan *plan, gpud_error *err);

/* The device memory that making it again would need. */
size_t runner_peak_bytes(const struct runner *runner);

/* The slab of its first weight in the pool; empty if it has none. Thread: the device thread. */
struct pool_range runner_slab(const struct runner *runner);

/* Accepts NULL. */
void runner_free(struct runner *runner);
