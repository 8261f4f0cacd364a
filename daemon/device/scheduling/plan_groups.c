#include "device/scheduling/plan_groups.h"

#include <semaphore.h>
#include <stdlib.h>

#include "common/clock.h"
#include "common/log.h"
#include "device/memory/blocks.h"
#include "device/plans/runner.h"
#include "device/state.h"

/* In a mixed batch, every unit reads its weights anew and gets tiles of its own. So a model has a
 * batch to itself once mixing its units would cost about as much as a launch, in bytes or
 * in work. */
#define MAX_SMALL_UNITS 16
#define LAUNCH_BYTES (32 * MIB)
#define LAUNCHES_PER_BATCH_FLOPS 128

/* A mixed batch reads at most this much. */
#define MAX_MIXED_BYTES GIB

/* A mixer is prepared after this many small batches in one window have followed another member's,
 * while other calls were open. A swap of versions has fewer. */
#define CONTENDED_BATCHES 64
#define WINDOW_NS NS_PER_S

struct plan_group {
    struct list in_device;
    struct digest key;
    size_t members;
    struct queue_group queues;
    struct mixer *mixer; /* It serves once `queues` has a max_units. */

    const struct runner *last; /* The member that had the latest batch. May be NULL. */
    uint64_t window_ns, retry_ns;
    int contended_batches;
};

struct mixer {
    struct task task;
    struct device *device;
    struct plan_group *group; /* NULL once the lender has begun to leave. */
    struct runner *lender;
    size_t holds; /* One for its preparation, and one for each batch. */
    sem_t unused; /* For a lender that leaves. */

    /* A shallow copy of the lender's, which stays valid when the lender passes to
     * another version. */
    struct plan plan;
    struct signature signature;

    struct compile_watch watch;
    struct block *arenas;
    struct pool_block *scratch;
    struct executable *executable;
    gpud_error error;
};

static int64_t units_within(double flops, const struct plan *plan)
{
    return plan->unit_flops * MAX_MIXED_UNITS <= flops ? MAX_MIXED_UNITS
                                                       : (int64_t)(flops / plan->unit_flops);
}

static int64_t small_units_of(const struct runner *runner)
{
    const double batch_flops = runner->model->device->backend->target.batch_flops;
    return min_i64(
        min_i64(MAX_SMALL_UNITS, 1 + (int64_t)LAUNCH_BYTES / (int64_t)runner->weight_bytes),
        units_within(batch_flops / LAUNCHES_PER_BATCH_FLOPS, runner->plan));
}

/* A mixer's kernels add in another order than a reproducible plan's. A loop that ends by a
 * condition would make one model's calls wait for as long as another's weights keep it going. */
int64_t runner_mixed_units(const struct runner *runner)
{
    const struct plan *plan = runner->plan;
    if (plan->weight_count == 0 || plan->reproducible || plan->program.loop_fault ||
        small_units_of(runner) == 0)
        return 0;
    const int64_t units = min_i64(min_i64(plan->max_units, MAX_MIXED_UNITS),
                                  (int64_t)MAX_MIXED_BYTES / (int64_t)runner->weight_bytes);
    return units > 1 ? units : 0;
}

/* ---- Mixers ---- */

struct mixer *mixer_hold(const struct runner *runner)
{
    runner->group->mixer->holds++;
    return runner->group->mixer;
}

struct executable *mixer_executable(const struct mixer *mixer)
{
    return mixer->executable;
}

void mixer_drop(struct mixer *mixer)
{
    if (--mixer->holds == 0 && !mixer->group)
        sem_post(&mixer->unused);
}

static void free_mixer(void *argument)
{
    struct mixer *mixer = argument;
    pool_free(&mixer->device->pool, mixer->scratch);
    blocks_drop_arenas(mixer->device, mixer->arenas);
    sem_destroy(&mixer->unused);
    free(mixer);
}

/* The members go on running apart. Memory that ran short may be there the next time. */
static void give_up(struct mixer *mixer)
{
    struct plan_group *group = mixer->group;
    group->mixer = NULL;
    if (mixer->error.status != GPUD_NO_MEMORY && !mixer->watch.cancelled) {
        group->retry_ns = NEVER;
        log_warning("models with the same plan cannot share batches: %s", mixer->error.message);
    }
    free_mixer(mixer);
}

static void end_preparation(struct task *task)
{
    struct mixer *mixer = CONTAINER_OF(task, struct mixer, task);
    struct device *device = mixer->device;
    struct plan_group *group = mixer->group;
    pool_free(&device->pool, mixer->scratch);
    mixer->scratch = NULL;
    mixer->lender->open_requests--;
    device->groups.preparing = NULL;
    device->compiles--;
    mixer_drop(mixer);
    if (group && mixer->executable)
        group->queues.max_units = mixer->plan.max_units;
    else if (group)
        give_up(mixer);
}

void plan_groups_cancel(struct plan_groups *groups)
{
    if (groups->preparing)
        groups->preparing->watch.cancelled = true;
}

/* Thread: the preparer. */
static void prepare(struct task *task)
{
    struct mixer *mixer = CONTAINER_OF(task, struct mixer, task);
    struct backend *backend = mixer->device->backend;
    struct binding binding = {.weights = mixer->lender->weight_addresses,
                              .scratch = mixer->scratch ? mixer->scratch->memory : NULL,
                              .on_device = device_call_of(mixer->device),
                              .watch = &mixer->watch};
    for (int stream = 0; stream < backend->streams; stream++)
        binding.arenas[stream] = mixer->arenas->arenas[stream]->memory;
    const uint64_t start_ns = clock_now_ns();
    if (backend->ops->prepare(backend, &mixer->plan, &binding, &mixer->executable, &mixer->error) ==
        GPUD_OK)
        log_debug("models with the same plan can share batches, after %.0f ms",
                  (double)(clock_now_ns() - start_ns) / NS_PER_MS);
    task->run = end_preparation;
    device_post(mixer->device, task);
}

