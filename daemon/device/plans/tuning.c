#include "device/plans/tuning.h"

#include <unistd.h>

#include "common/log.h"
#include "device/memory/blocks.h"
#include "device/plans/runner.h"
#include "device/state.h"

/* A tuning compiles on all cores, but makes its trials on one. */
#define CORES_PER_TUNING 8

#define RETRY_NS (2 * NS_PER_S)
#define POLL_US 2000

static struct runner *runner_of(struct tuning *tuning)
{
    return CONTAINER_OF(tuning, struct runner, tuning);
}

static struct tuning *tuning_at(struct list *link)
{
    return CONTAINER_OF(link, struct tuning, in_cache);
}

static struct binding binding_of(const struct runner *runner, const struct pool_block *scratch,
                                 const struct compile_watch *watch)
{
    struct device *device = runner->model->device;
    struct binding binding = {.weights = runner->weight_addresses,
                              .scratch = scratch ? scratch->memory : NULL,
                              .on_device = device_call_of(device),
                              .watch = watch};
    for (int stream = 0; stream < device->backend->streams; stream++)
        binding.arenas[stream] = runner->arena_block->arenas[stream]->memory;
    return binding;
}

/* ---- On the device thread ---- */

static void run_tuning(struct task *task);

static void free_scratch(void *argument)
{
    struct runner *runner = argument;
    pool_free(&runner->model->device->pool, runner->tuning.scratch);
    runner->tuning.scratch = NULL;
}

static void begin(struct tuning *t)
{
    struct plan_cache *cache = &runner_of(t)->model->device->plans;
    t->state = TUNING_RUNNING;
    t->task.run = run_tuning;
    cache->running_tunings++;
    workers_post(cache->tuners, &t->task);
}

/* One tuning beyond the limit may start, if its plan has had more calls than any that is being
 * tuned. */
static void dispatch(struct plan_cache *cache)
{
    const int64_t limit = max_i64(cache->compiler_count / CORES_PER_TUNING, 1);
    while (cache->running_tunings <= limit) {
        struct tuning *next = NULL;
        uint64_t most_calls = 0;
        LIST_EACH (link, &cache->tunings) {
            struct tuning *t = tuning_at(link);
            if (t->state == TUNING_RUNNING)
                most_calls = max_size(most_calls, t->calls);
            else if (!next || t->calls > next->calls)
                next = t;
        }
        if (!next || (cache->running_tunings == limit && next->calls <= most_calls))
            return;
        begin(next);
    }
}

/* A tuning that has to queue gives back the scratch memory meanwhile. */
static void start(void *argument)
{
    struct runner *runner = argument;
    struct tuning *t = &runner->tuning;
    struct served_model *model = runner->model;
    struct device *device = model->device;
    t->retry_ns = NEVER;
    t->error.status = GPUD_CANCELLED;
    if (!model->is_retired && !device->draining) {
        t->state = TUNING_QUEUED;
        t->watch = (struct compile_watch){false, NEVER};
        list_append(&device->plans.tunings, &t->in_cache);
        model_hold(model);
        model->stats->tunings++;
        device->compiles++;
        if (device->now_ns < t->awaited_ns)
            begin(t);
        dispatch(&device->plans);
    }
    if (t->state != TUNING_RUNNING)
        free_scratch(runner);
}

static void end(struct tuning *t)
{
    struct served_model *model = runner_of(t)->model;
    free_scratch(runner_of(t));
    list_remove(&t->in_cache);
    t->state = TUNING_IDLE;
    model->stats->tunings--;
    model->device->compiles--;
    model_drop(model);
}

static void end_running(struct task *task)
{
    struct tuning *t = CONTAINER_OF(task, struct tuning, task);
    const struct served_model *model = runner_of(t)->model;
    struct device *device = model->device;
    if (t->error.status == GPUD_NO_MEMORY)
        t->retry_ns = device->now_ns + RETRY_NS;
    if (t->is_quick && t->error.status != GPUD_CANCELLED && t->error.status != GPUD_UNAVAILABLE)
        log_warning("model '%s': a plan stays on its slow kernels, since tuning it failed: %s",
                    model->stats->name, t->error.message);
    device->plans.running_tunings--;
    device->plans.ended_tunings++;
    end(t);
    dispatch(&device->plans);
}

