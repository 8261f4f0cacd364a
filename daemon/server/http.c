#include "server/http.h"

#include <errno.h>
#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "server/metrics.h"

#define MAX_CONNECTIONS 256U
#define IDLE_TIMEOUT_S 30U

/* A sick GPU can hang its readings, and that is when the other metrics matter most. */
#define READING_PATIENCE_MS 1000

struct route;

/* One request, from its headers to the end of its response. */
struct exchange {
    struct MHD_Connection *connection;
    const struct route *route;
    bool has_waited; /* For the device's readings. */
    struct exchange *next_waiting;
};

struct http {
    struct MHD_Daemon *daemon; /* NULL once closed. */
    const struct stats *stats;
    struct backend *backend;
    bool ready;

    uv_poll_t events;
    uv_timer_t timeouts, patience;
    int references; /* One for each of those handles, and one while `reading`. */

    /* Scrapes that arrive together share one reading. */
    uv_work_t work;
    bool reading; /* The worker owns `readings`. */
    struct device_readings readings;
    struct exchange *waiting; /* Their connections are suspended. */
};

static void release(struct http *http)
{
    if (--http->references == 0)
        free(http);
}

/* ---- Driving libmicrohttpd ---- */

static void on_timeout(uv_timer_t *timer);

static void run_connections(struct http *http)
{
    MHD_UNSIGNED_LONG_LONG wait_ms = 0;
    MHD_run(http->daemon);
    if (MHD_get_timeout(http->daemon, &wait_ms) == MHD_YES) {
        /* Before release 1.45, libuv runs a timer that restarts at 0 without polling in between. */
        uv_timer_start(&http->timeouts, on_timeout, wait_ms ? wait_ms : 1, 0);
    } else {
        uv_timer_stop(&http->timeouts);
    }
}

static void on_timeout(uv_timer_t *timer)
{
    run_connections(timer->data);
}

static void on_events(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    run_connections(poll->data);
}

/* ---- Reading the device ---- */

static void resume_waiting(struct http *http)
{
    for (; http->waiting; http->waiting = http->waiting->next_waiting)
        MHD_resume_connection(http->waiting->connection);
}

static void stop_waiting(uv_timer_t *patience)
{
    uv_timer_stop(patience);
    resume_waiting(patience->data);
    run_connections(patience->data);
}

static void read_device(uv_work_t *work)
{
    struct http *http = work->data;
    http->backend->ops->read_device(http->backend, &http->readings);
}

static void on_device_read(uv_work_t *work, int status)
{
    struct http *http = work->data;
    (void)status;
    http->reading = false;
    if (http->daemon)
        stop_waiting(&http->patience);
    release(http);
}

static void wait_for_readings(struct http *http, struct exchange *exchange)
{
    if (!http->waiting)
        uv_timer_start(&http->patience, stop_waiting, READING_PATIENCE_MS, 0);
    exchange->has_waited = true;
    exchange->next_waiting = http->waiting;
    http->waiting = exchange;
    MHD_suspend_connection(exchange->connection);

    if (!http->reading) {
        http->reading = true;
        http->references++;
        uv_queue_work(http->events.loop, &http->work, read_device, on_device_read);
    }
}

/* ---- Routes. MHD_NO closes the connection. ---- */

