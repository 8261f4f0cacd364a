#include "onnx/masked_updates.h"

#include <string.h>

#include "ir/counts.h"
#include "onnx/container.h"
#include "onnx/formula.h"

/* These bound the recursion through lazy nodes, and the work on those that several others use. */
#define MAX_LAZY_DEPTH 32
#define MAX_MAPS 64

#define MAX_MAP_INPUTS 3

#define ELEMENTWISE                                                                               \
    "Abs Add Cast Ceil Clip Cos Div Exp Floor Log Max Min Mod Mul Neg Pow Reciprocal Relu Round " \
    "Sigmoid Sign Sin Sqrt Sub Tanh"
#define INDEXING "Concat Expand Gather GatherND Reshape Shape Slice Squeeze Transpose Unsqueeze"

enum {
    SCATTER_DATA,
    SCATTER_INDICES,
    SCATTER_UPDATES,
};

/* ---- When the graph is read ---- */

static int depth_after_nonzero(const struct graph *graph, const struct graph_node *n)
{
    if (node_is(&n->node, "NonZero"))
        return 1;
    int depth = 0;
    for (size_t i = 0; i < n->node.input_count; i++) {
        const struct slot *input = n->inputs[i];
        if (input && input->owner == graph && input->producer)
            depth = (int)max_i64(depth, input->producer->lazy_depth);
    }
    return depth > 0 && depth < MAX_LAZY_DEPTH && node_is(&n->node, ELEMENTWISE " " INDEXING)
               ? depth + 1
               : 0;
}

static void need_eagerly(const struct graph *graph, struct slot *const *slots, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (slots[i] && slots[i]->owner == graph && slots[i]->producer)
            slots[i]->producer->lazy_depth = 0;
    }
}

void masked_updates_mark(struct graph *graph)
{
    for (size_t i = 0; i < graph->node_count; i++)
        graph->nodes[i]->lazy_depth = depth_after_nonzero(graph, graph->nodes[i]);
    need_eagerly(graph, graph->outputs, graph->output_count);
    for (size_t i = graph->node_count; i-- > 0;) {
        const struct graph_node *n = graph->nodes[i];
        if (n->lazy_depth > 0)
            continue;
        need_eagerly(graph, n->inputs,
                     node_is(&n->node, "ScatterND") ? SCATTER_INDICES : n->node.input_count);
        need_eagerly(graph, n->captures, n->capture_count);
    }
}

/* ---- When it is lowered. A NULL slot or value matches nothing. ---- */

struct masked_update {
    struct builder *b;
    struct model_lowering *lowering;
    struct value *taken;
    struct value *x, *mask; /* The mask has x's shape. */
    int maps;
};

/* An input of the node that makes the slot, if that node is lazy and has this operator. */
static const struct slot *input_of(const struct slot *slot, const char *name, size_t index)
{
    const struct graph_node *n = slot_is_lazy(slot) ? slot_made_by(slot, name) : NULL;
    return n && index < n->node.input_count ? n->inputs[index] : NULL;
}

static struct value *eager_value(const struct masked_update *u, const struct slot *slot)
{
    struct value *v =
        slot && !slot_is_lazy(slot) ? graph_slot_value(u->b, slot, u->lowering, u->taken) : NULL;
    return v && !as_container(v) ? v : NULL;
}

static bool is_number(const struct masked_update *u, const struct slot *slot, int64_t number)
{
    const struct value *v = eager_value(u, slot);
    return v && v->data && value_count(v) == 1 && element_get_int(v->dtype, v->data, 0) == number;
}

/* The default exporter squeezes a column of indices, broadcasts it to itself and restores it. */
static const struct slot *behind_column(const struct masked_update *u, const struct slot *indices)
{
    const struct slot *spread = input_of(indices, "Unsqueeze", 0),
                      *list = input_of(spread, "Expand", 0), *shape = input_of(spread, "Expand", 1),
                      *greatest = input_of(shape, "Shape", 0);
    const bool is_so = list && input_of(greatest, "Max", 0) == list &&
                       greatest->producer->node.input_count == 1 &&
                       !attr_is_set(&shape->producer->node, "start") &&
                       !attr_find(&shape->producer->node, "end") &&
                       is_number(u, input_of(indices, "Unsqueeze", 1), -1) &&
                       is_number(u, input_of(list, "Squeeze", 1), 1);
    return is_so ? input_of(list, "Squeeze", 0) : indices;
}

