#include "device/plans/model.h"

#include <stdlib.h>
#include <string.h>

#include "device/clients/client.h"
#include "device/plans/runner.h"
#include "device/state.h"

/* One compile, with its own copy of what it needs of the request that caused it. */
struct compile_job {
    struct task task;
    struct served_model *model;
    const struct device_client *client; /* Only ever compared: it may have gone. */
    struct fit fit;
    bool needs_range;
    struct runner *runner;
    struct list evicted;
    gpud_error error;
    struct argument arguments[]; /* Then MAX_KEY_BYTES for each. */
};

static bool have_rows_first(const struct plan_port *ports, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (ports[i].row_axis != 0)
            return false;
    }
    return true;
}

void model_fit_plan(struct served_model *model, struct plan *plan)
{
    if (model->max_units > 0)
        plan->max_units = min_i64(plan->max_units, model->max_units);
    if (model->summary)
        return;
    const char *reason = plan->batching_reason ? plan->batching_reason : "";
    size_t bytes = strlen(reason) + 1;
    struct batching_summary *summary = malloc(sizeof *summary + bytes);
    if (!summary)
        return;
    summary->batching = plan->batching;
    summary->max_units = plan->max_units;
    summary->rows_first = plan->batching == BATCH_ROWS &&
                          have_rows_first(plan->inputs, plan->signature->input_count) &&
                          have_rows_first(plan->outputs, plan->signature->output_count);
    memcpy(summary->reason, reason, bytes);
    model->summary = summary;
}

void model_add_runner(struct served_model *model, struct runner *runner)
{
    list_append(model->runners.next, &runner->in_model);
    model->plan_count++;
}

static void free_runners(struct list *runners)
{
    for (struct list *link; (link = list_pop(runners));)
        runner_free(CONTAINER_OF(link, struct runner, in_model));
}

/* By now, the device thread has opened every request that found the model by a handle. */
static void drop_first_hold(struct task *task)
{
    model_drop(CONTAINER_OF(task, struct served_model, retire));
}

void model_retire(struct served_model *model, struct task *released)
{
    model->released = released;
    model->retire.run = drop_first_hold;
    device_post(model->device, &model->retire);
}

void model_clear(struct served_model *model)
{
    if (!model->device)
        return;
    free_runners(&model->runners);
    free(model->summary);
    *model = (struct served_model){0};
}

static bool has_same_key(const struct compile_job *job, const struct request *request)
{
    for (size_t i = 0; i < job->model->source->signature.input_count; i++) {
        const struct argument *ours = &job->arguments[i], *theirs = &request->arguments[i];
        if (!shape_equal(&ours->shape, &theirs->shape) ||
            (theirs->data && !ours->data && request->inputs[i].bytes <= MAX_KEY_BYTES) ||
            (ours->data &&
             (!theirs->data || memcmp(ours->data, theirs->data, request->inputs[i].bytes) != 0)))
            return false;
    }
    return job->needs_range == request->needs_range;
}

static bool serves(const struct runner *runner, struct request *request)
{
    return model_plan_has_more_range(runner->model, runner->plan) == request->needs_range &&
           plan_match(runner->plan, request->arguments, &request->fit);
}

/* Takes out idle runners, oldest first, while there are more than `keep`. */
static void evict(struct compile_job *job, size_t keep)
{
    struct served_model *model = job->model;
    for (struct list *link = model->runners.previous, *newer;
         link != &model->runners && model->plan_count > keep; link = newer) {
        newer = link->previous;
        if (CONTAINER_OF(link, struct runner, in_model)->open_requests == 0) {
            list_move_to_end(&job->evicted, link);
            model->plan_count--;
        }
    }
}

static void compile_next(struct served_model *model, const struct device_client *last);

/* The device thread's part, once the loader has a runner or an error. */
static void install(void *argument)
{
    struct compile_job *job = argument;
    struct served_model *model = job->model;
    struct runner *runner = job->runner;
    if (runner) {
        evict(job, MAX_PLANS - 1);
        model_add_runner(model, runner);
    }
    LIST_EACH (link, &model->waiting) {
        struct request *request = CONTAINER_OF(link, struct request, in_model);
        if (runner && serves(runner, request)) {
            list_remove(link);
            request_enqueue(request, runner);
        } else if (!runner && has_same_key(job, request)) {
            request_fail(request, &job->error);
        }
    }
    model->compiling = false;
    compile_next(model, job->client);
}

