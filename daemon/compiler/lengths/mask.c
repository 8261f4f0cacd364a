/* mask.c: writes a template out at its capacity, and describes the ports that it then has. */
#include <stdlib.h>
#include <string.h>

#include "compiler/lengths/formulas.h"
#include "compiler/lengths/rules.h"

/* The ports' names are left out, since the plan may outlive the model. */
static void own_signature(struct masking *m, struct lowering *lowering)
{
    const struct signature *model = lowering->signature;
    const size_t count = model->input_count + HIDDEN_INPUTS + model->output_count + 1;
    struct port *ports = region_alloc(&m->t->memory, count, sizeof *ports);
    if (!ports) {
        builder_fail(m->b, GPUD_NO_MEMORY, "out of host memory");
        return;
    }
    for (size_t i = 0; i < count; i++)
        ports[i] = (struct port){.name = "hidden", .any_rank = true};
    struct port *outputs = ports + model->input_count + HIDDEN_INPUTS;
    for (size_t i = 0; i < model->input_count + model->output_count; i++) {
        const bool is_input = i < model->input_count;
        const size_t at = is_input ? i : i - model->input_count;
        const struct port *from = is_input ? &model->inputs[at] : &model->outputs[at];
        struct port *port = is_input ? &ports[at] : &outputs[at];
        port->dtype = from->dtype;
        port->name = region_strdup(&m->t->memory, from->name);
        if (!port->name)
            builder_fail(m->b, GPUD_NO_MEMORY, "out of host memory");
    }
    m->t->signature = (struct signature){model->input_count, model->output_count, ports, outputs};
    lowering->signature = &m->t->signature;
}

void add_hidden_port(struct masking *m, struct lowering *lowering, bool is_output,
                     const struct value *v)
{
    size_t *count = is_output ? &m->t->signature.output_count : &m->t->signature.input_count;
    if (*count == MAX_PORTS)
        builder_fail(m->b, GPUD_UNSUPPORTED, "the model has too many inputs or outputs");
    if (builder_failed(m->b))
        return;
    struct plan_port *ports = is_output ? lowering->outputs : lowering->inputs;
    ports[(*count)++] =
        (struct plan_port){v->dtype, v->shape, value_bytes(v), -1, 1, .shared = !is_output};
    ++*(is_output ? &lowering->hidden_outputs : &lowering->hidden_inputs);
}

static void add_hidden_inputs(struct masking *m, struct lowering *lowering)
{
    for (int i = 0; i < HIDDEN_INPUTS && m->t->hidden_counts[i] > 0; i++) {
        m->hidden[i] =
            ir_input(m->b, m->t->signature.input_count,
                     i == HIDDEN_FLOATS ? GPUD_FLOAT64 : GPUD_INT64, SHAPE(m->t->hidden_counts[i]));
        add_hidden_port(m, lowering, false, m->hidden[i]);
    }
}

static struct value *read_table(struct masking *m, int index)
{
    const struct template_node *node = &m->t->nodes[index];
    const struct value *table = node->tables[0];
    if (m->formulas)
        return counts_table(m, index);
    struct value *part = ir_slice(m->b, m->hidden[hidden_input_for(table->dtype)], 0, node->offset,
                                  value_count(table), 1);
    return ir_reshape(m->b, ir_cast(m->b, part, table->dtype), table->shape);
}

/* Can the size exceed its capacity, as that of the rest of a list does when a count shrinks? */
static bool outgrows(const struct masking *m, int size)
{
    bool is_larger = false;
    for (int p = 1; m->formulas && p < m->t->probe_count; p++)
        is_larger |= m->t->sizes[size].at[p] > capacity(m, size);
    return is_larger;
}

static bool has_outgrown_axis(const struct masking *m, int index, bool may_be_uniform)
{
    const struct template_node *node = &m->t->nodes[index];
    for (int axis = 0; axis < node->rank; axis++) {
        if (outgrows(m, node->dims[axis]) &&
            !(may_be_uniform && m->made[index].axes[axis].is_uniform))
            return true;
    }
    return false;
}

/* Such a size is harmless only for a filler, which is alike all along it, on its way to
 * be joined. */
