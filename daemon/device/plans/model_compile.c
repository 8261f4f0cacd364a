/* model_compile.c: the compiles that calls cause. Clients take turns at the compilers. */
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "device/clients/client.h"
#include "device/plans/runner.h"
#include "device/state.h"

#define MAX_FAILURES 64 /* For each model. */
#define FAILURE_MEMORY_NS (300 * NS_PER_S)

/* A caller whose timeout is shorter than the compile still gets its plan in the end. */
#define MAX_CANCELLATIONS 2

/* Finding that a shape cannot be padded takes many lowerings, so a model that keeps refusing is
 * tried only now and then. */
#define MAX_PADDING_REFUSALS 4
#define PADDING_RETRY_INTERVAL 16

/* A compile that gave no plan. */
struct compile_record {
    struct list in_model;
    struct digest call;
    uint64_t ended_ns;
    int cancellations;
    gpud_error error;
};

/* One compile, with its own copy of what it needs of the request that caused it. */
struct compile_job {
    struct task task;
    struct served_model *model;
    struct digest digest;
    struct fit fit;
    struct plan_needs needs;
    bool pads, is_first_shape;
    bool is_ahead, persists; /* No request waits for it; it goes on even if none does. */
    struct compile_watch watch;

    struct runner *runner;
    struct plan_sizes *sizes;
    gpud_error error, padding_refusal;
    struct argument call[]; /* Then MAX_KEY_BYTES for each. */
};

/* Covers all that a compile may read of the call. */
static struct digest digest_call(const struct request *request)
{
    struct digest d = {0};
    const struct plan_needs *needs = &request->needs;
    digest_add_word(&d, (uint64_t)needs->growth << 2 | needs->range << 1 | needs->zeroed_padding);
    for (size_t i = 0; i < request_signature(request)->input_count; i++) {
        const struct shape *shape = &request->arguments[i].shape;
        const struct span *input = &request->inputs[i];
        digest_add(&d, shape->dims, (size_t)shape->rank * sizeof *shape->dims);
        digest_add_word(&d, (uint64_t)shape->rank);
        if (input->host && input->bytes <= MAX_KEY_BYTES)
            digest_add(&d, input->host, input->bytes);
    }
    return d;
}

static struct compile_record *find_record(const struct served_model *model, struct digest call)
{
    LIST_EACH (link, &model->failures) {
        struct compile_record *record = CONTAINER_OF(link, struct compile_record, in_model);
        if (digest_equal(record->call, call))
            return record;
    }
    return NULL;
}

/* Memory that ran short may be there the next time. */
static bool is_lasting(gpud_status status)
{
    return status == GPUD_INVALID || status == GPUD_UNSUPPORTED;
}

const gpud_error *compile_failure(const struct request *request)
{
    const struct served_model *model = request->model;
    const struct compile_record *record =
        list_is_empty(&model->failures) ? NULL : find_record(model, digest_call(request));
    return record && is_lasting(record->error.status) &&
                   model->device->now_ns - record->ended_ns < FAILURE_MEMORY_NS
               ? &record->error
               : NULL;
}

static void remember_failure(const struct compile_job *job)
{
    struct served_model *model = job->model;
    struct compile_record *record = find_record(model, job->digest);
    if (!record) {
        record = model->failure_count < MAX_FAILURES
                     ? malloc(sizeof *record)
                     : CONTAINER_OF(list_pop(&model->failures), struct compile_record, in_model);
        if (!record)
            return;
        model->failure_count += model->failure_count < MAX_FAILURES;
        *record = (struct compile_record){.call = job->digest};
        list_append(&model->failures, &record->in_model);
    }
    record->ended_ns = model->device->now_ns;
    record->cancellations += job->error.status == GPUD_CANCELLED;
    record->error = job->error;
}

void compile_forget_failures(struct served_model *model)
{
    for (; model->failure_count > 0; model->failure_count--)
        free(CONTAINER_OF(list_pop(&model->failures), struct compile_record, in_model));
}

/* ---- On a compiler ---- */

gpud_status compile_counted(struct served_model *model, const struct argument *call,
                            struct plan_needs needs, bool pads, struct compile_watch *watch,
                            struct plan **out, gpud_error *err)
{
    struct target target = model_target(model, needs);
    watch->deadline_ns = clock_now_ns() + model->device->plans.compile_timeout_ns;
    target.watch = watch;
    gpud_status status = (pads ? compile_padded : compile)(model->source, &target, call, out, err);
    model->stats->compiles += status == GPUD_OK || !pads;
    if (status == GPUD_OK)
        model_fit_plan(model, *out);
    return status;
}

/* NULL if the call needs an exact plan. */
static struct plan *make_padded_plan(struct compile_job *job)
{
    struct served_model *model = job->model;
    struct plan *plan = NULL;
    struct fit fit = job->fit;
    if (compile_counted(model, job->call, job->needs, true, &job->watch, &plan,
                        &job->padding_refusal) == GPUD_OK &&
        plan_match(plan, job->call, &fit) &&
        plan_bind(plan, model->source, &model->target, job->call, &job->sizes,
                  &job->padding_refusal) == GPUD_OK)
        return plan;
    plan_free(plan);
    return NULL;
}

