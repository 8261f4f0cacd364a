/* gpud-inspect: the work of `gpud-cli inspect`. It builds a report, and prints that as text or as
 * JSON. A model that gpud cannot run still gets a report, with an "error" in it.
 */
#include <math.h>
#include <string.h>

#include "cli/inputs.h"
#include "cli/options.h"
#include "cli/output.h"
#include "common/json.h"
#include "inspect/evaluate.h"
#include "inspect/plan.h"
#include "inspect/print.h"
#include "onnx/onnx.h"

#define RANDOM_ROWS 8

struct inspection {
    bool json;
    struct choice precision; /* Without one, fp32 and no comparison. */
    struct choice device;
    struct plan_question question;
    struct operands operands;

    struct onnx_model *model;
    struct tensors inputs;
    bool inputs_given;
    json_t *report; /* NULL once memory has run out. */
};

static const struct option_def options[] = {
    {"--json", OPTION_FLAG, offsetof(struct inspection, json)},
    {"--precision", OPTION_CHOICE, offsetof(struct inspection, precision), PRECISION_COUNT,
     .choices = precision_names},
    {"--plan", OPTION_FLAG, offsetof(struct inspection, question.wants_steps)},
    {"--after", OPTION_TEXT, offsetof(struct inspection, question.after)},
    {"--device", OPTION_CHOICE, offsetof(struct inspection, device), PLAN_DEVICE_COUNT,
     .choices = plan_device_names},
};

/* Moves the fields of an object into the report. */
static void add(struct inspection *in, json_t *fields)
{
    in->report = merge(in->report, fields);
}

static json_t *describe_ports(const struct port *ports, size_t count)
{
    json_t *all = json_array();
    for (const struct port *port = ports; port < ports + count; port++) {
        json_t *shape = port->any_rank ? json_null() : json_array();
        for (int axis = 0; !port->any_rank && axis < port->shape.rank; axis++) {
            const char *name = port->shape.dims[axis] < 0 ? port->axis_names[axis] : NULL;
            shape = append(shape, name ? text_of(name) : json_integer(port->shape.dims[axis]));
        }
        all = append(all, json_pack("{so ss so}", "name", text_of(port->name), "dtype",
                                    port_type_name(port), "shape", shape));
    }
    return all;
}

static void describe_file(struct inspection *in)
{
    struct onnx_summary summary = onnx_summarize(in->model);
    const struct signature *signature = &onnx_source(in->model)->signature;
    in->report =
        json_pack("{so so sI sI sI sI so so}", "file", text_of(in->operands.words[0]), "producer",
                  text_of(summary.producer), "opset", (json_int_t)summary.opset, "nodes",
                  (json_int_t)summary.node_count, "parameters", (json_int_t)summary.parameter_count,
                  "parameter_bytes", (json_int_t)summary.parameter_bytes, "inputs",
                  describe_ports(signature->inputs, signature->input_count), "outputs",
                  describe_ports(signature->outputs, signature->output_count));
}

/* A group for each operator and cause, in the order of their first nodes. */
static json_t *group_refusals(const struct onnx_model *model)
{
    json_t *groups = json_array(), *by_key = json_object();
    const struct lack *lack;
    for (size_t i = 0; groups && (lack = onnx_lack(model, i)); i++) {
        struct text key = {0};
        text_printf(&key, "%s %s", lack->op ? lack->op : "", lack->what);
        json_t *group = key.failed ? NULL : json_object_get(by_key, key.chars);
        if (!group) {
            group = json_pack("{so? so si so ss}", "operator", lack->op ? text_of(lack->op) : NULL,
                              "cause", text_of(lack->what), "count", 0, "first",
                              text_of(lack->line), "remedy", lack->remedy);
            json_object_set_nocheck(by_key, key.chars, group);
            groups = append(groups, json_incref(group));
        } else {
            json_incref(group);
        }
        json_t *count = json_object_get(group, "count");
        json_integer_set(count, json_integer_value(count) + 1);
        json_decref(group);
        text_free(&key);
    }
    json_decref(by_key);
    return groups;
}

static gpud_status describe_unsupported(struct inspection *in, gpud_error *err)
{
    gpud_status status = onnx_check(in->model, NULL, NULL);
    json_t *lines = json_array();
    for (size_t i = 0; onnx_lack(in->model, i); i++)
        lines = append(lines, text_of(onnx_lack(in->model, i)->line));
    if (status != GPUD_OK)
        error_format(err, status, "gpud cannot run %s", in->operands.words[0]);
    add(in, json_pack("{so so}", "unsupported", lines, "refusals", group_refusals(in->model)));
    return status;
}

static void describe_lengths(struct inspection *in, const struct plan *plan)
{
    const struct source *source = onnx_source(in->model);
    bool has_lengths = false;
    for (size_t i = 0; i < source->signature.input_count; i++) {
        const struct port *port = &source->signature.inputs[i];
        for (int axis = 0; axis < plan->inputs[i].shape.rank; axis++)
            has_lengths |=
                (port->any_rank || port->shape.dims[axis] < 0) && axis != plan->inputs[i].row_axis;
    }
    gpud_error reason;
    if (has_lengths && evaluate_padding(source, plan, &reason) == GPUD_OK)
        add(in, json_pack("{ss sn}", "lengths", "padded", "lengths_reason"));
    else if (has_lengths)
        add(in,
            json_pack("{ss so}", "lengths", "exact", "lengths_reason", text_of(reason.message)));
}

