#include "onnx/graph.h"

#include <stdlib.h>

#include "ir/counts.h"
#include "onnx/agreement.h"
#include "onnx/container.h"
#include "onnx/masked_updates.h"

/* A node needs its inputs and its captures. */
static size_t need_count(const struct graph_node *n)
{
    return n->node.input_count + n->capture_count;
}

static struct slot *need(const struct graph_node *n, size_t index)
{
    size_t inputs = n->node.input_count;
    return index < inputs ? n->inputs[index] : n->captures[index - inputs];
}

/* Depth first, with the stack linked through the nodes, since a chain may be very long. */
static gpud_status sort_from(const struct graph *graph, struct graph_node *n,
                             struct graph_node **sorted, size_t *count, gpud_error *err)
{
    while (n && n->state != SORTED) {
        n->state = OPEN;
        if (n->next_need == need_count(n)) {
            n->state = SORTED;
            sorted[(*count)++] = n;
            n = n->needed_by;
            continue;
        }
        const struct slot *slot = need(n, n->next_need++);
        struct graph_node *producer = slot && slot->owner == graph ? slot->producer : NULL;
        if (producer && producer->state == OPEN)
            return error_set(err, GPUD_INVALID, "%s: it is part of a cycle", n->origin);
        if (producer && producer->state == UNSEEN) {
            producer->needed_by = n;
            n = producer;
        }
    }
    return GPUD_OK;
}

/* Leaves out the node's unused outputs. If any remains, marks what the node needs. */
static bool keep_if_used(const struct graph *graph, struct graph_node *n)
{
    bool used = false;
    for (size_t i = 0; i < n->node.output_count; i++) {
        if (n->outputs[i] && n->outputs[i]->is_used)
            used = true;
        else
            n->outputs[i] = NULL;
    }
    for (size_t i = 0; used && i < need_count(n); i++) {
        struct slot *slot = need(n, i);
        if (slot && slot->owner == graph)
            slot->is_used = true;
    }
    return used;
}

gpud_status graph_sort(struct graph *graph, gpud_error *err)
{
    struct graph_node **sorted = calloc(graph->node_count + 1, sizeof *sorted);
    if (!sorted)
        return error_no_memory(err);
    size_t count = 0;
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < graph->node_count; i++)
        status = sort_from(graph, graph->nodes[i], sorted, &count, err);

    for (size_t i = 0; i < graph->output_count; i++)
        graph->outputs[i]->is_used |= graph->outputs[i]->owner == graph;
    for (size_t i = count; i-- > 0;)
        if (!keep_if_used(graph, sorted[i]))
            sorted[i] = NULL;
    graph->node_count = 0;
    for (size_t i = 0; i < count; i++)
        if (sorted[i])
            graph->nodes[graph->node_count++] = sorted[i];
    free(sorted);
    return status;
}

size_t graph_use_count(const struct graph *graph, const struct slot *slot)
{
    size_t count = 0;
    for (size_t i = 0; i < graph->node_count; i++)
        for (size_t k = 0; k < need_count(graph->nodes[i]); k++)
            count += need(graph->nodes[i], k) == slot;
    for (size_t i = 0; i < graph->output_count; i++)
        count += graph->outputs[i] == slot;
    return count;
}

struct value *graph_lower_tensor(struct builder *b, const struct tensor *tensor)
{
    if (!tensor->is_weight)
        return ir_constant(b, tensor->dtype, tensor->shape, tensor->data);
    struct value *weight = ir_weight(b, tensor->dtype, tensor->shape, tensor->data);
    if (weight->data == tensor->data)
        weight->magnitude = tensor->magnitude;
    return weight;
}

static struct value *lower_map(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    return node->op->map == MAP_NONE ? x : map1(b, node->op->map, x);
}

static void lower_node(struct builder *b, const struct graph_node *n,
                       struct model_lowering *lowering, struct value *taken)
{
    struct value *updated = masked_update_lower(b, n, lowering, taken);
    if (updated) {
        lowering->slots[n->outputs[0]->number] = updated;
        return;
    }
    struct node node = n->node;
    node.lowering = lowering;
    node.taken = taken;
    node.output_slots = n->outputs;
    node.deferred_axes = counts_deferred_axes(b);
    node.inputs = builder_alloc(b, node.input_count + node.output_count, sizeof *node.inputs);
    if (!node.inputs)
        return;
    node.outputs = node.inputs + node.input_count;
    for (size_t i = 0; i < node.input_count; i++) {
        node.inputs[i] = n->inputs[i] ? graph_slot_value(b, n->inputs[i], lowering, taken) : NULL;
        if (!node.op->takes_containers)
            require_tensor(b, node.inputs[i]);
    }
    if (builder_failed(b))
        return;

    agreement_enforce(b, &node);
    node_set_output(&node, 0, (node.op->lower ? node.op->lower : lower_map)(b, &node));
    agreement_report(b, &node);
    for (size_t i = 0; i < node.output_count; i++) {
        if (n->outputs[i] && !node.outputs[i])
            builder_fail(b, GPUD_UNSUPPORTED, "output %zu is not supported", i);
        if (n->outputs[i])
            lowering->slots[n->outputs[i]->number] = node.outputs[i];
        if (n->outputs[i] && node.outputs[i])
            counts_note(b, node.outputs[i]->shape);
    }
}

static void lower_in_origin(struct builder *b, const struct graph_node *n,
                            struct model_lowering *lowering, struct value *taken)
{
    const char *outer = builder_set_origin(b, n->origin);
    lower_node(b, n, lowering, taken);
    builder_set_origin(b, outer);
}

struct value *graph_slot_value(struct builder *b, const struct slot *slot,
                               struct model_lowering *lowering, struct value *taken)
{
    if (slot->initializer)
        return graph_lower_tensor(b, slot->initializer);
    if (slot_is_lazy(slot) && !lowering->slots[slot->number] && !builder_failed(b))
        lower_in_origin(b, slot->producer, lowering, taken);
    struct value *value = lowering->slots[slot->number];
    return value ? value : builder_fail(b, GPUD_INVALID, "nothing gives a branch its input");
}

void graph_lower(struct builder *b, const struct graph *graph, struct model_lowering *lowering,
                 struct value *taken, struct value **outputs)
{
    for (size_t i = 0; i < graph->node_count && !builder_failed(b); i++) {
        const struct graph_node *n = graph->nodes[i];
        if (n->lazy_depth > 0)
            lowering->slots[n->outputs[0]->number] = NULL;
        else
            lower_in_origin(b, n, lowering, taken);
    }
    for (size_t i = 0; i < graph->output_count; i++)
        outputs[i] = graph_slot_value(b, graph->outputs[i], lowering, taken);
}

void graph_call(struct builder *b, const struct graph *graph, struct model_lowering *lowering,
                struct value *taken, struct value *const *inputs, struct value **outputs)
{
    for (size_t i = 0; i < graph->input_count; i++)
        if (graph->inputs[i])
            lowering->slots[graph->inputs[i]->number] = inputs[i];
    graph_lower(b, graph, lowering, taken, outputs);
}

const struct graph *graph_body(struct builder *b, const struct node *node, size_t inputs,
                               size_t outputs)
{
    const struct graph *body = attr_require(b, node, "body") ? attr_graph(b, node, "body") : NULL;
    if (body && (body->input_count != inputs || body->output_count != outputs))
        builder_fail(b, GPUD_INVALID,
                     "the body has %zu inputs and %zu outputs; expected %zu and %zu",
                     body->input_count, body->output_count, inputs, outputs);
    return builder_failed(b) ? NULL : body;
}
