#include "config/options.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/un.h>

#include "common/size.h"
#include "common/suggest.h"
#include "common/text.h"

#define DIGITS "0123456789"
#define MAX_LIMIT 1000000

static bool consists_of(const char *text, const char *allowed)
{
    return text[0] && !text[strspn(text, allowed)];
}

/* Too many digits give ULLONG_MAX, which every caller's limit refuses. */
static bool is_number_up_to(const char *text, unsigned long long limit)
{
    return consists_of(text, DIGITS) && strtoull(text, NULL, 10) <= limit;
}

gpud_status option_count(const char *text, int limit, uint64_t *count, gpud_error *err)
{
    *count = strtoull(text, NULL, 10);
    if (!is_number_up_to(text, (unsigned)limit) || *count == 0)
        return error_set(err, GPUD_INVALID, "'%s' is not a whole number from 1 to %d", text, limit);
    return GPUD_OK;
}

gpud_status option_keep(struct config *config, const char *head, const char *tail,
                        const char **field, gpud_error *err)
{
    size_t bytes = strlen(head) + strlen(tail) + 1;
    char *joined = region_alloc(&config->strings, bytes, 1);
    if (!joined)
        return error_no_memory(err);
    snprintf(joined, bytes, "%s%s", head, tail);
    *field = joined;
    return GPUD_OK;
}

static gpud_status parse_path(struct config *config, struct option_value value, const char **field,
                              gpud_error *err)
{
    if (!value.text[0])
        return error_set(err, GPUD_INVALID, "the path is empty");
    bool is_in_home = strcmp(value.text, "~") == 0 || strncmp(value.text, "~/", 2) == 0;
    if (!is_in_home && strchr("~$", value.text[0]))
        return error_set(err, GPUD_INVALID,
                         "'%s' would not be expanded, as only ~/ is; write the path out",
                         value.text);
    if (!is_in_home)
        return option_keep(config, value.text[0] == '/' ? "" : value.folder, value.text, field,
                           err);

    const char *home = getenv("HOME");
    if (!home || !home[0])
        return error_set(err, GPUD_INVALID, "'%s' starts with ~, but HOME is not set", value.text);
    return option_keep(config, home, value.text + 1, field, err);
}

static gpud_status parse_address(struct config *config, const char *text, const char **field,
                                 gpud_error *err)
{
    if (!text[0]) {
        *field = NULL;
        return GPUD_OK;
    }
    const char *colon = strrchr(text, ':');
    bool bracketed = colon && text[0] == '[' && colon[-1] == ']' && colon > text + 2;
    bool plain = colon && colon > text && text + strcspn(text, ":/[] \t") == colon;
    if (!bracketed && !plain)
        return error_set(err, GPUD_INVALID,
                         "'%s' is not HOST:PORT, such as 127.0.0.1:8000 or [::1]:8000", text);
    if (!is_number_up_to(colon + 1, UINT16_MAX))
        return error_set(err, GPUD_INVALID, "the port '%s' is not a number from 0 to 65535",
                         colon + 1);
    return option_keep(config, "", text, field, err);
}

gpud_status option_choose(const char *text, const char *const *names, size_t count, size_t *choice,
                          gpud_error *err)
{
    struct suggestion nearest = {.typed = text};
    for (size_t i = 0; i < count; i++) {
        if (strcasecmp(text, names[i]) == 0) {
            *choice = i;
            return GPUD_OK;
        }
        suggestion_offer(&nearest, names[i]);
    }

    struct text all = {0};
    for (size_t i = 0; i < count; i++)
        text_printf(&all, "%s%s", i ? ", " : "", names[i]);
    error_format(err, GPUD_INVALID, "'%s' is not one of %s; the nearest is '%s'", text,
                 all.failed ? "the choices" : all.chars, nearest.best);
    text_free(&all);
    return GPUD_INVALID;
}

static gpud_status set_models(struct config *config, struct option_value value, gpud_error *err)
{
    return parse_path(config, value, &config->models, err);
}

static gpud_status set_state(struct config *config, struct option_value value, gpud_error *err)
{
    return parse_path(config, value, &config->state, err);
}

static gpud_status parse_socket(struct config *config, struct option_value value,
                                const char *tcp_flag, const char **field, gpud_error *err)
{
    const size_t limit = sizeof((struct sockaddr_un *)NULL)->sun_path - 1;
    gpud_status status = parse_path(config, value, field, err);
    /* Clients would take it for HOST:PORT. */
    if (status == GPUD_OK && strchr(*field, ':') && !strchr(*field, '/'))
        return error_set(err, GPUD_INVALID, "'%s' is not a path; for TCP, use %s", value.text,
                         tcp_flag);
    if (status == GPUD_OK && strlen(*field) > limit)
        return error_set(err, GPUD_INVALID, "a socket's path may have %zu bytes, and '%s' has %zu",
                         limit, *field, strlen(*field));
    return status;
}

static gpud_status set_socket(struct config *config, struct option_value value, gpud_error *err)
{
    return parse_socket(config, value, "--listen", &config->socket, err);
}