void tuning_cancel(struct runner *runner)
{
    struct tuning *t = &runner->tuning;
    t->retry_ns = NEVER;
    t->watch.cancelled = true;
    if (t->state == TUNING_QUEUED)
        end(t);
}

static void cancel(void *runner)
{
    tuning_cancel(runner);
}

static void begin_if_queued(void *argument)
{
    struct tuning *t = argument;
    if (t->state == TUNING_QUEUED)
        begin(t);
}

void tunings_cancel(struct device *device, const struct served_model *model)
{
    LIST_EACH (link, &device->plans.tunings) {
        if (!model || runner_of(tuning_at(link))->model == model)
            tuning_cancel(runner_of(tuning_at(link)));
    }
}

void tuning_note_call(struct runner *runner)
{
    struct tuning *t = &runner->tuning;
    t->calls++;
    if (t->state == TUNING_IDLE && runner->model->device->now_ns >= t->retry_ns)
        start(runner);
    else if (t->state == TUNING_QUEUED)
        dispatch(&runner->model->device->plans);
}

/* A change of executables. */
struct replacement {
    struct runner *runner;
    struct executable *executable; /* The new one, and then the one that is left over, or NULL. */
    bool is_quick, is_in_use;
    uint64_t time_ns;
};

static void check_for_batches(void *argument)
{
    struct replacement *change = argument;
    const struct stream *streams = change->runner->model->device->streams;
    change->is_in_use = false;
    for (int i = 0; i < MAX_STREAMS; i++)
        change->is_in_use |=
            streams[i].runner == change->runner && streams[i].launched_ns <= change->time_ns;
}

/* A quick executable may come after the tuned one, and is then left over itself. */
static void replace_executable(void *argument)
{
    struct replacement *change = argument;
    struct runner *runner = change->runner;
    struct executable *before = runner->executable;
    if (before && change->is_quick)
        return;
    runner->executable = change->executable;
    runner->tuning.is_quick = change->is_quick;
    change->executable = before;
    change->time_ns = runner->model->device->now_ns;
    check_for_batches(change);
}

/* What a thread that waits for tunings sees. */
struct progress {
    struct device *device;
    const struct tuning *tuning; /* May be NULL. */
    bool is_idle;
    int running;
    uint64_t ended;
};

static void read_progress(void *argument)
{
    struct progress *s = argument;
    s->is_idle = s->tuning && s->tuning->state == TUNING_IDLE;
    s->running = s->device->plans.running_tunings;
    s->ended = s->device->plans.ended_tunings;
}

/* Memory that a queued tuning gave back is taken again. */
static void take_scratch(void *argument)
{
    struct runner *runner = argument;
    struct tuning *t = &runner->tuning;
    struct device *device = runner->model->device;
    t->error.status =
        t->scratch ? GPUD_OK
                   : pool_alloc(&device->pool, backend_scratch_bytes(device->backend, runner->plan),
                                &t->scratch, &t->error);
}

/* ---- On threads that may block ---- */

static struct progress progress_of(struct device *device, const struct tuning *tuning)
{
    struct progress s = {device, tuning};
    device_call(device, read_progress, &s);
    return s;
}

static void install(struct runner *runner, struct executable *executable, bool is_quick)
{
    struct device *device = runner->model->device;
    struct replacement change = {runner, executable, is_quick};
    for (device_call(device, replace_executable, &change); change.is_in_use;
         device_call(device, check_for_batches, &change))
        usleep(POLL_US);
    if (change.executable)
        device->backend->ops->destroy(device->backend, change.executable);
}

static void run_tuning(struct task *task)
{
    struct tuning *t = CONTAINER_OF(task, struct tuning, task);
    struct runner *runner = runner_of(t);
    struct served_model *model = runner->model;
    struct device *device = model->device;
    const uint64_t start_ns = clock_now_ns();
    do
        device_call(device, take_scratch, runner);
    while (t->error.status == GPUD_NO_MEMORY && !t->watch.cancelled && plan_cache_evict(model));
    const struct binding binding = binding_of(runner, t->scratch, &t->watch);
    struct executable *tuned = NULL;
    if (t->error.status == GPUD_OK)
        t->error.status = device->backend->ops->prepare(device->backend, runner->plan, &binding,
                                                        &tuned, &t->error);
    if (t->error.status == GPUD_OK) {
        install(runner, tuned, false);
        log_debug("model '%s': a plan was tuned in %.0f ms", model->stats->name,
                  (double)(clock_now_ns() - start_ns) / NS_PER_MS);
    }
    /* A load counts the time for which it waited. */
    const uint64_t end_ns = clock_now_ns();
    model->stats->compile_ns += end_ns - min_size(max_size(start_ns, t->awaited_ns), end_ns);
    task->run = end_running;
    device_post(device, task);
}

