/* Launches the scheduler's batches on free streams, and ends them. */
#include <inttypes.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/splitmix.h"
#include "device/clients/lanes.h"
#include "device/scheduling/cached_rows.h"
#include "device/scheduling/staging.h"

/* Frees the stream. A request is in at most one piece of a batch. */
static void end_batch(struct device *device, struct stream *stream, const gpud_error *failure)
{
    while (!copy_list_advance(&stream->copies))
        continue;
    stream->is_copying = stream->is_emptying = false;
    cached_rows_release(stream);
    stream->runner = NULL;
    if (stream->mixer)
        mixer_drop(stream->mixer);
    device->running_batches--;
    if (device->isolated == stream)
        device->isolated = NULL;
    stream->was_ahead = false;
    scheduler_done(&device->scheduler, &stream->batch, device->now_ns);
    for (size_t i = 0; i < stream->batch.piece_count; i++) {
        struct request *request = piece_request(&stream->batch.pieces[i]);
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

static bool start_copies(struct device *device, struct stream *stream)
{
    return copy_list_start(&stream->copies, device->row_helpers, MAX_COPY_HELPERS,
                           device->running_batches > 1);
}

static void stage(struct device *device, struct stream *stream)
{
    device->seed += SPLITMIX_STEP;
    stream->uses_cache = cached_rows_apply(stream);
    staging_fill(stream, device->seed, &stream->staged);
    for (size_t i = 0; i < stream->batch.share_count; i++)
        stream->launched_share_units[i] = stream->batch.shares[i].units;
    if (stream->uses_cache)
        stream->staged.work.units = cached_rows_remove(stream, ++device->batches_made);
    stream->launched_units = stream->staged.work.units;
    stream->is_copying = start_copies(device, stream);
}

static gpud_status launch(struct device *device, struct stream *stream, gpud_error *err)
{
    if (stream->launched_units == 0)
        return GPUD_OK;
    if (stream->runner->plan->program.loop_fault)
        stream->staged.work.deadline_ns = loop_deadline_ns(stream);
    struct executable *executable =
        stream->mixer ? mixer_executable(stream->mixer) : stream->runner->executable;
    gpud_status status =
        launch_ahead_claim(device, stream)
            ? GPUD_OK
            : device->backend->ops->launch(device->backend, executable,
                                           stream_index(device, stream), &stream->staged.work, err);
    if (status == GPUD_OK)
        launch_ahead_follow(device, stream);
    if (status == GPUD_OK && stream->uses_cache)
        cached_rows_keep_inputs(stream, device->row_helpers);
    return status;
}

/* Each model counts its own share of a mixed batch as a batch. */
static void count_share(const struct stream *stream, const struct share *share, int64_t units)
{
    struct model_stats *stats = share_runner(share)->model->stats;
    if (units > 0) {
        counter_add(&stats->batches, 1);
        counter_add(&stats->mixed_batches, stream->mixer != NULL);
        counter_add(&stats->units, (uint64_t)units);
        histogram_add(&stats->batch_units, (uint64_t)units, 1);
    }
    for (size_t i = 0; i < share->piece_count; i++) {
        const struct piece *piece = &share->pieces[i];
        if (piece->first == 0 && !piece_request(piece)->follows_overflow)
            histogram_add(&stats->queue_time,
                          stream->launched_ns - piece_request(piece)->arrival_ns, NS_PER_US);
    }
}

static void count_launch(const struct stream *stream)
{
    for (size_t i = 0; i < stream->batch.share_count; i++)
        count_share(stream, &stream->batch.shares[i], stream->launched_share_units[i]);
    if (!stream->mixer)
        plan_group_note_batch(stream->runner, stream->batch.units);
}

/* Ends the batch if it cannot be launched, and then returns false. */
static bool try_launch(struct device *device, struct stream *stream)
{
    gpud_error err;
    gpud_status status = device->lost ? GPUD_OK : launch(device, stream, &err);
    if (device->lost)
        end_batch(device, stream, &device_lost);
    else if (status == GPUD_UNAVAILABLE)
        streams_lose(device, &err);
    else if (status != GPUD_OK)
        end_batch(device, stream, &err);
    return stream->runner != NULL;
}

static void launch_batch(struct device *device, struct stream *stream)
{
    if (try_launch(device, stream))
        count_launch(stream);
}

static void start_batch(struct device *device, struct stream *stream)
{
    stream->runner = share_runner(&stream->batch.shares[0]);
    stream->mixer = stream->batch.share_count > 1 ? mixer_hold(stream->runner) : NULL;
    stream->staging = stream->runner->staging[stream_index(device, stream)];
    stream->launched_ns = device->now_ns;
    device->running_batches++;
    if (!device->lost)
        stage(device, stream);
    if (!stream->is_copying)
        launch_batch(device, stream);
}

bool streams_advance_copies(struct device *device)
{
    bool any = false;
    for (struct stream *stream = device->streams; stream < device->streams + MAX_STREAMS;
         stream++) {
        if (!stream->is_copying && !stream->is_emptying)
            continue;
        any = true;
        if (!copy_list_advance(&stream->copies))
            continue;
        stream->is_copying = false;
        if (stream->is_emptying)
            end_batch(device, stream, NULL);
        else
            launch_batch(device, stream);
    }
    return any;
}

/* The request runs alone, so if the device is lost now, it is the cause. */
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
    struct stream *stream = launch_ahead_choose_stream(device);
    if (!stream)
        return false;

    struct list expired;
    list_init(&expired);
    bool due = scheduler_take(&device->scheduler, device->now_ns, &stream->batch, &expired);
    bool any = due || !list_is_empty(&expired);
    for (struct list *link; (link = list_pop(&expired));)
        request_fail(CONTAINER_OF(link, struct request, job.in_flow), &request_late);
    if (due && piece_request(&stream->batch.pieces[0])->retried)
        device->isolated = stream;
    else if (due)
        start_batch(device, stream);
    return any;
}

static void finish_batch(struct device *device, struct stream *stream)
{
    if (stream->uses_cache)
        cached_rows_restore(stream);
    staging_empty(stream);
    uint64_t run_ns = device->now_ns - stream->launched_ns;
    for (size_t i = 0; i < stream->batch.share_count; i++) {
        const struct share *share = &stream->batch.shares[i];
        struct model_stats *stats = share_runner(share)->model->stats;
        if (stream->launched_share_units[i] > 0)
            histogram_add(&stats->run_time, run_ns, NS_PER_US);
        counter_add(&stats->request_run_ns, run_ns * share->piece_count);
    }
    stream->is_emptying = start_copies(device, stream);
    if (!stream->is_emptying)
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
        struct stream *stream = &device->streams[i];
        if (stream->runner)
            end_batch(device, stream, stream->is_emptying ? NULL : &blame);
    }
    lanes_publish(device);
    device->options.on_lost->run(device->options.on_lost);
}

