#include "daemon.h"

#include "common/log.h"
#include "device/state.h"
#include "fuzz.h"

static void set_flag(void *flag)
{
    *(bool *)flag = true;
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
    struct relay relay;
    bool is_loaded = false;
    struct task *loaded = relay_init(&relay, &d->inbox, set_flag, &is_loaded);
    REQUIRE(registry_start(&d->registry, d->device, loaded, NULL) == GPUD_OK);
    while (!is_loaded)
        uv_run(&d->loop, UV_RUN_ONCE);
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
    struct relay relay;
    bool has_run = false;
    device_post_to_pinner(d->device, relay_init(&relay, &d->inbox, set_flag, &has_run));
    while (!has_run)
        uv_run(&d->loop, UV_RUN_ONCE);
}

void fuzz_daemon_stop(struct fuzz_daemon *d)
{
    struct relay relay;
    bool is_stopped = false;
    registry_stop(&d->registry, relay_init(&relay, &d->inbox, set_flag, &is_stopped));
    while (!is_stopped)
        uv_run(&d->loop, UV_RUN_ONCE);
    device_settle(d->device);
    registry_free(&d->registry);
    device_stop(d->device);
    REQUIRE(d->stats.pool_used_bytes == 0 && d->stats.pinned_bytes == 0);
}
