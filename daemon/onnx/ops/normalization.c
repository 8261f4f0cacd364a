/* normalization.c: operators that scale a tensor by its own, or by trained, statistics. */
#include <inttypes.h>

#include "onnx/formula.h"
#include "onnx/operators.h"

static double epsilon(struct builder *b, const struct node *node)
{
    return attr_float(b, node, "epsilon", 1e-5);
}

static struct value *mean_square(struct builder *b, struct value *x, unsigned axes)
{
    return mean(b, multiply(b, x, x), axes);
}

static struct value *inverse_deviation(struct builder *b, struct value *variance, double floor)
{
    return divide(b, like(b, variance, 1),
                  map1(b, MAP_SQRT, add(b, variance, like(b, variance, floor))));
}

/* An input in the type of `x`, which it may not make larger, from `axis` on. */
static struct value *parameter(struct builder *b, const struct node *node, size_t index,
                               const struct value *x, int axis)
{
    struct value *given = ir_cast(b, node_input(b, node, index), x->dtype);
    given = along_axis(b, given, axis, x->shape.rank);
    ir_expand(b, given, x->shape);
    return given;
}

static struct value *last_axes_parameter(struct builder *b, const struct node *node, size_t index,
                                         const struct value *x)
{
    return parameter(b, node, index, x, x->shape.rank - node_input(b, node, index)->shape.rank);
}

/* x with mean 0 and variance 1 over the axes. */
static struct value *standardized(struct builder *b, struct value *x, unsigned axes, double floor)
{
    x = subtract(b, x, mean(b, x, axes));
    return multiply(b, x, inverse_deviation(b, mean_square(b, x, axes), floor));
}

/* Inputs 1 and 2 are a scale and a bias along axis 1. */
static struct value *scale_channels(struct builder *b, const struct node *node, struct value *x)
{
    return add(b, multiply(b, x, parameter(b, node, 1, x, 1)), parameter(b, node, 2, x, 1));
}

static void set_running_output(struct builder *b, const struct node *node, size_t output,
                               struct value *current)
{
    struct value *old = node_input(b, node, output + 2);
    const double momentum = attr_float(b, node, "momentum", 0.9);
    struct value *sum = add(b, scaled(b, ir_cast(b, old, current->dtype), momentum),
                            scaled(b, ir_reshape(b, current, old->shape), 1 - momentum));
    node_set_output(node, output, ir_cast(b, sum, old->dtype));
}

static struct value *lower_batch_normalization(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *wide = widened(b, x);
    const int axis = x->shape.rank > 1;
    struct value *centre = parameter(b, node, 3, wide, axis);
    struct value *variance = parameter(b, node, 4, wide, axis);
    if (attr_int(b, node, "training_mode", 0)) {
        const unsigned axes = axis_range(0, x->shape.rank) & ~2U;
        centre = mean(b, wide, axes);
        variance = mean_square(b, subtract(b, wide, centre), axes);
        set_running_output(b, node, 1, centre);
        set_running_output(b, node, 2, variance);
    } else if (node->output_count > 1) {
        return builder_fail(b, GPUD_UNSUPPORTED, "statistics as outputs need training_mode");
    }

    /* One product and one sum, which a convolution before it can absorb. */
    struct value *scale = multiply(b, parameter(b, node, 1, wide, axis),
                                   inverse_deviation(b, variance, epsilon(b, node)));
    struct value *shift =
        subtract(b, parameter(b, node, 2, wide, axis), multiply(b, centre, scale));
    return add(b, multiply(b, x, ir_cast(b, scale, x->dtype)), ir_cast(b, shift, x->dtype));
}

static struct value *lower_instance_normalization(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    struct value *y =
        standardized(b, widened(b, x), axis_range(2, x->shape.rank), epsilon(b, node));
    return ir_cast(b, scale_channels(b, node, y), x->dtype);
}

static struct value *lower_group_normalization(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    const int64_t groups = attr_int(b, node, "num_groups", 0);
    if (!require_rank(b, x, "the input", 2, MAX_RANK))
        return x;
    if (groups < 1 || x->shape.dims[1] % groups != 0)
        return builder_fail(b, GPUD_INVALID, "%" PRId64 " channels do not make %" PRId64 " groups",
                            x->shape.dims[1], groups);
    struct value *y = split_axis(b, widened(b, x), 1, groups, x->shape.dims[1] / groups);
    y = standardized(b, y, axis_range(2, y->shape.rank), epsilon(b, node));

    /* Before opset 21, the scale and the bias were each group's. */
    if (value_count(node_input(b, node, 1)) != x->shape.dims[1])
        y = ir_reshape(b, scale_channels(b, node, y), x->shape);
    else
        y = scale_channels(b, node, ir_reshape(b, y, x->shape));
    return ir_cast(b, y, x->dtype);
}