bool stream_has_ended(struct device *device, const struct stream *stream, uint64_t since_ns)
{
    bool done = false;
    gpud_error err;
    gpud_status status =
        device->backend->ops->poll(device->backend, stream_index(device, stream), &done, &err);
    if (status == GPUD_OK && !done && device->now_ns - since_ns > device->batch_timeout_ns)
        status = error_set(&err, GPUD_UNAVAILABLE,
                           "a batch has run for over %" PRIu64 " ms, which is the batch-timeout",
                           device->batch_timeout_ns / NS_PER_MS);
    if (status != GPUD_OK)
        streams_lose(device, &err);
    return status == GPUD_OK && done;
}

bool streams_poll(struct device *device)
{
    bool any = false;
    for (struct stream *stream = device->streams;
         device->running_batches > 0 && stream < device->streams + device->backend->streams;
         stream++) {
        if (!stream->runner || stream->is_copying || stream->is_emptying)
            continue;
        const bool done =
            stream->launched_units == 0 || stream_has_ended(device, stream, stream->launched_ns);
        if (done && !launch_ahead_confirm(device, stream))
            try_launch(device, stream);
        else if (done && copy_list_advance(&stream->copies))
            finish_batch(device, stream);
        any |= done || device->lost;
    }
    return any;
}
