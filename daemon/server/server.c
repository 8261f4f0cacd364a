#include "server/server.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"
#include "server/native/connection.h"

#define ACCEPTS_PER_TURN 32
#define GREETING_TIMEOUT_MS 10000
#define SWEEP_MS 1000

void server_init(struct server *server, struct inbox *inbox, struct stats *stats,
                 const struct access_rules *access, size_t connection_limit,
                 size_t payload_limit_bytes)
{
    *server = (struct server){inbox, stats, access, .started_ns = clock_now_ns()};
    server->spare = eventfd(0, EFD_CLOEXEC);
    server->connection_limit = connection_limit;
    server->payloads = (struct budget){.user = "all clients", .limit_bytes = payload_limit_bytes};
    server->stall_timeout_ms = UINT64_MAX;
    list_init(&server->connections);
    uv_timer_init(inbox->async.loop, &server->deadline);
    uv_timer_init(inbox->async.loop, &server->sweeps);
}

gpud_status server_listen(struct server *server, int listener, gpud_error *err)
{
    struct listener *added = &server->listeners[server->listener_count];
    int code = server->listener_count == MAX_LISTENERS
                   ? UV_EMFILE
                   : uv_poll_init_socket(server->inbox->async.loop, &added->poll, listener);
    if (code != 0) {
        close(listener);
        return error_set(err, GPUD_INTERNAL, "cannot watch a listening socket: %s",
                         uv_strerror(code));
    }
    added->poll.data = server;
    added->socket = listener;
    server->listener_count++;
    return GPUD_OK;
}

void server_describe(const struct server *server, struct text *out)
{
    for (size_t i = 0; i < server->listener_count; i++)
        text_printf(out, "%s%s", i ? " and " : "",
                    listener_label(server->listeners[i].socket).chars);
}

/* A connection left in the backlog would wake the loop without end. */
static void refuse_for_descriptors(struct server *server, int listener)
{
    gpud_error why;
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    error_format(&why, GPUD_BUSY, "the daemon has reached its limit of %zu open files",
                 (size_t)limit.rlim_cur);
    if (server->spare >= 0)
        close(server->spare);
    int refused = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (refused >= 0)
        connection_turn_away(refused, &why);
    server->spare = eventfd(0, EFD_CLOEXEC);
}

uint64_t server_greeting_timeout_ms(const struct server *server)
{
    return min_size(GREETING_TIMEOUT_MS, server->stall_timeout_ms);
}

static void on_sweep(uv_timer_t *timer)
{
    struct server *server = CONTAINER_OF(timer, struct server, sweeps);
    LIST_EACH (link, &server->connections)
        connection_sweep(CONTAINER_OF(link, struct connection, in_server));
    if (list_is_empty(&server->connections))
        uv_timer_stop(timer);
}

static void admit(struct server *server, int socket)
{
    if (server->stats->connections >= server->connection_limit) {
        gpud_error why;
        error_format(&why, GPUD_BUSY,
                     "the daemon has %zu connections, which is its connection-limit",
                     server->connection_limit);
        connection_turn_away(socket, &why);
        return;
    }
    connection_open(server, socket);
    if (!uv_is_active((uv_handle_t *)&server->sweeps))
        uv_timer_start(&server->sweeps, on_sweep, SWEEP_MS, SWEEP_MS);
}

static void on_connections(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    struct server *server = poll->data;
    int listener = CONTAINER_OF(poll, struct listener, poll)->socket;
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        int socket = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (socket < 0) {
            if (i == 0 && (errno == EMFILE || errno == ENFILE))
                refuse_for_descriptors(server, listener);
            return;
        }
        admit(server, socket);
    }
}

void server_serve(struct server *server, struct device *device, struct registry *registry)
{
    server->device = device;
    server->registry = registry;
    for (size_t i = 0; i < server->listener_count; i++)
        uv_poll_start(&server->listeners[i].poll, UV_READABLE, on_connections);
}

void server_excuse_clients(struct server *server)
{
    static const gpud_error farewell = {GPUD_UNAVAILABLE, "it lost its device, and starts afresh"};
    LIST_EACH (link, &server->connections)
        connection_refuse(CONTAINER_OF(link, struct connection, in_server), 0, &farewell);
}

void server_settle(struct server *server)
{
    struct task *stopped = server->stopped;
    if (!stopped || !server->drained || !list_is_empty(&server->connections))
        return;
    server->stopped = NULL;
    uv_close((uv_handle_t *)&server->deadline, NULL);
    if (server->spare >= 0)
        close(server->spare);
    stopped->run(stopped);
}

static void on_drained(void *argument)
{
    struct server *server = argument;
    server->drained = true;
    LIST_EACH (link, &server->connections)
        connection_update(CONTAINER_OF(link, struct connection, in_server));
    server_settle(server);
}

static void on_deadline(uv_timer_t *timer)
{
    struct server *server = CONTAINER_OF(timer, struct server, deadline);
    log_warning("requests are still open, so their connections are closed");
    LIST_EACH (link, &server->connections)
        connection_close(CONTAINER_OF(link, struct connection, in_server));
}

void server_stop(struct server *server, uint64_t wait_ms, struct task *stopped)
{
    for (size_t i = 0; i < server->listener_count; i++) {
        struct listener *listener = &server->listeners[i];
        uv_close((uv_handle_t *)&listener->poll, NULL);
        close(listener->socket);
    }
    uv_close((uv_handle_t *)&server->sweeps, NULL);
    server->stopped = stopped;
    if (!server->device) {
        on_drained(server);
        return;
    }
    uv_timer_start(&server->deadline, on_deadline, wait_ms, 0);
    device_drain(server->device, relay_init(&server->drain, server->inbox, on_drained, server));
}