static void start_preparation(struct device *device, struct runner *lender)
{
    struct mixer *mixer = malloc(sizeof *mixer);
    lender->group->retry_ns = device->now_ns + WINDOW_NS;
    if (!mixer)
        return;
    const struct signature *signature = lender->plan->signature;
    *mixer = (struct mixer){{.run = prepare},
                            device,
                            lender->group,
                            lender,
                            .holds = 1,
                            .plan = *lender->plan,
                            .signature = {signature->input_count, signature->output_count}};
    sem_init(&mixer->unused, 0, 0);
    mixer->watch.deadline_ns = NEVER;
    mixer->plan.signature = &mixer->signature;
    mixer->plan.size_template = NULL;
    mixer->plan.is_mixed = true;
    mixer->plan.max_units = runner_mixed_units(lender);

    const struct backend *backend = device->backend;
    if (blocks_take_arenas(device, backend->ops->arena_bytes(backend, &mixer->plan), &mixer->arenas,
                           &mixer->error) != GPUD_OK) {
        give_up(mixer);
        return;
    }
    /* Without this, it still succeeds if the plan has been tuned before. */
    pool_alloc(&device->pool, backend_scratch_bytes(backend, &mixer->plan), &mixer->scratch,
               &mixer->error);
    lender->group->mixer = mixer;
    lender->open_requests++; /* Evicting it would have to wait for the preparation. */
    device->groups.preparing = mixer;
    device->compiles++;
    workers_post(device->groups.preparer, &mixer->task);
}

void plan_group_note_batch(struct runner *runner, int64_t units)
{
    struct plan_group *group = runner->group;
    if (!group || group->mixer || group->members == 1)
        return;
    struct device *device = runner->model->device;
    if (device->now_ns - group->window_ns > WINDOW_NS) {
        group->window_ns = device->now_ns;
        group->contended_batches = 0;
    }
    group->contended_batches += units <= group->queues.small_units && group->last &&
                                group->last != runner &&
                                device->open_requests > runner->open_requests;
    group->last = runner;
    if (group->contended_batches >= CONTENDED_BATCHES && device->now_ns >= group->retry_ns &&
        !device->groups.preparing && !device->draining)
        start_preparation(device, runner);
}

/* ---- Members ---- */

struct queue_group *plan_group_queues(const struct runner *runner)
{
    return runner->group ? &runner->group->queues : NULL;
}

bool plan_group_has_others(const struct runner *runner)
{
    return runner->group && runner->group->members > 1;
}

static struct plan_group *find_group(const struct device *device, struct digest key)
{
    LIST_EACH (link, &device->groups.all) {
        struct plan_group *group = CONTAINER_OF(link, struct plan_group, in_device);
        if (digest_equal(group->key, key))
            return group;
    }
    return NULL;
}

static void join(void *argument)
{
    struct runner *runner = argument;
    struct device *device = runner->model->device;
    const struct plan *plan = runner->plan;
    struct digest key = runner->digest;
    digest_add_word(&key, plan->hidden_inputs);
    digest_add_word(&key, plan->hidden_outputs);
    struct plan_group *group = find_group(device, key);
    if (!group) {
        group = malloc(sizeof *group);
        if (!group)
            return;
        /* Where batches cannot be mixed, no queue is small. */
        *group = (struct plan_group){
            .key = key,
            .queues.small_units = min_i64(small_units_of(runner), runner_mixed_units(runner) - 1)};
        list_append(&device->groups.all, &group->in_device);
    }
    group->members++;
    runner->group = group;
}

gpud_status plan_group_join(struct runner *runner, gpud_error *err)
{
    if (runner->weight_bytes == 0)
        return GPUD_OK;
    device_call(runner->model->device, join, runner);
    plan_queues_group(&runner->queues, plan_group_queues(runner));
    return runner->group ? GPUD_OK : error_no_memory(err);
}

struct departure {
    struct runner *runner;
    struct mixer *mixer; /* The one that it hosted, or NULL. */
};

static void leave(void *argument)
{
    struct departure *departure = argument;
    struct plan_group *group = departure->runner->group;
    if (group->mixer && group->mixer->lender == departure->runner) {
        departure->mixer = group->mixer;
        departure->mixer->group = NULL;
        departure->mixer->watch.cancelled = true;
        if (departure->mixer->holds == 0)
            sem_post(&departure->mixer->unused);
        group->mixer = NULL;
        group->queues.max_units = 0;
        group->retry_ns = 0;
    }
    if (group->last == departure->runner)
        group->last = NULL;
    departure->runner->group = NULL;
    if (--group->members == 0) {
        list_remove(&group->in_device);
        free(group);
    }
}

void plan_group_leave(struct runner *runner)
{
    if (!runner->group)
        return;
    struct device *device = runner->model->device;
    struct departure departure = {runner};
    device_call(device, leave, &departure);
    if (!departure.mixer)
        return;
    while (sem_wait(&departure.mixer->unused) != 0)
        continue;
    if (departure.mixer->executable)
        device->backend->ops->destroy(device->backend, departure.mixer->executable);
    device_call(device, free_mixer, departure.mixer);
}
