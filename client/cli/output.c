#include "cli/output.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/json.h"

/* False if memory ran out. */
static bool mend_strings(json_t *value)
{
    bool mended = true;
    for (size_t i = 0; i < json_array_size(value); i++)
        mended &= mend_strings(json_array_get(value, i));
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        mended &= mend_strings(json_object_iter_value(at));
    if (!json_is_string(value))
        return mended;
    char *text = strdup(json_string_value(value));
    if (text)
        text_mend_for_terminal(text);
    mended = json_string_set(value, text) == 0;
    free(text);
    return mended;
}

gpud_status output_report(json_t *report, bool json, void (*print_text)(const json_t *report),
                          gpud_error *err)
{
    /* A copy, since the caller may share parts of the report. */
    json_t *shown = json ? json_incref(report) : json_deep_copy(report);
    json_decref(report);
    bool is_whole = shown && (json || mend_strings(shown));
    if (is_whole && json) {
        json_dumpf(shown, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(10) | JSON_ENSURE_ASCII);
        putchar('\n');
    } else if (is_whole) {
        print_text(shown);
    }
    json_decref(shown);
    return is_whole ? GPUD_OK : error_no_memory(err);
}

void output_line(FILE *stream, const char *format, ...)
{
    char *line = NULL;
    va_list args;
    va_start(args, format);
    int length = vasprintf(&line, format, args);
    va_end(args);
    if (length < 0) {
        fputs("gpud-cli: out of host memory\n", stderr);
        return;
    }
    text_mend_for_terminal(line);
    fprintf(stream, "%s\n", line);
    free(line);
}

json_t *output_error(const char *status, const char *message)
{
    return json_pack("{s{ss so}}", "error", "status", status, "message", text_of(message));
}

static void print_error(const char *status, const char *message, bool json)
{
    fflush(stdout);
    output_line(stderr, "gpud-cli: %s", message);
    if (json)
        output_report(output_error(status, message), true, NULL, NULL);
}

int output_finish(gpud_status status, gpud_error *err, bool json)
{
    /* Scripts depend on these: docs/cli.md lists them. */
    static const int exit_codes[] = {
        [GPUD_OK] = 0,        [GPUD_INTERNAL] = 1,    [GPUD_CANCELLED] = 1,   [GPUD_INVALID] = 3,
        [GPUD_NOT_FOUND] = 4, [GPUD_UNSUPPORTED] = 5, [GPUD_UNAVAILABLE] = 6, [GPUD_BUSY] = 7,
        [GPUD_TIMEOUT] = 7,   [GPUD_NO_MEMORY] = 8,   [GPUD_DENIED] = 9,      [GPUD_LOST] = 1,
    };
    if (status == GPUD_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = error_set(err, GPUD_INTERNAL, "cannot write the results: %s", strerror(errno));
    if (status != GPUD_OK)
        print_error(status_name(status), err->message, json);
    return (size_t)status < ARRAY_LEN(exit_codes) ? exit_codes[status] : EXIT_FAILURE;
}

int output_usage_error(const gpud_error *err, bool json)
{
    print_error("usage", err->message, json);
    return EXIT_USAGE;
}

const char *report_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

double report_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

struct label report_size(const json_t *object, const char *key)
{
    return bytes_label((size_t)report_number(object, key));
}

static void print_name(const char *name)
{
    printf("  %-12s ", name);
}

void output_field(const char *name, const char *format, ...)
{
    print_name(name);
    va_list args;
    va_start(args, format);
    vprintf(format, args);
    va_end(args);
    putchar('\n');
}

static void print_ports(const char *kind, const json_t *ports)
{
    size_t index, axis;
    const json_t *port, *size;
    json_array_foreach (ports, index, port) {
        const json_t *shape = json_object_get(port, "shape");
        print_name(kind);
        printf("%s: %s [%s", report_text(port, "name"), report_text(port, "dtype"),
               json_is_array(shape) ? "" : "...");
        json_array_foreach (shape, axis, size) {
            fputs(axis ? ", " : "", stdout);
            if (json_is_integer(size) && json_integer_value(size) >= 0)
                printf("%" JSON_INTEGER_FORMAT, json_integer_value(size));
            else
                fputs(json_is_string(size) ? json_string_value(size) : "?", stdout);
        }
        puts("]");
    }
}

void output_model(const json_t *model)
{
    print_ports("input", json_object_get(model, "inputs"));
    print_ports("output", json_object_get(model, "outputs"));
    const char *batching = report_text(model, "batching");
    const char *reason = report_text(model, "batching_reason");
    if (strcmp(batching, "rows") == 0)
        output_field("batching", "by rows, which are independent");
    else if (*batching)
        output_field("batching", "by whole requests%s%s", *reason ? ": " : "", reason);
}

void output_clients(const json_t *report)
{
    const json_t *clients = json_object_get(report, "clients");
    if (json_array_size(clients) > 0)
        printf("\n%6s %8s  %-15s %8s %10s %8s %10s\n", "client", "process", "name", "tensors",
               "device", "waiting", "pinned");
    const json_t *client;
    size_t index;
    json_array_foreach (clients, index, client) {
        printf("%6.0f %8.0f  %-15s %8.0f %10s %8.0f %10s\n", report_number(client, "id"),
               report_number(client, "pid"), report_text(client, "name"),
               report_number(client, "tensors"), report_size(client, "tensor_bytes").chars,
               report_number(client, "waiting_allocations"),
               report_size(client, "pinned_bytes").chars);
    }
}

void output_daemon(const json_t *report)
{
    const json_t *device = json_object_get(report, "device");
    const json_t *pool = json_object_get(report, "pool");
    const json_t *models = json_object_get(report, "models");
    long long up_s = (long long)report_number(report, "uptime_seconds");
    printf("gpud %s, process %.0f, up %lld:%02lld:%02lld\n", report_text(report, "release"),
           report_number(report, "pid"), up_s / 3600, up_s / 60 % 60, up_s % 60);
    output_field("device", "%s (%s), %s", report_text(device, "kind"), report_text(device, "name"),
                 report_text(report, "precision"));
    output_field("models", "%.0f ready, %.0f failed", report_number(models, "ready"),
                 report_number(models, "failed"));
    output_field("pool", "%s used, %s reserved, limit %s", report_size(pool, "used_bytes").chars,
                 report_size(pool, "reserved_bytes").chars, report_size(pool, "limit_bytes").chars);
    output_field("tensors", "%s of %s, %.0f waiting", report_size(pool, "tensor_bytes").chars,
                 report_size(pool, "tensor_limit_bytes").chars,
                 report_number(pool, "waiting_allocations"));
    output_field("pinned", "%s", report_size(report, "pinned_bytes").chars);
    output_field("connections", "%.0f", report_number(report, "connections"));
}
