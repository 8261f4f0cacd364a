#include "cli/commands/commands.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "cli/callers.h"
#include "cli/commands/remote.h"
#include "cli/progress.h"
#include "common/json.h"

#define DEFAULT_SECONDS 3
#define WARM_SHARE 0.1
#define TUNING_LOOK_US 50000
#define LONGEST_BAR "########################################"

struct work {
    double units, batches, tuning_plans;
};

/* What the daemon has done so far with the model, for all of its clients. */
static gpud_status read_work(gpud_client *client, const char *name, struct work *work,
                             gpud_error *err)
{
    json_t *report;
    gpud_status status = remote_report(client, "models", &report, err);
    if (status != GPUD_OK)
        return status;
    const json_t *model = remote_find_model(report, name);
    *work = (struct work){report_number(model, "units"), report_number(model, "batches"),
                          report_number(model, "tuning_plans")};
    json_decref(report);
    return GPUD_OK;
}

static void print_histogram(const json_t *report)
{
    const json_t *bars = json_object_get(report, "histogram"), *bar;
    size_t index;
    putchar('\n');
    json_array_foreach (bars, index, bar) {
        double calls = report_number(bar, "calls"), share = calls / report_number(report, "calls");
        printf("  up to %9.9g us %10.0f %6.1f%% %.*s\n", report_number(bar, "up_to_us"), calls,
               100 * share, (int)lround(share * (sizeof LONGEST_BAR - 1)), LONGEST_BAR);
    }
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
    print_histogram(report);
}

static void print_sweep(const json_t *report)
{
    const json_t *runs = json_object_get(report, "runs"), *run;
    size_t index;
    printf("%7s %10s %10s %10s %10s %10s %10s\n", "threads", "calls/s", "median us", "p90 us",
           "p99 us", "max us", "mean batch");
    json_array_foreach (runs, index, run) {
        const json_t *latency = json_object_get(run, "latency_us");
        printf("%7.0f %10.0f %10.1f %10.1f %10.1f %10.1f %10.1f\n", report_number(run, "threads"),
               report_number(run, "calls_per_second"), report_number(latency, "median"),
               report_number(latency, "p90"), report_number(latency, "p99"),
               report_number(latency, "max"), report_number(run, "mean_batch"));
    }
}

/* Appends its report to `runs`. */
static gpud_status measure(const char *name, const struct callers *callers, json_int_t rows,
                           json_t *runs, gpud_error *err)
{
    struct timings timings = {0};
    struct work before = {0}, after = {0};
    struct progress progress;
    progress_begin(&progress, "Calling from %zu thread%s for %g s", callers->threads,
                   callers->threads == 1 ? "" : "s", callers->seconds);
    gpud_status status = read_work(callers->client, name, &before, err);
    if (status == GPUD_OK)
        status = callers_run(callers, &timings, err);
    if (status == GPUD_OK)
        status = read_work(callers->client, name, &after, err);
    progress_end(&progress);
    if (status != GPUD_OK)
        return status;

    double batches = after.batches - before.batches;
    json_t *report =
        json_pack("{so sI so? sf so}", "model", text_of(name), "threads",
                  (json_int_t)callers->threads, "rows", rows ? json_integer(rows) : NULL,
                  "mean_batch", batches > 0 ? (after.units - before.units) / batches : 0,
                  "histogram", timings_histogram(&timings));
    if (json_object_update_new(report, timings_report(&timings)) != 0) {
        json_decref(report);
        return error_no_memory(err);
    }
    return json_array_append_new(runs, report) == 0 ? GPUD_OK : error_no_memory(err);
}

/* A new shape is slow until its plan is tuned. Its second call may ask for a plan of its own. */
static gpud_status await_tuning(const char *name, struct callers callers, gpud_error *err)
{
    struct timings ignored = {0};
    struct progress progress;
    callers.threads = 1;
    callers.warm_seconds = callers.seconds = 0;
    callers.least_calls = 2;
    progress_begin(&progress, "Waiting for the model to be tuned");
    gpud_status status = callers_run(&callers, &ignored, err);
    for (struct work work; status == GPUD_OK; usleep(TUNING_LOOK_US)) {
        status = read_work(callers.client, name, &work, err);
        if (status != GPUD_OK || work.tuning_plans == 0)
            break;
    }
    progress_end(&progress);
    return status;
}

static gpud_status sweep(const struct invocation *call, struct callers callers, json_int_t rows,
                         gpud_error *err)
{
    struct counts threads = call->threads.length > 0 ? call->threads : (struct counts){1, {1}};
    json_t *runs = json_array();
    gpud_status status = await_tuning(call->operands.words[0], callers, err);
    for (size_t i = 0; status == GPUD_OK && i < threads.length; i++) {
        callers.threads = (size_t)threads.values[i];
        status = measure(call->operands.words[0], &callers, rows, runs, err);
    }
    if (status == GPUD_OK && threads.length == 1)
        status =
            output_report(json_incref(json_array_get(runs, 0)), call->json, print_results, err);
    else if (status == GPUD_OK)
        status = output_report(json_pack("{sO}", "runs", runs), call->json, print_sweep, err);
    json_decref(runs);
    return status;
}

gpud_status check_bench(struct invocation *call, gpud_error *err)
{
    if (call->operands.count > 1 && call->rows)
        return error_set(err, GPUD_INVALID, "--rows sizes random inputs, but files were given");
    return GPUD_OK;
}

gpud_status command_bench(const struct invocation *call, gpud_error *err)
{
    int64_t rows = call->operands.count > 1 ? 0 : max_i64(call->rows, 1);

    struct remote_model remote;
    struct tensors inputs = {0};
    gpud_status status = remote_open(call, &remote, err);
    if (status == GPUD_OK)
        status = remote_make_inputs(call, &remote, &inputs, err);
    if (status == GPUD_OK) {
        double seconds = call->seconds > 0 ? call->seconds : DEFAULT_SECONDS;
        struct callers callers = {
            .client = remote.client,
            .model = remote.model,
            .inputs = inputs.items,
            .case_count = 1,
            .use_buffers = true,
            .warm_seconds = WARM_SHARE * seconds,
            .seconds = seconds,
            .least_calls = 1,
        };
        status = sweep(call, callers, rows, err);
        if (status == GPUD_INVALID && rows)
            error_prefix(err, RANDOM_INPUTS_ADVICE);
    }
    tensors_free(&inputs);
    gpud_close(remote.client);
    return status;
}
