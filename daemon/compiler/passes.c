#include "compiler/passes.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "compiler/fold.h"
#include "compiler/fuse.h"
#include "compiler/rewrite.h"
#include "ir/print.h"
#include "ir/verify.h"

/* What bounds a batch, besides the target's flops. Larger calls gain more by being pipelined. */
#define MAX_UNITS 8192
#define MAX_GPU_UNITS 65536
#define MAX_BATCH_ARENA_BYTES (256 * MIB)
#define MAX_BATCH_TRANSFER_BYTES (32 * MIB)

/* A batch with this many units and this much memory already keeps a GPU busy. */
#define AMPLE_UNITS 64
#define AMPLE_ARENA_BYTES (32 * MIB)

/* The builder is kept until plan_drop_graph(), since its graph computes the weights. */
struct compiled_plan {
    struct plan plan;
    struct builder *builder;
    struct value **weights;
    struct region memory;
};

void plan_free(struct plan *plan)
{
    if (!plan)
        return;
    struct compiled_plan *c = CONTAINER_OF(plan, struct compiled_plan, plan);
    builder_free(c->builder);
    region_free(&c->memory);
    free(c);
}

void plan_drop_graph(struct plan *plan)
{
    struct compiled_plan *c = CONTAINER_OF(plan, struct compiled_plan, plan);
    builder_free(c->builder);
    c->builder = NULL;
    c->weights = NULL;
}

/* Memory that stays with the plan. */
static void *plan_alloc(struct compiled_plan *c, size_t count, size_t element_bytes)
{
    void *memory = region_alloc(&c->memory, count, element_bytes);
    if (!memory)
        builder_fail(c->builder, GPUD_NO_MEMORY, "out of host memory");
    return memory;
}

gpud_status plan_compute_weight(const struct plan *plan, size_t index, void *host, gpud_error *err)
{
    const struct compiled_plan *c = CONTAINER_OF(plan, struct compiled_plan, plan);
    assert(c->builder);
    struct value *weight = c->weights[index];
    if (weight->data)
        memcpy(host, weight->data, value_bytes(weight));
    else
        fold_into(c->builder, weight, host);
    return builder_status(c->builder, err);
}

static struct value *add_input(struct builder *b, size_t index, const struct argument *argument,
                               int row_axis)
{
    struct shape shape = argument->shape;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (axis == row_axis)
            shape.dims[axis] = SYMBOLIC_ROWS;
        else
            builder_require_fixed(b, shape.dims[axis]);
    }
    struct value *v = ir_input(b, index, argument->dtype, shape);
    if (v->prim == PRIM_INPUT && argument->data && value_bytes(v) <= MAX_KEY_BYTES) {
        void *copy = builder_alloc(b, value_bytes(v), 1);
        v->offered = copy ? memcpy(copy, argument->data, value_bytes(v)) : NULL;
    }
    return v;
}

static struct plan_port make_port(gpud_dtype dtype, struct shape shape, struct row_axis place)
{
    struct plan_port port = {dtype, shape, .row_axis = place.axis, .outer = 1};
    port.unit_bytes = (size_t)shape_count(&shape) * dtype_size(dtype);
    if (place.axis >= 0 && port.unit_bytes > 0)
        port.outer = shape_span(&shape, 0, place.axis) *
                     (place.inner ? shape.dims[place.axis] / place.inner : 1);
    return port;
}

static void describe_inputs(struct compiled_plan *c, const struct argument *arguments,
                            const int *row_axes, struct value *const *inputs)
{
    struct plan *plan = &c->plan;
    for (size_t i = 0; i < plan->signature->input_count; i++) {
        struct row_axis place = {row_axes ? row_axes[i] : -1, 1};
        struct shape shape = arguments[i].shape;
        if (place.axis >= 0)
            shape.dims[place.axis] = 1;
        plan->inputs[i] = make_port(arguments[i].dtype, shape, place);
        plan->inputs[i].shared = row_axes && place.axis < 0;
        void *key = inputs[i]->prim == PRIM_INPUT && inputs[i]->data
                        ? plan_alloc(c, value_bytes(inputs[i]), 1)
                        : NULL;
        plan->inputs[i].key = key ? memcpy(key, inputs[i]->data, value_bytes(inputs[i])) : NULL;
    }
}

