#include "cli/commands/commands.h"

#include <stdio.h>
#include <string.h>

#include "cli/commands/remote.h"
#include "cli/progress.h"

static struct label percent(const json_t *object, const char *key)
{
    struct label label = {"-"};
    if (json_is_number(json_object_get(object, key)))
        snprintf(label.chars, sizeof label.chars, "%.1f%%", 100 * report_number(object, key));
    return label;
}

/* In billions a second. */
static double rate(const json_t *work, const char *key)
{
    const double us = report_number(work, "us");
    return us > 0 ? report_number(work, key) / us / 1e3 : 0;
}

static void print_work(const char *name, const json_t *work)
{
    printf("%5s %10.1f %6s %9.1f %6s %7.1f %6s", name, report_number(work, "us"),
           percent(work, "time_share").chars, rate(work, "flops"),
           percent(work, "arithmetic_share").chars, rate(work, "bytes"),
           percent(work, "bandwidth_share").chars);
}

static void print_step(const json_t *step)
{
    struct label number;
    snprintf(number.chars, sizeof number.chars, "%.0f", report_number(step, "step"));
    print_work(number.chars, step);
    printf("  %s, by %s", report_text(step, "operation"), report_text(step, "kernel"));
    if (report_number(step, "runs") != 1)
        printf(", %.0f times", report_number(step, "runs"));
    if (*report_text(step, "nodes"))
        printf("\n%5s from %s", "", report_text(step, "nodes"));
    putchar('\n');
}

static void print_profile(const json_t *report)
{
    const double units = report_number(report, "units");
    const double timed = report_number(report, "timed_units");
    const char *unit = strcmp(report_text(report, "batching"), "rows") == 0 ? "row" : "request";
    printf("%s, version %.0f: a batch of %.0f %s%s in %s on %s\n", report_text(report, "model"),
           report_number(report, "version"), timed, unit, timed == 1 ? "" : "s",
           report_text(report, "precision"),
           report_text(json_object_get(report, "device"), "name"));
    if (units != timed)
        printf("The call has %.0f; it is %s.\n", units,
               units > timed ? "split into such batches" : "run by the kernels for this size");
    printf("\n%5s %10s %6s %9s %6s %7s %6s  %s\n", "step", "us", "time", "GFLOP/s", "peak", "GB/s",
           "peak", "work and kernel");
    size_t index;
    const json_t *step;
    json_array_foreach (json_object_get(report, "steps"), index, step)
        print_step(step);
    print_work("total", json_object_get(report, "total"));
    putchar('\n');
}

gpud_status command_profile(const struct invocation *call, gpud_error *err)
{
    struct remote_model remote;
    struct tensors inputs = {0};
    char *text = NULL;
    gpud_status status = remote_open(call, &remote, err);
    if (status == GPUD_OK)
        status = remote_make_inputs(call, &remote, &inputs, err);
    if (status == GPUD_OK) {
        struct progress progress;
        progress_begin(&progress, "Timing each step");
        status = gpud_profile(remote.model, inputs.items, inputs.count, &text, err);
        progress_end(&progress);
        if (status == GPUD_INVALID && call->operands.count == 1)
            error_prefix(err, RANDOM_INPUTS_ADVICE);
    }
    json_t *report;
    if (status == GPUD_OK)
        status = remote_parse_report(text, &report, err);
    if (status == GPUD_OK)
        status = output_report(report, call->json, print_profile, err);
    tensors_free(&inputs);
    gpud_close(remote.client);
    return status;
}
