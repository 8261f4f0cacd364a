#include "server/http/exchange.h"

#include <poll.h>
#include <stdio.h>
#include <strings.h>

#include "common/json.h"
#include "server/http/routes.h"
#include "server/oip/idle.h"

/* A body without tensors is parsed on the loop. */
#define MAX_PLAIN_BODY_BYTES (64 * KIB)

/* Most clients send the whole body before they read, and would see only a broken connection. So the
 * body of a request that is refused is read and dropped, unless it is this far over the limit. */
#define MAX_EXCESS_BYTES (64 * MIB)

static const unsigned codes[STATUS_COUNT] = {
    [GPUD_OK] = MHD_HTTP_OK,
    [GPUD_INVALID] = MHD_HTTP_BAD_REQUEST,
    [GPUD_NOT_FOUND] = MHD_HTTP_NOT_FOUND,
    [GPUD_UNSUPPORTED] = MHD_HTTP_NOT_IMPLEMENTED,
    [GPUD_NO_MEMORY] = MHD_HTTP_CONTENT_TOO_LARGE,
    [GPUD_BUSY] = MHD_HTTP_SERVICE_UNAVAILABLE,
    [GPUD_TIMEOUT] = MHD_HTTP_SERVICE_UNAVAILABLE,
    [GPUD_CANCELLED] = MHD_HTTP_SERVICE_UNAVAILABLE,
    [GPUD_UNAVAILABLE] = MHD_HTTP_SERVICE_UNAVAILABLE,
    [GPUD_DENIED] = MHD_HTTP_FORBIDDEN,
};

const char *exchange_header(const struct exchange *exchange, const char *name)
{
    return MHD_lookup_connection_value(exchange->connection, MHD_HEADER_KIND, name);
}

void exchange_suspend(struct exchange *exchange)
{
    exchange->is_suspended = true;
    MHD_suspend_connection(exchange->connection);
}

void exchange_resume(struct exchange *exchange)
{
    exchange->is_suspended = false;
    MHD_resume_connection(exchange->connection);
    http_run_soon(exchange->http);
}

/* libmicrohttpd does not watch a suspended connection, and on any other it overlooks an end that
 * came together with the last bytes. */
void exchange_sweep(struct exchange *exchange)
{
    int socket = exchange->client->socket;
    if (!exchange->has_hung_up) {
        exchange->has_hung_up = poll(&(struct pollfd){socket, POLLRDHUP}, 1, 0) > 0;
    } else if (exchange->call) {
        call_abandon(exchange->call);
        exchange->call = NULL;
        error_format(&exchange->error, GPUD_CANCELLED,
                     "the call was cancelled, because its client closed the connection");
        exchange_resume(exchange);
    } else if (!exchange->has_run) {
        shutdown(socket, SHUT_RD); /* It drops no byte, and raises the event again. */
    }
}

/* ---- The response. MHD_NO closes the connection. ---- */

static struct MHD_Response *failure_response(const gpud_error *err)
{
    json_t *failure = json_pack("{so}", "error", text_of(err->message));
    char *body = json_dumps(failure, JSON_COMPACT);
    json_decref(failure);
    struct MHD_Response *response =
        body ? MHD_create_response_from_buffer(strlen(body), body, MHD_RESPMEM_MUST_COPY) : NULL;
    free(body);
    return response;
}