static void check_outputs(struct builder *b, const struct signature *signature,
                          struct value *const *outputs)
{
    builder_set_origin(b, NULL);
    for (size_t i = 0; i < signature->output_count && !builder_failed(b); i++) {
        const struct port *port = &signature->outputs[i];
        if (!outputs[i])
            builder_fail(b, GPUD_INVALID, "nothing computes output '%s'", port->name);
        else if (outputs[i]->shape.rank > GPUD_MAX_RANK)
            builder_fail(b, GPUD_UNSUPPORTED, "output '%s' has %d axes, and the limit is %d",
                         port->name, outputs[i]->shape.rank, GPUD_MAX_RANK);
    }
}

#ifdef NDEBUG
#define VERIFIES false
#else
#define VERIFIES true
#endif

static void end_pass(struct builder *b, struct outputs outputs, const struct target *target,
                     const char *pass)
{
    if (!VERIFIES && !target->trace)
        return;
    struct walk walk = graph_walk(b, outputs.values, outputs.count, value_is_known);
    const char *problem = graph_verify(&walk);
    if (problem)
        builder_fail(b, GPUD_INTERNAL, "after the pass '%s', %s", pass, problem);
    if (target->trace && walk.count > 0) {
        struct text text = {0};
        graph_print(&walk, &text);
        target->trace(target->trace_context, pass, text.chars ? text.chars : "");
        text_free(&text);
    }
    walk_free(&walk);
}

static const struct {
    const char *name;
    void (*run)(struct builder *b, struct outputs outputs, const struct target *target);
    bool needs_tensor_cores;
} rewrites[] = {
    {"patches", deepen_convolutions, true},
    {"gathers", commute_gathers},
    {"layout", sink_movements},
    {"reductions", split_reductions, true},
    {"epilogue", fuse_epilogues},
    {"siblings", merge_siblings, true},
    {"precision", narrow_products},
    {"padding", pad_products, true},
};

static void optimize(struct builder *b, struct outputs outputs, const struct target *target)
{
    for (size_t i = 0; i < ARRAY_LEN(rewrites); i++) {
        if (target->tensor_cores || !rewrites[i].needs_tensor_cores)
            rewrites[i].run(b, outputs, target);
        end_pass(b, outputs, target, rewrites[i].name);
    }
}

static bool is_too_many(const struct plan *plan, const struct target *target, size_t transfer_bytes,
                        size_t units)
{
    size_t arena_bytes = units > AMPLE_UNITS ? AMPLE_ARENA_BYTES : MAX_BATCH_ARENA_BYTES;
    return plan->unit_flops * (double)units > target->batch_flops ||
           plan->program.arena_bytes > arena_bytes / units ||
           transfer_bytes > MAX_BATCH_TRANSFER_BYTES / units;
}

static void size_batches(struct plan *plan, const struct target *target)
{
    size_t transfer_bytes = 0;
    for (size_t i = 0; i < plan->signature->input_count; i++)
        transfer_bytes += plan->inputs[i].unit_bytes;
    for (size_t i = 0; i < plan->signature->output_count; i++)
        transfer_bytes += plan->outputs[i].unit_bytes;
    const struct program *program = &plan->program;
    for (const struct step *s = program->steps; s < program->steps + program->step_count;
         s = step_after(s))
        plan->unit_flops += step_flops(s);

    size_t units = target->tensor_cores ? MAX_GPU_UNITS : MAX_UNITS;
    while (units > 1 && is_too_many(plan, target, transfer_bytes, units))
        units /= 2;
    plan->max_units = (int64_t)units;
}

