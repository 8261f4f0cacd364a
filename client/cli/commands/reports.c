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

static void print_versions(const json_t *versions)
{
    struct text list = {0};
    const json_t *version;
    size_t index;
    json_array_foreach (versions, index, version)
        text_printf(&list, "%s%.0f", index ? ", " : "", json_number_value(version));
    if (json_array_size(versions) > 1 && list.chars)
        output_field("versions", "%s", list.chars);
    text_free(&list);
}

static void print_models(const json_t *report)
{
    const json_t *models = json_object_get(report, "models"), *model;
    if (json_array_size(models) == 0)
        puts("The daemon has no models. Add one with 'gpud-cli load NAME FILE.onnx'.");
    size_t index;
    json_array_foreach (models, index, model) {
        printf("%s%s, version %.0f: %s\n", index ? "\n" : "", report_text(model, "name"),
               report_number(model, "version"), report_text(model, "state"));
        if (*report_text(model, "error"))
            output_field("error", "%s", report_text(model, "error"));
        if (!json_object_get(model, "inputs"))
            continue;
        print_versions(json_object_get(model, "versions"));
        output_model(model);
        if (report_number(model, "max_batch") > 0)
            output_field("max batch", "%.0f", report_number(model, "max_batch"));
        output_field("weights", "%s, %s", report_size(model, "weight_bytes").chars,
                     report_text(model, "precision"));
        if (report_number(model, "tuning_plans") > 0)
            output_field("tuning", "%.0f of its plans, which are slow until then",
                         report_number(model, "tuning_plans"));
        print_work(model);
        if (report_number(model, "failed_requests") > 0)
            output_field("failures", "%.0f", report_number(model, "failed_requests"));
    }
}

static void print_status(const json_t *report)
{
    output_daemon(report);
    print_work(report);
    output_clients(report);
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