static void check_capacities(struct masking *m, int index)
{
    const struct template_node *node = &m->t->nodes[index];
    const bool takes_fillers =
        node->prim == PRIM_MAP || node->prim == PRIM_EXPAND || node->prim == PRIM_CONCAT;
    bool fits = !has_outgrown_axis(m, index, true);
    for (int i = 0; !takes_fillers && i < node->operand_count; i++)
        fits &= node->operands[i] == NO_INDEX || !has_outgrown_axis(m, node->operands[i], false);
    if (!fits)
        counts_refuse(m);
}

static void write_node(struct masking *m, int index)
{
    const struct template_node *node = &m->t->nodes[index];
    struct padded *made = &m->made[index];
    builder_set_origin(m->b, node->sample->origin);
    if (node->kind != NODE_PRIMITIVE) {
        made->value =
            node->kind == NODE_TABLE ? read_table(m, index) : (struct value *)node->sample;
        for (int axis = 0; axis < node->rank; axis++)
            made->axes[axis] = plain_axis(node->dims[axis]);
        return;
    }
    struct padded *operands = calloc((size_t)node->operand_count + 1, sizeof *operands);
    if (!operands) {
        builder_fail(m->b, GPUD_NO_MEMORY, "out of host memory");
        return;
    }
    for (int i = 0; i < node->operand_count; i++) {
        if (node->operands[i] != NO_INDEX)
            operands[i] = m->made[node->operands[i]];
    }
    *made = mask_primitive(m, index, operands);
    free(operands);
    if (m->is_zeroed[index] && !builder_failed(m->b))
        layout_zero(m, made);
    check_capacities(m, index);
}

/* Writes what these nodes need. */
static void write_needed(struct masking *m, const int *nodes, int count)
{
    const struct size_template *t = m->t;
    bool *needed = builder_alloc(m->b, (size_t)t->node_count, sizeof *needed);
    if (!needed)
        return;
    for (int i = 0; i < count; i++)
        needed[nodes[i]] = true;
    for (int i = t->node_count - 1; i >= 0; i--) {
        for (int k = 0; needed[i] && k < t->nodes[i].operand_count; k++) {
            if (t->nodes[i].operands[k] != NO_INDEX)
                needed[t->nodes[i].operands[k]] = true;
        }
    }
    for (int i = 0; i < t->node_count && !builder_failed(m->b); i++) {
        if (needed[i] && !m->made[i].value)
            write_node(m, i);
    }
}

static void write_loop(struct masking *m, const struct value *turn)
{
    for (int i = 0; i < m->t->node_count; i++) {
        const struct template_node *node = &m->t->nodes[i];
        if (node->kind == NODE_PRIMITIVE && node->prim == PRIM_LOOP &&
            m->made[node->operands[LOOP_TURN]].value == turn)
            write_needed(m, &i, 1);
    }
}

/* A count comes before all that is masked by it, and so does the end of its loop. */
static void write_counts(struct masking *m, const int *nodes, int count)
{
    const struct value *const *loops = builder_counts(m->b)->turns;
    for (int k = 0, first = 0; k < count && !builder_failed(m->b); k++) {
        write_needed(m, &nodes[k], 1);
        first = loops[k] == loops[first] ? first : k;
        if (loops[k] && (k + 1 == count || loops[k + 1] != loops[k]) && !builder_failed(m->b))
            write_loop(m, m->made[nodes[first]].value->turn);
    }
}

void mask_lowering(struct masking *m, struct lowering *lowering)
{
    const struct size_template *t = m->t;
    const int outputs = (int)lowering->signature->output_count;
    m->made = builder_alloc(m->b, (size_t)t->node_count, sizeof *m->made);
    m->is_zeroed = choose_zeroed_sources(m);
    own_signature(m, lowering);
    if (!m->formulas)
        add_hidden_inputs(m, lowering);
    write_counts(m, t->roots + outputs, t->root_count - outputs);
    if (!builder_failed(m->b))
        write_needed(m, t->roots, outputs);
    builder_set_origin(m->b, NULL);

    for (int i = 0; i < outputs && !builder_failed(m->b); i++) {
        struct padded result = m->made[t->roots[i]];
        if (has_outgrown_axis(m, t->roots[i], false))
            counts_refuse(m);
        for (int axis = 0; axis < result.value->shape.rank; axis++) {
            layout_compact(m, &result, axis);
            lowering->outputs[i].padded_axes |= (unsigned)is_padded(m, &result.axes[axis]) << axis;
        }
        lowering->results[i] = result.value;
    }
    lowering->result_count = (size_t)outputs;
}
