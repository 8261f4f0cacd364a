/* Launches the scheduler's batches on free streams, and ends them. */
#include <inttypes.h>
#include <string.h>

#include "common/clock.h"
#include "common/log.h"
#include "device/clients/lanes.h"
#include "device/plans/runner.h"
#include "device/state.h"

static struct request *request_of(const struct piece *piece)
{
    return CONTAINER_OF(piece->job, struct request, job);
}

/* The address at which the device can use a batch's port where it lies, or NULL. */
static void *direct_address(const struct batch *batch, const struct plan_port *port,
                            const struct span *span)
{
    const struct piece *piece = &batch->pieces[0];
    if (batch->piece_count > 1 || !span->device ||
        !(piece->job->units == 1 || plan_port_is_dense(port)))
        return NULL;
    char *address = span->device + (size_t)piece->first * port->unit_bytes;
    return (uintptr_t)address % LAUNCH_ALIGNMENT == 0 ? address : NULL;
}

static void *gather_input(const struct stream *stream, struct span staging, size_t index)
{
    const struct batch *batch = &stream->batch;
    const struct plan_port *port = &stream->runner->plan->inputs[index];
    void *direct = direct_address(batch, port, &request_of(&batch->pieces[0])->inputs[index]);
    if (direct)
        return direct;
    size_t offset = stream->runner->input_offsets[index];
    char *next = staging.host + offset;
    for (size_t i = 0; i < batch->piece_count; i++) {
        const struct piece *piece = &batch->pieces[i];
        plan_port_pack(port, request_of(piece)->inputs[index].host, piece->job->units, piece->first,
                       piece->count, next);
        next += (size_t)piece->count * port->unit_bytes;
    }
    return staging.device + offset;
}

static void *aim_output(struct stream *stream, struct span staging, size_t index)
{
    const struct batch *batch = &stream->batch;
    const struct request_output *output = request_of(&batch->pieces[0])->outputs_by_port[index];
    void *direct =
        output ? direct_address(batch, &stream->runner->plan->outputs[index], &output->span) : NULL;
    stream->staged_outputs[index] = !direct;
    return direct ? direct : staging.device + stream->runner->output_offsets[index];
}

static void scatter_output(const struct stream *stream, struct span staging, size_t index)
{
    const struct plan_port *port = &stream->runner->plan->outputs[index];
    const char *next = staging.host + stream->runner->output_offsets[index];
    for (size_t i = 0; i < stream->batch.piece_count; i++) {
        const struct piece *piece = &stream->batch.pieces[i];
        const struct request *request = request_of(piece);
        const struct request_output *output = request->outputs_by_port[index];
        /* After a fault, the staging may still hold an earlier batch's bytes. */
        if (output && request->error.status == GPUD_OK && !request->overflowed)
            plan_port_unpack(port, next, piece->job->units, piece->first, piece->count,
                             output->span.host);
        next += (size_t)piece->count * port->unit_bytes;
    }
}

/* Frees the stream. A request is in at most one piece of a batch. */
static void end_batch(struct device *device, struct stream *stream, const gpud_error *failure)
{
    stream->runner = NULL;
    device->running_batches--;
    if (device->isolated == stream)
        device->isolated = NULL;
    scheduler_done(&device->scheduler, &stream->batch, device->now_ns);
    for (size_t i = 0; i < stream->batch.piece_count; i++) {
        struct request *request = request_of(&stream->batch.pieces[i]);
        if (failure)
            request_fail(request, failure);
        else
            request_settle(request);
    }
    device->recent_concurrency -= (device->recent_concurrency + 15) / 16;
}

/* A loop is cut short only once none of the batch's calls has time left. */
static uint64_t loop_deadline_ns(const struct stream *stream)
{
    uint64_t latest_ns = 0;
    for (size_t i = 0; i < stream->batch.piece_count; i++)
        latest_ns = max_size(latest_ns, stream->batch.pieces[i].job->deadline_ns);
    return min_size(latest_ns, stream->launched_ns + MAX_LOOPING_NS);
}

static gpud_status launch(struct device *device, struct stream *stream, gpud_error *err)
{
    const struct runner *runner = stream->runner;
    const struct signature *signature = runner->plan->signature;
    int index = (int)(stream - device->streams);
    struct span staging = runner->staging[index];
    void *inputs[MAX_PORTS], *outputs[MAX_PORTS];
    for (size_t i = 0; i < signature->input_count; i++)
        inputs[i] = gather_input(stream, staging, i);
    for (size_t i = 0; i < signature->output_count; i++)
        outputs[i] = aim_output(stream, staging, i);
    if (runner->plan->fault_count > 0)
        memset(staging.host + runner->faults_offset, 0,
               (size_t)stream->batch.units * sizeof(uint32_t));

    device->seed += UINT64_C(0x9e3779b97f4a7c15);
    struct launch work = {stream->batch.units, inputs, outputs,
                          (uint32_t *)(staging.device + runner->faults_offset), device->seed};
    if (runner->plan->program.loop_fault)
        work.deadline_ns = loop_deadline_ns(stream);
    return device->backend->ops->launch(device->backend, runner->executable, index, &work, err);
}