static bool add_headers(const struct exchange *exchange, struct MHD_Response *response)
{
    bool ok = exchange->error.status == GPUD_OK;
    char json_bytes[24];
    snprintf(json_bytes, sizeof json_bytes, "%zu", exchange->json_bytes);
    const struct {
        bool is_sent;
        const char *name, *value;
    } headers[] = {
        {true, MHD_HTTP_HEADER_CONTENT_TYPE, ok ? exchange->content_type : JSON_TYPE},
        {ok && exchange->json_bytes, JSON_LENGTH_HEADER, json_bytes},
        {ok && exchange->reply_encoding, MHD_HTTP_HEADER_CONTENT_ENCODING,
         encoding_names[exchange->reply_encoding]},
        {exchange->code == MHD_HTTP_METHOD_NOT_ALLOWED, MHD_HTTP_HEADER_ALLOW,
         exchange->route ? route_methods(exchange->route) : ""},
        {exchange->code == MHD_HTTP_UNAUTHORIZED, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer"},
        {exchange->http->service->stopping, MHD_HTTP_HEADER_CONNECTION, "close"},
    };
    for (size_t i = 0; i < ARRAY_LEN(headers); i++) {
        if (headers[i].is_sent &&
            MHD_add_response_header(response, headers[i].name, headers[i].value) != MHD_YES)
            return false;
    }
    return true;
}

static enum MHD_Result respond(struct exchange *exchange)
{
    gpud_status status = exchange->error.status;
    if (!exchange->code)
        exchange->code = codes[status] ? codes[status] : MHD_HTTP_INTERNAL_SERVER_ERROR;
    struct MHD_Response *response =
        status == GPUD_OK ? MHD_create_response_from_buffer(
                                exchange->reply.bytes, exchange->reply.data, MHD_RESPMEM_PERSISTENT)
                          : failure_response(&exchange->error);
    if (!response)
        return MHD_NO;
    enum MHD_Result result =
        add_headers(exchange, response)
            ? MHD_queue_response(exchange->connection, exchange->code, response)
            : MHD_NO;
    MHD_destroy_response(response);
    return result;
}

/* ---- The request ---- */

static enum MHD_Result count_lengths(void *count, enum MHD_ValueKind kind, const char *name,
                                     const char *value)
{
    (void)kind;
    (void)value;
    *(int *)count += strcasecmp(name, MHD_HTTP_HEADER_CONTENT_LENGTH) == 0 ||
                     strcasecmp(name, MHD_HTTP_HEADER_TRANSFER_ENCODING) == 0;
    return MHD_YES;
}

/* Returns false for a request that has failed, and whose body is not worth waiting for. */
static bool check_length(struct exchange *exchange)
{
    int lengths = 0;
    MHD_get_connection_values(exchange->connection, MHD_HEADER_KIND, count_lengths, &lengths);
    const char *coding = exchange_header(exchange, MHD_HTTP_HEADER_TRANSFER_ENCODING);
    if (lengths > 1 || (coding && strcasecmp(coding, "chunked") != 0)) {
        exchange->code = 0;
        error_format(&exchange->error, GPUD_INVALID,
                     "expected one Content-Length, or else Transfer-Encoding: chunked");
        return false;
    }
    const char *header = exchange_header(exchange, MHD_HTTP_HEADER_CONTENT_LENGTH);
    size_t bytes = header ? strtoull(header, NULL, 10) : 0, limit = exchange->body.limit_bytes;
    if (exchange->error.status == GPUD_OK && bytes > limit)
        error_format(&exchange->error, GPUD_NO_MEMORY,
                     "a body of %zu bytes is over the limit of %s", bytes,
                     bytes_label(limit).chars);
    return exchange->error.status == GPUD_OK ||
           (bytes <= limit + MAX_EXCESS_BYTES &&
            !exchange_header(exchange, MHD_HTTP_HEADER_EXPECT));
}

static enum MHD_Result begin(struct http *http, struct MHD_Connection *connection, const char *path,
                             const char *method, void **context)
{
    struct client *client =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    size_t path_bytes = strlen(path) + 1;
    struct exchange *exchange = client ? malloc(sizeof *exchange + path_bytes) : NULL;
    if (!exchange)
        return MHD_NO;
    *exchange = (struct exchange){http,
                                  client,
                                  connection,
                                  .question = {http->service, "", ""},
                                  .body = client_blob(client),
                                  .reply = client_blob(client),
                                  .content_type = JSON_TYPE};
    memcpy(exchange->path, path, path_bytes);
    list_init(&exchange->in_scraper);
    list_append(&http->exchanges, &exchange->in_http);
    client_hold(client);
    idle_begin_request(client);
    *context = exchange;

    routes_find(exchange, method);
    if (!exchange->route || !exchange->route->takes_tensors)
        exchange->body.limit_bytes = MAX_PLAIN_BODY_BYTES;
    return check_length(exchange) ? MHD_YES : respond(exchange);
}

static void receive(struct exchange *exchange, const char *data, size_t bytes)
{
    if (exchange->error.status == GPUD_OK &&
        blob_append(&exchange->body, data, bytes, &exchange->error) != GPUD_OK) {
        error_prefix(&exchange->error, "the body");
        blob_free(&exchange->body);
    }
}

/* Called with the headers, with each piece of a body, at the request's end, and on resuming. */
enum MHD_Result exchange_on_request(void *http, struct MHD_Connection *connection, const char *path,
                                    const char *method, const char *version, const char *body,
                                    size_t *body_bytes, void **context)
{
    struct exchange *exchange = *context;
    (void)version;
    if (!exchange)
        return begin(http, connection, path, method, context);
    if (*body_bytes) {
        receive(exchange, body, *body_bytes);
        *body_bytes = 0;
        return MHD_YES;
    }
    if (!exchange->has_run && exchange->error.status == GPUD_OK) {
        exchange->has_run = true;
        exchange->route->run(exchange);
    }
    return exchange->is_suspended ? MHD_YES : respond(exchange);
}

void exchange_on_completed(void *unused, struct MHD_Connection *connection, void **context,
                           enum MHD_RequestTerminationCode reason)
{
    struct exchange *exchange = *context;
    (void)unused;
    (void)connection;
    (void)reason;
    if (!exchange)
        return;
    *context = NULL;
    list_remove(&exchange->in_http);
    blob_free(&exchange->body);
    blob_free(&exchange->reply);
    idle_end_request(exchange->client);
    client_drop(exchange->client);
    free(exchange);
}
