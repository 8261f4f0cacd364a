#include "inspect/evaluate.h"

#include "backend/cpu/cpu.h"
#include "common/clock.h"

/* Bounds the working memory of one run. */
#define BATCH_FLOPS 2e9

#define PADDED_TRIAL_SIZE 8

static gpud_status check_call(const struct source *source, const struct tensors *inputs,
                              struct argument *arguments, struct fit *fit, gpud_error *err)
{
    for (size_t i = 0; i < inputs->count; i++) {
        const gpud_tensor *input = &inputs->items[i];
        arguments[i] = (struct argument){input->dtype, tensor_shape(input), input->data};
    }
    return signature_check(&source->signature, arguments, fit, err);
}

static gpud_status plan_call(const struct source *source, enum precision precision,
                             const struct tensors *inputs, struct plan **plan, struct fit *fit,
                             gpud_error *err)
{
    struct argument arguments[MAX_PORTS];
    struct target target = {.precision = precision, .batch_flops = BATCH_FLOPS};
    gpud_status status = check_call(source, inputs, arguments, fit, err);
    if (status == GPUD_OK)
        status = compile(source, &target, arguments, plan, err);
    if (status == GPUD_OK && !plan_match(*plan, arguments, fit))
        return error_set(err, GPUD_INVALID, "the inputs do not agree on the number of rows");
    return status;
}

gpud_status evaluate_plan(const struct source *source, enum precision precision,
                          const struct tensors *inputs, struct plan **plan, bool *guessed,
                          gpud_error *err)
{
    struct target target = {.precision = precision, .batch_flops = BATCH_FLOPS};
    *guessed = false;
    return inputs ? plan_call(source, precision, inputs, plan, &(struct fit){0}, err)
                  : compile_trial(source, &target, plan, guessed, err);
}

gpud_status evaluate_padding(const struct source *source, const struct plan *exact, gpud_error *err)
{
    struct argument arguments[MAX_PORTS];
    for (size_t i = 0; i < source->signature.input_count; i++) {
        const struct plan_port *port = &exact->inputs[i];
        const struct port *declared = &source->signature.inputs[i];
        arguments[i] = (struct argument){port->dtype, port->shape, port->key};
        /* A size of 1 is never padded, and a trial makes up such sizes. */
        for (int axis = 0; !declared->any_rank && axis < port->shape.rank; axis++) {
            if (declared->shape.dims[axis] < 0 && axis != port->row_axis && !port->key &&
                port->shape.dims[axis] == 1)
                arguments[i].shape.dims[axis] = PADDED_TRIAL_SIZE;
        }
    }
    const struct target target = {.precision = exact->precision, .batch_flops = BATCH_FLOPS};
    struct plan *padded = NULL;
    gpud_status status = compile_padded(source, &target, arguments, &padded, err);
    plan_free(padded);
    return status;
}

/* A call on its way through a plan, one batch at a time. */
struct evaluation {
    const struct plan *plan;
    struct fit fit;
    const struct tensors *inputs;
    struct tensors *outputs;

    struct region memory;
    void **weights;
    void *batch_inputs[MAX_PORTS], *batch_outputs[MAX_PORTS];
    uint32_t *faults;
};

static gpud_status compute_weights(struct evaluation *e, gpud_error *err)
{
    const struct plan *plan = e->plan;
    if (!(e->weights = region_alloc(&e->memory, plan->weight_count, sizeof *e->weights)))
        return error_no_memory(err);
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < plan->weight_count; i++) {
        e->weights[i] = region_alloc(&e->memory, plan->weights[i].bytes, 1);
        status =
            e->weights[i] ? plan_compute_weight(plan, i, e->weights[i], err) : error_no_memory(err);
    }
    return status;
}