static gpud_status set_socket_mode(struct config *config, struct option_value value,
                                   gpud_error *err)
{
    unsigned long mode = strtoul(value.text, NULL, 8);
    if (!consists_of(value.text, "01234567") || strlen(value.text) < 3 || mode > 0777)
        return error_set(err, GPUD_INVALID, "'%s' is not an octal mode, such as 0660", value.text);
    config->socket_mode = (unsigned)mode;
    return GPUD_OK;
}

static gpud_status set_listen(struct config *config, struct option_value value, gpud_error *err)
{
    return parse_address(config, value.text, &config->listen, err);
}

static gpud_status set_http(struct config *config, struct option_value value, gpud_error *err)
{
    return parse_address(config, value.text, &config->http, err);
}

static gpud_status set_grpc(struct config *config, struct option_value value, gpud_error *err)
{
    return parse_address(config, value.text, &config->grpc, err);
}

static gpud_status set_grpc_socket(struct config *config, struct option_value value,
                                   gpud_error *err)
{
    return parse_socket(config, value, "--grpc", &config->grpc_socket, err);
}

static gpud_status set_token_file(struct config *config, struct option_value value, gpud_error *err)
{
    return parse_path(config, value, &config->token_file, err);
}

static gpud_status set_open_access(struct config *config, struct option_value value,
                                   gpud_error *err)
{
    static const char *const names[] = {
        [OPEN_TO_NOBODY] = "no", [OPEN_TO_INFER] = "infer", [OPEN_TO_ADMIN] = "admin"};
    size_t choice = 0;
    gpud_status status = option_choose(value.text, names, ARRAY_LEN(names), &choice, err);
    config->open_access = (enum open_access)choice;
    return status;
}

gpud_status option_yes_or_no(const char *text, bool *yes, gpud_error *err)
{
    static const char *const names[] = {"no", "yes", "false", "true"};
    size_t choice = 0;
    gpud_status status = option_choose(text, names, ARRAY_LEN(names), &choice, err);
    *yes = choice % 2;
    return status;
}

static gpud_status set_strict_readiness(struct config *config, struct option_value value,
                                        gpud_error *err)
{
    return option_yes_or_no(value.text, &config->strict_readiness, err);
}

static gpud_status set_admin_group(struct config *config, struct option_value value,
                                   gpud_error *err)
{
    return option_keep(config, "", value.text, &config->admin_group, err);
}

static gpud_status set_queue_limit(struct config *config, struct option_value value,
                                   gpud_error *err)
{
    return option_count(value.text, MAX_LIMIT, &config->queue_limit, err);
}

static gpud_status set_connection_limit(struct config *config, struct option_value value,
                                        gpud_error *err)
{
    return option_count(value.text, MAX_LIMIT, &config->connection_limit, err);
}

static gpud_status set_stall_timeout(struct config *config, struct option_value value,
                                     gpud_error *err)
{
    return option_count(value.text, MAX_LIMIT, &config->stall_timeout_s, err);
}

static gpud_status parse_milliseconds(struct option_value value, uint64_t *out, gpud_error *err)
{
    char *end;
    double seconds = strtod(value.text, &end);
    if (*end || !(seconds >= 0.001 && seconds <= MAX_LIMIT))
        return error_set(err, GPUD_INVALID, "'%s' is not a number of seconds from 0.001 to %d",
                         value.text, MAX_LIMIT);
    *out = (uint64_t)llround(seconds * 1000);
    return GPUD_OK;
}

static gpud_status set_batch_timeout(struct config *config, struct option_value value,
                                     gpud_error *err)
{
    return parse_milliseconds(value, &config->batch_timeout_ms, err);
}

static gpud_status set_compile_timeout(struct config *config, struct option_value value,
                                       gpud_error *err)
{
    return parse_milliseconds(value, &config->compile_timeout_ms, err);
}

static gpud_status set_log_level(struct config *config, struct option_value value, gpud_error *err)
{
    static const char *const names[] = {
        [LOG_LEVEL_ERROR] = "error",
        [LOG_LEVEL_WARNING] = "warning",
        [LOG_LEVEL_INFO] = "info",
        [LOG_LEVEL_DEBUG] = "debug",
    };
    size_t choice = 0;
    gpud_status status = option_choose(value.text, names, ARRAY_LEN(names), &choice, err);
    config->log_level = (enum log_level)choice;
    return status;
}

static gpud_status set_device(struct config *config, struct option_value value, gpud_error *err)
{
    static const char *const kinds[] = {"auto", "cpu", "cuda"};
    if (strncasecmp(value.text, "cuda:", strlen("cuda:")) == 0) {
        const char *which = value.text + strlen("cuda:");
        bool prefixed = strncmp(which, "GPU-", 4) == 0 || strncmp(which, "MIG-", 4) == 0;
        const char *uuid = prefixed ? which + 4 : which;
        bool is_uuid = consists_of(uuid, DIGITS "abcdefABCDEF-") && strlen(uuid) >= 8;
        if (!is_uuid && !is_number_up_to(which, INT16_MAX))
            return error_set(
                err, GPUD_INVALID,
                "'%s' is neither a GPU's number nor its UUID; nvidia-smi -L lists both", which);
        return option_keep(config, "cuda:", which, &config->device, err);
    }
    size_t choice = 0;
    gpud_status status = option_choose(value.text, kinds, ARRAY_LEN(kinds), &choice, err);
    config->device = kinds[choice];
    return status;
}

