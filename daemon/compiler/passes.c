#include "compiler/passes.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "compiler/fold.h"
#include "compiler/fuse.h"
#include "compiler/lengths/lengths.h"
#include "compiler/rewrite.h"
#include "ir/print.h"
#include "ir/traffic.h"
#include "ir/verify.h"

/* What bounds a batch, besides the target's flops. Larger calls gain more by being pipelined. */
#define MAX_UNITS 8192
#define MAX_GPU_UNITS 65536
#define MAX_BATCH_ARENA_BYTES (256 * MIB)
#define MAX_BATCH_TRANSFER_BYTES (32 * MIB)

/* A batch with this many units and this much memory already keeps a GPU busy. */
#define AMPLE_UNITS 64
#define AMPLE_GPU_UNITS 128
#define AMPLE_ARENA_BYTES (32 * MIB)
#define AMPLE_GPU_ARENA_BYTES (96 * MIB)

/* Where copies take a fair part of a GPU's time, one piece's copy should run beside another's
 * steps. A piece must still be large enough to pay for its launches, and for reading
 * the weights. */
#define FLOPS_PER_HIDDEN_BYTE 40000
#define PIECE_BYTES (3 * MIB)
#define PIECE_BYTES_PER_STEP (80 * KIB)

/* A state that stays on the device is not copied, and its actors need batches of this many to pay
 * for their launches. */
#define LEAST_STATE_UNITS 32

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
    template_free(plan->size_template);
    region_free(&c->memory);
    free(c);
}