static void adopt_program(struct compiled_plan *c, const struct fused *fused)
{
    struct plan *plan = &c->plan;
    plan->program = fused->program;
    plan->notes = fused->notes;
    plan->faults = fused->faults;
    plan->fault_count = fused->fault_count;
    plan->weight_count = fused->weight_count;
    plan->weights = plan_alloc(c, fused->weight_count, sizeof *plan->weights);
    c->weights = fused->weights;
    for (size_t i = 0; plan->weights && i < fused->weight_count; i++)
        plan->weights[i] = (struct plan_weight){c->weights[i]->digest, value_bytes(c->weights[i])};

    for (size_t i = 0; i < plan->program.step_count && plan->precision == PRECISION_TF32; i++) {
        struct step *step = &plan->program.steps[i];
        if (step->kind == STEP_REGION && step->region.attention)
            ((struct attention *)step->region.attention)->tf32 = true;
        if (!step_epilogue(step))
            continue;
        struct epilogue *epilogue =
            step->kind == STEP_MATMUL ? &step->matmul.epilogue : &step->conv.epilogue;
        epilogue->tf32 = plan->program.buffers[step_operand(step, false)].dtype == GPUD_FLOAT32;
    }
}

static void build(struct compiled_plan *c, const struct source *source, const struct target *target,
                  const struct argument *arguments, const int *row_axes, bool *keyed)
{
    struct builder *b = c->builder;
    struct plan *plan = &c->plan;
    const struct signature *signature = plan->signature;
    struct value *inputs[MAX_PORTS] = {0}, *results[MAX_PORTS] = {0};
    struct outputs outputs = {results, signature->output_count};
    struct row_axis places[MAX_PORTS];
    plan->inputs = plan_alloc(c, signature->input_count, sizeof *plan->inputs);
    plan->outputs = plan_alloc(c, signature->output_count, sizeof *plan->outputs);

    for (size_t i = 0; i < signature->input_count; i++)
        inputs[i] = add_input(b, i, &arguments[i], row_axes ? row_axes[i] : -1);
    if (!builder_failed(b))
        source->lower(source, b, inputs, results);
    for (size_t i = 0; i < signature->input_count; i++)
        *keyed |= inputs[i]->prim == PRIM_INPUT && inputs[i]->data;
    check_outputs(b, signature, results);
    end_pass(b, outputs, target, "lower");
    separate_rows(b, outputs, places);
    end_pass(b, outputs, target, "batch");
    if (builder_failed(b))
        return;

    describe_inputs(c, arguments, row_axes, inputs);
    for (size_t i = 0; i < signature->output_count; i++) {
        plan->outputs[i] = make_port(results[i]->dtype, results[i]->shape, places[i]);
        plan->outputs[i].shared = places[i].axis < 0 && (row_axes || !results[i]->varies);
    }
    optimize(b, outputs, target);
    struct fused fused;
    fuse(b, results, outputs.count, target, &c->memory, &fused);
    const char *problem = VERIFIES && !builder_failed(b) ? program_verify(&fused.program) : NULL;
    if (problem)
        builder_fail(b, GPUD_INTERNAL, "after fusing, %s", problem);
    if (builder_failed(b))
        return;
    adopt_program(c, &fused);
    size_batches(plan, target);
}

gpud_status run_passes(const struct source *source, const struct target *target,
                       const struct argument *arguments, const int *row_axes, const char *reason,
                       struct plan **out, bool *keyed, gpud_error *err)
{
    struct compiled_plan *c = calloc(1, sizeof *c);
    if (!c)
        return error_no_memory(err);
    c->builder = builder_create(row_axes != NULL);
    c->plan = (struct plan){
        .signature = &source->signature,
        .batching = row_axes ? BATCH_ROWS : BATCH_REQUESTS,
        .batching_reason = row_axes ? NULL : region_strdup(&c->memory, reason),
        .precision = target->precision,
        .reproducible = target->reproducible,
    };
    if (c->builder)
        build(c, source, target, arguments, row_axes, keyed);
    gpud_status status = c->builder ? builder_status(c->builder, err) : error_no_memory(err);
    if (status == GPUD_OK)
        *out = &c->plan;
    else
        plan_free(&c->plan);
    return status;
}