static enum MHD_Result respond(struct MHD_Connection *connection, unsigned status, const char *type,
                               const char *body)
{
    struct MHD_Response *response =
        MHD_create_response_from_buffer(strlen(body), (void *)body, MHD_RESPMEM_MUST_COPY);
    if (!response)
        return MHD_NO;
    enum MHD_Result result = MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    if (result == MHD_YES && status == MHD_HTTP_METHOD_NOT_ALLOWED)
        result = MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
    if (result == MHD_YES)
        result = MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result respond_json(struct MHD_Connection *connection, unsigned status,
                                    const char *body)
{
    return respond(connection, status, "application/json", body);
}

static enum MHD_Result get_metrics(struct http *http, struct exchange *exchange)
{
    if (!exchange->has_waited) {
        wait_for_readings(http, exchange);
        return MHD_YES;
    }
    struct text body = {0};
    metrics_write(&body, http->stats, http->backend, http->reading ? NULL : &http->readings);
    enum MHD_Result result =
        body.failed ? MHD_NO
                    : respond(exchange->connection, MHD_HTTP_OK, METRICS_CONTENT_TYPE, body.chars);
    text_free(&body);
    return result;
}

static enum MHD_Result get_live(struct http *http, struct exchange *exchange)
{
    (void)http;
    return respond_json(exchange->connection, MHD_HTTP_OK, "{\"live\":true}");
}

/* The Open Inference Protocol says "no" with a 4xx status. */
static enum MHD_Result get_ready(struct http *http, struct exchange *exchange)
{
    if (!http->ready)
        return respond_json(exchange->connection, MHD_HTTP_BAD_REQUEST, "{\"ready\":false}");
    return respond_json(exchange->connection, MHD_HTTP_OK, "{\"ready\":true}");
}

static const struct route {
    const char *path;
    enum MHD_Result (*get)(struct http *http, struct exchange *exchange);
} routes[] = {
    {"/metrics", get_metrics},
    {"/v2/health/live", get_live},
    {"/v2/health/ready", get_ready},
};

static enum MHD_Result start_exchange(struct MHD_Connection *connection, const char *path,
                                      const char *method, void **context)
{
    const struct route *route = NULL;
    for (size_t i = 0; i < ARRAY_LEN(routes); i++) {
        if (strcmp(path, routes[i].path) == 0)
            route = &routes[i];
    }
    if (!route)
        return respond_json(connection, MHD_HTTP_NOT_FOUND,
                            "{\"error\":\"no such path; try /metrics or /v2/health/ready\"}");
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return respond_json(connection, MHD_HTTP_METHOD_NOT_ALLOWED,
                            "{\"error\":\"this path takes only GET and HEAD\"}");

    struct exchange *exchange = malloc(sizeof *exchange);
    if (!exchange)
        return MHD_NO;
    *exchange = (struct exchange){.connection = connection, .route = route};
    *context = exchange;
    return MHD_YES;
}

/* Called with the headers, with each piece of a body, at the request's end, and on resuming. */
static enum MHD_Result on_request(void *http, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *body,
                                  size_t *body_bytes, void **context)
{
    struct exchange *exchange = *context;
    (void)version;
    (void)body;
    if (!exchange)
        return start_exchange(connection, path, method, context);
    if (*body_bytes) {
        *body_bytes = 0; /* No route reads one. */
        return MHD_YES;
    }
    return exchange->route->get(http, exchange);
}

static void on_completed(void *unused, struct MHD_Connection *connection, void **context,
                         enum MHD_RequestTerminationCode reason)
{
    (void)unused;
    (void)connection;
    (void)reason;
    free(*context);
    *context = NULL;
}

/* ---- Opening and closing ---- */

static gpud_status start_daemon(struct http *http, uv_loop_t *loop, int listener, gpud_error *err)
{
    struct MHD_OptionItem options[] = {
        {MHD_OPTION_LISTEN_SOCKET, listener},
        {MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS},
        {MHD_OPTION_CONNECTION_TIMEOUT, IDLE_TIMEOUT_S},
        {MHD_OPTION_END},
    };
    http->daemon = MHD_start_daemon(MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL,
                                    on_request, http, MHD_OPTION_NOTIFY_COMPLETED, on_completed,
                                    NULL, MHD_OPTION_ARRAY, options, MHD_OPTION_END);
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

gpud_status http_open(uv_loop_t *loop, int listener, const struct stats *stats,
                      struct backend *backend, struct http **out, gpud_error *err)
{
    struct http *http = malloc(sizeof *http);
    if (!http) {
        close(listener);
        return error_no_memory(err);
    }
    *http = (struct http){.stats = stats, .backend = backend, .references = 3};
    gpud_status status = start_daemon(http, loop, listener, err);
    if (status != GPUD_OK) {
        free(http);
        return status;
    }
    uv_timer_init(loop, &http->timeouts);
    uv_timer_init(loop, &http->patience);
    http->events.data = http->timeouts.data = http->patience.data = http->work.data = http;
    uv_poll_start(&http->events, UV_READABLE, on_events);
    *out = http;
    return GPUD_OK;
}

void http_set_ready(struct http *http, bool ready)
{
    if (http)
        http->ready = ready;
}

static void on_closed(uv_handle_t *handle)
{
    release(handle->data);
}

void http_close(struct http *http)
{
    if (!http)
        return;
    uv_close((uv_handle_t *)&http->events, on_closed);
    uv_close((uv_handle_t *)&http->timeouts, on_closed);
    uv_close((uv_handle_t *)&http->patience, on_closed);
    resume_waiting(http); /* libmicrohttpd aborts if it is stopped with one suspended. */
    MHD_stop_daemon(http->daemon);
    http->daemon = NULL;
}