size_t plan_host_bytes(const struct plan *plan)
{
    const struct compiled_plan *c = CONTAINER_OF(plan, struct compiled_plan, plan);
    return sizeof *c + c->memory.used_bytes + template_bytes(plan->size_template);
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

static struct plan_weight describe_weight(const struct value *v)
{
    const struct value *origin = v->prim == PRIM_RESHAPE ? v->operands[0] : v;
    return (struct plan_weight){v->digest, value_bytes(v), origin->data};
}

gpud_status plan_stream_weight(const struct plan *plan, size_t index, fold_sink *sink,
                               void *context, gpud_error *err)
{
    const struct compiled_plan *c = CONTAINER_OF(plan, struct compiled_plan, plan);
    assert(c->builder);
    return fold_in_pieces(c->builder, c->weights[index], sink, context, err);
}

static gpud_status copy_piece(void *host, size_t offset, const void *data, size_t bytes,
                              gpud_error *err)
{
    (void)err;
    memcpy((char *)host + offset, data, bytes);
    return GPUD_OK;
}

gpud_status plan_compute_weight(const struct plan *plan, size_t index, void *host, gpud_error *err)
{
    return plan_stream_weight(plan, index, copy_piece, host, err);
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

static void describe_inputs(struct lowering *lowering, const struct argument *arguments,
                            const int *row_axes, struct value *const *inputs)
{
    for (size_t i = 0; i < lowering->signature->input_count; i++) {
        struct row_axis place = {row_axes ? row_axes[i] : -1, 1};
        struct shape shape = arguments[i].shape;
        if (place.axis >= 0)
            shape.dims[place.axis] = 1;
        lowering->inputs[i] = make_port(arguments[i].dtype, shape, place);
        lowering->inputs[i].shared = row_axes && place.axis < 0;
        lowering->inputs[i].key = inputs[i]->prim == PRIM_INPUT ? inputs[i]->data : NULL;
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
    {"edges", join_gathers},
    {"patches", deepen_convolutions, true},
    {"gathers", commute_gathers},
    {"groups", group_products, true},
    {"orientation", orient_heads, true},
    {"layout", sink_movements},
    {"broadcasts", commute_broadcasts},
    {"heads", ready_heads, true},
    {"reductions", split_reductions, true},
    {"epilogue", fuse_epilogues},
    {"borders", absorb_borders},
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

/* Is most of the work in regions that so few units would not keep busy? */
static bool starves_wide_rows(const struct plan *plan, const struct target *target, size_t units)
{
    double flops = 0;
    for (const struct step *s = plan->program.steps;
         s < plan->program.steps + plan->program.step_count; s++) {
        if (s->kind == STEP_REGION && s->region.kind == REGION_WIDE_ROWS &&
            s->region.rows * (int64_t)units < target->wide_rows)
            flops += step_flops(s);
    }
    return flops > plan->unit_flops * 3 / 4;
}

/* Could one of several inputs be an output of the call before? */
static bool may_carry_state(const struct plan *plan)
{
    for (size_t i = 0; plan->signature->input_count > 1 && i < plan->signature->input_count; i++) {
        for (size_t j = 0; j < plan->signature->output_count; j++) {
            if (plan->inputs[i].dtype == plan->outputs[j].dtype &&
                shape_equal(&plan->inputs[i].shape, &plan->outputs[j].shape))
                return true;
        }
    }
    return false;
}

static bool is_too_many(const struct plan *plan, const struct target *target, size_t transfer_bytes,
                        size_t units)
{
    const size_t ample_bytes = target->tensor_cores ? AMPLE_GPU_ARENA_BYTES : AMPLE_ARENA_BYTES;
    const bool may_halve = !starves_wide_rows(plan, target, units / 2);
    const size_t arena_bytes =
        may_halve && units > (target->tensor_cores ? AMPLE_GPU_UNITS : AMPLE_UNITS)
            ? ample_bytes
            : MAX_BATCH_ARENA_BYTES;
    size_t piece_bytes = PIECE_BYTES + PIECE_BYTES_PER_STEP * plan->program.step_count;
    for (size_t i = 0; i < plan->weight_count; i++)
        piece_bytes += plan->weights[i].bytes / 8;
    if (target->tensor_cores && plan->unit_flops < FLOPS_PER_HIDDEN_BYTE * (double)transfer_bytes &&
        transfer_bytes > piece_bytes / units && may_halve &&
        (units > LEAST_STATE_UNITS || !may_carry_state(plan)))
        return true;
    return plan->unit_flops * (double)units > target->batch_flops ||
           plan->program.arena_bytes > arena_bytes / units ||
           transfer_bytes > MAX_BATCH_TRANSFER_BYTES / units;
}

static bool estimate_costs(struct plan *plan)
{
    const struct program *program = &plan->program;
    struct traffic *traffic = traffic_new(program);
    if (!traffic)
        return false;
    for (const struct step *s = program->steps; s < program->steps + program->step_count;
         s = step_after(s)) {
        plan->unit_flops += step_flops(s);
        plan->unit_traffic += traffic_bytes(traffic, s, 1 + s->body_count, 1);
        plan->launches++;
    }
    free(traffic);
    return true;
}

static void size_batches(struct plan *plan, const struct target *target)
{
    size_t transfer_bytes = 0;
    for (size_t i = 0; i < plan->signature->input_count; i++)
        transfer_bytes += plan->inputs[i].unit_bytes;
    for (size_t i = 0; i < plan->signature->output_count; i++)
        transfer_bytes += plan->outputs[i].unit_bytes;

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
        plan->weights[i] = describe_weight(c->weights[i]);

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

static void lower(const struct lowering_request *request, struct lowering *l)
{
    struct builder *b = l->builder;
    const struct signature *signature = l->signature;
    const int *row_axes = request->row_axes;
    struct value *inputs[MAX_PORTS] = {0};
    struct row_axis places[MAX_PORTS + MAX_COUNTS];
    l->inputs = builder_alloc(b, signature->input_count + MAX_HIDDEN_INPUTS, sizeof *l->inputs);
    l->outputs = builder_alloc(b, signature->output_count + 1, sizeof *l->outputs);
    l->results = builder_alloc(b, signature->output_count + MAX_COUNTS, sizeof(struct value *));
    l->result_count = signature->output_count;

    for (size_t i = 0; i < signature->input_count; i++)
        inputs[i] = add_input(b, i, &request->arguments[i], row_axes ? row_axes[i] : -1);
    if (builder_failed(b))
        return;
    request->source->lower(request->source, b, inputs, l->results);
    for (size_t i = 0; i < signature->input_count; i++)
        l->keyed |= inputs[i]->prim == PRIM_INPUT && inputs[i]->data;
    check_outputs(b, signature, l->results);
    for (size_t i = 0; i < builder_counts(b)->count; i++)
        l->results[l->result_count++] = builder_counts(b)->values[i];
    struct outputs outputs = {l->results, l->result_count};
    end_pass(b, outputs, request->target, "lower");
    separate_rows(b, outputs, places);
    if (builder_failed(b))
        return;

    describe_inputs(l, request->arguments, row_axes, inputs);
    for (size_t i = 0; i < signature->output_count; i++) {
        l->outputs[i] = make_port(l->results[i]->dtype, l->results[i]->shape, places[i]);
        l->outputs[i].shared = places[i].axis < 0 && (row_axes || !l->results[i]->varies);
    }
}

gpud_status lower_call(const struct lowering_request *request, struct lowering *out,
                       gpud_error *err)
{
    *out = (struct lowering){builder_create(request->row_axes != NULL), &request->source->signature,
                             .has_rows = request->row_axes != NULL};
    if (!out->builder)
        return error_no_memory(err);
    builder_watch(out->builder, request->target->watch);
    *builder_counts(out->builder) = (struct counts){request->probe,
                                                    request->forced_count,
                                                    request->forced_size,
                                                    request->target->growth,
                                                    .at_bound = request->at_bound,
                                                    .given_sizes = request->given_sizes};
    lower(request, out);
    return builder_status(out->builder, err);
}

void lowering_free(struct lowering *lowering)
{
    builder_free(lowering->builder);
    template_free(lowering->size_template);
    *lowering = (struct lowering){0};
}

static struct plan_port *keep_ports(struct compiled_plan *c, const struct plan_port *ports,
                                    size_t count)
{
    struct plan_port *kept = plan_alloc(c, count, sizeof *kept);
    for (size_t i = 0; kept && i < count; i++) {
        void *key = ports[i].key ? plan_alloc(c, ports[i].unit_bytes, 1) : NULL;
        kept[i] = ports[i];
        kept[i].key = key ? memcpy(key, ports[i].key, ports[i].unit_bytes) : NULL;
    }
    return kept;
}

static void build(struct compiled_plan *c, const struct lowering *l, const struct target *target)
{
    struct builder *b = c->builder;
    struct plan *plan = &c->plan;
    struct outputs outputs = {l->results, l->result_count};
    plan->inputs = keep_ports(c, l->inputs, l->signature->input_count);
    plan->outputs = keep_ports(c, l->outputs, l->signature->output_count);
    end_pass(b, outputs, target, "batch");
    optimize(b, outputs, target);
    struct fused fused;
    fuse(b, outputs.values, outputs.count, target, &c->memory, &fused);
    const char *problem = VERIFIES && !builder_failed(b) ? program_verify(&fused.program) : NULL;
    if (problem)
        builder_fail(b, GPUD_INTERNAL, "after fusing, %s", problem);
    if (builder_failed(b))
        return;
    adopt_program(c, &fused);
    if (estimate_costs(plan))
        size_batches(plan, target);
    else
        builder_fail(b, GPUD_NO_MEMORY, "out of host memory");
}

gpud_status finish_plan(struct lowering *lowering, const struct target *target, const char *reason,
                        struct plan **out, gpud_error *err)
{
    struct compiled_plan *c = calloc(1, sizeof *c);
    if (!c)
        return error_no_memory(err);
    c->builder = lowering->builder;
    c->plan = (struct plan){
        .signature = lowering->signature,
        .hidden_inputs = lowering->hidden_inputs,
        .hidden_outputs = lowering->hidden_outputs,
        .size_template = lowering->size_template,
        .batching = lowering->has_rows ? BATCH_ROWS : BATCH_REQUESTS,
        .batching_reason = lowering->has_rows ? NULL : region_strdup(&c->memory, reason),
        .precision = target->precision,
        .growth = target->growth,
        .reproducible = target->reproducible,
        .zeroes_padding = target->zeroes_padding && lowering->size_template,
    };
    lowering->builder = NULL;
    lowering->size_template = NULL;
    build(c, lowering, target);
    gpud_status status = builder_status(c->builder, err);
    if (status == GPUD_OK)
        *out = &c->plan;
    else
        plan_free(&c->plan);
    return status;
}