static void evict_all_idle(void *argument)
{
    evict(argument, 0);
}

static gpud_status make_runner(struct compile_job *job, gpud_error *err)
{
    struct served_model *model = job->model;
    struct plan *plan;
    struct target target = model_target(model, job->needs_range);
    gpud_status status = compile(model->source, &target, job->arguments, &plan, err);
    if (status != GPUD_OK)
        return status;
    struct fit fit = job->fit;
    if (!plan_match(plan, job->arguments, &fit)) {
        plan_free(plan);
        return error_set(err, GPUD_INTERNAL, "a plan does not serve the call that it was made for");
    }
    model_fit_plan(model, plan);
    return runner_new(model, plan, &job->runner, err);
}

static void end_compile(struct task *task)
{
    struct compile_job *job = CONTAINER_OF(task, struct compile_job, task);
    job->model->device->compiles--;
    model_drop(job->model);
    free(job);
}

static void run_compile(struct task *task)
{
    struct compile_job *job = CONTAINER_OF(task, struct compile_job, task);
    struct device *device = job->model->device;
    if (make_runner(job, &job->error) == GPUD_NO_MEMORY) {
        /* Plans for other shapes may be holding the memory. */
        device_call(device, evict_all_idle, job);
        if (!list_is_empty(&job->evicted)) {
            free_runners(&job->evicted);
            make_runner(job, &job->error);
        }
    }
    device_call(device, install, job);
    free_runners(&job->evicted);
    job->task.run = end_compile;
    device_post(device, &job->task);
}

static struct compile_job *new_job(const struct request *request)
{
    size_t count = request_signature(request)->input_count;
    struct compile_job *job =
        malloc(sizeof *job + count * (sizeof *job->arguments + MAX_KEY_BYTES));
    if (!job)
        return NULL;
    *job = (struct compile_job){
        {.run = run_compile}, request->model, request->client, request->fit, request->needs_range};
    list_init(&job->evicted);
    char *keys = (char *)(job->arguments + count);
    for (size_t i = 0; i < count; i++) {
        const struct span *input = &request->inputs[i];
        job->arguments[i] = request->arguments[i];
        job->arguments[i].data = input->bytes > MAX_KEY_BYTES || !input->host
                                     ? NULL
                                     : memcpy(keys + i * MAX_KEY_BYTES, input->host, input->bytes);
    }
    return job;
}

/* Clients take turns, so one that sends ever new shapes does not hold up another's. */
static struct request *next_to_compile(struct served_model *model, const struct device_client *last)
{
    LIST_EACH (link, &model->waiting) {
        struct request *request = CONTAINER_OF(link, struct request, in_model);
        if (request->client != last)
            return request;
    }
    return CONTAINER_OF(model->waiting.next, struct request, in_model);
}

static void compile_next(struct served_model *model, const struct device_client *last)
{
    static const gpud_error late = {GPUD_TIMEOUT, "the deadline passed while plans were compiled"};
    static const gpud_error no_memory = {GPUD_NO_MEMORY, "out of host memory"};
    struct device *device = model->device;
    while (!model->compiling && !list_is_empty(&model->waiting)) {
        struct request *request = next_to_compile(model, last);
        bool expired = request->job.deadline_ns <= device->now_ns;
        struct compile_job *job = expired ? NULL : new_job(request);
        if (job) {
            model->compiling = true;
            device->compiles++;
            model_hold(model);
            device_post_to_loader(device, &job->task);
        } else {
            request_fail(request, expired ? &late : &no_memory);
        }
    }
}

void model_route(struct request *request)
{
    struct served_model *model = request->model;
    LIST_EACH (link, &model->runners) {
        struct runner *runner = CONTAINER_OF(link, struct runner, in_model);
        if (!serves(runner, request))
            continue;
        if (link != model->runners.next)
            list_move_to_end(model->runners.next, link);
        request_enqueue(request, runner);
        return;
    }
    list_append(&model->waiting, &request->in_model);
    compile_next(model, NULL);
}
