/* Operators that read or write elements by their positions. */
#include <inttypes.h>

#include "ir/counts.h"
#include "onnx/computed.h"
#include "onnx/formula.h"
#include "onnx/numbering.h"
#include "onnx/operators.h"

#define FIRST_NEGATIVE_ONE_HOT_OPSET 11

/* The part of x that elementwise indices reach, which may be smaller on the other axes. */
static struct value *corner(struct builder *b, struct value *x, const struct value *indices,
                            int axis)
{
    require_rank(b, indices, "the index tensor", x->shape.rank, x->shape.rank);
    for (int i = 0; i < x->shape.rank; i++)
        x = i == axis ? x : ir_slice(b, x, i, 0, indices->shape.dims[i], 1);
    return x;
}

static struct value *lower_gather_elements(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *indices = node_indices(b, node, 1);
    int axis = attr_axis(b, node, "axis", 0, x->shape.rank);
    return ir_gather(b, corner(b, x, indices, axis), indices, axis);
}

static enum map_op scatter_op(struct builder *b, const struct node *node)
{
    static const enum map_op ops[] = {MAP_NONE, MAP_ADD, MAP_MUL, MAP_MAX, MAP_MIN};
    return ops[attr_choice(b, node, "reduction", "none add mul max min")];
}

static struct value *lower_scatter_elements(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *indices = node_indices(b, node, 1);
    int axis = attr_axis(b, node, "axis", 0, x->shape.rank);
    struct value *y = ir_scatter(b, scatter_op(b, node), corner(b, x, indices, axis), indices,
                                 node_input(b, node, 2), axis);
    if (shape_equal(&y->shape, &x->shape))
        return y;

    struct value *inside = filled(b, GPUD_BOOL, y->shape, 1);
    for (int i = 0; i < x->shape.rank; i++) {
        int64_t rest = x->shape.dims[i] - y->shape.dims[i];
        y = ir_pad(b, y, i, 0, rest, NULL);
        inside = ir_pad(b, inside, i, 0, rest, NULL);
    }
    return ir_where(b, inside, y, x);
}

/* Checks the tuples along the last axis of `*indices`, which index x after its batch axes, and may
 * turn some components into more batch axes. Returns how many of those there are. */
static int prepare_tuples(struct builder *b, const struct value *x, struct value **indices,
                          int64_t batch_axes)
{
    const struct shape *shape = &(*indices)->shape;
    if (batch_axes < 0 || batch_axes >= shape->rank ||
        shape->dims[shape->rank - 1] > x->shape.rank - batch_axes)
        builder_fail(b, GPUD_INVALID, "indices %s do not fit %s after %" PRId64 " batch axes",
                     shape_label(shape).chars, shape_label(&x->shape).chars, batch_axes);
    return builder_failed(b) ? 0 : numbering_peel_tuples(b, x, indices, (int)batch_axes);
}

/* Turns each tuple into one position in the merged axes, on a last axis of size 1. A component
 * that is out of range gives a position that is too. */
static struct value *flat_positions(struct builder *b, const struct value *x, struct value *indices,
                                    int first, int length)
{
    int last = indices->shape.rank - 1;
    if (length == 1)
        return indices;
    struct shape shape = indices->shape;
    shape.dims[last] = 1;
    struct value *zero = ir_int(b, GPUD_INT64, 0), *flat = ir_expand(b, zero, shape);
    struct value *valid = ir_int(b, GPUD_BOOL, 1);
    for (int i = 0; i < length && builder_require_fixed(b, x->shape.dims[first + i]); i++) {
        struct value *size = ir_int(b, GPUD_INT64, x->shape.dims[first + i]);
        struct value *at = ir_cast(b, ir_slice(b, indices, last, i, 1, 1), GPUD_INT64);
        at = ir_where(b, map2(b, MAP_LT, at, zero), add(b, at, size), at);
        valid = map2(b, MAP_AND, valid, map2(b, MAP_LE, zero, at));
        valid = map2(b, MAP_AND, valid, map2(b, MAP_LT, at, size));
        flat = add(b, multiply(b, flat, size), at);
    }
    int64_t total = shape_span(&x->shape, first, first + length);
    return ir_where(b, valid, flat, ir_int(b, GPUD_INT64, total));
}

