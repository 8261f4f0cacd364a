/* Notices what the device thread cannot: a loss that another thread met, and its own hanging. */
#include "common/clock.h"
#include "device/state.h"

/* The device thread has this long to find a stuck batch itself, since it knows whose that is. */
#define HUNG_GRACE_NS (2 * NS_PER_S)

static void lose_unseen(struct task *task)
{
    static const gpud_error cause = {GPUD_UNAVAILABLE, "a call outside a batch failed for good"};
    streams_lose(CONTAINER_OF(task, struct device, watch.loss), &cause);
}

bool device_is_lost(const struct device *device)
{
    const struct backend_ops *ops = device->backend->ops;
    return ops->is_lost && ops->is_lost(device->backend);
}

bool device_watch(struct device *device)
{
    struct watch *watch = &device->watch;
    if (!watch->loss.run && device_is_lost(device)) {
        watch->loss.run = lose_unseen;
        device_post(device, &watch->loss);
    }
    /* Checks are counted rather than time, so that a process that was suspended for a while is not
     * taken for hung. */
    uint64_t heartbeat_ns = device->stats->heartbeat_ns;
    watch->still_looks =
        heartbeat_ns && heartbeat_ns == watch->seen_ns ? watch->still_looks + 1 : 0;
    watch->seen_ns = heartbeat_ns;
    uint64_t still_ns = watch->still_looks * DEVICE_WATCH_MS * NS_PER_MS;
    return still_ns <= HUNG_GRACE_NS || still_ns - HUNG_GRACE_NS <= device->batch_timeout_ns;
}