static void count_launch(const struct stream *stream)
{
    struct model_stats *stats = stream->runner->model->stats;
    counter_add(&stats->batches, 1);
    counter_add(&stats->units, (uint64_t)stream->batch.units);
    histogram_add(&stats->batch_units, (uint64_t)stream->batch.units, 1);
    for (size_t i = 0; i < stream->batch.piece_count; i++) {
        const struct piece *piece = &stream->batch.pieces[i];
        if (piece->first == 0 && !request_of(piece)->needs_range)
            histogram_add(&stats->queue_time, stream->launched_ns - request_of(piece)->arrival_ns,
                          NS_PER_US);
    }
}

static void start_batch(struct device *device, struct stream *stream)
{
    stream->runner = request_of(&stream->batch.pieces[0])->runner;
    stream->launched_ns = device->now_ns;
    device->running_batches++;
    gpud_error err;
    gpud_status status = device->lost ? GPUD_OK : launch(device, stream, &err);
    if (device->lost)
        end_batch(device, stream, &device_lost);
    else if (status == GPUD_UNAVAILABLE)
        streams_lose(device, &err);
    else if (status != GPUD_OK)
        end_batch(device, stream, &err);
    else
        count_launch(stream);
}

/* If the device is lost now, nothing else is to blame. */
static bool start_isolated(struct device *device)
{
    if (device->running_batches > 0)
        return false;
    start_batch(device, device->isolated);
    return true;
}

bool streams_launch(struct device *device)
{
    if (device->isolated)
        return start_isolated(device);
    if (device->running_batches == device->backend->streams)
        return false;
    struct stream *stream = device->streams;
    while (stream->runner)
        stream++;

    struct list expired;
    list_init(&expired);
    bool due = scheduler_take(&device->scheduler, device->now_ns, &stream->batch, &expired);
    bool any = due || !list_is_empty(&expired);
    for (struct list *link; (link = list_pop(&expired));)
        request_fail(CONTAINER_OF(link, struct request, job.in_flow), &request_late);
    if (due && request_of(&stream->batch.pieces[0])->retried)
        device->isolated = stream;
    else if (due)
        start_batch(device, stream);
    return any;
}

static void fail_faulty_requests(const struct stream *stream, struct span staging)
{
    const struct plan *plan = stream->runner->plan;
    const uint32_t *faults = (const uint32_t *)(staging.host + stream->runner->faults_offset);
    for (size_t i = 0; i < stream->batch.piece_count; i++) {
        const struct piece *piece = &stream->batch.pieces[i];
        for (int64_t unit = 0; unit < piece->count; unit++) {
            if (faults[unit] == 0)
                continue;
            if (faults[unit] == plan->program.overflow_fault) {
                request_overflow(request_of(piece));
                break;
            }
            gpud_error err;
            error_format(&err,
                         faults[unit] == plan->program.loop_fault ? GPUD_TIMEOUT : GPUD_INVALID,
                         "%s", plan->faults[min_size(faults[unit], plan->fault_count) - 1]);
            request_fail(request_of(piece), &err);
            break;
        }
        faults += piece->count;
    }
}

static void finish_batch(struct device *device, struct stream *stream)
{
    const struct runner *runner = stream->runner;
    struct span staging = runner->staging[stream - device->streams];
    if (runner->plan->fault_count > 0)
        fail_faulty_requests(stream, staging);
    for (size_t i = 0; i < runner->plan->signature->output_count; i++) {
        if (stream->staged_outputs[i])
            scatter_output(stream, staging, i);
    }
    uint64_t run_ns = device->now_ns - stream->launched_ns;
    histogram_add(&runner->model->stats->run_time, run_ns, NS_PER_US);
    counter_add(&runner->model->stats->request_run_ns, run_ns * stream->batch.piece_count);
    end_batch(device, stream, NULL);
}

void streams_lose(struct device *device, const gpud_error *cause)
{
    if (device->lost)
        return;
    gpud_error blame;
    error_format(&blame, GPUD_INTERNAL, "the device was lost while the request ran: %.900s",
                 cause->message);
    log_error("the device is lost: %s", cause->message);
    device->lost = true;
    alloc_queue_dismiss_all(&device->alloc_queue, &device_lost);
    for (int i = 0; i < device->backend->streams; i++) {
        if (device->streams[i].runner)
            end_batch(device, &device->streams[i], &blame);
    }
    lanes_publish(device);
    device->options.on_lost->run(device->options.on_lost);
}

static gpud_status poll_stream(struct device *device, int index, bool *done, gpud_error *err)
{
    gpud_status status = device->backend->ops->poll(device->backend, index, done, err);
    if (status == GPUD_OK && !*done &&
        device->now_ns - device->streams[index].launched_ns > device->batch_timeout_ns)
        return error_set(err, GPUD_UNAVAILABLE,
                         "a batch has run for over %" PRIu64 " ms, which is the batch-timeout",
                         device->batch_timeout_ns / NS_PER_MS);
    return status;
}

bool streams_poll(struct device *device)
{
    bool any = false;
    for (int i = 0; device->running_batches > 0 && i < device->backend->streams; i++) {
        if (!device->streams[i].runner)
            continue;
        bool done = false;
        gpud_error err;
        if (poll_stream(device, i, &done, &err) != GPUD_OK) {
            streams_lose(device, &err);
            return true;
        }
        if (done)
            finish_batch(device, &device->streams[i]);
        any |= done;
    }
    return any;
}
