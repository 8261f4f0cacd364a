#include "server/oip/service.h"

#include <stdlib.h>

#include "common/clock.h"
#include "common/log.h"
#include "device/workers.h"
#include "server/oip/idle.h"
#include "server/oip/sequence.h"

#define LIGHT_WORKERS 4
#define HEAVY_WORKERS 2
#define MAX_LIGHT_EFFORT_NS (100 * NS_PER_MS)

/* A call holds its body, its inputs and its outputs at once. */
#define REQUESTS_PER_CLIENT 3
#define MIN_CLIENT_BYTES (256 * MIB)

/* A client may be about to use its idle connection, and hears of the stop only in an answer. */
#define LINGER_MS 250
#define WATCH_MS 5

#define SWEEP_MS 1000

static size_t client_limit_bytes(size_t request_limit_bytes)
{
    return max_size(REQUESTS_PER_CLIENT * request_limit_bytes, MIN_CLIENT_BYTES);
}

void service_init(struct service *service, struct server *server, size_t request_limit_bytes)
{
    *service =
        (struct service){server, request_limit_bytes,
                         .budget = {.user = "all clients",
                                    .limit_bytes = 2 * client_limit_bytes(request_limit_bytes)}};
    list_init(&service->frontends);
    uv_timer_init(server->inbox->async.loop, &service->watch);
    service->connection_limit = idle_connection_limit();
    uv_timer_init(server->inbox->async.loop, &service->sweeps);
}

static void on_sweep(uv_timer_t *timer)
{
    idle_sweep(CONTAINER_OF(timer, struct service, sweeps));
}

gpud_status service_add_frontend(struct service *service, struct frontend *frontend,
                                 gpud_error *err)
{
    list_init(&frontend->clients);
    list_append(&service->frontends, &frontend->in_service);
    uv_timer_start(&service->sweeps, on_sweep, SWEEP_MS, SWEEP_MS);
    if (service->heavy_workers)
        return GPUD_OK;
    gpud_status status = workers_start("gpud-codec", LIGHT_WORKERS, &service->light_workers, err);
    if (status != GPUD_OK)
        return status;
    return workers_start("gpud-codec-big", HEAVY_WORKERS, &service->heavy_workers, err);
}

void service_serve(struct service *service)
{
    mailbox_run(&service->early);
}

bool service_is_serving(const struct service *service)
{
    return service->server->registry && !service->stopping && !service->device_lost;
}

bool service_is_ready(const struct service *service)
{
    const struct registry *registry = service->server->registry;
    return service_is_serving(service) &&
           !(registry->config->strict_readiness && registry->failed_count > 0);
}

void service_post(struct service *service, struct task *task, uint64_t effort_ns)
{
    bool is_light = effort_ns <= MAX_LIGHT_EFFORT_NS;
    workers_post(is_light ? service->light_workers : service->heavy_workers, task);
}

/* ---- Stopping ---- */

static bool frontends_may_close(struct service *service)
{
    uint64_t now_ms = uv_now(service->watch.loop);
    if (service->connected_clients == 0)
        return true;
    if (now_ms >= service->deadline_ms) {
        log_warning("HTTP or gRPC requests are still open, so their connections are closed");
        return true;
    }
    LIST_EACH (link, &service->frontends) {
        struct frontend *frontend = CONTAINER_OF(link, struct frontend, in_service);
        if (frontend->is_busy(frontend))
            return false;
    }
    return now_ms >= service->linger_end_ms;
}

static void on_watch(uv_timer_t *watch)
{
    struct service *service = CONTAINER_OF(watch, struct service, watch);
    if (!frontends_may_close(service))
        return;
    for (struct list *link; (link = list_pop(&service->frontends));) {
        struct frontend *frontend = CONTAINER_OF(link, struct frontend, in_service);
        frontend->close(frontend);
    }
    if (service->clients > 0)
        return;
    sequences_close(service->sequences);
    workers_stop(service->light_workers);
    workers_stop(service->heavy_workers);
    uv_close((uv_handle_t *)watch, NULL);
    uv_close((uv_handle_t *)&service->sweeps, NULL);
    service->stopped->run(service->stopped);
}

void service_stop(struct service *service, uint64_t wait_ms, struct task *stopped)
{
    uint64_t now_ms = uv_now(service->watch.loop);
    service->stopping = true;
    service->stopped = stopped;
    mailbox_run(&service->early);
    service->linger_end_ms = now_ms + min_size(LINGER_MS, wait_ms);
    service->deadline_ms = now_ms + wait_ms;
    LIST_EACH (link, &service->frontends) {
        struct frontend *frontend = CONTAINER_OF(link, struct frontend, in_service);
        frontend->drain(frontend);
    }
    uv_timer_start(&service->watch, on_watch, WATCH_MS, WATCH_MS);
    on_watch(&service->watch);
}

/* ---- Clients ---- */

struct client *client_open(struct service *service, struct frontend *frontend, int socket)
{
    struct client *client = malloc(sizeof *client);
    if (!client)
        return NULL;
    *client = (struct client){service, socket,
                              .budget = {&service->budget, "this connection",
                                         client_limit_bytes(service->request_limit_bytes)},
                              .holds = 1, .frontend = frontend};
    client->is_anonymous =
        access_check(service->server->access, socket, NULL, RIGHT_INFER, NULL) != GPUD_OK;
    idle_watch(client);
    list_init(&client->calls_in_order);
    service->clients++;
    service->connected_clients++;
    return client;
}

void client_close(struct client *client)
{
    if (client->device_client) {
        device_client_leave(client->device_client);
        device_client_release(client->device_client);
        client->device_client = NULL;
    }
    idle_forget(client);
    client->service->connected_clients--;
    client_drop(client);
}

void client_hold(struct client *client)
{
    client->holds++;
}

void client_drop(struct client *client)
{
    if (--client->holds > 0)
        return;
    client->service->clients--;
    free(client);
}

enum verdict client_admit(struct client *client, const char *token, enum right wanted,
                          gpud_error *err)
{
    const struct access_rules *access = client->service->server->access;
    if (wanted == RIGHT_NONE)
        return VERDICT_ADMITTED;
    if (access_check(access, client->socket, token, wanted, err) == GPUD_OK) {
        client->is_anonymous = false;
        return VERDICT_ADMITTED;
    }
    bool may_infer = access_check(access, client->socket, token, RIGHT_INFER, NULL) == GPUD_OK;
    return may_infer ? VERDICT_FORBIDDEN : VERDICT_UNKNOWN;
}

struct blob client_blob(struct client *client)
{
    return (struct blob){&client->budget, client->service->request_limit_bytes};
}
