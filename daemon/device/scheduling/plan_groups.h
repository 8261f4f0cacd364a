/* plan_groups.h: the runners, of any models and versions, whose plans differ only in their weights.
 *
 * Once several members are busy together, the group gets a mixer: an executable for batches in
 * which each unit has its own weights. It borrows the plan of one member, its lender, and goes with
 * that member. The group then prepares another if it still needs one.
 *
 * Thread: the device thread, unless a function says otherwise.
 */
#pragma once

#include "device/scheduling/scheduler.h"

struct executable;
struct mixer;
struct runner;

struct plan_groups {
    struct list all;
    struct workers *preparer; /* One thread of its own, since threads that evict may wait for it. */
    struct mixer *preparing;  /* May be NULL. */
};

/* Cuts short the preparation that is under way, if one is. */
void plan_groups_cancel(struct plan_groups *groups);

/* The most units in a mixed batch, or 0 if it is in none. Thread: the one that has the runner. */
int64_t runner_mixed_units(const struct runner *runner);

/* Leaving waits until the runner's plan is not in use by a mixer, and accepts a runner that has not
 * joined. Thread: the loader that has the runner. */
gpud_status plan_group_join(struct runner *runner, gpud_error *err);
void plan_group_leave(struct runner *runner);

/* NULL if the runner is in no group. Thread: the one that has the runner. */
struct queue_group *plan_group_queues(const struct runner *runner);

bool plan_group_has_others(const struct runner *runner);

/* Notes a batch of the runner alone, and starts to prepare a mixer if others could have joined. */
void plan_group_note_batch(struct runner *runner, int64_t units);

/* A mixed batch holds its group's mixer until it ends. */
struct mixer *mixer_hold(const struct runner *runner);
struct executable *mixer_executable(const struct mixer *mixer);
void mixer_drop(struct mixer *mixer);
