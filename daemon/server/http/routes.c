#include "server/http/routes.h"

#include <string.h>

#include "server/http/infer.h"
#include "server/http/scraper.h"

#define MAX_SEGMENTS 8

#define MODEL "v2/models/{model}"
#define VERSION MODEL "/versions/{version}"
#define REPOSITORY "v2/repository/models/{model}"

static int write_reply(const char *data, size_t bytes, void *argument)
{
    struct exchange *exchange = argument;
    return blob_append(&exchange->reply, data, bytes, &exchange->error) == GPUD_OK ? 0 : -1;
}

static void route_question(struct exchange *exchange)
{
    json_t *answer;
    if (describe(exchange->route->describe, &exchange->question, &answer, &exchange->error) !=
        GPUD_OK)
        return;
    /* The protocol says "no" with a 4xx status. */
    if (json_is_false(json_object_get(answer, "ready")))
        exchange->code = MHD_HTTP_BAD_REQUEST;
    if (json_dump_callback(answer, write_reply, exchange, JSON_COMPACT) != 0 &&
        exchange->error.status == GPUD_OK)
        error_format(&exchange->error, GPUD_NO_MEMORY, "out of host memory");
    json_decref(answer);
}

/* An empty body counts as an empty object. Returns NULL once it has failed the exchange. */
static json_t *read_body(struct exchange *exchange)
{
    const struct blob *body = &exchange->body;
    json_error_t failure = {.text = "it is not an object"};
    json_t *object = body->bytes ? json_loadb(body->data, body->bytes, 0, &failure) : json_object();
    if (json_is_object(object))
        return object;
    error_format(&exchange->error, GPUD_INVALID, "the body is not the JSON that was expected%s%s",
                 failure.text[0] ? ": " : "", failure.text);
    json_decref(object);
    return NULL;
}

static void route_index(struct exchange *exchange)
{
    json_t *body = read_body(exchange);
    if (!body)
        return;
    exchange->question.ready_only = json_is_true(json_object_get(body, "ready"));
    json_decref(body);
    route_question(exchange);
}

static void deliver_repository_op(void *owner, const gpud_error *outcome)
{
    struct exchange *exchange = owner;
    exchange->operation = NULL;
    exchange->error = *outcome;
    if (outcome->status == GPUD_OK)
        blob_append(&exchange->reply, "{}", 2, &exchange->error);
    exchange_resume(exchange);
}

static void start_repository_op(struct exchange *exchange, bool unloads)
{
    gpud_error *err = &exchange->error;
    /* A browser on this host has its user's rights, and posts for any page that it shows. */
    if (exchange_header(exchange, "Origin")) {
        error_format(err, GPUD_DENIED, "a web page may not load or unload models");
        return;
    }
    json_t *body = read_body(exchange), *parameters = json_object_get(body, "parameters");
    for (void *item = json_object_iter(parameters); item && err->status == GPUD_OK;
         item = json_object_iter_next(parameters, item))
        repository_op_check_parameter(json_object_iter_key(item), err);
    json_decref(body);
    if (err->status == GPUD_OK &&
        repository_op_start(exchange->client, exchange->question.model, unloads,
                            deliver_repository_op, exchange, &exchange->operation, err) == GPUD_OK)
        exchange_suspend(exchange);
}

static void route_load(struct exchange *exchange)
{
    start_repository_op(exchange, false);
}

static void route_unload(struct exchange *exchange)
{
    start_repository_op(exchange, true);
}

