/* request_life.c: a request on the device thread, from its admission to its end. */
#include <inttypes.h>

#include "common/clock.h"
#include "common/log.h"
#include "device/clients/client.h"
#include "device/clients/device_operands.h"
#include "device/plans/runner.h"
#include "device/state.h"

/* A request in pinned memory that is at least this large runs alone, where it lies. Copying it
 * into a shared batch would cost more than a launch does, and it keeps the device busy
 * by itself. */
#define ALONE_BYTES (64 * KIB)
#define ALONE_UNITS 32

/* An ample batch has this share of the most work that one should hold, and is not so small that
 * reading the weights takes most of its time. */
#define AMPLE_SHARE (1.0 / 64)
#define MIN_AMPLE_UNITS 8

/* Finding the late ones takes a walk over all open requests. */
#define EXPIRY_INTERVAL_NS (5 * NS_PER_MS)

/* A retried request empties every stream, and any client can say that a request is one. So they
 * have an allowance, which a restart raises by as many as it can have lost. The others run like
 * any request. */
#define ISOLATIONS_AFTER_RESTART (MAX_STREAMS * MAX_PIECES)
#define ISOLATION_BURST 128
#define ISOLATION_INTERVAL_NS NS_PER_S

/* A guessed bound may grow 256 times over. */
#define MAX_GROWTH 4

const gpud_error request_late = {GPUD_TIMEOUT, "the deadline passed while the request waited"};
const gpud_error request_cancelled = {GPUD_CANCELLED, "the call was cancelled"};
const gpud_error device_lost = {GPUD_UNAVAILABLE, "the daemon has lost its device"};
const gpud_error device_stopping = {GPUD_UNAVAILABLE, "the daemon is stopping"};

static void admit_submitted(struct task *task)
{
    request_admit(CONTAINER_OF(task, struct request, task));
}

void request_submit(struct request *request)
{
    request->task.run = admit_submitted;
    device_post(request->client->device, &request->task);
}

static void open_request(struct device *device, struct request *request)
{
    request->runner = NULL;
    request->copies = 0;
    request->awaits_compile = false;
    request->overflowed = request->follows_overflow = request->outgrew = false;
    request->arrival_ns = device->now_ns - device->unseen_ns;
    request->job = (struct job){.deadline_ns = NEVER};
    if (request->timeout_us)
        request->job.deadline_ns = clock_after_us(device->now_ns, request->timeout_us);
    if (request->model) {
        model_hold(request->model);
        request->needs = model_usual_needs(request->model);
    }
    device->expiry_ns = min_size(device->expiry_ns, request->job.deadline_ns);
    list_init(&request->in_model);
    list_init(&request->in_arriving);
    list_append(&device->requests, &request->in_device);
    list_append(&request->client->requests, &request->in_client);
    device->busy_clients += request->client->open_requests++ == 0;
    device->open_requests++;
    device->recent_concurrency = max_size(device->recent_concurrency, device->open_requests);
}

static void close_request(struct device *device, struct request *request)
{
    struct device_client *client = request->client;
    struct served_model *model = request->model;
    device_operands_drop(request);
    cached_call_release(request);
    list_remove(&request->in_device);
    list_remove(&request->in_client);
    device->busy_clients -= --client->open_requests == 0;
    device->open_requests--;
    if (request->runner)
        request->runner->open_requests--;
    if (model && !request->comes_again) {
        counter_add(&model->stats->requests[request->error.status], 1);
        if (request->error.status != GPUD_OK)
            error_prefix(&request->error, "model '%s'", model->stats->name);
    }
    request->was_lost = request->error.status == GPUD_INTERNAL && device->lost;
    request->ops->finish(request);
    if (model)
        model_drop(model);
    device_client_settle(client);
}

static bool may_enter(const struct device *device, struct request *request)
{
    if (device->lost || device->draining) {
        request->error = device->lost ? device_lost : device_stopping;
        return false;
    }
    if (request->priority < GPUD_PRIORITY_LOW || request->priority > GPUD_PRIORITY_HIGH)
        return request_refuse(request, GPUD_INVALID, "expected a priority from %d to %d, got %d",
                              GPUD_PRIORITY_LOW, GPUD_PRIORITY_HIGH, request->priority);
    /* One client that fills the queue does not shut the others out. */
    size_t limit = device->options.queue_limit;
    if (device->open_requests > limit &&
        request->client->open_requests > limit / device->busy_clients)
        return request_refuse(
            request, GPUD_BUSY,
            "the queue is full: it holds %zu requests, %zu of them this client's, and "
            "its limit is %zu",
            device->open_requests - 1, request->client->open_requests - 1, limit);
    return true;
}

