#include "device/scheduling/launch_ahead.h"

#include <string.h>

#include "common/splitmix.h"
#include "device/plans/runner.h"
#include "device/state.h"

/* A wrong guess wastes one batch, so at most one in this many is wasted. */
#define LEAST_STREAK 16

/* A longer wait would keep other processes from the GPU, and a longer batch gains too little. */
void launch_ahead_init(struct launch_ahead *ahead, uint64_t gate_wait_ns)
{
    *ahead = (struct launch_ahead){.max_gap_ns = gate_wait_ns / 4, .max_run_ns = gate_wait_ns / 2};
}

static bool waits_on(const struct launch_ahead *ahead, const struct stream *stream)
{
    return ahead->runner && ahead->stream == stream && !ahead->withdrawn_ns;
}

static void let_go(struct launch_ahead *ahead)
{
    struct runner *runner = ahead->runner;
    ahead->runner = NULL;
    runner->open_requests--;
    model_drop(runner->model);
}

static void withdraw(struct device *device)
{
    struct launch_ahead *ahead = &device->ahead;
    device->backend->ops->decide_gate(device->backend, stream_index(device, ahead->stream), false);
    ahead->withdrawn_ns = device->now_ns;
    ahead->streak.runner = NULL;
}

struct stream *launch_ahead_choose_stream(struct device *device)
{
    const struct launch_ahead *ahead = &device->ahead;
    if (ahead->runner && !ahead->withdrawn_ns && !ahead->stream->runner)
        return ahead->stream;
    for (struct stream *s = device->streams; s < device->streams + device->backend->streams; s++) {
        if (!s->runner && !(ahead->runner && s == ahead->stream))
            return s;
    }
    return NULL;
}

/* The result cache, tables of addresses and mixed weights make each batch different. */
static bool is_alike(const struct streak *streak, const struct stream *stream)
{
    const struct launch *work = &stream->staged.work;
    return streak->runner == stream->runner && streak->stream == stream &&
           streak->units == work->units && streak->unit_seeds == work->unit_seeds &&
           !stream->uses_cache && !stream->mixer && !work->unit_inputs && !work->unit_outputs;
}

static size_t input_list_bytes(const struct stream *stream)
{
    return stream->runner->plan->signature->input_count * sizeof(void *);
}

static size_t output_list_bytes(const struct stream *stream)
{
    return stream->runner->plan->signature->output_count * sizeof(void *);
}

/* Those of the batch that came `period` before the streak's next one. */
static const struct port_addresses *earlier_addresses(const struct streak *streak, uint64_t period)
{
    return &streak->recent[(streak->length - period) % MAX_ADDRESS_PERIOD];
}

static bool repeats_addresses(const struct streak *streak, uint64_t period,
                              const struct stream *stream)
{
    const struct port_addresses *earlier = earlier_addresses(streak, period);
    return memcmp(earlier->inputs, stream->staged.inputs, input_list_bytes(stream)) == 0 &&
           memcmp(earlier->outputs, stream->staged.outputs, output_list_bytes(stream)) == 0;
}

static bool was_foreseen(const struct streak *streak, const struct stream *stream)
{
    return is_alike(streak, stream) && streak->period &&
           repeats_addresses(streak, streak->period, stream);
}

bool launch_ahead_claim(struct device *device, struct stream *stream)
{
    struct launch_ahead *ahead = &device->ahead;
    if (!waits_on(ahead, stream))
        return false;
    if (!was_foreseen(&ahead->streak, stream)) {
        withdraw(device);
        return false;
    }
    device->backend->ops->decide_gate(device->backend, stream_index(device, stream), true);
    let_go(ahead);
    stream->was_ahead = true;
    return true;
}