/* The first that fits wins. A route with no method takes all. */
static const struct route routes[] = {
    {"POST", MODEL "/infer", RIGHT_INFER, route_infer, .takes_tensors = true},
    {"POST", VERSION "/infer", RIGHT_INFER, route_infer, .takes_tensors = true},
    {"GET", "metrics", RIGHT_INFER, route_metrics},
    {"GET", "v2", RIGHT_INFER, route_question, describe_server},
    {"GET", "v2/health/live", RIGHT_NONE, route_question, describe_live},
    {"GET", "v2/health/ready", RIGHT_NONE, route_question, describe_ready},
    {"GET", "v2/models/stats", RIGHT_INFER, route_question, describe_statistics},
    {"GET", MODEL, RIGHT_INFER, route_question, describe_model},
    {"GET", VERSION, RIGHT_INFER, route_question, describe_model},
    {"GET", MODEL "/ready", RIGHT_INFER, route_question, describe_model_ready},
    {"GET", VERSION "/ready", RIGHT_INFER, route_question, describe_model_ready},
    {"GET", MODEL "/config", RIGHT_INFER, route_question, describe_config},
    {"GET", VERSION "/config", RIGHT_INFER, route_question, describe_config},
    {"GET", MODEL "/stats", RIGHT_INFER, route_question, describe_statistics},
    {"GET", VERSION "/stats", RIGHT_INFER, route_question, describe_statistics},
    {"POST", "v2/repository/index", RIGHT_INFER, route_index, describe_index},
    {"POST", REPOSITORY "/load", RIGHT_ADMIN, route_load},
    {"POST", REPOSITORY "/unload", RIGHT_ADMIN, route_unload},
    {"GET", "v2/systemsharedmemory/status", RIGHT_INFER, route_question, describe_no_regions},
    {"GET", "v2/cudasharedmemory/status", RIGHT_INFER, route_question, describe_no_regions},
    {NULL, "v2/systemsharedmemory/*", RIGHT_INFER, route_question, describe_unimplemented},
    {NULL, "v2/cudasharedmemory/*", RIGHT_INFER, route_question, describe_unimplemented},
    {NULL, "v2/logging", RIGHT_INFER, route_question, describe_unimplemented},
    {NULL, "v2/trace/setting", RIGHT_INFER, route_question, describe_unimplemented},
    {NULL, MODEL "/trace/setting", RIGHT_INFER, route_question, describe_unimplemented},
    {NULL, MODEL "/generate", RIGHT_INFER, route_question, describe_unimplemented},
    {NULL, VERSION "/generate", RIGHT_INFER, route_question, describe_unimplemented},
    {NULL, MODEL "/generate_stream", RIGHT_INFER, route_question, describe_unimplemented},
    {NULL, VERSION "/generate_stream", RIGHT_INFER, route_question, describe_unimplemented},
};

struct segments {
    const char *items[MAX_SEGMENTS];
    size_t count;
};

/* Cuts and unescapes in place. Returns false for a path that can name nothing. */
static bool split(char *path, struct segments *segments)
{
    if (*path++ != '/')
        return false;
    for (char *segment; (segment = strsep(&path, "/"));) {
        size_t bytes = MHD_http_unescape(segment);
        if (segments->count == MAX_SEGMENTS || bytes == 0 || bytes != strlen(segment))
            return false;
        segments->items[segments->count++] = segment;
    }
    return true;
}

static bool fits(const char *pattern, const struct segments *segments, struct question *question)
{
    question->model = question->version = "";
    for (size_t i = 0; i < segments->count; i++) {
        const char *segment = segments->items[i];
        size_t length = strcspn(pattern, "/");
        if (*pattern == '*')
            return true;
        if (*pattern == '{')
            *(pattern[1] == 'm' ? &question->model : &question->version) = segment;
        else if (strncmp(pattern, segment, length) != 0 || segment[length])
            return false;
        pattern += length + (pattern[length] == '/');
    }
    return !*pattern;
}

const char *route_methods(const struct route *route)
{
    return route->method && strcmp(route->method, "GET") == 0 ? "GET, HEAD" : "POST";
}

void routes_find(struct exchange *exchange, const char *method)
{
    struct segments segments = {.count = 0};
    bool is_valid = split(exchange->path, &segments);
    for (size_t i = 0; is_valid && !exchange->route && i < ARRAY_LEN(routes); i++) {
        if (fits(routes[i].path, &segments, &exchange->question))
            exchange->route = &routes[i];
    }
    const struct route *route = exchange->route;
    if (!route) {
        error_format(&exchange->error, GPUD_NOT_FOUND,
                     "no such path; try /v2/models/NAME, /v2/health/ready or /metrics");
    } else if (route->method &&
               strcmp(route->method, strcmp(method, "HEAD") == 0 ? "GET" : method) != 0) {
        exchange->code = MHD_HTTP_METHOD_NOT_ALLOWED;
        error_format(&exchange->error, GPUD_INVALID, "this path takes only %s",
                     route_methods(route));
    } else {
        const char *token = access_bearer(exchange_header(exchange, MHD_HTTP_HEADER_AUTHORIZATION));
        if (client_admit(exchange->client, token, route->right, &exchange->error) ==
            VERDICT_UNKNOWN)
            exchange->code = MHD_HTTP_UNAUTHORIZED;
    }
}