static bool may_isolate(struct device *device)
{
    if (device->stats->restarts > 0 && device->isolations < ISOLATIONS_AFTER_RESTART) {
        device->isolations++;
        return true;
    }
    uint64_t paid_ns = max_size(device->isolations_paid_ns, device->now_ns) + ISOLATION_INTERVAL_NS;
    if (paid_ns - device->now_ns > ISOLATION_BURST * ISOLATION_INTERVAL_NS)
        return false;
    device->isolations_paid_ns = paid_ns;
    return true;
}

void request_admit(struct request *request)
{
    struct device *device = request->client->device;
    open_request(device, request);
    request->retried = request->retried && may_isolate(device);
    if (request->error.status == GPUD_OK && may_enter(device, request) &&
        device_operands_hold(request) &&
        signature_check(request_signature(request), request->arguments, &request->fit,
                        &request->error) == GPUD_OK)
        model_route(request);
    else
        close_request(device, request);
}

static bool size_output(struct request *request, const struct plan *plan,
                        struct request_output *output)
{
    const struct plan_port *port = plan_output(plan, output->port, request->fit);
    const char *name = plan->signature->outputs[output->port].name;
    output->dtype = port->dtype;
    plan_output_shape(plan, output->port, request->fit, &output->shape);
    output->span = (struct span){.bytes = plan_port_bytes(port, request->fit.units)};
    if (output->shape.rank > GPUD_MAX_RANK)
        return request_refuse(request, GPUD_UNSUPPORTED,
                              "output '%s' has %d axes, and the limit is %d", name,
                              output->shape.rank, GPUD_MAX_RANK);
    if (output->span.bytes > SIZE_MAX / 2 / MAX_PORTS)
        return request_refuse(request, GPUD_NO_MEMORY,
                              "output '%s' is too large, at %" PRId64 " times %s", name,
                              request->fit.units, bytes_label(port->unit_bytes).chars);
    if (output->span.bytes > output->max_bytes)
        return request_refuse(request, GPUD_INVALID, "output '%s': %s %s needs %zu bytes, got %zu",
                              name, dtype_name(port->dtype), shape_label(&output->shape).chars,
                              output->span.bytes, output->max_bytes);
    return true;
}

static bool runs_alone(const struct request *request, const struct runner *runner)
{
    int64_t units = request->fit.units;
    if (units > runner->plan->max_units || request->retried)
        return true;
    bool pinned = request_signature(request)->input_count > 0 && request->inputs[0].device;
    return pinned && units >= ALONE_UNITS && (size_t)units * runner->unit_bytes >= ALONE_BYTES;
}

static bool place(struct request *request, const struct plan *plan)
{
    /* The outputs have kept their sizes and places from the run before. */
    if (request->follows_overflow && !plan->program.bound_fault)
        return device_operands_place(request, plan);
    for (size_t i = 0; i < request->output_count; i++) {
        if (!size_output(request, plan, &request->outputs[i]))
            return false;
    }
    return request->ops->place(request, &request->error) == GPUD_OK &&
           device_operands_place(request, plan);
}

/* Units that neither take nor give a byte are all alike, and a call can name trillions of them. */
static int64_t units_to_run(const struct request *request, const struct plan *plan)
{
    for (size_t i = 0; i < plan->signature->input_count; i++) {
        if (plan->inputs[i].unit_bytes > 0 && !plan->inputs[i].shared)
            return request->fit.units;
    }
    for (size_t i = 0; i < request->output_count; i++) {
        const struct plan_port *port = &plan->outputs[request->outputs[i].port];
        if (port->unit_bytes > 0 && !port->shared)
            return request->fit.units;
    }
    return 1;
}

/* The CPU runs one batch at a time, and pads none. */
static int64_t ample_units(const struct runner *runner)
{
    const struct target *target = &runner->model->target;
    const double flops = target->batch_flops * AMPLE_SHARE, unit_flops = runner->plan->unit_flops;
    if (!target->tensor_cores || unit_flops * (double)runner->plan->max_units < flops)
        return 0;
    return max_i64((int64_t)(flops / unit_flops), MIN_AMPLE_UNITS);
}

int request_priority(const struct request *request)
{
    return request->priority ? request->priority : request->model->priority;
}

