#include "device/plans/cache.h"

#include <unistd.h>

#include "common/clock.h"
#include "device/plans/runner.h"
#include "device/state.h"

#define COMPILE_TIMEOUT_MS 120000
#define HOST_SHARE 16 /* Plans may hold one part in this many of the host's memory. */
#define MAX_BINDERS 8

/* While all plans are busy, a compile that needs room looks this often, for a second. */
#define LOOK_US 1000
#define MAX_LOOKS 1000

gpud_status plan_cache_start(struct plan_cache *cache, const struct device_options *options,
                             gpud_error *err)
{
    pthread_mutex_init(&cache->eviction_lock, NULL);
    list_init(&cache->models);
    list_init(&cache->tunings);
    cache->compiler_count = (int)max_i64(core_count(), 2);
    cache->host_limit_bytes = options->plan_host_limit_bytes ? options->plan_host_limit_bytes
                                                             : host_memory_bytes() / HOST_SHARE;
    cache->compile_timeout_ns =
        (options->compile_timeout_ms ? options->compile_timeout_ms : COMPILE_TIMEOUT_MS) *
        NS_PER_MS;
    gpud_status status =
        workers_start("gpud-compiler", cache->compiler_count, &cache->compilers, err);
    if (status == GPUD_OK)
        status = workers_start("gpud-tuner", cache->compiler_count, &cache->tuners, err);
    if (status != GPUD_OK)
        return status;
    return workers_start("gpud-binder", (int)min_i64(cache->compiler_count, MAX_BINDERS),
                         &cache->binders, err);
}

void plan_cache_stop(struct plan_cache *cache)
{
    workers_stop(cache->compilers);
    workers_stop(cache->binders);
    workers_stop(cache->tuners);
}

static void enter(void *argument)
{
    struct served_model *model = argument;
    list_append(&model->device->plans.models, &model->in_cache);
}

void plan_cache_enter(struct served_model *model)
{
    model->is_in_cache = true;
    device_call(model->device, enter, model);
}

static void leave(void *argument)
{
    list_remove(&((struct served_model *)argument)->in_cache);
}

void plan_cache_leave(struct served_model *model)
{
    if (!model->is_in_cache)
        return;
    pthread_mutex_lock(&model->device->plans.eviction_lock);
    device_call(model->device, leave, model);
    pthread_mutex_unlock(&model->device->plans.eviction_lock);
    model->is_in_cache = false;
}

bool plan_cache_may_evict(const struct runner *runner)
{
    return runner->open_requests == 0 && runner->use.pending_bindings == 0 &&
           runner->tuning.state != TUNING_RUNNING;
}

void plan_cache_remove(struct runner *runner)
{
    list_remove(&runner->in_model);
    tuning_cancel(runner);
    runner->model->plan_count--;
    runner->model->stats->evictions++;
}

struct eviction {
    struct served_model *model;
    bool only_beyond_limits;
    struct runner *victim;
    bool found, others_are_busy;
};

static void consider(struct eviction *e, const struct served_model *model, bool takes_any)
{
    LIST_EACH (link, &model->runners) {
        struct runner *runner = CONTAINER_OF(link, struct runner, in_model);
        /* A model that is beyond a limit keeps the plan that it used last. */
        bool is_kept = e->only_beyond_limits && model == e->model && link == model->runners.next;
        /* When room is short, a model's other plans go before the one that it used last. */
        is_kept |= !e->only_beyond_limits && !takes_any && link == model->runners.next;
        e->others_are_busy |= runner->open_requests > 0 && model != e->model;
        if (plan_cache_may_evict(runner) && !is_kept && (takes_any || !runner->use.is_resident) &&
            (!e->victim || runner->use.used_ns <= e->victim->use.used_ns))
            e->victim = runner;
    }
}

static void choose_victim(void *argument)
{
    struct eviction *e = argument;
    struct device *device = e->model->device;
    const bool has_started = e->model->is_in_cache;
    if (e->only_beyond_limits && has_started && e->model->plan_count > MAX_PLANS) {
        consider(e, e->model, true);
    } else if (!e->only_beyond_limits ||
               device->stats->plan_host_bytes > device->plans.host_limit_bytes) {
        LIST_EACH (link, &device->plans.models)
            consider(e, CONTAINER_OF(link, struct served_model, in_cache), false);
    }
    if (!e->victim && !e->only_beyond_limits) {
        LIST_EACH (link, &device->plans.models)
            consider(e, CONTAINER_OF(link, struct served_model, in_cache), true);
        e->others_are_busy |= device->plans.running_compiles > (has_started ? 1 : 0);
    }
    if (e->victim)
        plan_cache_remove(e->victim);
}

static struct eviction evict(struct served_model *model, bool only_beyond_limits)
{
    struct eviction e = {model, only_beyond_limits};
    pthread_mutex_lock(&model->device->plans.eviction_lock);
    device_call(model->device, choose_victim, &e);
    e.found = e.victim != NULL;
    if (e.found)
        model_free_runner(e.victim);
    pthread_mutex_unlock(&model->device->plans.eviction_lock);
    return e;
}

bool plan_cache_evict(struct served_model *model)
{
    struct eviction e = evict(model, false);
    for (int looks = 0; !e.found && e.others_are_busy && looks < MAX_LOOKS; looks++) {
        usleep(LOOK_US);
        e = evict(model, false);
    }
    return e.found;
}

void plan_cache_trim(struct served_model *model)
{
    while (evict(model, true).found)
        continue;
}