static unsigned trailing_axes(struct builder *b, const struct node *node, const struct value *x)
{
    return axis_range(attr_axis(b, node, "axis", -1, x->shape.rank), x->shape.rank);
}

static struct value *lower_layer_normalization(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *y = widened(b, x);
    const unsigned axes = trailing_axes(b, node, x);
    struct value *centre = mean(b, y, axes);
    y = subtract(b, y, centre);
    struct value *factor = inverse_deviation(b, mean_square(b, y, axes), epsilon(b, node));
    const gpud_dtype stash = attr_dtype(b, node, "stash_type", GPUD_FLOAT32);
    node_set_output(node, 1, ir_cast(b, centre, stash));
    node_set_output(node, 2, ir_cast(b, factor, stash));

    y = multiply(b, multiply(b, y, factor), last_axes_parameter(b, node, 1, y));
    if (node_optional(node, 2))
        y = add(b, y, last_axes_parameter(b, node, 2, y));
    return ir_cast(b, y, x->dtype);
}

static struct value *lower_rms_normalization(struct builder *b, const struct node *node)
{
    struct value *x = widened(b, node_input(b, node, 0));
    struct value *square = mean_square(b, x, trailing_axes(b, node, x));
    struct value *y = multiply(b, x, inverse_deviation(b, square, epsilon(b, node)));
    return ir_cast(b, multiply(b, y, last_axes_parameter(b, node, 1, y)),
                   node_input(b, node, 1)->dtype);
}

static struct value *lower_lrn(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *wide = widened(b, x);
    const int64_t size = attr_int(b, node, "size", 0);
    if (size < 1)
        return builder_fail(b, GPUD_INVALID, "attribute 'size' is %" PRId64 "; expected 1 or more",
                            size);
    struct value *squares = ir_pad(b, multiply(b, wide, wide), 1, (size - 1) / 2, size / 2, NULL);
    const unsigned last = 1U << x->shape.rank;
    struct value *base = squeeze(b, mean(b, ir_window(b, squares, 1, size, 1, 1), last), last);
    base = add(b, scaled(b, base, attr_float(b, node, "alpha", 1e-4)),
               like(b, base, attr_float(b, node, "bias", 1)));
    struct value *factor =
        map2(b, MAP_POW, base, like(b, base, -attr_float(b, node, "beta", 0.75)));
    return ir_cast(b, multiply(b, wide, factor), x->dtype);
}

static struct value *lower_lp_normalization(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    const int64_t p = attr_int(b, node, "p", 2);
    if (p != 1 && p != 2)
        return builder_fail(b, GPUD_INVALID, "attribute 'p' is %" PRId64 "; expected 1 or 2", p);
    const int axis = attr_axis(b, node, "axis", -1, x->shape.rank);
    return ir_cast(b, unit_norm(b, widened(b, x), 1U << axis, p == 2), x->dtype);
}

static struct value *lower_mean_variance_normalization(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *y = widened(b, x);
    int64_t list[MAX_RANK] = {0, 2, 3};
    const int count = attr_find(node, "axes") ? node_ints(b, node, "axes", 1, list, MAX_RANK) : 3;
    const unsigned axes = normal_axes(b, list, count, x->shape.rank);
    y = subtract(b, y, mean(b, y, axes));
    struct value *deviation = map1(b, MAP_SQRT, mean_square(b, y, axes));
    return ir_cast(b, divide(b, y, add(b, deviation, like(b, y, 1e-9))), x->dtype);
}

const struct op_def normalization_ops[] = {
    {"BatchNormalization", .inputs = {5, 5}, .outputs = 3,
     .attributes = "consumed_inputs epsilon is_test momentum spatial training_mode",
     .lower = lower_batch_normalization, .limits = "Training only from opset 14"},
    {"GroupNormalization", .inputs = {3, 3}, .attributes = "epsilon num_groups stash_type",
     .lower = lower_group_normalization},
    {"InstanceNormalization", .inputs = {3, 3}, .attributes = "consumed_inputs epsilon",
     .lower = lower_instance_normalization},
    {"LayerNormalization", .inputs = {2, 3}, .outputs = 3, .attributes = "axis epsilon stash_type",
     .lower = lower_layer_normalization},
    {"LpNormalization", .inputs = {1, 1}, .attributes = "axis p", .lower = lower_lp_normalization},
    {"LRN", .inputs = {1, 1}, .attributes = "alpha beta bias size", .lower = lower_lrn},
    {"MeanVarianceNormalization", .inputs = {1, 1}, .attributes = "axes",
     .lower = lower_mean_variance_normalization},
    {"RMSNormalization", .inputs = {2, 2}, .attributes = "axis epsilon stash_type",
     .lower = lower_rms_normalization},
    {"SimplifiedLayerNormalization", .inputs = {2, 2}, .attributes = "axis epsilon stash_type",
     .lower = lower_rms_normalization},
    {0},
};
