/* main.c: reads the configuration, wires the parts together, and takes them apart again. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log_queue.h"
#include "config/config.h"
#include "server/grpc/grpc.h"
#include "server/http/http.h"
#include "server/listener.h"
#include "server/restart.h"
#include "server/server.h"
#include "server/systemd.h"

#define EXIT_USAGE 2

/* After a signal, open requests get this long. The native protocol's are drained last. */
#define DRAIN_MS 5000
#define MIN_NATIVE_DRAIN_MS 1000

/* A load or a batch that will not end is left behind after this long. */
#define ABANDON_MS 8000

/* After the device is lost, its last answers and a signal that is on its way get this long. */
#define RESTART_AFTER_MS 10

static const int handled_signals[] = {SIGTERM, SIGINT, SIGHUP};

struct daemon {
    struct config config;
    struct stats stats;
    struct registry registry;
    struct device *device;
    struct access_rules access;
    struct listeners listeners;
    struct restart restart;
    struct server server;
    struct service service;
    struct systemd systemd;

    uv_loop_t loop;
    struct inbox inbox;
    uv_signal_t signals[ARRAY_LEN(handled_signals)];
    uv_timer_t abandon, watch;
    struct relay loaded, models_stopped, lost, service_stopped, server_stopped;
    uint64_t drain_end_ns;
    int busy_parts; /* The server and the registry. The loop runs until both are done. */
    bool ready, stopping, device_lost, device_hung;
    int exit_code;
};

static _Noreturn void exit_at_once(int code)
{
    log_queue_flush();
    _exit(code);
}

static void on_part_done(void *argument)
{
    struct daemon *d = argument;
    if (--d->busy_parts == 0)
        uv_unref((uv_handle_t *)&d->inbox.async);
}

/* The device refuses requests only now, so that a load balancer's last ones were answered. */
static void on_service_stopped(void *argument)
{
    struct daemon *d = argument;
    uint64_t wait_ms = max_size(clock_left_ns(d->drain_end_ns) / NS_PER_MS, MIN_NATIVE_DRAIN_MS);
    server_stop(&d->server, wait_ms, relay_init(&d->server_stopped, &d->inbox, on_part_done, d));
}

static void on_abandon(uv_timer_t *timer)
{
    log_warning("work is still running after %d s, and is abandoned", ABANDON_MS / 1000);
    exit_at_once(CONTAINER_OF(timer, struct daemon, abandon)->exit_code);
}

static void stop(struct daemon *d)
{
    if (d->stopping)
        return;
    d->stopping = true;
    systemd_stopping(&d->systemd);
    uv_timer_start(&d->abandon, on_abandon, ABANDON_MS, 0);
    registry_stop(&d->registry, relay_init(&d->models_stopped, &d->inbox, on_part_done, d));
    listeners_close(&d->listeners);
    d->drain_end_ns = clock_now_ns() + DRAIN_MS * NS_PER_MS;
    service_stop(&d->service, DRAIN_MS,
                 relay_init(&d->service_stopped, &d->inbox, on_service_stopped, d));
}

static void on_signal(uv_signal_t *handle, int number)
{
    struct daemon *d = handle->data;
    if (number == SIGHUP) {
        registry_reread(&d->registry);
        return;
    }
    log_info("stopping on SIG%s", sigabbrev_np(number));
    if (d->device_lost) {
        listeners_close(&d->listeners);
        exit_at_once(EXIT_SUCCESS);
    }
    stop(d);
}

/* A blocked signal waits, also through an exec, for the handler of the next image. */
static void mask_signals(int how)
{
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < ARRAY_LEN(handled_signals); i++)
        sigaddset(&set, handled_signals[i]);
    pthread_sigmask(how, &set, NULL);
}

static void on_restart_due(uv_timer_t *timer)
{
    struct daemon *d = CONTAINER_OF(timer, struct daemon, watch);
    /* A hung device thread has not said whose request it was running. */
    if (!d->device_hung)
        server_excuse_clients(&d->server);
    restart_now(&d->restart, &d->listeners, device_backend(d->device)->kind,
                registry_save_exec_state(&d->registry));
}

/* Nothing is taken apart from now on, since any call to a lost device could hang. */
static void on_device_lost(void *argument)
{
    struct daemon *d = argument;
    if (d->device_lost)
        return;
    d->device_lost = true;
    if (d->stopping || !d->ready) {
        if (!d->ready)
            log_error("the device was lost before the daemon was ready, so it does not restart");
        listeners_close(&d->listeners);
        exit_at_once(EXIT_FAILURE);
    }
    log_warning("starting afresh on the same sockets");
    d->service.device_lost = true;
    systemd_restarting();
    mask_signals(SIG_BLOCK);
    uv_timer_start(&d->watch, on_restart_due, RESTART_AFTER_MS, 0);
}