/* The mask whose true elements the indices list, if it covers x's first axes. */
static struct value *mask_of(const struct masked_update *u, const struct slot *indices)
{
    indices = behind_column(u, indices);
    struct value *mask = eager_value(u, input_of(input_of(indices, "Transpose", 0), "NonZero", 0));
    if (!mask || mask->shape.rank == 0 || mask->shape.rank > u->x->shape.rank)
        return NULL;
    size_t count;
    const int64_t *order = attr_ints(u->b, &indices->producer->node, "perm", &count);
    struct shape covered = u->x->shape;
    covered.rank = mask->shape.rank;
    return (count == 0 || order[0] == 1) && shape_equal(&covered, &mask->shape) ? mask : NULL;
}

static struct value *spread_over_x(const struct masked_update *u, struct value *mask)
{
    return mask ? ir_expand(u->b, along_axis(u->b, mask, 0, u->x->shape.rank), u->x->shape) : NULL;
}

/* What the slot would hold if the mask were all true, in x's shape. `*rank` is the slot's own. */
static struct value *unmasked(struct masked_update *u, const struct slot *slot, int *rank)
{
    if (!slot_is_lazy(slot))
        return NULL;
    struct node node = slot->producer->node;
    if (node_is(&node, "GatherND")) {
        struct value *y = eager_value(u, input_of(slot, "GatherND", 0)),
                     *mask = mask_of(u, input_of(slot, "GatherND", 1));
        if (!y || !shape_equal(&y->shape, &u->x->shape) || attr_is_set(&node, "batch_dims") ||
            spread_over_x(u, mask) != u->mask)
            return NULL;
        const int own = 1 + y->shape.rank - mask->shape.rank;
        *rank = *rank ? *rank : own;
        return *rank == own ? y : NULL;
    }
    if (!node_is(&node, ELEMENTWISE) || node.input_count > MAX_MAP_INPUTS || ++u->maps > MAX_MAPS)
        return NULL;
    struct slot *const *slots = slot->producer->inputs;
    struct value *inputs[MAX_MAP_INPUTS] = {0};
    for (size_t i = 0; i < node.input_count; i++) {
        inputs[i] = slot_is_lazy(slots[i]) ? unmasked(u, slots[i], rank) : eager_value(u, slots[i]);
        if (slots[i] && !inputs[i])
            return NULL;
    }
    /* The other operands must be the same for every selected element. */
    for (size_t i = 0; i < node.input_count; i++) {
        if (inputs[i] && !slot_is_lazy(slots[i]) &&
            inputs[i]->shape.rank >= *rank + (value_count(inputs[i]) == 1))
            return NULL;
    }
    node.lowering = u->lowering;
    node.taken = u->taken;
    return node_lower_as(u->b, &node, node.op->name, inputs, node.input_count);
}

/* There must be an update for each index, so a Slice or an Expand that gives that many keeps all
 * the elements in order. Both together might not. */
static const struct slot *behind_reshaping(const struct slot *updates)
{
    const bool is_sliced = input_of(updates, "Slice", 0) && !input_of(updates, "Slice", 4);
    updates = is_sliced ? input_of(updates, "Slice", 0) : updates;
    for (const struct slot *before;
         (before = input_of(updates, is_sliced ? "Reshape" : "Reshape Expand", 0));)
        updates = before;
    return updates;
}

struct value *masked_update_lower(struct builder *b, const struct graph_node *n,
                                  struct model_lowering *lowering, struct value *taken)
{
    /* After a size from data, shapes could agree in one lowering and not in another. */
    if (!node_is(&n->node, "ScatterND") || builder_counts(b)->count > 0 ||
        strcmp(attr_string(b, &n->node, "reduction", "none"), "none") != 0)
        return NULL;
    struct masked_update u = {b, lowering, taken};
    u.x = eager_value(&u, n->inputs[SCATTER_DATA]);
    u.mask = u.x ? spread_over_x(&u, mask_of(&u, n->inputs[SCATTER_INDICES])) : NULL;
    struct value *y =
        u.mask ? unmasked(&u, behind_reshaping(n->inputs[SCATTER_UPDATES]), &(int){0}) : NULL;
    return y && y->dtype == u.x->dtype && shape_equal(&y->shape, &u.x->shape)
               ? ir_where(b, ir_cast(b, u.mask, GPUD_BOOL), y, u.x)
               : NULL;
}
