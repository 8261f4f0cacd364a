#include "server/http/http.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "server/http/exchange.h"
#include "server/http/scraper.h"

/* It bounds a request's headers, and each read of its body. */
#define CONNECTION_BYTES (64 * KIB)

/* Clients that have gone are found by a sweep, since watching each would slow every request. */
#define SWEEP_MS 100

/* libmicrohttpd accepts about ten connections in a run. */
#define MAX_BACKLOG_RUNS (SOMAXCONN / 8)

/* ---- Driving libmicrohttpd ---- */

static void run_connections(struct http *http);

static void on_timeout(uv_timer_t *timer)
{
    run_connections(timer->data);
}

static void on_soon(uv_idle_t *idle)
{
    run_connections(idle->data);
}

static void on_events(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    run_connections(poll->data);
}

static void on_sweep(uv_timer_t *timer)
{
    struct http *http = timer->data;
    LIST_EACH (link, &http->exchanges)
        exchange_sweep(CONTAINER_OF(link, struct exchange, in_http));
    if (list_is_empty(&http->exchanges))
        uv_timer_stop(timer);
}

void http_run_soon(struct http *http)
{
    uv_idle_start(&http->soon, on_soon);
}

static void run_connections(struct http *http)
{
    MHD_UNSIGNED_LONG_LONG wait_ms = 0;
    uv_idle_stop(&http->soon);
    MHD_run(http->daemon);
    if (!list_is_empty(&http->exchanges) && !uv_is_active((uv_handle_t *)&http->sweeps))
        uv_timer_start(&http->sweeps, on_sweep, SWEEP_MS, SWEEP_MS);
    if (MHD_get_timeout(http->daemon, &wait_ms) != MHD_YES)
        uv_timer_stop(&http->timeouts);
    else if (wait_ms == 0)
        http_run_soon(http);
    else
        uv_timer_start(&http->timeouts, on_timeout, wait_ms, 0);
}

static void on_connection(void *argument, struct MHD_Connection *connection, void **client,
                          enum MHD_ConnectionNotificationCode event)
{
    struct http *http = argument;
    if (event == MHD_CONNECTION_NOTIFY_STARTED)
        *client = client_open(
            http->service, &http->frontend,
            MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd);
    else if (*client)
        client_close(*client);
}

/* A path is cut into segments first, so that %2F in a name cannot change the route. */
static size_t leave_escaped(void *unused, struct MHD_Connection *connection, char *text)
{
    (void)unused;
    (void)connection;
    return strlen(text);
}

/* ---- The frontend ---- */

static void drain(struct frontend *frontend)
{
    struct http *http = CONTAINER_OF(frontend, struct http, frontend);
    /* Closing the listener would reset those in its backlog. */
    struct pollfd backlog = {
        MHD_get_daemon_info(http->daemon, MHD_DAEMON_INFO_LISTEN_FD)->listen_fd, POLLIN};
    for (int runs = 0; runs < MAX_BACKLOG_RUNS && poll(&backlog, 1, 0) > 0; runs++)
        run_connections(http);
    close(MHD_quiesce_daemon(http->daemon));
}

static bool is_busy(struct frontend *frontend)
{
    return !list_is_empty(&CONTAINER_OF(frontend, struct http, frontend)->exchanges);
}

/* libmicrohttpd then sees the connection end, and closes it. */
static void hang_up(struct client *client)
{
    shutdown(client->socket, SHUT_RDWR);
}

static void on_closed(uv_handle_t *handle)
{
    struct http *http = handle->data;
    if (--http->open_handles == 0)
        free(http);
}

static void close_frontend(struct frontend *frontend)
{
    struct http *http = CONTAINER_OF(frontend, struct http, frontend);
    scraper_close(http->scraper);
    /* libmicrohttpd aborts if it is stopped with a connection suspended. */
    LIST_EACH (link, &http->exchanges) {
        struct exchange *exchange = CONTAINER_OF(link, struct exchange, in_http);
        if (exchange->call)
            call_abandon(exchange->call);
        if (exchange->operation)
            repository_op_abandon(exchange->operation);
        if (exchange->is_suspended)
            exchange_resume(exchange);
    }
    uv_close((uv_handle_t *)&http->events, on_closed);
    uv_close((uv_handle_t *)&http->soon, on_closed);
    uv_close((uv_handle_t *)&http->timeouts, on_closed);
    uv_close((uv_handle_t *)&http->sweeps, on_closed);
    MHD_stop_daemon(http->daemon);
}

static gpud_status start_daemon(struct http *http, uv_loop_t *loop, int listener, gpud_error *err)
{
    struct MHD_OptionItem options[] = {
        {MHD_OPTION_LISTEN_SOCKET, listener},
        {MHD_OPTION_CONNECTION_LIMIT, MAX_FRONTEND_CONNECTIONS + SPARE_FRONTEND_CONNECTIONS},
        {MHD_OPTION_CONNECTION_TIMEOUT, (intptr_t)(http->service->server->stall_timeout_ms / 1000)},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_BYTES},
        {MHD_OPTION_END},
    };
    http->daemon = MHD_start_daemon(MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL,
                                    exchange_on_request, http, MHD_OPTION_NOTIFY_COMPLETED,
                                    exchange_on_completed, NULL, MHD_OPTION_NOTIFY_CONNECTION,
                                    on_connection, http, MHD_OPTION_UNESCAPE_CALLBACK,
                                    leave_escaped, NULL, MHD_OPTION_ARRAY, options, MHD_OPTION_END);
    if (!http->daemon)
        return error_set(err, GPUD_INTERNAL, "cannot start the HTTP server: %s", strerror(errno));

    int events = MHD_get_daemon_info(http->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    int failure = uv_poll_init(loop, &http->events, events);
    if (failure) {
        MHD_stop_daemon(http->daemon);
        return error_set(err, GPUD_INTERNAL, "cannot poll for HTTP: %s", uv_strerror(failure));
    }
    return GPUD_OK;
}

gpud_status http_open(struct service *service, int listener, struct backend *backend,
                      gpud_error *err)
{
    uv_loop_t *loop = service->server->inbox->async.loop;
    struct http *http = malloc(sizeof *http);
    struct scraper *scraper = http ? scraper_open(loop, service->server->stats, backend) : NULL;
    if (!scraper) {
        free(http);
        close(listener);
        return error_no_memory(err);
    }
    *http = (struct http){
        {drain, is_busy, close_frontend, hang_up}, service, .open_handles = 4, scraper};
    list_init(&http->exchanges);
    gpud_status status = start_daemon(http, loop, listener, err);
    if (status != GPUD_OK) {
        scraper_close(scraper);
        free(http);
        return status;
    }
    uv_idle_init(loop, &http->soon);
    uv_timer_init(loop, &http->timeouts);
    uv_timer_init(loop, &http->sweeps);
    http->events.data = http->soon.data = http->timeouts.data = http->sweeps.data = http;
    uv_poll_start(&http->events, UV_READABLE, on_events);
    return service_add_frontend(service, &http->frontend, err);
}