static gpud_status make_runner(struct compile_job *job, bool pads, gpud_error *err)
{
    struct plan *plan = NULL;
    gpud_status status = GPUD_OK;
    if (!pads)
        status = compile_counted(job->model, job->call, job->needs, false, &job->watch, &plan, err);
    else if (!(plan = make_padded_plan(job)))
        status = GPUD_UNSUPPORTED;
    struct fit fit = job->fit;
    if (status == GPUD_OK && !plan_match(plan, job->call, &fit))
        status =
            error_set(err, GPUD_INTERNAL, "a plan does not serve the call that it was made for");
    if (status == GPUD_OK)
        status = compile_watch_check(&job->watch, err);
    if (status == GPUD_OK)
        return model_new_runner(job->model, plan, job->call, (struct patience){0, &job->watch},
                                &job->runner, err);
    plan_free(plan);
    return status;
}

static void install(void *argument);
static void end_compile(struct task *task);

/* An exact plan is the fallback for every failure of a padded one, which also needs more memory. */
static void run_compile(struct task *task)
{
    struct compile_job *job = CONTAINER_OF(task, struct compile_job, task);
    struct served_model *model = job->model;
    const uint64_t start_ns = clock_now_ns();
    if (make_runner(job, job->pads, &job->error) != GPUD_OK && job->pads && !job->is_ahead)
        make_runner(job, false, &job->error);
    const uint64_t took_ns = clock_now_ns() - start_ns;
    model->stats->compile_ns += took_ns;
    if (job->runner)
        log_debug("model '%s': %s plan for %s took %.0f ms", model->stats->name,
                  plan_is_padded(job->runner->plan) ? "a padded" : "an exact",
                  shape_label(&job->runner->plan->inputs[0].shape).chars,
                  (double)took_ns / NS_PER_MS);
    device_call(model->device, install, job);
    plan_cache_trim(model);
    job->task.run = end_compile;
    device_post(model->device, &job->task);
}

/* ---- On the device thread ---- */

static void add_runner(struct compile_job *job)
{
    struct served_model *model = job->model;
    struct runner *runner = job->runner;
    runner->use.is_provisional = job->is_first_shape;
    runner->use.used_ns = model->device->now_ns;
    model_add_runner(model, runner);
    if (plan_is_padded(runner->plan)) {
        struct shape_binding *binding = binding_add(runner, job->call, job->sizes);
        job->sizes = NULL;
        model->unpadded_compiles = 0;
        if (binding)
            binding->has_tightest_plan = true;
    } else if (job->padding_refusal.status == GPUD_UNSUPPORTED && !model->has_logged_exact) {
        model->has_logged_exact = true;
        log_info("model '%s': a shape has a plan of its own: %s", model->stats->name,
                 job->padding_refusal.message);
    }
}

/* Requests that a cancelled compile would have served, and came too late to save it,
 * start another. */
static void install(void *argument)
{
    struct compile_job *job = argument;
    struct served_model *model = job->model;
    if (job->runner)
        add_runner(job);
    else if (!job->is_ahead)
        remember_failure(job);
    /* A call that is wrong or abandoned says nothing about padding. */
    if (!job->runner && !job->is_ahead && model->unpadded_compiles > 0)
        model->unpadded_compiles--;
    const bool has_failed = !job->runner && !job->is_ahead && job->error.status != GPUD_CANCELLED;
    LIST_EACH (link, &model->waiting) {
        struct request *request = CONTAINER_OF(link, struct request, in_model);
        if (has_failed && request->awaits_compile &&
            digest_equal(digest_call(request), job->digest))
            request_fail(request, &job->error);
    }
    model_route_waiting(model, true);
    model->stats->tunings -= job->is_ahead;
    model->compile = NULL;
    model->device->plans.running_compiles--;
    compiles_dispatch(model->device);
}

static void end_compile(struct task *task)
{
    struct compile_job *job = CONTAINER_OF(task, struct compile_job, task);
    job->model->device->compiles--;
    model_drop(job->model);
    free(job->sizes);
    free(job);
}

static struct compile_job *new_job(const struct request *request)
{
    size_t count = request_signature(request)->input_count;
    struct compile_job *job = malloc(sizeof *job + count * (sizeof *job->call + MAX_KEY_BYTES));
    if (!job)
        return NULL;
    *job = (struct compile_job){{.run = run_compile},
                                request->model,
                                digest_call(request),
                                {request->fit.units, request->fit.stacking},
                                request->needs};
    char *keys = (char *)(job->call + count);
    for (size_t i = 0; i < count; i++) {
        const struct span *input = &request->inputs[i];
        job->call[i] = request->arguments[i];
        job->call[i].data = input->bytes > MAX_KEY_BYTES || !input->host
                                ? NULL
                                : memcpy(keys + i * MAX_KEY_BYTES, input->host, input->bytes);
    }
    return job;
}