static void on_watch(uv_timer_t *timer)
{
    struct daemon *d = CONTAINER_OF(timer, struct daemon, watch);
    if (device_watch(d->device))
        return;
    log_error("the device thread is hung, well past the batch-timeout");
    d->device_hung = true;
    on_device_lost(d);
}

static void log_ready(const struct daemon *d)
{
    const struct backend *backend = device_backend(d->device);
    size_t count = d->registry.ready_count;
    struct text where = {0};
    server_describe(&d->server, &where);
    log_info("ready: %zu model%s on %s (%s), %s, at %s", count, count == 1 ? "" : "s",
             backend->kind, backend->name, precision_names[backend->target.precision],
             where.failed ? "its sockets" : where.chars);
    text_free(&where);
}

/* Not a fault, since a client may yet load the model; but the name may be mistyped. */
static void log_unused_sections(const struct daemon *d)
{
    for (size_t i = 0; i < d->config.model_section_count; i++) {
        const char *name = d->config.model_sections[i].name;
        struct model_version *version;
        gpud_error err;
        if (registry_find(&d->registry, name, 0, &version, &err) == GPUD_NOT_FOUND)
            log_info("[model %s] has no effect yet: %s", name, err.message);
    }
}

static void on_loaded(void *argument)
{
    struct daemon *d = argument;
    if (!d->stopping && device_is_lost(d->device))
        on_device_lost(d);
    if (!d->stopping) {
        d->ready = true;
        server_serve(&d->server, d->device, &d->registry);
        service_serve(&d->service);
        systemd_ready(&d->systemd);
        log_unused_sections(d);
        log_ready(d);
    }
}

static gpud_status open_native(struct daemon *d, const char *role, const char *address,
                               gpud_error *err)
{
    int listener;
    gpud_status status = listeners_open(&d->listeners, role, address, &listener, err);
    return status == GPUD_OK ? server_listen(&d->server, listener, err) : status;
}

/* GPUD_NOT_FOUND if systemd gave none. */
static gpud_status open_activated(struct daemon *d, gpud_error *err)
{
    int listener, given[SYSTEMD_MAX_LISTENERS];
    size_t count = 0;
    gpud_status status = systemd_listeners(given, &count, err);
    for (size_t i = 0; status == GPUD_OK && i < count; i++)
        status = listeners_adopt(&d->listeners, "systemd", given[i], false, err);
    while (status == GPUD_OK) {
        status = listeners_claim(&d->listeners, "systemd", &listener, err);
        if (status == GPUD_OK)
            status = server_listen(&d->server, listener, err);
    }
    return status == GPUD_NOT_FOUND && d->server.listener_count > 0 ? GPUD_OK : status;
}

static gpud_status open_listeners(struct daemon *d, gpud_error *err)
{
    static const enum right of_anyone[] = {[OPEN_TO_NOBODY] = RIGHT_NONE,
                                           [OPEN_TO_INFER] = RIGHT_INFER,
                                           [OPEN_TO_ADMIN] = RIGHT_ADMIN};
    const struct config *config = &d->config;
    d->listeners.access = &d->access;
    d->listeners.socket_mode = config->socket_mode;
    gpud_status status = access_init(&d->access, config->token_file, config->admin_group,
                                     of_anyone[config->open_access], err);
    if (status == GPUD_OK)
        status = open_activated(d, err);
    if (status == GPUD_NOT_FOUND)
        status = open_native(d, "socket", config->socket, err);
    if (status == GPUD_OK && config->listen)
        status = open_native(d, "listen", config->listen, err);
    return status;
}

static gpud_status start_device(struct daemon *d, gpud_error *err)
{
    const struct config *config = &d->config;
    /* A GPU that does not come back must not leave its callers on the CPU. */
    bool keeps_kind = d->restart.device_kind[0] && strcmp(config->device, "auto") == 0;
    const char *device = keeps_kind ? d->restart.device_kind : config->device;
    struct device_options options = {
        .open_backend = backend_open,
        .backend = {device, config->precision, config->cache},
        .memory_limit_bytes = config->memory_limit_bytes,
        .plan_reserve_bytes = config->plan_reserve_bytes,
        .client_memory_limit_bytes = config->client_memory_limit_bytes,
        .client_pinned_limit_bytes = config->client_pinned_limit_bytes,
        .queue_limit = config->queue_limit,
        .plan_host_limit_bytes = config->plan_host_limit_bytes,
        .compile_timeout_ms = config->compile_timeout_ms,
        .batch_timeout_ms = config->batch_timeout_ms,
        .on_lost = relay_init(&d->lost, &d->inbox, on_device_lost, d),
    };
    return device_start(&options, &d->stats, &d->device, err);
}

static gpud_status start_http(struct daemon *d, gpud_error *err)
{
    int listener;
    gpud_status status = listeners_open(&d->listeners, "http", d->config.http, &listener, err);
    if (status != GPUD_OK)
        return status;
    log_info("HTTP and metrics at http://%s", listener_label(listener).chars);
    return http_open(&d->service, listener, device_backend(d->device), err);
}

