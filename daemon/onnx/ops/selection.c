/* Operators whose results have as many elements as the data decides. */
#include "onnx/computed.h"
#include "onnx/formula.h"
#include "onnx/operators.h"

static struct value *flattened(struct builder *b, struct value *x)
{
    return merge_axes(b, x, 0, x->shape.rank);
}

static struct value *selected_positions(struct builder *b, struct value *mask)
{
    struct value *count, *all = true_positions(b, flattened(b, mask), &count);
    return keep_first(b, all, 0, count);
}

/* The coordinates of positions in a tensor of this shape, as [axes, positions]. */
static struct value *coordinates(struct builder *b, struct value *at, struct shape shape)
{
    struct value *parts[MAX_RANK];
    for (int axis = shape.rank; axis-- > 0;) {
        struct value *size = ir_int(b, GPUD_INT64, shape.dims[axis]);
        parts[axis] = unsqueeze(b, axis > 0 ? map2(b, MAP_REM, at, size) : at, 0);
        at = divide(b, at, size);
    }
    return ir_concat(b, parts, (size_t)shape.rank, 0);
}

static struct value *lower_nonzero(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    return coordinates(b, selected_positions(b, ir_cast(b, x, GPUD_BOOL)),
                       x->shape.rank ? x->shape : SHAPE(1));
}

static struct value *lower_compress(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *mask = node_input(b, node, 1);
    x = attr_find(node, "axis") ? x : flattened(b, x);
    const int axis = attr_axis(b, node, "axis", 0, x->shape.rank);
    require_rank(b, mask, "the condition", 1, 1);
    mask = ir_slice(b, mask, 0, 0, min_i64(mask->shape.dims[0], x->shape.dims[axis]), 1);
    return take(b, x, selected_positions(b, ir_cast(b, mask, GPUD_BOOL)), axis);
}

/* ---- Unique ---- */

/* The order of a matrix's rows, from a stable sort by each column, the last one first. */
static struct value *sort_rows(struct builder *b, struct value *rows)
{
    if (rows->shape.dims[1] == 1)
        return ir_argsort(b, flattened(b, rows), false);
    struct value *turn = ir_loop_begin(b, rows->shape.dims[1]);
    struct value *order = ir_carried(b, turn, ir_iota(b, rows->shape.dims[0]));
    struct value *keys = take(b, flattened(b, ir_at_turn(b, turn, rows, 1, true)), order, 0);
    struct value *next = take(b, order, ir_argsort(b, keys, false), 0);
    return ir_loop_final(b, ir_loop_end(b, turn, &(struct loop_body){1, 0, &order, &next}), 0);
}

/* For each true element, how many come before it; for a false one, the same as the last true. */
static struct value *ranks(struct builder *b, struct value *flags)
{
    struct value *sums = ir_cumsum(b, ir_cast(b, flags, GPUD_INT64));
    return subtract(b, sums, like(b, sums, 1));
}

static struct value *lower_unique(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    x = attr_find(node, "axis") ? x : flattened(b, x);
    const int axis = attr_axis(b, node, "axis", 0, x->shape.rank);
    struct value *rows = merge_axes(b, ir_move_axis(b, x, axis, 0), 1, x->shape.rank);
    struct value *order = sort_rows(b, rows), *at = positions(b, order, 0), *count;
    struct value *zero = like(b, at, 0), *zeros = ir_expand(b, zero, at->shape);

    struct value *before = take(b, order, map1(b, MAP_RELU, subtract(b, at, like(b, at, 1))), 0);
    struct value *repeats = map2(b, MAP_EQ, take(b, rows, order, 0), take(b, rows, before, 0));
    repeats = flattened(b, ir_reduce(b, MAP_MIN, repeats, 1U << 1));
    struct value *starts = map2(b, MAP_OR, map2(b, MAP_EQ, at, zero), map1(b, MAP_NOT, repeats));
    struct value *firsts = take(b, order, true_positions(b, starts, &count), 0);
    struct value *groups = ir_scatter(b, MAP_NONE, zeros, order, ranks(b, starts), 0);
    if (!attr_int(b, node, "sorted", 1)) {
        struct value *leaders = take(b, firsts, groups, 0), *leads = map2(b, MAP_EQ, leaders, at);
        groups = take(b, ranks(b, leads), leaders, 0);
        firsts = true_positions(b, leads, &count);
    }
    struct value *sizes =
        ir_scatter(b, MAP_ADD, zeros, groups, filled(b, GPUD_INT64, at->shape, 1), 0);
    firsts = keep_first(b, firsts, 0, count);
    node_set_output(node, 1, firsts);
    node_set_output(node, 2, groups);
    node_set_output(node, 3, keep_first(b, sizes, 0, count));
    return take(b, x, firsts, axis);
}