static void start(struct compile_job *job)
{
    struct device *device = job->model->device;
    job->model->compile = job;
    device->plans.running_compiles++;
    device->compiles++;
    model_hold(job->model);
    workers_post(device->plans.compilers, &job->task);
}

bool compile_ahead(const struct request *request, bool pads)
{
    const struct device *device = request->model->device;
    if (request->model->compile || device->draining ||
        device->plans.running_compiles >= device->plans.compiler_count - 1)
        return false;
    struct compile_job *job = new_job(request);
    if (!job)
        return false;
    job->pads = pads;
    job->is_ahead = job->persists = true;
    job->model->stats->tunings++;
    start(job);
    return true;
}

/* A client that has had a compile goes behind all the requests that came before that. */
static uint64_t turn_of(const struct request *request)
{
    return max_size(request->arrival_ns, request->client->compiled_ns);
}

static struct request *next_to_compile(const struct device *device)
{
    struct request *next = NULL;
    LIST_EACH (link, &device->requests) {
        struct request *request = CONTAINER_OF(link, struct request, in_device);
        if (request->awaits_compile && !request->model->compile &&
            (!next || turn_of(request) < turn_of(next)))
            next = request;
    }
    return next;
}

/* Would a padded plan for `roomy` have room for the request? */
static bool has_room_for(const struct request *roomy, const struct request *request)
{
    bool has_room = plan_needs_equal(roomy->needs, request->needs);
    for (size_t i = 0; has_room && i < request_signature(request)->input_count; i++) {
        const struct shape *room = &roomy->arguments[i].shape, *own = &request->arguments[i].shape;
        has_room = room->rank == own->rank;
        for (int axis = 0; has_room && axis < own->rank; axis++)
            has_room = lengths_capacity(room->dims[axis]) >= lengths_capacity(own->dims[axis]);
    }
    return has_room;
}

/* One plan for the largest of a client's waiting calls spares the others their compiles. */
static struct request *roomiest_beside(struct request *request)
{
    struct request *roomiest = request;
    LIST_EACH (link, &request->model->waiting) {
        struct request *other = CONTAINER_OF(link, struct request, in_model);
        if (other->awaits_compile && other->client == request->client &&
            has_room_for(other, roomiest) && !has_room_for(roomiest, other) &&
            model_wants_padding(other, &(bool){false}))
            roomiest = other;
    }
    return roomiest;
}

static bool tries_padding(struct served_model *model)
{
    const uint64_t refusals = model->unpadded_compiles++;
    return refusals < MAX_PADDING_REFUSALS || refusals % PADDING_RETRY_INTERVAL == 0;
}

void compiles_dispatch(struct device *device)
{
    static const gpud_error late = {GPUD_TIMEOUT, "the deadline passed while plans were compiled"};
    static const gpud_error no_memory = {GPUD_NO_MEMORY, "out of host memory"};
    while (device->plans.running_compiles < device->plans.compiler_count) {
        struct request *request = next_to_compile(device);
        if (!request)
            return;
        if (request->job.deadline_ns <= device->now_ns) {
            request_fail(request, &late);
            continue;
        }
        bool is_first_shape;
        const bool pads =
            model_wants_padding(request, &is_first_shape) && tries_padding(request->model);
        struct compile_job *job = new_job(pads ? roomiest_beside(request) : request);
        if (!job) {
            request_fail(request, &no_memory);
            continue;
        }
        const struct compile_record *record = find_record(job->model, job->digest);
        job->persists = record && record->cancellations >= MAX_CANCELLATIONS;
        job->pads = pads;
        job->is_first_shape = is_first_shape;
        job->model->has_many_shapes |= !job->is_first_shape;
        request->client->compiled_ns = device->now_ns + 1;
        start(job);
    }
}

/* The rows are not known yet, so a call may want an exact plan if only one size differs. */
static bool may_want(const struct compile_job *job, const struct request *request)
{
    for (size_t i = 0; i < request_signature(request)->input_count; i++) {
        const struct shape *own = &job->call[i].shape, *other = &request->arguments[i].shape;
        int differences = 0;
        for (int axis = 0; axis < own->rank; axis++)
            differences += job->pads ? other->dims[axis] > lengths_capacity(own->dims[axis])
                                     : other->dims[axis] != own->dims[axis];
        if (own->rank != other->rank || differences > 1)
            return false;
    }
    return true;
}

void model_stop_waiting(struct request *request)
{
    struct compile_job *job = request->awaits_compile ? request->model->compile : NULL;
    request->awaits_compile = false;
    list_remove(&request->in_model);
    if (!job || job->persists)
        return;
    LIST_EACH (link, &job->model->waiting) {
        const struct request *other = CONTAINER_OF(link, struct request, in_model);
        if (other->awaits_compile && may_want(job, other))
            return;
    }
    job->watch.cancelled = true;
}
