/* top.c: what the daemon did between one reading of its reports and the next. */
#include "cli/commands/commands.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands/remote.h"
#include "common/clock.h"
#include "common/json.h"

#define CLEAR_SCREEN "\033[H\033[J"

struct reading {
    json_t *status, *models;
    uint64_t time_ns;
};

static gpud_status take_reading(gpud_client *client, struct reading *reading, gpud_error *err)
{
    gpud_status status = remote_report(client, "status", &reading->status, err);
    if (status == GPUD_OK)
        status = remote_report(client, "models", &reading->models, err);
    reading->time_ns = clock_now_ns();
    return status;
}

static void drop_reading(struct reading *reading)
{
    json_decref(reading->status);
    json_decref(reading->models);
    *reading = (struct reading){0};
}

static double growth(const json_t *before, const json_t *after, const char *key)
{
    return report_number(after, key) - report_number(before, key);
}

static json_t *mean(double sum, double count)
{
    return count > 0 ? json_real(sum / count) : json_null();
}

/* Compiles are rare, so they are shown as totals. */
static json_t *plans_of(const json_t *before, const json_t *after)
{
    return json_pack(
        "{so sI sf sI sI}", "padding_percent",
        mean(100 * growth(before, after, "padding_bytes"), growth(before, after, "input_bytes")),
        "compiles", (json_int_t)report_number(after, "compiles"), "compile_seconds",
        report_number(after, "compile_us") / 1e6, "evictions",
        (json_int_t)report_number(after, "evictions"), "tuning_plans",
        (json_int_t)report_number(after, "tuning_plans"));
}

static json_t *activity_of(const json_t *before, const json_t *after, double seconds)
{
    /* The counts start again with the daemon, and after an unload. */
    if (growth(before, after, "requests") < 0)
        before = NULL;
    double requests = growth(before, after, "requests");
    json_t *activity =
        json_pack("{sO sO sO sf sf so so so sI}", "name", json_object_get(after, "name"), "version",
                  json_object_get(after, "version"), "state", json_object_get(after, "state"),
                  "requests_per_second", requests / seconds, "failures_per_second",
                  growth(before, after, "failed_requests") / seconds, "mean_batch",
                  mean(growth(before, after, "units"), growth(before, after, "batches")),
                  "mean_queue_us", mean(growth(before, after, "queue_us"), requests), "mean_run_us",
                  mean(growth(before, after, "run_us"), requests), "weight_bytes",
                  (json_int_t)report_number(after, "weight_bytes"));
    double hits = growth(before, after, "cache_hits");
    activity =
        merge(activity, json_pack("{so}", "cache_hit_percent",
                                  mean(100 * hits, hits + growth(before, after, "cache_misses"))));
    return merge(activity, plans_of(before, after));
}

/* NULL if memory ran out. */
static json_t *compare(const struct reading *before, const struct reading *after)
{
    double seconds = (double)(after->time_ns - before->time_ns) / NS_PER_S;
    json_t *models = json_array(), *model;
    size_t index;
    json_array_foreach (json_object_get(after->models, "models"), index, model) {
        const json_t *earlier = remote_find_model(before->models, report_text(model, "name"));
        models = append(models, activity_of(earlier, model, seconds));
    }
    return json_pack("{sf sO so}", "seconds", seconds, "status", after->status, "models", models);
}

static void print_mean(const json_t *model, const char *key)
{
    if (json_is_number(json_object_get(model, key)))
        printf(" %9.1f", report_number(model, key));
    else
        printf(" %9s", "-");
}

static void print_view(const json_t *view)
{
    const json_t *status = json_object_get(view, "status"), *model;
    output_daemon(status);
    printf("\n%-14s %7s %9s %7s %9s %9s %9s %9s %9s %8s %9s %7s %9s\n", "model", "version",
           "calls/s", "fails/s", "batch", "queue us", "run us", "weights", "padding %", "compiles",
           "compile s", "evicted", "cached %");
    size_t index;
    json_array_foreach (json_object_get(view, "models"), index, model) {
        printf("%-14s ", report_text(model, "name"));
        if (strcmp(report_text(model, "state"), "ready") != 0) {
            printf("%7s\n", report_text(model, "state"));
            continue;
        }
        printf("%7.0f %9.0f %7.0f", report_number(model, "version"),
               report_number(model, "requests_per_second"),
               report_number(model, "failures_per_second"));
        print_mean(model, "mean_batch");
        print_mean(model, "mean_queue_us");
        print_mean(model, "mean_run_us");
        printf(" %9s", report_size(model, "weight_bytes").chars);
        print_mean(model, "padding_percent");
        printf(" %8.0f %9.1f %7.0f", report_number(model, "compiles"),
               report_number(model, "compile_seconds"), report_number(model, "evictions"));
        print_mean(model, "cache_hit_percent");
        puts(report_number(model, "tuning_plans") > 0 ? "  tuning" : "");
    }
    output_clients(status);
}

gpud_status command_top(const struct invocation *call, gpud_error *err)
{
    bool live = isatty(STDOUT_FILENO) && !call->json;
    struct timespec period =
        clock_timespec(call->seconds > 0 ? (uint64_t)(call->seconds * NS_PER_S) : NS_PER_S);
    struct reading before = {0}, after = {0};
    gpud_client *client;
    gpud_status status = gpud_connect(call->server, NULL, &client, err);
    if (status == GPUD_OK)
        status = take_reading(client, &after, err);
    for (bool first = true; status == GPUD_OK && (first || live); first = false) {
        drop_reading(&before);
        before = after;
        after = (struct reading){0};
        nanosleep(&period, NULL);
        status = take_reading(client, &after, err);
        if (status != GPUD_OK)
            break;
        fputs(live ? CLEAR_SCREEN : "", stdout);
        status = output_report(compare(&before, &after), call->json, print_view, err);
        live &= fflush(stdout) == 0;
    }
    drop_reading(&before);
    drop_reading(&after);
    gpud_close(client);
    return status;
}
