/* arrivals.c: requests whose callers are still copying their large inputs into shared memory. The
 * rows that are there run while the rest are copied. */
#include "device/clients/client.h"
#include "device/plans/runner.h"
#include "device/state.h"
#include "proto/lane.h"

/* Do the first bytes of each large input hold the first units, whole? */
static bool arrives_by_units(const struct request *request)
{
    for (size_t i = 0; i < request_signature(request)->input_count; i++) {
        if (request->inputs[i].bytes >= MIN_STREAMED_BYTES &&
            !plan_port_is_dense(&request->runner->plan->inputs[i]))
            return false;
    }
    return true;
}

/* In whole parts, of a size that gives each stream one. */
static int64_t units_to_release(const struct device *device, const struct request *request,
                                int64_t steps)
{
    int64_t units = request->units;
    int64_t arrived = units / STREAM_STEPS * steps + units % STREAM_STEPS * steps / STREAM_STEPS;
    int64_t part =
        min_i64((units - 1) / device->backend->streams + 1, request->runner->plan->max_units);
    return arrived - arrived % part;
}

/* Returns whether there was anything new. */
static bool take_arrivals(struct device *device, struct request *request)
{
    static const gpud_error no_memory = {GPUD_NO_MEMORY, "out of host memory"};
    uint32_t steps = atomic_load(request->copied_steps);
    int64_t units = request->units;
    if (steps >= STREAM_STEPS) {
        list_remove(&request->in_arriving);
        request->copied_steps = NULL;
        if (request->job.units == 0) {
            request_schedule(request);
            return true;
        }
    } else {
        units = units_to_release(device, request, steps);
        if (units <= request->job.units || !arrives_by_units(request))
            return false;
    }
    struct queue *queue = plan_queue(&request->runner->queues, request_priority(request), true);
    if (!scheduler_extend(&device->scheduler, queue, &request->client->share, &request->job, units,
                          device->now_ns))
        request_fail(request, &no_memory);
    return true;
}

bool arrivals_poll(struct device *device)
{
    bool any = false;
    LIST_EACH (link, &device->arriving)
        any |= take_arrivals(device, CONTAINER_OF(link, struct request, in_arriving));
    return any;
}