/* ---- NonMaxSuppression ---- */

enum {
    NMS_BOXES,
    NMS_SCORES,
    NMS_LIMIT,
    NMS_OVERLAP,
    NMS_LEAST_SCORE
};

/* The boxes' extents along each axis of the image, as [batch, classes, boxes]. */
struct boxes {
    struct value *low[2], *high[2];
};

static struct value *box_number(struct builder *b, struct value *boxes, struct value *order,
                                int index)
{
    struct value *numbers =
        unsqueeze(b, squeeze(b, ir_slice(b, boxes, 2, index, 1, 1), 1U << 2), 1);
    return ir_gather(b, numbers, order, 2);
}

static struct boxes sorted_boxes(struct builder *b, const struct node *node, struct value *order)
{
    struct value *boxes = widened(b, node->inputs[NMS_BOXES]);
    struct boxes sorted;
    for (int a = 0; a < 2; a++) {
        struct value *first = box_number(b, boxes, order, a),
                     *second = box_number(b, boxes, order, 2 + a);
        const bool centered = attr_int(b, node, "center_point_box", 0) != 0;
        struct value *half = scaled(b, second, 0.5);
        sorted.low[a] = centered ? subtract(b, first, half) : map2(b, MAP_MIN, first, second);
        sorted.high[a] = centered ? add(b, first, half) : map2(b, MAP_MAX, first, second);
    }
    return sorted;
}

static struct value *area(struct builder *b, const struct boxes *x)
{
    return multiply(b, map1(b, MAP_RELU, subtract(b, x->high[0], x->low[0])),
                    map1(b, MAP_RELU, subtract(b, x->high[1], x->low[1])));
}

/* The intersection over the union of each box with the one at `at`. NaN where both are empty. */
static struct value *overlaps(struct builder *b, const struct boxes *all, struct value *at)
{
    struct boxes chosen, common;
    for (int a = 0; a < 2; a++) {
        /* The added element is there to be read when there are no boxes. */
        chosen.low[a] = ir_gather(b, ir_pad(b, all->low[a], 2, 0, 1, NULL), at, 2);
        chosen.high[a] = ir_gather(b, ir_pad(b, all->high[a], 2, 0, 1, NULL), at, 2);
        common.low[a] = map2(b, MAP_MAX, all->low[a], chosen.low[a]);
        common.high[a] = map2(b, MAP_MIN, all->high[a], chosen.high[a]);
    }
    struct value *shared = area(b, &common);
    return divide(b, shared, subtract(b, add(b, area(b, all), area(b, &chosen)), shared));
}

static struct value *option(struct builder *b, const struct node *node, size_t index,
                            gpud_dtype dtype)
{
    struct value *given = node_optional(node, index);
    return given && value_count(given) ? ir_cast(b, ir_reshape(b, given, SCALAR_SHAPE), dtype)
                                       : NULL;
}

