#include "daemon.h"

#include "common/log.h"
#include "device/state.h"
#include "fuzz.h"

/* A task that any thread may run, and that the fuzzer waits for. */
struct event {
    struct relay relay;
    bool has_happened;
};

static void note_event(void *event)
{
    ((struct event *)event)->has_happened = true;
}

static struct task *event_task(struct fuzz_daemon *d, struct event *event)
{
    event->has_happened = false;
    return relay_init(&event->relay, &d->inbox, note_event, event);
}

static void event_await(struct fuzz_daemon *d, const struct event *event)
{
    while (!event->has_happened)
        uv_run(&d->loop, UV_RUN_ONCE);
}

static void post_to_loop(void *inbox, struct task *task)
{
    inbox_post(inbox, task);
}

void fuzz_daemon_init(struct fuzz_daemon *d)
{
    log_set_level(LOG_LEVEL_ERROR);
    REQUIRE(uv_loop_init(&d->loop) == 0 && inbox_open(&d->inbox, &d->loop, NULL) == GPUD_OK);
    server_init(&d->server, &d->inbox, &d->stats, &d->access, 1, 2 * KIB);
}

void fuzz_daemon_start(struct fuzz_daemon *d)
{
    struct device_options options = {
        backend_open, {"cpu"}, .memory_limit_bytes = 32 * MIB, .queue_limit = 16};
    d->stats = (struct stats){0};
    REQUIRE(device_start(&options, &d->stats, &d->device, NULL) == GPUD_OK);
    d->registry = (struct registry){&d->config, &d->stats, post_to_loop, &d->inbox};
    REQUIRE(registry_open(&d->registry, -1, NULL) == GPUD_OK);
    struct event loaded;
    REQUIRE(registry_start(&d->registry, d->device, event_task(d, &loaded), NULL) == GPUD_OK);
    event_await(d, &loaded);
    REQUIRE(d->registry.ready_count > 0 && d->registry.failed_count == 0);
    server_serve(&d->server, d->device, &d->registry);
}

struct rest {
    const struct device *device;
    bool is_idle;
};

static void look_at_device(void *argument)
{
    struct rest *rest = argument;
    rest->is_idle =
        rest->device->open_requests + rest->device->compiles + rest->device->copies == 0;
}

void fuzz_daemon_await_rest(struct fuzz_daemon *d)
{
    for (struct rest rest = {d->device}; !rest.is_idle;)
        device_call(d->device, look_at_device, &rest);
    /* The pinner frees clients, and takes its tasks in order. */
    struct event reached;
    device_post_to_pinner(d->device, event_task(d, &reached));
    event_await(d, &reached);
}

void fuzz_daemon_stop(struct fuzz_daemon *d)
{
    struct event stopped;
    registry_stop(&d->registry, event_task(d, &stopped));
    event_await(d, &stopped);
    device_settle(d->device);
    registry_free(&d->registry);
    device_stop(d->device);
    REQUIRE(d->stats.pool_used_bytes == 0 && d->stats.pinned_bytes == 0);
}
