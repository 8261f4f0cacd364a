#include "device/plans/profile.h"

#include "device/plans/runner.h"
#include "device/state.h"

static void end(struct task *task)
{
    struct profile *profile = CONTAINER_OF(task, struct profile, task);
    struct runner *runner = profile->runner;
    struct served_model *model = runner->model;
    pool_free(&model->device->pool, profile->scratch);
    if (profile->error.status != GPUD_OK)
        error_prefix(&profile->error, "profiling model '%s'", model->stats->name);
    profile->done->run(profile->done);
    runner->open_requests--;
    model->device->compiles--;
    model_drop(model);
}

static void time_steps(struct task *task)
{
    struct profile *profile = CONTAINER_OF(task, struct profile, task);
    struct device *device = profile->model->device;
    const struct binding binding = {.scratch = profile->scratch->memory,
                                    .on_device = device_call_of(device)};
    gpud_error err;
    tuning_finish(profile->runner);
    if (device->backend->ops->profile(device->backend, profile->runner->executable, profile->units,
                                      &binding, &profile->sink, &err) != GPUD_OK)
        profile->error = err;
    task->run = end;
    device_post(device, task);
}

void profile_start(struct profile *profile, const struct request *request)
{
    profile->error = request->error;
    if (profile->error.status != GPUD_OK) {
        profile->done->run(profile->done);
        return;
    }
    struct runner *runner = profile->runner = request->runner;
    struct device *device = runner->model->device;
    profile->model = runner->model;
    profile->plan = runner->plan;
    profile->units = min_i64(max_i64(request->fit.units, 1), runner->plan->max_units);
    profile->scratch = NULL;

    /* An open request keeps the runner from eviction, and a drain waits for a compile. */
    model_hold(runner->model);
    runner->open_requests++;
    device->compiles++;
    gpud_error err;
    if (pool_alloc(&device->pool, backend_scratch_bytes(device->backend, runner->plan),
                   &profile->scratch, &err) == GPUD_OK) {
        profile->task.run = time_steps;
        device_post_to_loader(device, &profile->task);
    } else {
        profile->error = err;
        end(&profile->task);
    }
}
