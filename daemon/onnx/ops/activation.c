/* Activation functions. */
#include <math.h>

#include "onnx/formula.h"
#include "onnx/operators.h"

#define FIRST_PRELU_NUMPY_OPSET 7
#define FIRST_SINGLE_AXIS_OPSET 13

static struct value *where_negative(struct builder *b, struct value *x, struct value *y)
{
    return ir_where(b, map2(b, MAP_LT, x, like(b, x, 0)), y, x);
}

static struct value *lower_leaky_relu(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *wide = widened(b, x);
    struct value *leak = scaled(b, wide, attr_float(b, node, "alpha", 0.01F));
    return ir_cast(b, where_negative(b, wide, leak), x->dtype);
}

static struct value *lower_prelu(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *slope = node_input(b, node, 1);
    if (node->opset < FIRST_PRELU_NUMPY_OPSET && slope->shape.rank == 1 && x->shape.rank > 1)
        slope = along_axis(b, slope, 1, x->shape.rank);
    return where_negative(b, x, multiply(b, x, ir_expand(b, slope, x->shape)));
}

/* gain * (x < 0 ? alpha * (e^(x / width) - 1) : x) */
static struct value *exponential_unit(struct builder *b, struct value *x, double gain, double alpha,
                                      double width)
{
    struct value *wide = widened(b, x);
    struct value *tail = scaled(b, map1(b, MAP_EXPM1, scaled(b, wide, 1 / width)), alpha);
    return ir_cast(b, scaled(b, where_negative(b, wide, tail), gain), x->dtype);
}

static struct value *lower_elu(struct builder *b, const struct node *node)
{
    return exponential_unit(b, node_input(b, node, 0), 1, attr_float(b, node, "alpha", 1), 1);
}

static struct value *lower_selu(struct builder *b, const struct node *node)
{
    return exponential_unit(b, node_input(b, node, 0), attr_float(b, node, "gamma", 1.05070102F),
                            attr_float(b, node, "alpha", 1.67326319F), 1);
}

static struct value *lower_celu(struct builder *b, const struct node *node)
{
    double alpha = attr_float(b, node, "alpha", 1);
    if (alpha == 0)
        return builder_fail(b, GPUD_INVALID, "attribute 'alpha' is 0");
    return exponential_unit(b, node_input(b, node, 0), 1, alpha, alpha);
}

static struct value *lower_gelu(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *wide = widened(b, x), *step;
    if (attr_choice(b, node, "approximate", "none tanh") == 0) {
        step = map1(b, MAP_ERF, scaled(b, wide, M_SQRT1_2));
    } else {
        struct value *cube = multiply(b, multiply(b, wide, wide), wide);
        step = map1(b, MAP_TANH, scaled(b, add(b, wide, scaled(b, cube, 0.044715)), sqrt(M_2_PI)));
    }
    return ir_cast(b, multiply(b, scaled(b, wide, 0.5), add(b, step, like(b, wide, 1))), x->dtype);
}

static struct value *hard_sigmoid(struct builder *b, struct value *x, double alpha, double beta)
{
    return clamp(b, add(b, scaled(b, x, alpha), like(b, x, beta)), like(b, x, 0), like(b, x, 1));
}

static struct value *lower_hard_sigmoid(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    double alpha = attr_float(b, node, "alpha", 0.2F), beta = attr_float(b, node, "beta", 0.5);
    return ir_cast(b, hard_sigmoid(b, widened(b, x), alpha, beta), x->dtype);
}

static struct value *lower_hard_swish(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *wide = widened(b, x);
    return ir_cast(b, multiply(b, wide, hard_sigmoid(b, wide, 1.0 / 6, 0.5)), x->dtype);
}

/* log(1 + e^x), written so that a large x does not overflow. */
static struct value *lower_softplus(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    struct value *tail = map1(b, MAP_EXP, map1(b, MAP_NEG, map1(b, MAP_ABS, x)));
    return add(b, map1(b, MAP_RELU, x), map1(b, MAP_LOG1P, tail));
}

static struct value *lower_mish(struct builder *b, const struct node *node)
{
    return multiply(b, node_input(b, node, 0), map1(b, MAP_TANH, lower_softplus(b, node)));
}

static struct value *lower_softsign(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    return divide(b, x, add(b, like(b, x, 1), map1(b, MAP_ABS, x)));
}

static struct value *lower_swish(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *wide = widened(b, x);
    struct value *gate = map1(b, MAP_SIGMOID, scaled(b, wide, attr_float(b, node, "alpha", 1)));
    return ir_cast(b, multiply(b, wide, gate), x->dtype);
}

