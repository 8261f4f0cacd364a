/* cache.h: the plans of all models, which share the compilers, the device's memory and a budget of
 * host memory; and what the files that manage them call of one another.
 *
 * Thread: device thread only, unless a function says otherwise.
 */
#pragma once

#include <pthread.h>

#include "device/plans/model.h"
#include "device/scheduling/request.h"
#include "device/workers.h"

struct plan_cache {
    /* Fixed once the device serves. Loads have threads of their own, so calls never delay them. */
    struct workers *compilers, *binders, *tuners;
    int compiler_count;
    size_t host_limit_bytes;
    uint64_t compile_timeout_ns;

    /* Held by a thread that frees a model's runner for another's sake, so that the model stays. */
    pthread_mutex_t eviction_lock;

    struct list models; /* Those that have started, and whose plans may be evicted. */
    int running_compiles;

    struct list tunings; /* Those that run or are queued, the oldest first. */
    int running_tunings;
    uint64_t ended_tunings;
};

/* ---- cache.c ---- */

/* Thread: the one that starts and stops the device. Stop it even after a failure. */
gpud_status plan_cache_start(struct plan_cache *cache, const struct device_options *options,
                             gpud_error *err);
void plan_cache_stop(struct plan_cache *cache);

/* From the first until the second, others may evict the model's plans. Thread: any that
 * may block. */
void plan_cache_enter(struct served_model *model);
void plan_cache_leave(struct served_model *model);

/* Frees the idle plan that has gone unused the longest, to make room for one of `model`. Plans that
 * were asked for at load, and each model's latest, go last. It waits a little for a busy one, and
 * is false if there is none. Thread: any that may block. */
bool plan_cache_evict(struct served_model *model);

/* Is the runner idle? One that is can be taken from its model, and then freed by a thread that has
 * held the eviction lock since before. */
bool plan_cache_may_evict(const struct runner *runner);
void plan_cache_remove(struct runner *runner);

/* Evicts until the model has at most MAX_PLANS, and all plans fit the host's budget. Likewise. */
void plan_cache_trim(struct served_model *model);

/* ---- model.c ---- */

/* As runner_new(), for a plan that was compiled for `call`. Thread: any that may block. */
gpud_status model_new_runner(struct served_model *model, struct plan *plan,
                             const struct argument *call, struct patience patience,
                             struct runner **out, gpud_error *err);

/* Frees a runner that is in no list, with its bindings. Thread: any that may block. */
void model_free_runner(struct runner *runner);

/* Routes again the requests that wait for a compile, or those that wait for a binding. */
void model_route_waiting(struct served_model *model, bool for_compile);

/* ---- model_route.c ---- */

/* Should the plan that is compiled for this request be padded? */
bool model_wants_padding(const struct request *request, bool *is_first_shape);

/* ---- model_compile.c ---- */

/* Starts compiles for the requests that wait, while there are compilers to spare. */
void compiles_dispatch(struct device *device);

/* Starts one for a request that is served meanwhile, unless others may need the compiler. */
bool compile_ahead(const struct request *request, bool pads);

/* For a request that has failed. Cancels the compile that it waited for, unless others do. */
void model_stop_waiting(struct request *request);

/* The error of a recent compile for the same call, or NULL. */
const gpud_error *compile_failure(const struct request *request);

/* Thread: the one that clears the model. */
void compile_forget_failures(struct served_model *model);

/* Compiles and counts it. `watch` gets its deadline. Thread: any that may block. */
gpud_status compile_counted(struct served_model *model, const struct argument *call,
                            struct plan_needs needs, bool pads, struct compile_watch *watch,
                            struct plan **out, gpud_error *err);

/* ---- model_bindings.c ---- */

/* What a padded plan knows of one shape of calls. */
struct shape_binding {
    struct digest shapes; /* First, so that a pointer to a digest can be searched for. */
    struct list in_runner;
    enum {
        BINDING_PENDING,
        BINDING_PROVED,
        BINDING_REFUSED
    } state;
    struct plan_sizes *sizes;
    uint64_t window, calls; /* How many calls it has had in its latest window of the model's. */
    bool has_tightest_plan, has_asked_for_exact;
};

/* NULL if the shape is new to the runner. */
struct shape_binding *binding_find(const struct runner *runner, const struct argument *call);

/* Starts to bind the request's shape. False if there is no memory. */
bool binding_start(struct runner *runner, const struct request *request);

/* Adds a binding that is proved. Takes `sizes`, even if there is no memory and it returns NULL. */
struct shape_binding *binding_add(struct runner *runner, const struct argument *call,
                                  struct plan_sizes *sizes);

/* Thread: the one that has the runner. */
void bindings_free(struct runner *runner);
