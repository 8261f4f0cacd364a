/* profile.h: times the steps of the plan that has just served a request.
 *
 * The timing runs on a loader, in memory of its own, while the plan goes on serving.
 * Ownership: the caller embeds the struct, and keeps it until `done` runs.
 */
#pragma once

#include "backend/backend.h"
#include "device/scheduling/request.h"

struct profile {
    /* The caller sets these. */
    struct profile_sink sink; /* Called on a loader. */
    struct task *done;        /* Run on the device thread, with the outcome in `error`. */

    /* Valid while the sink is called, and in `done` after a success. */
    const struct served_model *model;
    const struct plan *plan;

    gpud_error error;

    struct task task;
    struct runner *runner;
    struct pool_block *scratch;
    int64_t units;
};

/* Thread: the device thread, in the request's finish(). If the request failed, so does this. */
void profile_start(struct profile *profile, const struct request *request);
