/* Sequences and optional values. Their lengths are known while the graph is lowered. */
#include <inttypes.h>

#include "compiler/fold.h"
#include "ir/counts.h"
#include "onnx/computed.h"
#include "onnx/container.h"
#include "onnx/formula.h"
#include "onnx/graph.h"
#include "onnx/operators.h"

#define MAX_PARTS 65536

/* An empty one on failure. */
static const struct container *sequence_input(struct builder *b, const struct node *node)
{
    static const struct container empty = {0};
    const struct container *c = as_container(node_input(b, node, 0));
    if (c && c->kind == CONTAINER_SEQUENCE)
        return c;
    builder_fail(b, GPUD_INVALID, "input 0 is not a sequence");
    return &empty;
}

/* An input that may count from the end, as a position below `limit`; the last, if it is
 * left out. */
static size_t position(struct builder *b, const struct node *node, size_t index, size_t limit)
{
    const int64_t count = (int64_t)sequence_input(b, node)->count;
    require_tensor(b, node_optional(node, index));
    int64_t at = node_optional(node, index) ? node_int(b, node, index) : (int64_t)limit - 1;
    if (at >= -count && at < (int64_t)limit)
        return (size_t)(at < 0 ? at + count : at);
    builder_fail(b, GPUD_INVALID, "position %" PRId64 " is outside a sequence of %" PRId64, at,
                 count);
    return 0;
}

static struct value *lower_construct(struct builder *b, const struct node *node)
{
    struct container *c = container_create(b, CONTAINER_SEQUENCE, node->input_count);
    for (size_t i = 0; c && i < c->count; i++)
        c->items[i] = node_input(b, node, i);
    return container_handle(b, c);
}

static struct value *lower_length(struct builder *b, const struct node *node)
{
    return ir_int(b, GPUD_INT64, (int64_t)sequence_input(b, node)->count);
}

static struct value *stacked(struct builder *b, const struct container *c, int axis)
{
    if (c->stack)
        return ir_move_axis(b, c->stack, 0, axis);
    struct value **parts = builder_alloc(b, c->count, sizeof *parts);
    for (size_t i = 0; parts && i < c->count; i++)
        parts[i] = unsqueeze(b, c->items[i], axis);
    return parts ? ir_concat(b, parts, c->count, axis) : c->items[0];
}

/* The status lets a loop over such items be unrolled. */
static void require_one_shape(struct builder *b, const struct container *c)
{
    for (size_t i = 1; !c->stack && i < c->count; i++) {
        if (!shape_equal(&c->items[i]->shape, &c->items[0]->shape))
            builder_fail(b, GPUD_UNSUPPORTED,
                         "the position depends on data, and the items are both %s and %s",
                         shape_label(&c->items[0]->shape).chars,
                         shape_label(&c->items[i]->shape).chars);
    }
}

static struct value *lower_at(struct builder *b, const struct node *node)
{
    const struct container *c = sequence_input(b, node);
    struct value *at = require_tensor(b, node_input(b, node, 1));
    if (c->count > 0 && !fold_is_decidable(b, at)) {
        require_one_shape(b, c);
        return take(b, stacked(b, c, 0), ir_reshape(b, node_indices(b, node, 1), SCALAR_SHAPE), 0);
    }
    size_t index = position(b, node, 1, c->count);
    return builder_failed(b) ? container_handle(b, NULL) : c->items[index];
}

static bool fits_stack(const struct value *stack, const struct value *item)
{
    bool fits = item->dtype == stack->dtype && item->shape.rank + 1 == stack->shape.rank;
    for (int axis = 0; fits && axis < item->shape.rank; axis++)
        fits = item->shape.dims[axis] == stack->shape.dims[axis + 1];
    return fits;
}

static struct value *lower_insert(struct builder *b, const struct node *node)
{
    const struct container *from = sequence_input(b, node);
    struct value *item = require_tensor(b, node_input(b, node, 1));
    size_t at = position(b, node, 2, from->count + 1);
    struct container *to = container_create(b, CONTAINER_SEQUENCE, from->count + 1);
    for (size_t i = 0; to && i < to->count; i++)
        to->items[i] = i == at ? item : from->items[i - (i > at)];

    /* The number of items in a stack may depend on data, and the graph must not. */
    if (to && from->stack && at == from->count && fits_stack(from->stack, item))
        to->stack = ir_concat(b, (struct value *[]){from->stack, unsqueeze(b, item, 0)}, 2, 0);
    return container_handle(b, to);
}

static struct value *lower_erase(struct builder *b, const struct node *node)
{
    const struct container *from = sequence_input(b, node);
    size_t at = position(b, node, 1, from->count);
    struct container *to =
        builder_failed(b) ? NULL : container_create(b, CONTAINER_SEQUENCE, from->count - 1);
    for (size_t i = 0; to && i < to->count; i++)
        to->items[i] = from->items[i + (i >= at)];
    return container_handle(b, to);
}

static struct value *lower_concat(struct builder *b, const struct node *node)
{
    const struct container *c = sequence_input(b, node);
    if (!attr_require(b, node, "axis") || (c->count == 0 && !c->stack))
        return builder_fail(b, GPUD_INVALID, "the sequence is empty");
    const bool stacks = attr_int(b, node, "new_axis", 0) != 0;
    const int rank = c->stack ? c->stack->shape.rank - 1 : c->items[0]->shape.rank;
    const int axis = attr_axis(b, node, "axis", 0, rank + stacks);
    if (c->stack && !stacks)
        return merge_axes(b, stacked(b, c, axis), axis, axis + 2);
    return stacks ? stacked(b, c, axis) : ir_concat(b, c->items, c->count, axis);
}