static struct value *lower_swiglu(struct builder *b, const struct node *node)
{
    return multiply(b, lower_swish(b, node), node_input(b, node, 1));
}

static struct value *lower_thresholded_relu(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *wide = widened(b, x);
    struct value *above = map2(b, MAP_LT, like(b, wide, attr_float(b, node, "alpha", 1)), wide);
    return ir_where(b, above, x, like(b, x, 0));
}

static struct value *lower_shrink(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *real = as_float(b, x);
    struct value *bias = like(b, real, attr_float(b, node, "bias", 0));
    double limit = attr_float(b, node, "lambd", 0.5);
    struct value *y = ir_where(b, map2(b, MAP_LT, like(b, real, limit), real),
                               subtract(b, real, bias), like(b, real, 0));
    y = ir_where(b, map2(b, MAP_LT, real, like(b, real, -limit)), add(b, real, bias), y);
    return ir_cast(b, y, x->dtype);
}

/* Older opsets treat the axis and all after it as one. */
static void softmax_axes(struct builder *b, const struct node *node, int *from, int *to)
{
    int rank = node_input(b, node, 0)->shape.rank;
    bool single = node->opset >= FIRST_SINGLE_AXIS_OPSET;
    *from = attr_axis(b, node, "axis", single ? -1 : 1, rank);
    *to = single && rank > 0 ? *from + 1 : rank;
}

static struct value *lower_softmax(struct builder *b, const struct node *node)
{
    int from, to;
    softmax_axes(b, node, &from, &to);
    return softmax(b, node_input(b, node, 0), axis_range(from, to));
}

static struct value *lower_log_softmax(struct builder *b, const struct node *node)
{
    int from, to;
    softmax_axes(b, node, &from, &to);
    return log_softmax(b, node_input(b, node, 0), axis_range(from, to));
}

static struct value *lower_hardmax(struct builder *b, const struct node *node)
{
    int from, to;
    softmax_axes(b, node, &from, &to);
    struct value *x = node_input(b, node, 0), *lines = merge_axes(b, x, from, to);
    if (value_count(x) == 0)
        return x;
    struct value *hit =
        map2(b, MAP_EQ, positions(b, lines, from), arg_extreme(b, MAP_MAX, lines, from, false));
    return ir_reshape(b, ir_cast(b, hit, x->dtype), x->shape);
}

const struct op_def activation_ops[] = {
    {"Celu", .inputs = {1, 1}, .attributes = "alpha", .lower = lower_celu},
    {"Elu", .inputs = {1, 1}, .attributes = "alpha", .lower = lower_elu},
    {"Gelu", .inputs = {1, 1}, .attributes = "approximate", .lower = lower_gelu},
    {"HardSigmoid", .inputs = {1, 1}, .attributes = "alpha beta", .lower = lower_hard_sigmoid},
    {"HardSwish", .inputs = {1, 1}, .lower = lower_hard_swish},
    {"Hardmax", .inputs = {1, 1}, .attributes = "axis", .lower = lower_hardmax},
    {"LeakyRelu", .inputs = {1, 1}, .attributes = "alpha", .lower = lower_leaky_relu},
    {"LogSoftmax", .inputs = {1, 1}, .attributes = "axis", .lower = lower_log_softmax},
    {"Mish", .inputs = {1, 1}, .lower = lower_mish},
    {"PRelu", .inputs = {2, 2}, .lower = lower_prelu},
    {"Relu", .inputs = {1, 1}, .map = MAP_RELU},
    {"Selu", .inputs = {1, 1}, .attributes = "alpha gamma", .lower = lower_selu},
    {"Shrink", .inputs = {1, 1}, .attributes = "bias lambd", .lower = lower_shrink},
    {"Sigmoid", .inputs = {1, 1}, .map = MAP_SIGMOID},
    {"Softmax", .inputs = {1, 1}, .attributes = "axis", .lower = lower_softmax},
    {"Softplus", .inputs = {1, 1}, .lower = lower_softplus},
    {"Softsign", .inputs = {1, 1}, .lower = lower_softsign},
    {"SwiGLU", .inputs = {2, 2}, .attributes = "alpha", .lower = lower_swiglu},
    {"Swish", .inputs = {1, 1}, .attributes = "alpha", .lower = lower_swish},
    {"Tanh", .inputs = {1, 1}, .map = MAP_TANH},
    {"ThresholdedRelu", .inputs = {1, 1}, .attributes = "alpha", .lower = lower_thresholded_relu},
    {0},
};