static struct value *gather_nd(struct builder *b, struct value *x, struct value *indices,
                               int64_t batch_axes)
{
    int first = prepare_tuples(b, x, &indices, batch_axes), last = indices->shape.rank - 1;
    if (builder_failed(b))
        return x;

    int length = (int)indices->shape.dims[last];
    struct value *flat = flat_positions(b, x, indices, first, length);
    x = merge_axes(b, x, first, first + length);
    for (int i = first; i < last; i++)
        x = unsqueeze(b, x, first);
    return squeeze(b, ir_gather(b, x, along_axis(b, flat, 0, x->shape.rank), last), 1U << last);
}

static struct value *lower_gather_nd(struct builder *b, const struct node *node)
{
    return gather_nd(b, node_input(b, node, 0), node_indices(b, node, 1),
                     attr_int(b, node, "batch_dims", 0));
}

static struct value *lower_gather(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *given = node_input(b, node, 1);
    struct value *indices = node_indices(b, node, 1);
    int axis = attr_axis(b, node, "axis", 0, x->shape.rank);
    /* A branch that is not taken, or a loop of no turns, may index an empty axis. So may indices
     * whose own count is not yet 0 at an edge, since the plan checks each that a call has. */
    const bool is_at_edge = builder_counts(b)->at_bound && !is_literal(given);
    if ((node->taken || is_at_edge) && x->shape.dims[axis] == 0)
        return take(b, ir_pad(b, x, axis, 0, 1, NULL),
                    checked(b, node, indices, ir_int(b, GPUD_BOOL, value_count(indices) == 0),
                            CHECK_VALID, "an index is out of range"),
                    axis);
    struct value *offsets = axis == 0 ? numbering_peel_flat(b, indices, x->shape.dims[0]) : NULL;
    if (offsets) {
        int64_t count = offsets->shape.dims[0];
        return gather_nd(b, split_axis(b, x, 0, count, x->shape.dims[0] / count),
                         unsqueeze(b, offsets, offsets->shape.rank), 1);
    }
    if (builder_failed(b) || !is_literal(given) || given->shape.rank > 1)
        return take(b, x, indices, axis);

    /* A slice needs no check when it runs. */
    int64_t size = x->shape.dims[axis], index = element_get_int(given->dtype, given->data, 0);
    if (index >= -size && index < size) {
        x = ir_slice(b, x, axis, index < 0 ? index + size : index, 1, 1);
        return given->shape.rank == 0 ? squeeze(b, x, 1U << axis) : x;
    }
    if (node->taken)
        return take(b, x, indices, axis);
    return builder_fail(b, GPUD_INVALID, "index %" PRId64 " is outside axis %d of %s", index, axis,
                        shape_label(&x->shape).chars);
}

static struct value *lower_scatter_nd(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *indices = node_indices(b, node, 1);
    int first = prepare_tuples(b, x, &indices, 0), last = indices->shape.rank - 1;
    if (builder_failed(b))
        return x;

    int length = (int)indices->shape.dims[last];
    struct value *flat =
        merge_axes(b, flat_positions(b, x, indices, first, length), first, last + 1);
    struct value *lines = merge_axes(b, x, first, first + length);
    struct value *updates = merge_axes(b, node_input(b, node, 2), first, last);
    updates = with_size(b, node, updates, first, flat->shape.dims[first],
                        "there are not as many updates as indices");
    if (updates->shape.dims[first] != flat->shape.dims[first])
        return builder_fail(b, GPUD_INVALID,
                            "there are %" PRId64 " updates for %" PRId64 " indices",
                            updates->shape.dims[first], flat->shape.dims[first]);
    flat = along_axis(b, flat, 0, lines->shape.rank);
    return ir_reshape(b, ir_scatter(b, scatter_op(b, node), lines, flat, updates, first), x->shape);
}

static struct value *lower_tensor_scatter(struct builder *b, const struct node *node)
{
    struct value *cache = node_input(b, node, 0), *update = node_input(b, node, 1);
    int axis = attr_axis(b, node, "axis", -2, cache->shape.rank);
    struct value *at = positions(b, update, axis);
    struct value *size = ir_int(b, GPUD_INT64, cache->shape.dims[axis]);
    builder_require_fixed(b, cache->shape.dims[axis]);
    if (node_optional(node, 2))
        at = add(b, at, along_axis(b, node_indices(b, node, 2), 0, cache->shape.rank));
    if (attr_choice(b, node, "mode", "linear circular") == 1)
        at = map2(b, MAP_REM, at, size);
    else /* A negative position is a fault here. */
        at = ir_where(b, map2(b, MAP_LT, at, like(b, at, 0)), size, at);
    return ir_scatter(b, MAP_NONE, cache, at, update, axis);
}