static struct value *lower_split(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *split = node_optional(node, 1);
    const int axis = attr_axis(b, node, "axis", 0, x->shape.rank);
    const bool is_list = split && split->shape.rank > 0;
    const int64_t size = x->shape.dims[axis], each = split && !is_list ? node_int(b, node, 1) : 1;
    if (!builder_require_fixed(b, size) || each < 1)
        return builder_fail(b, GPUD_INVALID, "cannot split into parts of %" PRId64, each);
    const int64_t count = is_list ? value_count(split) : size / each + (size % each != 0);
    if (count > MAX_PARTS)
        return builder_fail(b, GPUD_UNSUPPORTED, "it has over %d parts", MAX_PARTS);

    struct container *c = container_create(b, CONTAINER_SEQUENCE, (size_t)count);
    if (c && is_list && is_computed(b, split)) {
        split_computed(b, node, x, axis, split, c->items);
        return container_handle(b, c);
    }
    const int64_t *list = is_list ? fold_data(b, ir_cast(b, split, GPUD_INT64)) : NULL;
    int64_t start = 0;
    for (int64_t i = 0; c && i < count && !builder_failed(b); i++) {
        const int64_t part = list ? list[i] : min_i64(each, size - start);
        c->items[i] = ir_slice(b, x, axis, start, part, 1);
        if (!split && !attr_int(b, node, "keepdims", 1))
            c->items[i] = squeeze(b, c->items[i], 1U << axis);
        start += builder_failed(b) ? 0 : part;
    }
    /* Parts of size 1 are one stack, so their number may depend on data. */
    if (c && !split && builder_counts(b)->count > 0) {
        x = ir_move_axis(b, x, axis, 0);
        c->stack = attr_int(b, node, "keepdims", 1) ? unsqueeze(b, x, axis + 1) : x;
    }
    if (start != size)
        return builder_fail(b, GPUD_INVALID, "the parts add up to %" PRId64 "; expected %" PRId64,
                            start, size);
    return container_handle(b, c);
}

static struct value *lower_map(struct builder *b, const struct node *node)
{
    const size_t count = sequence_input(b, node)->count;
    const struct graph *body = graph_body(b, node, node->input_count, node->output_count);
    struct value **values =
        builder_alloc(b, node->input_count + node->output_count, sizeof *values);
    struct container **results = builder_alloc(b, node->output_count, sizeof *results);
    for (size_t k = 0; results && k < node->output_count; k++)
        results[k] = container_create(b, CONTAINER_SEQUENCE, count);
    for (size_t i = 0; results && values && i < count && !builder_failed(b); i++) {
        for (size_t k = 0; k < node->input_count; k++) {
            const struct container *c = as_container(node_input(b, node, k));
            if (c && c->count != count)
                return builder_fail(b, GPUD_INVALID, "the sequences differ in length");
            values[k] = c ? c->items[i] : node_input(b, node, k);
        }
        graph_call(b, body, node->lowering, node->taken, values, values + node->input_count);
        for (size_t k = 0; k < node->output_count; k++)
            results[k]->items[i] = require_tensor(b, values[node->input_count + k]);
    }
    for (size_t k = 0; results && k < node->output_count; k++)
        node_set_output(node, k, container_handle(b, results[k]));
    return node->outputs[0];
}

static bool holds_something(const struct node *node)
{
    const struct container *c = as_container(node_optional(node, 0));
    return c ? c->kind != CONTAINER_NOTHING : node_optional(node, 0) != NULL;
}

static struct value *lower_optional(struct builder *b, const struct node *node)
{
    return holds_something(node) ? node->inputs[0]
                                 : container_handle(b, container_create(b, CONTAINER_NOTHING, 0));
}

static struct value *lower_has_element(struct builder *b, const struct node *node)
{
    return ir_int(b, GPUD_BOOL, holds_something(node));
}

static struct value *lower_get_element(struct builder *b, const struct node *node)
{
    return holds_something(node) ? node->inputs[0]
                                 : builder_fail(b, GPUD_INVALID, "the optional value is empty");
}

#define ON_CONTAINERS(function) .lower = (function), .takes_containers = true

const struct op_def sequence_ops[] = {
    {"ConcatFromSequence", .inputs = {1, 1}, .attributes = "axis new_axis",
     ON_CONTAINERS(lower_concat)},
    {"Optional", .inputs = {0, 1}, .attributes = "type", ON_CONTAINERS(lower_optional)},
    {"OptionalGetElement", .inputs = {1, 1}, ON_CONTAINERS(lower_get_element)},
    {"OptionalHasElement", .inputs = {0, 1}, ON_CONTAINERS(lower_has_element)},
    {"SequenceAt", .inputs = {2, 2}, ON_CONTAINERS(lower_at)},
    {"SequenceConstruct", .inputs = {1, VARIADIC}, .lower = lower_construct},
    {"SequenceEmpty", .attributes = "dtype", .lower = lower_construct},
    {"SequenceErase", .inputs = {1, 2}, ON_CONTAINERS(lower_erase)},
    {"SequenceInsert", .inputs = {2, 3}, ON_CONTAINERS(lower_insert)},
    {"SequenceLength", .inputs = {1, 1}, ON_CONTAINERS(lower_length)},
    {"SequenceMap", .inputs = {1, VARIADIC}, .outputs = VARIADIC, .attributes = "body",
     ON_CONTAINERS(lower_map)},
    {"SplitToSequence", .inputs = {1, 2}, .attributes = "axis keepdims", .lower = lower_split},
    {0},
};