static gpud_status start_grpc(struct daemon *d, const char *role, const char *address,
                              gpud_error *err)
{
    int listener;
    gpud_status status = listeners_open(&d->listeners, role, address, &listener, err);
    if (status != GPUD_OK)
        return status;
    log_info("gRPC at %s", listener_label(listener).chars);
    return grpc_open(&d->service, listener, err);
}

/* The checks that are quick come before the device, which is slow to open. */
static gpud_status start(struct daemon *d, char *const *argv, gpud_error *err)
{
    gpud_status status = restart_init(&d->restart, argv, &d->listeners, err);
    d->stats.restarts = d->restart.count;
    if (status == GPUD_OK)
        status = open_listeners(d, err);
    if (status == GPUD_OK)
        status = registry_open(&d->registry, d->restart.versions, err);
    if (status == GPUD_OK)
        status = start_device(d, err);
    if (status == GPUD_OK && d->config.http)
        status = start_http(d, err);
    if (status == GPUD_OK && d->config.grpc)
        status = start_grpc(d, "grpc", d->config.grpc, err);
    if (status == GPUD_OK && d->config.grpc_socket)
        status = start_grpc(d, "grpc-socket", d->config.grpc_socket, err);
    if (status != GPUD_OK)
        return status;
    listeners_close_unclaimed(&d->listeners);
    uv_timer_start(&d->watch, on_watch, DEVICE_WATCH_MS, DEVICE_WATCH_MS);
    return registry_start(&d->registry, d->device, relay_init(&d->loaded, &d->inbox, on_loaded, d),
                          err);
}

static void post_to_loop(void *inbox, struct task *task)
{
    inbox_post(inbox, task);
}

static gpud_status open_loop(struct daemon *d, gpud_error *err)
{
    int code = uv_loop_init(&d->loop);
    for (size_t i = 0; code == 0 && i < ARRAY_LEN(handled_signals); i++) {
        code = uv_signal_init(&d->loop, &d->signals[i]);
        d->signals[i].data = d;
        if (code == 0)
            code = uv_signal_start(&d->signals[i], on_signal, handled_signals[i]);
        uv_unref((uv_handle_t *)&d->signals[i]);
    }
    if (code != 0)
        return error_set(err, GPUD_INTERNAL, "cannot start the event loop: %s", uv_strerror(code));
    uv_timer_init(&d->loop, &d->abandon);
    uv_unref((uv_handle_t *)&d->abandon);
    uv_timer_init(&d->loop, &d->watch);
    uv_unref((uv_handle_t *)&d->watch);
    mask_signals(SIG_UNBLOCK);
    return inbox_open(&d->inbox, &d->loop, err);
}

static void close_handle(uv_handle_t *handle, void *argument)
{
    (void)argument;
    if (!uv_is_closing(handle))
        uv_close(handle, NULL);
}

static void take_apart(struct daemon *d)
{
    if (d->device)
        device_settle(d->device);
    registry_free(&d->registry);
    device_stop(d->device);
    uv_walk(&d->loop, close_handle, NULL);
    uv_run(&d->loop, UV_RUN_DEFAULT);
    uv_loop_close(&d->loop);
}

/* Each local client takes two descriptors. */
static void raise_file_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static int serve(struct daemon *d, char *const *argv)
{
    log_set_level(d->config.log_level);
    signal(SIGPIPE, SIG_IGN);
    raise_file_limit();
    gpud_error err;
    if (log_queue_start(&err) != GPUD_OK || open_loop(d, &err) != GPUD_OK) {
        log_error("%s", err.message);
        return EXIT_FAILURE;
    }
    systemd_starting(&d->systemd, &d->loop, &d->stats);
    server_init(&d->server, &d->inbox, &d->stats, &d->access, d->config.connection_limit,
                d->config.payload_limit_bytes);
    d->server.stall_timeout_ms = d->config.stall_timeout_s * 1000;
    service_init(&d->service, &d->server, d->config.request_limit_bytes);
    d->registry = (struct registry){&d->config, &d->stats, post_to_loop, &d->inbox};
    d->busy_parts = 2;
    if (start(d, argv, &err) != GPUD_OK) {
        log_error("%s", err.message);
        d->exit_code = EXIT_FAILURE;
        stop(d);
    }
    uv_run(&d->loop, UV_RUN_DEFAULT);
    take_apart(d);
    return d->exit_code;
}

int main(int argc, char **argv)
{
    struct daemon d = {0};
    gpud_error err;
    int exit_code = EXIT_SUCCESS;
    if (config_read(&d.config, argc, argv, &err) != GPUD_OK) {
        log_error("%s", err.message);
        exit_code = EXIT_USAGE;
    } else if (d.config.action == CONFIG_SERVE) {
        exit_code = serve(&d, argv);
    } else {
        config_show(d.config.action, stdout);
    }
    config_free(&d.config);
    log_queue_flush();
    return exit_code;
}