static struct value *lower_one_hot(struct builder *b, const struct node *node)
{
    struct value *at = ir_cast(b, node_input(b, node, 0), GPUD_INT64);
    int rank = at->shape.rank + 1, axis = attr_axis(b, node, "axis", -1, rank);
    int64_t depth = node_int(b, node, 1);
    if (node->opset >= FIRST_NEGATIVE_ONE_HOT_OPSET)
        at = ir_where(b, map2(b, MAP_LT, at, like(b, at, 0)),
                      add(b, at, ir_int(b, GPUD_INT64, depth)), at);

    struct value *values = ir_reshape(b, node_input(b, node, 2), SHAPE(2));
    struct value *hit =
        map2(b, MAP_EQ, unsqueeze(b, at, axis), along_axis(b, ir_iota(b, depth), axis, rank));
    return ir_where(b, hit, ir_slice(b, values, 0, 1, 1, 1), ir_slice(b, values, 0, 0, 1, 1));
}

static struct value *lower_reverse_sequence(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    int batch = attr_axis(b, node, "batch_axis", 1, 2),
        time = attr_axis(b, node, "time_axis", 0, 2);
    if (batch == time)
        return builder_fail(b, GPUD_INVALID, "the batch axis is also the time axis");
    struct value *lengths = ir_expand(b, node_indices(b, node, 1), SHAPE(x->shape.dims[batch]));
    lengths = along_axis(b, lengths, batch, x->shape.rank);

    struct value *at = positions(b, x, time);
    struct value *mirrored = subtract(b, subtract(b, lengths, like(b, lengths, 1)), at);
    return ir_gather(b, x, ir_where(b, map2(b, MAP_LT, at, lengths), mirrored, at), time);
}

/* For each element of x's matrices, its column less its row. */
static struct value *diagonals(struct builder *b, struct value *x)
{
    require_rank(b, x, "the input", 2, MAX_RANK);
    return subtract(b, positions(b, x, -1), positions(b, x, -2));
}

static struct value *lower_trilu(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *k = node_optional(node, 1), *at = diagonals(b, x);
    k = k ? ir_reshape(b, k, SCALAR_SHAPE) : like(b, at, 0);
    struct value *kept =
        attr_int(b, node, "upper", 1) ? map2(b, MAP_LE, k, at) : map2(b, MAP_LE, at, k);
    return ir_where(b, kept, x, like(b, x, 0));
}

static struct value *lower_eye_like(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    require_rank(b, x, "the input", 2, 2);
    struct value *k = ir_int(b, GPUD_INT64, attr_int(b, node, "k", 0));
    return ir_cast(b, map2(b, MAP_EQ, diagonals(b, x), k), attr_dtype(b, node, "dtype", x->dtype));
}

const struct op_def index_ops[] = {
    {"EyeLike", .inputs = {1, 1}, .attributes = "dtype k", .lower = lower_eye_like},
    {"Gather", .inputs = {2, 2}, .attributes = "axis", .lower = lower_gather},
    {"GatherElements", .inputs = {2, 2}, .attributes = "axis", .lower = lower_gather_elements},
    {"GatherND", .inputs = {2, 2}, .attributes = "batch_dims", .lower = lower_gather_nd},
    {"OneHot", .inputs = {3, 3}, .attributes = "axis", .lower = lower_one_hot},
    {"ReverseSequence", .inputs = {2, 2}, .attributes = "batch_axis time_axis",
     .lower = lower_reverse_sequence},
    {"Scatter", .inputs = {3, 3}, .attributes = "axis", .lower = lower_scatter_elements},
    {"ScatterElements", .inputs = {3, 3}, .attributes = "axis reduction",
     .lower = lower_scatter_elements},
    {"ScatterND", .inputs = {3, 3}, .attributes = "reduction", .lower = lower_scatter_nd},
    {"TensorScatter", .inputs = {2, 3}, .attributes = "axis mode", .lower = lower_tensor_scatter},
    {"Trilu", .inputs = {1, 2}, .attributes = "upper", .lower = lower_trilu},
    {0},
};
