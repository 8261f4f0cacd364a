/* loop_patterns.c: recognises, from the graph alone, how a loop treats a carried value. */
#include "onnx/container.h"
#include "onnx/ops/loop.h"

static const struct slot *behind_identities(const struct slot *slot)
{
    while (slot_made_by(slot, "Identity"))
        slot = slot->producer->inputs[0];
    return slot;
}

/* The node that makes a carried value's next, if it has this operator and nothing else uses that
 * value; or NULL. */
static const struct graph_node *private_producer(const struct loop_node *l, size_t index,
                                                 const char *name)
{
    const struct slot *next = l->body->outputs[1 + index];
    while (graph_use_count(l->body, next) == 1 && slot_made_by(next, "Identity"))
        next = next->producer->inputs[0];
    const bool is_private = graph_use_count(l->body, next) == 1 &&
                            graph_use_count(l->body, l->body->inputs[FIRST_CARRIED + index]) == 1;
    return is_private ? slot_made_by(next, name) : NULL;
}

bool body_keeps(const struct graph *body, size_t input, size_t output)
{
    return behind_identities(body->outputs[output]) == body->inputs[input];
}

bool loop_keeps(const struct loop_node *l, size_t index)
{
    return !l->buffers && body_keeps(l->body, FIRST_CARRIED + index, 1 + index);
}

bool loop_collects(const struct loop_node *l, size_t index)
{
    const struct container *start = as_container(l->initial[index]);
    if (!start || start->kind != CONTAINER_SEQUENCE || start->count > 0 || start->stack)
        return false;
    const struct graph_node *n = private_producer(l, index, "SequenceInsert");
    return n && n->node.input_count == 2 && n->inputs[0] == l->body->inputs[FIRST_CARRIED + index];
}

const struct node *loop_appender(const struct loop_node *l, size_t index)
{
    if (l->buffers || as_container(l->initial[index]))
        return NULL;
    const struct graph_node *n = private_producer(l, index, "Concat");
    if (!n || n->node.input_count != 2)
        return NULL;
    const struct slot *first = n->inputs[0];
    if (slot_made_by(first, "Cast") && graph_use_count(l->body, first) == 1)
        first = first->producer->inputs[0];
    return first == l->body->inputs[FIRST_CARRIED + index] ? &n->node : NULL;
}

const struct node *loop_joiner(const struct loop_node *l, size_t index)
{
    const struct slot *list = index < l->node->output_count ? l->node->output_slots[index] : NULL;
    if (!list || graph_use_count(list->owner, list) != 1)
        return NULL;
    for (size_t i = 0; i < list->owner->node_count; i++) {
        const struct graph_node *n = list->owner->nodes[i];
        if (node_is(&n->node, "ConcatFromSequence") && n->inputs[0] == list)
            return attr_is_set(&n->node, "new_axis") ? NULL : &n->node;
    }
    return NULL;
}
