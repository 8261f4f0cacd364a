/* Operators that combine, rank or accumulate the elements along axes. */
#include <inttypes.h>
#include <math.h>

#include "onnx/computed.h"
#include "onnx/formula.h"
#include "onnx/operators.h"

enum reduction {
    PLAIN,
    MEAN,
    L1,
    L2,
    SUM_SQUARE,
    LOG_SUM,
    LOG_SUM_EXP
};

static struct value *log_sum_exp(struct builder *b, struct value *x, unsigned axes)
{
    struct value *top = ir_reduce(b, MAP_MAX, x, axes);
    struct value *is_finite = map2(b, MAP_LT, map1(b, MAP_ABS, top), like(b, x, INFINITY));
    struct value *shift = ir_where(b, is_finite, top, like(b, x, 0));
    struct value *sum = ir_reduce(b, MAP_ADD, map1(b, MAP_EXP, subtract(b, x, shift)), axes);
    return add(b, map1(b, MAP_LOG, sum), shift);
}

static struct value *reduced(struct builder *b, const struct op_def *op, struct value *x,
                             unsigned axes)
{
    switch ((enum reduction)op->variant) {
    case MEAN:
        return mean(b, x, axes);
    case L1:
        return ir_reduce(b, MAP_ADD, map1(b, MAP_ABS, x), axes);
    case L2:
        x = as_float(b, x);
        return map1(b, MAP_SQRT, ir_reduce(b, MAP_ADD, multiply(b, x, x), axes));
    case SUM_SQUARE:
        return ir_reduce(b, MAP_ADD, multiply(b, x, x), axes);
    case LOG_SUM:
        return map1(b, MAP_LOG, ir_reduce(b, MAP_ADD, as_float(b, x), axes));
    case LOG_SUM_EXP:
        return log_sum_exp(b, as_float(b, x), axes);
    default:
        return ir_reduce(b, op->map, x, axes);
    }
}

static struct value *lower_reduce(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    int64_t list[MAX_RANK];
    int count = node_ints(b, node, "axes", 1, list, MAX_RANK);
    unsigned axes = normal_axes(b, list, count, x->shape.rank);
    if (count == 0 && !attr_int(b, node, "noop_with_empty_axes", 0))
        axes = axis_range(0, x->shape.rank);
    struct value *y = ir_cast(b, reduced(b, node->op, x, axes), x->dtype);
    return attr_int(b, node, "keepdims", 1) ? y : squeeze(b, y, axes);
}

static struct value *lower_arg_extreme(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    int axis = attr_axis(b, node, "axis", 0, x->shape.rank);
    bool last = attr_int(b, node, "select_last_index", 0);
    struct value *y = arg_extreme(b, node->op->map, x, axis, last);
    return attr_int(b, node, "keepdims", 1) ? y : squeeze(b, y, 1U << axis);
}

static bool has_computed_k(struct builder *b, const struct node *node)
{
    return node_optional(node, 1) && (is_computed(b, node->inputs[1]) || node->deferred_axes);
}

static int64_t top_count(struct builder *b, const struct node *node, int64_t size)
{
    struct value *k = node_optional(node, 1);
    if (!has_computed_k(b, node))
        return attr_find(node, "k") ? attr_int(b, node, "k", 0) : node_int(b, node, 1);
    k = ir_cast(b, ir_reshape(b, k, SCALAR_SHAPE), GPUD_INT64);
    struct value *fits =
        map2(b, MAP_EQ, k, clamp(b, k, like(b, k, 0), ir_int(b, GPUD_INT64, size)));
    k = checked(b, node, k, fits, CHECK_VALID, "k is negative, or exceeds the size of the axis");
    return computed_size(b, node, k, size);
}