/* False if the tuning still goes on when patience ends. */
static bool await(struct runner *runner, struct patience patience)
{
    while (!progress_of(runner->model->device, &runner->tuning).is_idle) {
        if (clock_now_ns() >= patience.until_ns ||
            compile_watch_check(patience.watch, NULL) != GPUD_OK)
            return false;
        usleep(POLL_US);
    }
    return true;
}

void tuning_finish(struct runner *runner)
{
    device_call(runner->model->device, begin_if_queued, &runner->tuning);
    await(runner, (struct patience){NEVER});
}

void tuning_stop(struct runner *runner)
{
    if (!runner->model->device->backend->ops->prepare_quick)
        return;
    device_call(runner->model->device, cancel, runner);
    await(runner, (struct patience){NEVER});
}

bool tunings_await_memory(struct device *device)
{
    const struct progress first = progress_of(device, NULL);
    while (first.running > 0 && progress_of(device, NULL).ended == first.ended)
        usleep(POLL_US);
    return first.running > 0;
}

static gpud_status prepare_tuned(struct runner *runner, const struct compile_watch *watch,
                                 gpud_error *err)
{
    struct device *device = runner->model->device;
    struct tuning *t = &runner->tuning;
    struct binding binding = binding_of(runner, t->scratch, watch);
    gpud_status status = device->backend->ops->prepare(device->backend, runner->plan, &binding,
                                                       &runner->executable, err);
    /* The plan seemed to need no trials, but a choice was missing from the cache. */
    if (status == GPUD_NO_MEMORY && !t->scratch) {
        do
            device_call(device, take_scratch, runner);
        while (!t->scratch && plan_cache_evict(runner->model));
        binding = binding_of(runner, t->scratch, watch);
        if (t->scratch)
            status = device->backend->ops->prepare(device->backend, runner->plan, &binding,
                                                   &runner->executable, err);
    }
    device_call(device, free_scratch, runner);
    return status;
}

static bool prepare_quick(struct runner *runner, const struct compile_watch *watch)
{
    struct backend *backend = runner->model->device->backend;
    const struct binding binding = binding_of(runner, NULL, watch);
    struct executable *quick;
    gpud_error err;
    if (backend->ops->prepare_quick(backend, runner->plan, &binding, &quick, &err) != GPUD_OK) {
        log_debug("model '%s': a plan has no quick tier: %s", runner->model->stats->name,
                  err.message);
        return false;
    }
    install(runner, quick, true);
    return true;
}

bool tuning_is_needed(struct device *device, const struct plan *plan)
{
    const struct backend_ops *ops = device->backend->ops;
    return ops->prepare_quick && ops->is_slow_to_prepare(device->backend, plan);
}

gpud_status tuning_prepare(struct runner *runner, struct pool_block *scratch,
                           struct patience patience, gpud_error *err)
{
    struct device *device = runner->model->device;
    struct tuning *t = &runner->tuning;
    t->scratch = scratch;
    if (patience.until_ns == NEVER || !tuning_is_needed(device, runner->plan))
        return prepare_tuned(runner, patience.watch, err);

    if (clock_now_ns() >= patience.until_ns) {
        if (!prepare_quick(runner, patience.watch))
            return prepare_tuned(runner, patience.watch, err);
        device_call(device, patience.is_unwanted ? free_scratch : start, runner);
        return GPUD_OK;
    }
    t->awaited_ns = patience.until_ns;
    device_call(device, start, runner);
    if (!await(runner, patience) && prepare_quick(runner, patience.watch) &&
        !progress_of(device, t).is_idle)
        return GPUD_OK;
    if (!await(runner, (struct patience){NEVER, patience.watch}))
        return compile_watch_check(patience.watch, err);
    if (t->error.status == GPUD_CANCELLED)
        return error_set(err, GPUD_UNAVAILABLE, "the daemon is stopping");
    return t->error.status == GPUD_OK ? GPUD_OK
                                      : error_set(err, t->error.status, "%s", t->error.message);
}
