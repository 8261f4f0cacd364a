#include "inspect/print.h"

#include <stdio.h>
#include <string.h>

#include "cli/output.h"
#include "inspect/plan.h"

static void print_memory(const json_t *report)
{
    const json_t *memory = json_object_get(report, "memory");
    if (json_is_null(memory))
        output_field("batching", "depends on the inputs' shapes or values; name files of some");
    if (!json_is_object(memory))
        return;
    output_field("memory", "%s of weights, and %s for each %s in a batch",
                 report_size(memory, "weight_bytes").chars, report_size(memory, "unit_bytes").chars,
                 strcmp(report_text(report, "batching"), "rows") == 0 ? "row" : "request");
    if (json_is_true(json_object_get(memory, "sizes_guessed")))
        output_field("", "(at made-up sizes; name files of inputs for real ones)");
}

static void print_accuracy(const json_t *accuracy)
{
    printf("\n%s against fp32, on %s inputs\n", report_text(accuracy, "precision"),
           report_text(accuracy, "inputs"));
    size_t index;
    const json_t *output;
    json_array_foreach (json_object_get(accuracy, "outputs"), index, output) {
        const char *name = report_text(output, "name");
        double largest = report_number(output, "max_error");
        if (json_is_null(json_object_get(output, "max_error")))
            output_field(name, "has an infinity or a NaN in only one of the two");
        else if (largest == 0)
            output_field(name, "is the same");
        else if (json_is_null(json_object_get(output, "relative_error")))
            output_field(name, "off by up to %.1e, where fp32 gives only zeros", largest);
        else
            output_field(name, "off by %.1e of its norm, and by up to %.1e in an element",
                         report_number(output, "relative_error"), largest);
    }
}

static void print_refusals(const json_t *groups)
{
    size_t index;
    const json_t *group;
    json_array_foreach (groups, index, group) {
        const double others = report_number(group, "count") - 1;
        if (others > 0)
            output_field("unsupported", "%s, here and in %.0f more", report_text(group, "first"),
                         others);
        else
            output_field("unsupported", "%s", report_text(group, "first"));
        const json_t *next = json_array_get(groups, index + 1);
        if (!next || strcmp(report_text(group, "remedy"), report_text(next, "remedy")) != 0)
            output_field("remedy", "%s", report_text(group, "remedy"));
    }
}

void inspection_print(const json_t *report)
{
    const char *producer = report_text(report, "producer");
    printf("%s: opset %.0f%s%s\n", report_text(report, "file"), report_number(report, "opset"),
           *producer ? ", from " : "", producer);
    output_model(report);
    output_field("nodes", "%.0f", report_number(report, "nodes"));
    output_field("parameters", "%.0f (%s)", report_number(report, "parameters"),
                 report_size(report, "parameter_bytes").chars);
    print_memory(report);
    if (strcmp(report_text(report, "lengths"), "padded") == 0)
        output_field("lengths", "calls of different sizes share padded plans and batches");
    if (strcmp(report_text(report, "lengths"), "exact") == 0)
        output_field("lengths", "each size needs a plan of its own: %s",
                     report_text(report, "lengths_reason"));
    print_refusals(json_object_get(report, "refusals"));
    if (json_object_get(report, "accuracy"))
        print_accuracy(json_object_get(report, "accuracy"));
    plan_print_explanation(report);
}
