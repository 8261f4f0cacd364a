/* read_narrow.c: follows the narrow types (narrow.h) through a graph, since a value does not say
 * that it has one. Only the operators that convert or move elements may be given them. */
#include "onnx/reader.h"

#define CONVERTERS \
    "Cast CastLike DequantizeLinear GatherBlockQuantized IsInf IsNaN QuantizeLinear Shape Size"

static const struct narrow_type *input_type(const struct graph_node *n, size_t index)
{
    return index < n->node.input_count && n->inputs[index] ? n->inputs[index]->narrow : NULL;
}

static const struct narrow_type *attribute_type(const struct node *node, const char *name)
{
    const struct attribute *a = attr_find(node, name);
    if (a && a->type == ATTR_TENSOR)
        return a->tensor->narrow;
    return a && a->type == ATTR_INT ? narrow_find(a->ints[0]) : NULL;
}

static const struct narrow_type *output_type(const struct graph_node *n)
{
    const struct node *node = &n->node;
    if (node_is(node, "Cast"))
        return attribute_type(node, "to");
    if (node_is(node, "CastLike"))
        return input_type(n, 1);
    if (node_is(node, "Constant ConstantOfShape"))
        return attribute_type(node, "value");
    if (node_is(node, "QuantizeLinear"))
        return input_type(n, 2) ? input_type(n, 2) : attribute_type(node, "output_dtype");
    if (node_is(node, MOVING_OPERATORS " Pad"))
        return input_type(n, node_is(node, "Where") ? 1 : 0);
    return NULL;
}

static gpud_status follow_node(struct onnx_reader *r, struct graph_node *n)
{
    struct node *node = &n->node;
    node->narrow_input = input_type(n, 0);
    node->narrow_output = output_type(n);
    for (size_t i = 0; i < node->output_count; i++)
        if (n->outputs[i])
            n->outputs[i]->narrow = node->narrow_output;
    for (size_t i = 0; !node->narrow_output && i < node->input_count; i++)
        if (input_type(n, i) && !node_is(node, CONVERTERS))
            return reader_note_lack(r, n->origin, node->op->name, input_type(n, i)->lack);
    return GPUD_OK;
}

static gpud_status check_nested_output(struct onnx_reader *r, const struct slot *slot,
                                       const char *origin)
{
    return slot->narrow ? reader_note_lack(r, origin, NULL, slot->narrow->lack) : GPUD_OK;
}

gpud_status read_narrow_types(struct onnx_reader *r)
{
    return reader_follow(r, (struct follower){follow_node, check_nested_output});
}