static struct value *lower_top_k(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    int axis = attr_axis(b, node, "axis", -1, x->shape.rank), last = x->shape.rank - 1;
    int64_t k = top_count(b, node, x->shape.dims[axis]);
    const bool is_checked = has_computed_k(b, node);
    if (k < 0 || (k > x->shape.dims[axis] && !is_checked))
        return builder_fail(b, GPUD_INVALID, "k is %" PRId64 "; axis %d has %" PRId64 " elements",
                            k, axis, x->shape.dims[axis]);

    bool largest = attr_int(b, node, "largest", 1);
    struct value *best;
    if (k == 1 && largest) {
        best = arg_extreme(b, MAP_MAX, x, axis, false);
    } else {
        struct value *order = ir_argsort(b, ir_move_axis(b, x, axis, last), largest);
        order = is_checked ? ir_pad(b, order, last, 0, k, NULL) : order;
        best = ir_move_axis(b, slice_front(b, order, last, k), last, axis);
    }
    node_set_output(node, 1, best);
    return ir_gather(b, x, best, axis);
}

/* Moves the elements of the last axis up by `distance`, with the identity of `op` behind them. */
static struct value *delayed(struct builder *b, enum map_op op, struct value *x, int64_t distance)
{
    int last = x->shape.rank - 1;
    uint64_t identity = map_identity(op, x->dtype);
    int64_t size = last >= 0 ? x->shape.dims[last] : 0;
    return ir_slice(b, ir_pad(b, x, last, distance, 0, &identity), last, 0, size, 1);
}

static struct value *lower_cumulative(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    int axis = normal_axis(b, node_int(b, node, 1), x->shape.rank), last = x->shape.rank - 1;
    int64_t size = x->shape.dims[axis];
    bool reverse = attr_int(b, node, "reverse", 0);
    if (!builder_require_fixed(b, size) || size == 0)
        return x;

    struct value *y = ir_move_axis(b, widened(b, x), axis, last);
    y = reverse ? ir_slice(b, y, last, size - 1, size, -1) : y;
    y = attr_int(b, node, "exclusive", 0) ? delayed(b, node->op->map, y, 1) : y;
    if (node->op->map == MAP_ADD) {
        y = ir_cumsum(b, y);
    } else {
        for (int64_t span = 1; span < size; span *= 2)
            y = multiply(b, y, delayed(b, MAP_MUL, y, span));
    }
    y = reverse ? ir_slice(b, y, last, size - 1, size, -1) : y;
    return ir_cast(b, ir_move_axis(b, y, last, axis), x->dtype);
}

#define ARG \
    .inputs = {1, 1}, .attributes = "axis keepdims select_last_index", .lower = lower_arg_extreme
#define CUMULATIVE .inputs = {2, 2}, .attributes = "exclusive reverse", .lower = lower_cumulative
#define REDUCE \
    .inputs = {1, 2}, .attributes = "axes keepdims noop_with_empty_axes", .lower = lower_reduce

const struct op_def reduce_ops[] = {
    {"ArgMax", ARG, .map = MAP_MAX},
    {"ArgMin", ARG, .map = MAP_MIN},
    {"CumProd", CUMULATIVE, .map = MAP_MUL},
    {"CumSum", CUMULATIVE, .map = MAP_ADD},
    {"ReduceL1", REDUCE, .variant = L1},
    {"ReduceL2", REDUCE, .variant = L2},
    {"ReduceLogSum", REDUCE, .variant = LOG_SUM},
    {"ReduceLogSumExp", REDUCE, .variant = LOG_SUM_EXP},
    {"ReduceMax", REDUCE, .map = MAP_MAX},
    {"ReduceMean", REDUCE, .variant = MEAN},
    {"ReduceMin", REDUCE, .map = MAP_MIN},
    {"ReduceProd", REDUCE, .map = MAP_MUL},
    {"ReduceSum", REDUCE, .map = MAP_ADD},
    {"ReduceSumSquare", REDUCE, .variant = SUM_SQUARE},
    {"TopK", .inputs = {1, 2}, .outputs = 2, .attributes = "axis k largest sorted",
     .lower = lower_top_k},
    {0},
};
