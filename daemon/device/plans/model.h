/* model.h: one version of a model as the device thread serves it: a bounded cache of plans, and the
 * requests that wait for one to be compiled.
 *
 * A model compiles one plan at a time, while its other plans go on running. model_route.c says
 * which plans it gets, and cache.h how all models share the compilers and the memory.
 *
 * A version that nothing holds any more can be a *spare* for a later one, which takes over its
 * executables and writes its own weights where they read them.
 *
 * Ownership: the caller owns the struct and the stats until model_clear(), and the source until
 * then or until the model is released.
 */
#pragma once

#include "common/list.h"
#include "compiler/compiler.h"
#include "device/device.h"
#include "device/plans/needs.h"
#include "device/plans/tuning.h"
#include "device/scheduling/scheduler.h"

#define MAX_PLANS 32 /* For each model. Beyond it, the idle ones go, least recently used first. */

/* How the model's first plan batches. */
struct batching_summary {
    enum batching batching;
    int64_t max_units;
    bool rows_first; /* Every input and output has independent rows, on its first axis. */
    char reason[];   /* May be empty. */
};

/* What a model keeps about each of its runners. */
struct runner_use {
    uint64_t serial, used_ns;
    size_t host_bytes;
    bool is_resident; /* It was asked for at load, so it is the last to be evicted. */

    /* The exact plan for a model's first shape yields to a padded one, until it has had
     * many calls. */
    bool is_provisional;
    uint64_t calls;

    /* Of a padded plan. */
    struct shape *call_shapes; /* Those that it was compiled for. */
    void *bindings;            /* A tree, by shapes. */
    struct list by_age;
    size_t binding_bytes, pending_bindings;
};

struct served_model {
    /* The caller sets these, and zeroes the rest. */
    struct device *device;
    const struct source *source;
    struct model_stats *stats; /* Versions may share them, and their usage. */
    struct usage *usage;
    uint64_t version;
    bool is_ephemeral; /* A restart would lose it. */
    struct target target;
    int64_t max_units; /* Of a batch. 0: what the compiler chooses. */
    uint64_t batch_delay_ns;
    int priority;
    struct result_cache *result_cache; /* May be NULL. Owned as the source is. */

    /* Fixed by model_start(). */
    bool has_same_plans; /* As the version before. */
    size_t reused_plans; /* Those that came from the spare. */

    /* Any thread may read these. */
    _Atomic(struct batching_summary *) summary; /* NULL until a plan has been compiled. */
    atomic_size_t plan_count, weight_bytes;

    atomic_size_t holds; /* One until it retires, and one for each request and compile. */
    struct task retire, *released;

    /* The device thread's. */
    struct list runners; /* The most recently used first. */
    struct list waiting; /* Requests that no runner serves. */
    struct list in_cache;
    struct compile_job *compile; /* NULL unless one runs. */
    struct list failures;        /* Of compiles, the oldest first. */
    size_t failure_count;
    uint64_t calls, runners_added;
    size_t peak_bytes; /* The most device memory that making one of its plans has needed. */
    uint64_t unpadded_compiles; /* Those in a row that wanted a padded plan and got none. */
    bool is_in_cache, is_retired, has_many_shapes, has_logged_exact, has_overflowed;
    bool zeroes_padding; /* That has cured an overflow, in this version or an earlier one. */
    void *weights;       /* A tree, by id. */
};

/* What a new version starts from. A zeroed struct is nothing. */
struct model_origin {
    const struct argument *calls; /* To compile for: all inputs of the first, then of the next. */
    size_t call_count;
    const struct served_model *previous; /* The calls that it has plans for get plans here too. */
    struct served_model *spare_weights;  /* It ends up cleared, even after a failure. */
    bool is_lazy; /* Its source is known to compile, and gets plans only as calls need them. */
};

/* Compiles at least once, so that refusals come now, and prepares the plans that calls are likely
 * to use. Call model_clear() even after a failure. Thread: any that may block. */
gpud_status model_start(struct served_model *model, const struct model_origin *origin,
                        gpud_error *err);

/* What a call starts with. */
static inline struct plan_needs model_usual_needs(const struct served_model *model)
{
    return (struct plan_needs){.zeroed_padding = model->zeroes_padding};
}

/* What the model's plans are compiled for. */
static inline struct target model_target(const struct served_model *model, struct plan_needs needs)
{
    struct target target = model->target;
    target.reports_overflow = true;
    target.growth = needs.growth;
    target.zeroes_padding = needs.zeroed_padding;
    if (needs.range)
        target.precision = PRECISION_TF32;
    return target;
}

/* Those that the plan was compiled for. */
static inline struct plan_needs model_plan_needs(const struct served_model *model,
                                                 const struct plan *plan)
{
    return (struct plan_needs){plan->growth, plan->precision != model->target.precision,
                               plan->zeroes_padding};
}

/* A plan serves no calls that need less, since it is slower. */
static inline bool model_plan_is_for(const struct served_model *model, const struct plan *plan,
                                     struct plan_needs needs)
{
    needs.zeroed_padding &= plan->size_template != NULL;
    return plan_needs_equal(model_plan_needs(model, plan), needs);
}

/* Only a thread that knows the model to be held, or not yet retired, may take a hold. */
static inline void model_hold(struct served_model *model)
{
    model->holds++;
}

static inline void model_drop(struct served_model *model)
{
    if (--model->holds == 0)
        model->released->run(model->released);
}

/* For a model that no handle leads to any more. The thread that drops the last hold runs
 * `released`, which must not block. Thread: any. */
void model_retire(struct served_model *model, struct task *released);

/* Frees the plans of a model that has no requests and is not compiling. Accepts a zeroed struct.
 * Thread: any that may block. */
void model_clear(struct served_model *model);
