#include "cli/commands/commands.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/callers.h"
#include "cli/commands/remote.h"
#include "cli/inputs.h"

#define DEFAULT_SECONDS 3
#define WARM_SHARE 0.1

struct work {
    double units, batches;
};

/* What the daemon has done so far with the model, for all of its clients. */
static gpud_status read_work(gpud_client *client, const char *name, struct work *work,
                             gpud_error *err)
{
    json_t *report, *model;
    gpud_status status = remote_report(client, "models", &report, err);
    if (status != GPUD_OK)
        return status;
    size_t index;
    json_array_foreach (json_object_get(report, "models"), index, model) {
        if (strcmp(report_text(model, "name"), name) == 0) {
            work->units += report_number(model, "units");
            work->batches += report_number(model, "batches");
        }
    }
    json_decref(report);
    return GPUD_OK;
}

static void print_results(const json_t *report)
{
    const json_t *latency = json_object_get(report, "latency_us");
    double threads = report_number(report, "threads"), rows = report_number(report, "rows");
    double rate = report_number(report, "calls_per_second");
    printf("%s: %.0f calls from %.0f thread%s in %.1f s\n", report_text(report, "model"),
           report_number(report, "calls"), threads, threads == 1 ? "" : "s",
           report_number(report, "seconds"));
    if (rows > 1)
        output_field("rate", "%.0f calls/s, %.0f rows/s", rate, rate * rows);
    else
        output_field("rate", "%.0f calls/s", rate);
    output_field("latency", "median %.1f us, p90 %.1f us, p99 %.1f us, max %.1f us",
                 report_number(latency, "median"), report_number(latency, "p90"),
                 report_number(latency, "p99"), report_number(latency, "max"));
    output_field("mean batch", "%.1f", report_number(report, "mean_batch"));
}

static gpud_status measure(const struct invocation *call, const struct callers *callers,
                           json_int_t rows, gpud_error *err)
{
    const char *name = call->operands.words[0];
    struct timings timings = {0};
    struct work before = {0}, after = {0};
    if (isatty(STDERR_FILENO))
        fprintf(stderr, "Calling %s for %g s...\n", name, callers->seconds);
    gpud_status status = read_work(callers->client, name, &before, err);
    if (status == GPUD_OK)
        status = callers_run(callers, &timings, err);
    if (status == GPUD_OK)
        status = read_work(callers->client, name, &after, err);
    if (status != GPUD_OK)
        return status;

    double batches = after.batches - before.batches;
    json_t *report =
        json_pack("{so sI so? sf}", "model", output_string(name), "threads",
                  (json_int_t)callers->threads, "rows", rows ? json_integer(rows) : NULL,
                  "mean_batch", batches > 0 ? (after.units - before.units) / batches : 0);
    if (json_object_update_new(report, timings_report(&timings)) != 0) {
        json_decref(report);
        return error_no_memory(err);
    }
    return output_report(report, call->json, print_results, err);
}

gpud_status command_bench(const struct invocation *call, gpud_error *err)
{
    size_t file_count = call->operands.count - 1;
    if (file_count > 0 && call->rows)
        return error_set(err, GPUD_INVALID, "--rows sizes random inputs, but files were given");
    int64_t rows = file_count > 0 ? 0 : max_i64(call->rows, 1);

    struct remote_model remote;
    struct tensors inputs = {0};
    gpud_status status = remote_open(call->server, call->operands.words[0], &remote, err);
    if (status == GPUD_OK && rows)
        status = inputs_make_up(&remote.signature, rows, &inputs, err);
    else if (status == GPUD_OK)
        status = inputs_read(&remote.signature, call->operands.words + 1, file_count, &inputs, err);
    if (status == GPUD_OK) {
        double seconds = call->seconds > 0 ? call->seconds : DEFAULT_SECONDS;
        struct callers callers = {
            .client = remote.client,
            .model = remote.model,
            .inputs = inputs.items,
            .case_count = 1,
            .use_buffers = true,
            .threads = (size_t)max_i64(call->threads, 1),
            .warm_seconds = WARM_SHARE * seconds,
            .seconds = seconds,
            .least_calls = 1,
        };
        status = measure(call, &callers, rows, err);
        if (status == GPUD_INVALID && rows)
            error_prefix(err, RANDOM_INPUTS_ADVICE);
    }
    tensors_free(&inputs);
    gpud_close(remote.client);
    return status;
}