static gpud_status describe_plan(struct inspection *in, gpud_error *err)
{
    struct plan *plan = NULL;
    bool guessed;
    gpud_status status = evaluate_plan(onnx_source(in->model), (enum precision)in->precision.index,
                                       in->inputs_given ? &in->inputs : NULL, &plan, &guessed, err);
    if (status == GPUD_OK && !plan)
        add(in, json_pack("{sn sn sn}", "batching", "batching_reason", "memory"));
    if (status == GPUD_OK && plan) {
        size_t weight_bytes = 0;
        for (size_t i = 0; i < plan->weight_count; i++)
            weight_bytes += plan->weights[i].bytes;
        add(in, json_pack("{ss so? s{sI sI sb}}", "batching",
                          plan->batching == BATCH_ROWS ? "rows" : "requests", "batching_reason",
                          plan->batching_reason ? text_of(plan->batching_reason) : NULL, "memory",
                          "weight_bytes", (json_int_t)weight_bytes, "unit_bytes",
                          (json_int_t)plan->program.arena_bytes, "sizes_guessed", guessed));
        describe_lengths(in, plan);
    }
    plan_free(plan);
    return status;
}

/* JSON has no number for an error that is infinite or undefined, so that is null. */
static json_t *compare(const gpud_tensor *actual, const gpud_tensor *exact)
{
    double error = 0, norm = 0, largest = 0;
    bool finite = true;
    for (size_t i = 0, count = tensor_count(exact); i < count; i++) {
        double got = element_get_float(actual->dtype, actual->data, i);
        double wanted = element_get_float(exact->dtype, exact->data, i);
        if (!isfinite(got) || !isfinite(wanted)) {
            finite &= got == wanted || (isnan(got) && isnan(wanted));
            continue;
        }
        error = hypot(error, got - wanted);
        norm = hypot(norm, wanted);
        largest = fmax(largest, fabs(got - wanted));
    }
    return json_pack("{so so? so?}", "name", text_of(exact->name), "relative_error",
                     finite ? json_real(error == 0 ? 0 : error / norm) : NULL, "max_error",
                     finite ? json_real(largest) : NULL);
}

static gpud_status describe_errors(struct inspection *in, gpud_error *err)
{
    const struct source *source = onnx_source(in->model);
    struct tensors exact = {0}, rounded = {0};
    gpud_status status = GPUD_OK;
    if (!in->inputs_given)
        status = inputs_make_up(&source->signature, RANDOM_ROWS, &in->inputs, err);
    if (status == GPUD_OK)
        status = evaluate(source, PRECISION_FP32, &in->inputs, &exact, err);
    if (status == GPUD_OK)
        status = evaluate(source, (enum precision)in->precision.index, &in->inputs, &rounded, err);
    if (status == GPUD_OK) {
        json_t *errors = json_array();
        for (size_t i = 0; i < exact.count; i++)
            errors = append(errors, compare(&rounded.items[i], &exact.items[i]));
        add(in, json_pack("{s{ss ss so}}", "accuracy", "precision", in->precision.name, "inputs",
                          in->inputs_given ? "given" : "random", "outputs", errors));
    } else if (status != GPUD_NO_MEMORY && !in->inputs_given) {
        error_prefix(err, RANDOM_INPUTS_ADVICE);
    }
    tensors_free(&exact);
    tensors_free(&rounded);
    return status;
}

static gpud_status describe_compile(struct inspection *in, gpud_error *err)
{
    in->question.device = (enum plan_device)in->device.index;
    in->question.precision = (enum precision)in->precision.index;
    json_t *fields;
    gpud_status status = plan_explain(onnx_source(in->model), in->inputs_given ? &in->inputs : NULL,
                                      &in->question, &fields, err);
    if (status == GPUD_OK)
        add(in, fields);
    return status;
}

static gpud_status examine(struct inspection *in, gpud_error *err)
{
    describe_file(in);
    gpud_status status = describe_unsupported(in, err);
    if (status == GPUD_OK && in->inputs_given)
        status = inputs_read(&onnx_source(in->model)->signature, in->operands.words + 1,
                             in->operands.count - 1, &in->inputs, err);
    if (status == GPUD_OK)
        status = describe_plan(in, err);
    if (status == GPUD_OK && (in->question.wants_steps || in->question.after))
        status = describe_compile(in, err);
    else if (status == GPUD_OK && in->precision.name)
        status = describe_errors(in, err);
    if (status != GPUD_OK)
        add(in, output_error(status_name(status), err->message));
    return status;
}

static gpud_status parse(struct inspection *in, gpud_error *err)
{
    unsigned given;
    gpud_status status = options_parse(options, ARRAY_LEN(options), in, &in->operands, &given, err);
    if (status != GPUD_OK)
        return status;
    if (in->operands.count == 0)
        return error_set(err, GPUD_INVALID, "see 'gpud-cli help inspect'");
    in->inputs_given = in->operands.count > 1;
    return GPUD_OK;
}

int main(int argc, char **argv)
{
    struct inspection in = {.operands = {(size_t)argc - 1, argv + 1}};
    gpud_error err;
    if (parse(&in, &err) != GPUD_OK)
        return output_usage_error(&err, in.json);
    gpud_status status = onnx_load(in.operands.words[0], &in.model, &err);
    if (status != GPUD_OK)
        return output_finish(status, &err, in.json);

    status = examine(&in, &err);
    bool printed = output_report(in.report, in.json, inspection_print, &err) == GPUD_OK;
    tensors_free(&in.inputs);
    onnx_free(in.model);
    return output_finish(printed ? status : GPUD_NO_MEMORY, &err, in.json && !printed);
}