static gpud_status allocate_tensors(struct evaluation *e, gpud_error *err)
{
    const struct plan *plan = e->plan;
    size_t units = (size_t)min_i64(e->fit.units, plan->max_units);
    if (!(e->faults = region_alloc(&e->memory, (size_t)plan->max_units, sizeof *e->faults)))
        return error_no_memory(err);
    for (size_t i = 0; i < plan->signature->input_count; i++)
        if (!(e->batch_inputs[i] = region_alloc(&e->memory, units, plan->inputs[i].unit_bytes)))
            return error_no_memory(err);
    gpud_status status = GPUD_OK;
    for (size_t i = 0; i < plan->signature->output_count; i++)
        if (!(e->batch_outputs[i] = region_alloc(&e->memory, units, plan->outputs[i].unit_bytes)))
            return error_no_memory(err);
    for (size_t i = 0; status == GPUD_OK && !plan->hidden_outputs && i < plan_output_count(plan);
         i++) {
        struct shape shape;
        plan_output_shape(plan, i, e->fit, &shape);
        gpud_tensor *added;
        status = tensors_add(e->outputs, plan->signature->outputs[i].name, plan->outputs[i].dtype,
                             &shape, &added, err);
    }
    return status;
}

/* A plan with sizes that depend on data has one unit, after which its outputs' shapes are known. */
static gpud_status add_counted_outputs(struct evaluation *e, gpud_error *err)
{
    const struct plan *plan = e->plan;
    for (size_t i = 0; i < plan_output_count(plan); i++) {
        const struct plan_port actual =
            plan_counted_output(plan, i, e->batch_outputs[plan_output_count(plan)]);
        gpud_tensor *added;
        gpud_status status = tensors_add(e->outputs, plan->signature->outputs[i].name, actual.dtype,
                                         &actual.shape, &added, err);
        if (status != GPUD_OK)
            return status;
        if (plan->outputs[i].padded_axes)
            plan_port_unpack_padded(&plan->outputs[i], &actual, e->batch_outputs[i], 1, 0, 1,
                                    added->data);
        else
            plan_port_unpack(&actual, e->batch_outputs[i], 1, 0, 1, added->data);
    }
    return GPUD_OK;
}

static gpud_status run_batch(struct evaluation *e, int64_t first, gpud_error *err)
{
    const struct plan *plan = e->plan;
    int64_t count = min_i64(e->fit.units - first, plan->max_units);
    for (size_t i = 0; i < e->inputs->count; i++)
        plan_port_pack(&plan->inputs[i], e->inputs->items[i].data, e->fit.units, first, count,
                       e->batch_inputs[i]);
    struct launch launch = {
        .units = count,
        .inputs = e->batch_inputs,
        .outputs = e->batch_outputs,
        .faults = e->faults,
        .seed = (uint64_t)first,
        .deadline_ns = clock_now_ns() + MAX_LOOPING_NS,
    };
    gpud_status status = cpu_run_program(&plan->program, e->weights, &launch, err);
    if (status != GPUD_OK)
        return status;
    for (int64_t unit = 0; unit < count; unit++)
        if (e->faults[unit])
            return error_set(err, GPUD_INVALID, "%s", plan->faults[e->faults[unit] - 1]);
    if (plan->hidden_outputs)
        return add_counted_outputs(e, err);
    for (size_t i = 0; i < e->outputs->count; i++)
        plan_port_unpack(&plan->outputs[i], e->batch_outputs[i], e->fit.units, first, count,
                         e->outputs->items[i].data);
    return GPUD_OK;
}

gpud_status evaluate(const struct source *source, enum precision precision,
                     const struct tensors *inputs, struct tensors *outputs, gpud_error *err)
{
    struct plan *plan = NULL;
    struct evaluation e = {.inputs = inputs, .outputs = outputs};
    gpud_status status = plan_call(source, precision, inputs, &plan, &e.fit, err);
    e.plan = plan;
    if (status == GPUD_OK)
        status = compute_weights(&e, err);
    if (status == GPUD_OK)
        status = allocate_tensors(&e, err);
    for (int64_t first = 0; status == GPUD_OK && first < e.fit.units; first += plan->max_units)
        status = run_batch(&e, first, err);
    region_free(&e.memory);
    plan_free(plan);
    return status;
}
