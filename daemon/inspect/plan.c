#include "inspect/plan.h"

#include "backend/cpu/cpu.h"
#include "backend/cuda/source/schedule.h"
#include "cli/output.h"
#include "common/json.h"
#include "ir/print.h"

#define H100_ARCH 90
#define H100_MULTIPROCESSORS 132

/* What the passes have shown. Of a compile's attempts, the last one makes the plan. */
struct trace {
    const char *wanted, *first;
    struct text passes, graph;
};

static void keep_graph(void *context, const char *pass, const char *graph)
{
    struct trace *trace = context;
    if (!trace->first || strcmp(pass, trace->first) == 0) {
        trace->first = pass;
        text_free(&trace->passes);
    }
    text_printf(&trace->passes, "%s%s", trace->passes.chars ? ", " : "", pass);
    if (strcmp(pass, trace->wanted) == 0) {
        text_free(&trace->graph);
        text_printf(&trace->graph, "%s", graph);
    }
}

/* Accepts NULL. */
static json_t *split_lines(const char *text)
{
    char *copy = strdup(text ? text : "");
    json_t *lines = copy ? json_array() : NULL;
    for (char *rest = copy, *line; (line = strsep(&rest, "\n"));) {
        if (*line)
            lines = append(lines, text_of(line));
    }
    free(copy);
    return lines;
}

static gpud_status choose_target(const struct plan_question *question, struct target *target,
                                 gpud_error *err)
{
    if (question->device == PLAN_FOR_CPU) {
        struct backend *cpu;
        gpud_status status = cpu_backend_open(question->precision, &cpu, err);
        if (status != GPUD_OK)
            return status;
        *target = cpu->target;
        cpu->ops->close(cpu);
    } else {
        const struct gpu_traits gpu = gpu_traits_like(H100_ARCH, H100_MULTIPROCESSORS);
        *target = gpu_target(&gpu, question->precision);
    }
    target->reports_overflow = true; /* As in the daemon. */
    return GPUD_OK;
}

static json_t *describe_steps(const struct plan *plan)
{
    struct text steps = {0};
    program_print(&plan->program, &steps);
    json_t *description = json_pack("{sI so so}", "max_batch", (json_int_t)plan->max_units, "steps",
                                    steps.failed ? NULL : split_lines(steps.chars), "declined",
                                    split_lines(plan->notes));
    text_free(&steps);
    return description;
}

static gpud_status explain_call(const struct source *source, struct target target,
                                const struct argument *call, const struct plan_question *question,
                                json_t **fields, gpud_error *err)
{
    struct trace trace = {question->after};
    target.trace = question->after ? keep_graph : NULL;
    target.trace_context = &trace;
    struct plan *plan = NULL;
    gpud_status status = compile(source, &target, call, &plan, err);
    if (status == GPUD_OK && (trace.graph.failed || trace.passes.failed))
        status = error_no_memory(err);
    if (status == GPUD_OK && trace.passes.chars && !trace.graph.chars)
        status = error_set(err, GPUD_INVALID, "--after: expected one of %s; got '%.64s'",
                           trace.passes.chars, question->after);
    if (status == GPUD_OK) {
        *fields = json_pack("{s{ss ss}}", "target", "device", plan_device_names[question->device],
                            "precision", precision_names[question->precision]);
        if (question->after)
            *fields =
                merge(*fields, json_pack("{s{so so}}", "graph", "after", text_of(question->after),
                                         "values", split_lines(trace.graph.chars)));
        if (question->wants_steps)
            *fields = merge(*fields, json_pack("{so}", "plan", describe_steps(plan)));
        status = *fields ? GPUD_OK : error_no_memory(err);
    }
    plan_free(plan);
    text_free(&trace.graph);
    text_free(&trace.passes);
    return status;
}

gpud_status plan_explain(const struct source *source, const struct tensors *inputs,
                         const struct plan_question *question, json_t **fields, gpud_error *err)
{
    struct target target;
    struct plan *trial = NULL;
    gpud_status status = choose_target(question, &target, err);

    /* A trial may go on past the plan that it keeps, so that plan's call is compiled again. */
    if (status == GPUD_OK && !inputs)
        status = compile_trial(source, &target, &trial, &(bool){false}, err);
    if (status != GPUD_OK)
        return status;
    if (!inputs && !trial)
        return error_set(err, GPUD_INVALID,
                         "the plan depends on the inputs' shapes or values; name files of some");

    struct argument call[MAX_PORTS];
    for (size_t i = 0; i < source->signature.input_count; i++) {
        if (inputs) {
            const gpud_tensor *given = &inputs->items[i];
            call[i] = (struct argument){given->dtype, tensor_shape(given), given->data};
        } else {
            const struct plan_port *port = &trial->inputs[i];
            call[i] = (struct argument){port->dtype, port->shape, port->key};
        }
    }
    status = explain_call(source, target, call, question, fields, err);
    plan_free(trial);
    return status;
}

static void print_lines(const char *prefix, const json_t *lines)
{
    size_t index;
    const json_t *line;
    json_array_foreach (lines, index, line)
        printf("%s%s\n", prefix, json_string_value(line));
}

void plan_print_explanation(const json_t *report)
{
    const json_t *target = json_object_get(report, "target");
    const json_t *graph = json_object_get(report, "graph"), *plan = json_object_get(report, "plan");
    const char *device = report_text(target, "device");
    const char *precision = report_text(target, "precision");
    if (graph) {
        printf("\nThe graph after '%s', for %s in %s\n", report_text(graph, "after"), device,
               precision);
        print_lines("  ", json_object_get(graph, "values"));
    }
    if (plan) {
        printf("\nThe plan for %s in %s, for each of up to %.0f units in a batch\n", device,
               precision, report_number(plan, "max_batch"));
        print_lines("  ", json_object_get(plan, "steps"));
        print_lines("  declined: ", json_object_get(plan, "declined"));
    }
}
