/* reports.c: the commands `models` and `status`. */
#include "cli/commands/commands.h"

#include <stdio.h>

#include "cli/commands/remote.h"

static void print_work(const json_t *counts)
{
    double batches = report_number(counts, "batches");
    output_field("requests", "%.0f", report_number(counts, "requests"));
    if (batches > 0)
        output_field("batches", "%.0f, of mean size %.1f", batches,
                     report_number(counts, "units") / batches);
}

static void print_models(const json_t *report)
{
    const json_t *models = json_object_get(report, "models"), *model;
    if (json_array_size(models) == 0)
        puts("The daemon has no models. Start it with --models DIR, a folder of .onnx files.");
    size_t index;
    json_array_foreach (models, index, model) {
        printf("%s%s, version %.0f: %s\n", index ? "\n" : "", report_text(model, "name"),
               report_number(model, "version"), report_text(model, "state"));
        if (*report_text(model, "error")) {
            output_field("error", "%s", report_text(model, "error"));
            continue;
        }
        output_model(model);
        if (report_number(model, "max_batch") > 0)
            output_field("max batch", "%.0f", report_number(model, "max_batch"));
        output_field("weights", "%s, %s", report_size(model, "weight_bytes").chars,
                     report_text(model, "precision"));
        print_work(model);
        if (report_number(model, "failed_requests") > 0)
            output_field("failures", "%.0f", report_number(model, "failed_requests"));
    }
}

static void print_clients(const json_t *clients)
{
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

static void print_status(const json_t *report)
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
    print_work(report);
    print_clients(json_object_get(report, "clients"));
}

static gpud_status show(const struct invocation *call, const char *topic,
                        void (*print_text)(const json_t *report), gpud_error *err)
{
    gpud_client *client = NULL;
    json_t *report = NULL;
    gpud_status status = gpud_connect(call->server, NULL, &client, err);
    if (status == GPUD_OK)
        status = remote_report(client, topic, &report, err);
    gpud_close(client);
    return status == GPUD_OK ? output_report(report, call->json, print_text, err) : status;
}

gpud_status command_models(const struct invocation *call, gpud_error *err)
{
    return show(call, "models", print_models, err);
}

gpud_status command_status(const struct invocation *call, gpud_error *err)
{
    return show(call, "status", print_status, err);
}