void request_schedule(struct request *request)
{
    struct device *device = request->client->device;
    struct runner *runner = request->runner;
    request->units = units_to_run(request, runner->plan);
    if (request->copied_steps) {
        list_append(&device->arriving, &request->in_arriving);
        return;
    }
    const enum lookup_outcome outcome =
        request->model->result_cache ? cached_call_look_up(request) : LOOKUP_MISSED;
    if (outcome == LOOKUP_STARTED)
        return;
    if (outcome == LOOKUP_ANSWERED) {
        histogram_add(&request->model->stats->queue_time, 0, NS_PER_US);
        request_settle(request);
        return;
    }
    struct queue *queue =
        plan_queue(&runner->queues, request_priority(request), runs_alone(request, runner));
    queue->ample_units = ample_units(runner);
    request->job.units = request->units;
    if (!scheduler_add(&device->scheduler, queue, &request->client->share, &request->job,
                       device->now_ns)) {
        error_format(&request->error, GPUD_NO_MEMORY, "out of host memory");
        request_settle(request);
    }
}

static void fetch_or_schedule(struct request *request)
{
    if (request->copies == 0)
        device_operands_fetch(request);
    if (request->copies == 0)
        request_schedule(request);
}

void request_enqueue(struct request *request, struct runner *runner)
{
    request->runner = runner;
    runner->open_requests++;
    if (place(request, runner->plan) && device_operands_await_zeros(request))
        fetch_or_schedule(request);
    else
        request_settle(request);
}

void request_copied(struct request *request, const gpud_error *outcome)
{
    request->copies--;
    bool has_run = request->job.units > 0;
    if (outcome->status != GPUD_OK)
        request_fail(request, outcome);
    else if (!has_run && request->error.status == GPUD_OK)
        fetch_or_schedule(request);
    else
        request_settle(request);
}

void request_fail(struct request *request, const gpud_error *err)
{
    if (request->error.status == GPUD_OK)
        request->error = *err;
    model_stop_waiting(request);
    list_remove(&request->in_arriving);
    scheduler_withdraw(&request->job);
    request_settle(request);
}

void request_fault(struct request *request, uint32_t fault)
{
    const struct plan *plan = request->runner->plan;
    request->outgrew = fault == plan->program.bound_fault && request->needs.growth < MAX_GROWTH;
    if (fault == plan->program.overflow_fault || request->outgrew) {
        request->overflowed = true;
        list_remove(&request->in_arriving);
        scheduler_withdraw(&request->job);
        return;
    }
    gpud_error err;
    error_format(&err, fault == plan->program.loop_fault ? GPUD_TIMEOUT : GPUD_INVALID, "%s",
                 plan->faults[min_size(fault, plan->fault_count) - 1]);
    request_fail(request, &err);
}

/* Until a value of its own has overflowed, a model's padding is the likelier cause. */
static void note_overflow(struct request *request)
{
    struct served_model *model = request->model;
    const struct plan *plan = request->runner->plan;
    request->needs.zeroed_padding =
        plan->size_template && !plan->zeroes_padding && !model->has_overflowed;
    if (request->needs.zeroed_padding)
        return;
    counter_add(&model->stats->overflows, 1);
    if (!model->has_overflowed)
        log_warning("model '%s' version %" PRIu64 ": a value is beyond the range of fp16, so such "
                    "calls are run again in tf32; if they are many, load it in bf16 or tf32",
                    model->stats->name, model->version);
    model->has_overflowed = true;
    request->needs.range = true;
}

/* On a plan with larger bounds, zeroed padding or more range. */
static void run_again(struct request *request)
{
    if (request->outgrew)
        request->needs.growth++;
    else
        note_overflow(request);
    device_operands_unplace(request);
    cached_call_release(request);
    request->runner->open_requests--;
    request->runner = NULL;
    request->job = (struct job){.deadline_ns = request->job.deadline_ns};
    request->follows_overflow = !request->outgrew;
    request->overflowed = request->outgrew = false;
    model_route(request);
}

void request_settle(struct request *request)
{
    if (!job_is_over(&request->job) || request->copies > 0 || !list_is_empty(&request->in_arriving))
        return;
    if (request->overflowed && request->error.status == GPUD_OK) {
        run_again(request);
        return;
    }
    if (request->error.status == GPUD_OK) {
        request->model->zeroes_padding |= request->needs.zeroed_padding;
        device_operands_store(request);
    }
    if (request->copies == 0)
        close_request(request->client->device, request);
}

void requests_expire(struct device *device)
{
    uint64_t next_ns = NEVER;
    LIST_EACH (link, &device->requests) {
        struct request *request = CONTAINER_OF(link, struct request, in_device);
        if (request->job.deadline_ns > device->now_ns)
            next_ns = min_size(next_ns, request->job.deadline_ns);
        else if (request->job.flow || !request->runner || !list_is_empty(&request->in_arriving))
            request_fail(request, &request_late);
    }
    device->expiry_ns = max_size(next_ns, device->now_ns + EXPIRY_INTERVAL_NS);
}