/* Adds the stream's batch to the streak, or starts a new one with it. */
static void extend_streak(struct device *device, const struct stream *stream)
{
    struct streak *streak = &device->ahead.streak;
    if (!is_alike(streak, stream) || device->now_ns - streak->ended_ns > device->ahead.max_gap_ns) {
        streak->runner = stream->runner;
        streak->stream = stream;
        streak->units = stream->staged.work.units;
        streak->unit_seeds = stream->staged.work.unit_seeds;
        streak->length = streak->period = 0;
    }
    streak->foreseen = was_foreseen(streak, stream) ? streak->foreseen + 1 : 0;
    if (streak->foreseen == 0) {
        streak->period = min_size(streak->length, MAX_ADDRESS_PERIOD);
        while (streak->period > 0 && !repeats_addresses(streak, streak->period, stream))
            streak->period--;
    }
    struct port_addresses *own = &streak->recent[streak->length++ % MAX_ADDRESS_PERIOD];
    memcpy(own->inputs, stream->staged.inputs, input_list_bytes(stream));
    memcpy(own->outputs, stream->staged.outputs, output_list_bytes(stream));
}

static bool is_alone(const struct device *device, const struct stream *stream)
{
    return device->running_batches == 1 && device->open_requests == stream->batch.piece_count;
}

void launch_ahead_follow(struct device *device, struct stream *stream)
{
    struct launch_ahead *ahead = &device->ahead;
    struct backend *backend = device->backend;
    /* The streak describes the batch that waits, for as long as one does. */
    if (!backend->ops->launch_ahead || ahead->max_gap_ns == 0 || ahead->runner)
        return;
    if (!is_alone(device, stream)) {
        ahead->streak.runner = NULL;
        return;
    }
    extend_streak(device, stream);
    if (ahead->streak.foreseen < LEAST_STREAK)
        return;
    const struct port_addresses *addresses =
        earlier_addresses(&ahead->streak, ahead->streak.period);
    struct launch next = stream->staged.work;
    next.inputs = addresses->inputs;
    next.outputs = addresses->outputs;
    next.seed = device->seed += SPLITMIX_STEP;
    if (!backend->ops->launch_ahead(backend, stream->runner->executable,
                                    stream_index(device, stream), &next)) {
        ahead->streak.runner = NULL;
        return;
    }
    ahead->runner = stream->runner;
    ahead->stream = stream;
    ahead->withdrawn_ns = 0;
    ahead->runner->open_requests++;
    model_hold(ahead->runner->model);
}

bool launch_ahead_confirm(struct device *device, struct stream *stream)
{
    struct launch_ahead *ahead = &device->ahead;
    struct backend *backend = device->backend;
    const bool was_missed =
        stream->was_ahead && backend->ops->missed_gate(backend, stream_index(device, stream));
    if (stream->was_ahead && !was_missed)
        counter_add(&stream->runner->model->stats->batches_ahead, 1);
    stream->was_ahead = false;
    ahead->streak.ended_ns = device->now_ns;
    if (!was_missed && device->now_ns - stream->launched_ns <= ahead->max_run_ns)
        return true;
    ahead->streak.runner = NULL;
    if (waits_on(ahead, stream))
        withdraw(device);
    return !was_missed;
}

static bool is_expected(const struct device *device)
{
    const struct launch_ahead *ahead = &device->ahead;
    const size_t own_requests = ahead->runner->open_requests - 1;
    return ahead->streak.runner && device->now_ns - ahead->streak.ended_ns <= ahead->max_gap_ns &&
           device->open_requests == own_requests && device->running_batches == 0 &&
           !ahead->runner->model->is_retired && !device->draining && !device->pause.waiter &&
           !device->pause.is_open;
}

void launch_ahead_tend(struct device *device)
{
    struct launch_ahead *ahead = &device->ahead;
    if (!ahead->runner || ahead->stream->runner)
        return;
    if (!device->lost && !ahead->withdrawn_ns && !is_expected(device))
        withdraw(device);
    if (device->lost ||
        (ahead->withdrawn_ns && stream_has_ended(device, ahead->stream, ahead->withdrawn_ns)))
        let_go(ahead);
}