/* Each turn keeps the best box that is left in each class, and drops those that overlap it. */
static struct value *suppress(struct builder *b, const struct node *node, const struct boxes *boxes,
                              struct value *candidates, struct value *limit)
{
    enum {
        LEFT,
        KEPT,
        TURNS,
        ACTIVE,
        CARRIED
    };
    struct value *most = option(b, node, NMS_OVERLAP, boxes->low[0]->dtype);
    struct value *zero = like(b, limit, 0), *turn = ir_loop_begin(b, INT32_MAX);
    struct value *now[] = {
        [LEFT] = ir_carried(b, turn, candidates),
        [KEPT] = ir_carried(b, turn, filled(b, GPUD_BOOL, candidates->shape, 0)),
        [TURNS] = ir_carried(b, turn, zero),
        [ACTIVE] = ir_carried(b, turn, map2(b, MAP_LT, zero, limit)),
    };
    struct value *at = ir_cast(b, positions(b, candidates, 2), GPUD_INT32);
    struct value *none = ir_int(b, GPUD_INT32, INT32_MAX);
    struct value *best = ir_reduce(b, MAP_MIN, ir_where(b, now[LEFT], at, none), 1U << 2);
    struct value *found = map2(b, MAP_LT, best, none), *is_best = map2(b, MAP_EQ, at, best);
    struct value *shares = overlaps(b, boxes, ir_where(b, found, best, like(b, best, 0)));
    struct value *goes =
        map2(b, MAP_OR, is_best, map2(b, MAP_LT, most ? most : like(b, shares, 0), shares));

    struct value *next[CARRIED] = {
        [LEFT] = map2(b, MAP_AND, now[LEFT], map1(b, MAP_NOT, goes)),
        [KEPT] = map2(b, MAP_OR, now[KEPT], is_best),
        [TURNS] = add(b, now[TURNS], like(b, limit, 1)),
    };
    next[ACTIVE] =
        map2(b, MAP_AND, map2(b, MAP_LT, next[TURNS], limit),
             ir_reshape(b, ir_reduce(b, MAP_MAX, found, axis_range(0, 2)), SCALAR_SHAPE));
    struct loop_body body = {CARRIED, 0, now, next, .active = now[ACTIVE]};
    return ir_loop_final(b, ir_loop_end(b, turn, &body), KEPT);
}

static struct value *lower_nms(struct builder *b, const struct node *node)
{
    struct value *given = node->inputs[NMS_BOXES], *scores = widened(b, node->inputs[NMS_SCORES]);
    if (!require_rank(b, scores, "the scores", 3, 3))
        return scores;
    const int64_t *dims = scores->shape.dims;
    if (!shape_equal(&given->shape, &SHAPE(dims[0], dims[2], 4)))
        return builder_fail(b, GPUD_INVALID, "the boxes %s do not fit the scores %s",
                            shape_label(&given->shape).chars, shape_label(&scores->shape).chars);
    struct value *limit = option(b, node, NMS_LIMIT, GPUD_INT64);
    if (!limit || value_count(scores) == 0)
        return filled(b, GPUD_INT64, SHAPE(0, 3), 0);

    struct value *order = ir_argsort(b, scores, true);
    struct value *least = option(b, node, NMS_LEAST_SCORE, scores->dtype);
    struct value *candidates = least ? map2(b, MAP_LT, least, ir_gather(b, scores, order, 2))
                                     : filled(b, GPUD_BOOL, scores->shape, 1);
    const struct boxes boxes = sorted_boxes(b, node, order);
    struct value *count;
    struct value *at =
        true_positions(b, flattened(b, suppress(b, node, &boxes, candidates, limit)), &count);
    const int64_t most = limit->varies ? INT64_MAX : node_int(b, node, NMS_LIMIT);
    if (most < dims[2] && dims[0] * dims[1] > 1 && !node->deferred_axes)
        at = ir_slice(b, at, 0, 0, dims[0] * dims[1] * max_i64(most, 1), 1);
    at = keep_first(b, at, 0, count);

    struct value *lists = divide(b, at, ir_int(b, GPUD_INT64, dims[2]));
    struct value *parts[] = {coordinates(b, lists, SHAPE(dims[0], dims[1])),
                             unsqueeze(b, take(b, flattened(b, order), at, 0), 0)};
    return ir_move_axis(b, ir_concat(b, parts, 2, 0), 0, 1);
}

const struct op_def selection_ops[] = {
    {"Compress", .inputs = {2, 2}, .attributes = "axis", .lower = lower_compress},
    {"NonMaxSuppression", .inputs = {2, 5}, .attributes = "center_point_box", .lower = lower_nms},
    {"NonZero", .inputs = {1, 1}, .lower = lower_nonzero},
    {"Unique", .inputs = {1, 1}, .outputs = 4, .attributes = "axis sorted", .lower = lower_unique},
    {0},
};