static gpud_status set_precision(struct config *config, struct option_value value, gpud_error *err)
{
    size_t choice = 0;
    gpud_status status = option_choose(value.text, precision_names, PRECISION_COUNT, &choice, err);
    config->precision = (enum precision)choice;
    return status;
}

static gpud_status set_memory_limit(struct config *config, struct option_value value,
                                    gpud_error *err)
{
    return size_parse(value.text, &config->memory_limit_bytes, err);
}

static gpud_status set_plan_host_limit(struct config *config, struct option_value value,
                                       gpud_error *err)
{
    return size_parse(value.text, &config->plan_host_limit_bytes, err);
}

static gpud_status set_plan_reserve(struct config *config, struct option_value value,
                                    gpud_error *err)
{
    return size_parse(value.text, &config->plan_reserve_bytes, err);
}

static gpud_status set_client_memory_limit(struct config *config, struct option_value value,
                                           gpud_error *err)
{
    return size_parse(value.text, &config->client_memory_limit_bytes, err);
}

static gpud_status set_client_pinned_limit(struct config *config, struct option_value value,
                                           gpud_error *err)
{
    return size_parse(value.text, &config->client_pinned_limit_bytes, err);
}

static gpud_status set_request_limit(struct config *config, struct option_value value,
                                     gpud_error *err)
{
    gpud_status status = size_parse(value.text, &config->request_limit_bytes, err);
    if (status == GPUD_OK && config->request_limit_bytes > GIB)
        return error_set(err, GPUD_INVALID, "'%s' is more than 1 GiB", value.text);
    return status;
}

static gpud_status set_payload_limit(struct config *config, struct option_value value,
                                     gpud_error *err)
{
    return size_parse(value.text, &config->payload_limit_bytes, err);
}

static gpud_status set_cache(struct config *config, struct option_value value, gpud_error *err)
{
    return parse_path(config, value, &config->cache, err);
}

const struct option_def option_defs[] = {
    {"models", "server", "DIR", "serve the ONNX models in this folder", set_models},
    {"state", "server", "DIR", "keep the models that clients load here, across restarts",
     set_state},
    {"socket", "server", "PATH", "the Unix socket (default: where clients look)", set_socket},
    {"socket-mode", "server", "MODE", "the socket's permissions (default: 0660)", set_socket_mode},
    {"listen", "server", "HOST:PORT", "also accept clients over TCP", set_listen},
    {"http", "server", "HOST:PORT", "serve the Open Inference Protocol and /metrics", set_http},
    {"grpc", "server", "HOST:PORT", "serve the Open Inference Protocol over gRPC", set_grpc},
    {"grpc-socket", "server", "PATH", "the same, on a Unix socket", set_grpc_socket},
    {"request-limit", "server", "SIZE", "the largest request over HTTP and gRPC (default: 1G)",
     set_request_limit},
    {"token-file", "server", "FILE", "ask clients over TCP for the token in this file",
     set_token_file},
    {"open-access", "server", "RIGHT", "let anyone on the network in: no (default), infer or admin",
     set_open_access},
    {"strict-readiness", "server", "YES", "be ready only while every model has loaded: no or yes",
     set_strict_readiness},
    {"admin-group", "server", "GROUP", "a group that may load and unload", set_admin_group},
    {"queue-limit", "server", "N", "how many requests may wait (default: 4096)", set_queue_limit},
    {"connection-limit", "server", "N", "the most native connections (default: 8192)",
     set_connection_limit},
    {"payload-limit", "server", "SIZE", "the most host memory for those connections' payloads",
     set_payload_limit},
    {"stall-timeout", "server", "S", "how long a request may stop half-way (default: 60)",
     set_stall_timeout},
    {"log-level", "server", "LEVEL", "error, warning, info (default) or debug", set_log_level},
    {"device", "device", "DEVICE", "auto (default), cpu, cuda, cuda:N or cuda:UUID", set_device},
    {"precision", "device", "P", "fp32 (default), tf32, fp16 or bf16", set_precision},
    {"memory-limit", "device", "SIZE", "the most device memory to take, such as 8G",
     set_memory_limit},
    {"plan-reserve", "device", "SIZE", "what device tensors leave free for plans",
     set_plan_reserve},
    {"plan-host-limit", "device", "SIZE", "the most host memory for plans", set_plan_host_limit},
    {"client-memory-limit", "device", "SIZE", "the most for one connection's device tensors",
     set_client_memory_limit},
    {"client-pinned-limit", "device", "SIZE", "the most pinned memory for one connection",
     set_client_pinned_limit},
    {"batch-timeout", "device", "S", "when a batch counts as stuck (default: 30 on a GPU)",
     set_batch_timeout},
    {"compile-timeout", "device", "S", "when a compile fails (default: 120)", set_compile_timeout},
    {"cache", "device", "DIR", "keep compiled kernels here (default: ~/.cache/gpud)", set_cache},
};
