/* Arithmetic, comparisons, logic and casts. */
#include <math.h>

#include "onnx/formula.h"
#include "onnx/infinities.h"
#include "onnx/operators.h"
#include "onnx/row_blocks.h"

#define FIRST_NUMPY_OPSET 7

/* The second operand. Before opset 7, attributes say where its axes lie among the first's. */
static struct value *second(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *y = node_input(b, node, 1);
    if (node->opset >= FIRST_NUMPY_OPSET || !attr_int(b, node, "broadcast", 0) ||
        !attr_find(node, "axis") || value_count(y) == 1)
        return y;
    return along_axis(b, y, attr_axis(b, node, "axis", 0, x->shape.rank), x->shape.rank);
}

static struct value *lower_binary(struct builder *b, const struct node *node)
{
    return map2(b, node->op->map, node_input(b, node, 0), second(b, node));
}

static struct value *lower_div(struct builder *b, const struct node *node)
{
    struct value *divisor = second(b, node);
    return divide(b, row_blocks_dividend(b, node_input(b, node, 0), divisor), divisor);
}

static struct value *lower_swapped(struct builder *b, const struct node *node)
{
    return map2(b, node->op->map, second(b, node), node_input(b, node, 0));
}

static struct value *combine_inputs(struct builder *b, const struct node *node, enum map_op op)
{
    struct value *result = widened(b, node_input(b, node, 0));
    for (size_t i = 1; i < node->input_count; i++)
        result = map2(b, op, result, widened(b, node_input(b, node, i)));
    return result;
}

static struct value *lower_variadic(struct builder *b, const struct node *node)
{
    return ir_cast(b, combine_inputs(b, node, node->op->map), node_input(b, node, 0)->dtype);
}

static struct value *lower_mean(struct builder *b, const struct node *node)
{
    struct value *sum = combine_inputs(b, node, MAP_ADD);
    struct value *average = divide(b, sum, like(b, sum, (double)node->input_count));
    return ir_cast(b, average, node_input(b, node, 0)->dtype);
}

static struct value *lower_pow(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *y = second(b, node);
    bool literal = is_literal(y) && y->shape.rank <= x->shape.rank;
    double exponent = literal ? element_get_float(y->dtype, y->data, 0) : 0;
    struct value *base = widened(b, x);
    if (exponent == 2 || exponent == 3) {
        struct value *square = multiply(b, base, base);
        return ir_cast(b, exponent == 2 ? square : multiply(b, square, base), x->dtype);
    }
    if (!dtype_is_float(x->dtype) && dtype_is_float(y->dtype))
        base = ir_cast(b, x, GPUD_FLOAT64);
    return ir_cast(b, map2(b, MAP_POW, base, ir_cast(b, y, base->dtype)), x->dtype);
}

/* Without `fmod`, the result has the sign of the divisor, as in Python. */
static struct value *lower_mod(struct builder *b, const struct node *node)
{
    struct value *y = node_input(b, node, 1);
    struct value *rest = map2(b, MAP_REM, node_input(b, node, 0), y);
    if (attr_int(b, node, "fmod", 0) || dtype_kind(y->dtype) == KIND_UNSIGNED)
        return rest;
    struct value *zero = like(b, y, 0);
    struct value *opposed = ir_where(b, map2(b, MAP_LT, y, zero), map2(b, MAP_LT, zero, rest),
                                     map2(b, MAP_LT, rest, zero));
    return ir_where(b, opposed, add(b, rest, y), rest);
}

static struct value *lower_shift(struct builder *b, const struct node *node)
{
    attr_require(b, node, "direction");
    struct value *x = node_input(b, node, 0), *bits = node_input(b, node, 1);
    if (attr_choice(b, node, "direction", "LEFT RIGHT") == 0)
        return map2(b, MAP_SHL, x, bits);
    if (dtype_kind(x->dtype) != KIND_SIGNED)
        return map2(b, MAP_SHR, x, bits);

    /* Inverting a negative number before and after shifts ones in. */
    struct value *sign = map1(b, MAP_NEG, ir_cast(b, map2(b, MAP_LT, x, like(b, x, 0)), x->dtype));
    return map2(b, MAP_XOR, map2(b, MAP_SHR, map2(b, MAP_XOR, x, sign), bits), sign);
}

static struct value *lower_reciprocal(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    return divide(b, like(b, x, 1), x);
}

static struct value *lower_sign(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *zero = like(b, x, 0);
    struct value *rest = ir_where(b, map2(b, MAP_LT, x, zero), like(b, x, -1), x);
    return ir_where(b, map2(b, MAP_LT, zero, x), like(b, x, 1), rest);
}

static struct value *lower_is_nan(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    return map1(b, MAP_NOT, map2(b, MAP_EQ, x, x));
}

static struct value *lower_is_inf(struct builder *b, const struct node *node)
{
    /* Nothing equals a NaN. */
    struct value *x = node_input(b, node, 0);
    struct value *low = like(b, x, attr_int(b, node, "detect_negative", 1) ? -INFINITY : NAN);
    struct value *high = like(b, x, attr_int(b, node, "detect_positive", 1) ? INFINITY : NAN);
    return map2(b, MAP_OR, map2(b, MAP_EQ, x, low), map2(b, MAP_EQ, x, high));
}

static struct value *clip_bound(struct builder *b, const struct node *node, const char *name,
                                size_t index)
{
    if (attr_find(node, name))
        return like(b, node_input(b, node, 0), attr_float(b, node, name, 0));
    struct value *bound = node_optional(node, index);
    return bound ? ir_reshape(b, bound, SCALAR_SHAPE) : NULL;
}

static struct value *lower_clip(struct builder *b, const struct node *node)
{
    return clamp(b, node_input(b, node, 0), clip_bound(b, node, "min", 1),
                 clip_bound(b, node, "max", 2));
}

/* A select that never applies would hide an attention's softmax. */
static struct value *lower_where(struct builder *b, const struct node *node)
{
    struct value *condition = node_input(b, node, 0), *otherwise = node_input(b, node, 2);
    struct value *y = ir_where(b, condition, node_input(b, node, 1), otherwise);
    return tests_softmax_for_infinity(condition) ? ir_expand(b, otherwise, y->shape) : y;
}

static struct value *cast_to_narrow(struct builder *b, const struct node *node)
{
    static const enum map_op roundings[] = {MAP_CEIL, MAP_FLOOR, MAP_ROUND};
    return narrow_cast(b, node->inputs[0], node->narrow_output, attr_int(b, node, "saturate", 1),
                       roundings[attr_choice(b, node, "round_mode", "up down nearest")]);
}

static struct value *lower_cast(struct builder *b, const struct node *node)
{
    attr_require(b, node, "to");
    if (node->takes_strings)
        return node_input(b, node, 0);
    if (node->narrow_output)
        return cast_to_narrow(b, node);
    return ir_cast(b, node_input(b, node, 0), attr_dtype(b, node, "to", GPUD_FLOAT32));
}

static struct value *lower_cast_like(struct builder *b, const struct node *node)
{
    if (node->narrow_output)
        return cast_to_narrow(b, node);
    return ir_cast(b, node_input(b, node, 0), node_input(b, node, 1)->dtype);
}

#define UNARY(op) .inputs = {1, 1}, .map = MAP_##op
#define BINARY(op, how) \
    .inputs = {2, 2}, .attributes = "axis broadcast", .map = MAP_##op, .lower = how

const struct op_def elementwise_ops[] = {
    {"Abs", UNARY(ABS)},
    {"Acos", UNARY(ACOS)},
    {"Acosh", UNARY(ACOSH)},
    {"Add", BINARY(ADD, lower_binary)},
    {"And", BINARY(AND, lower_binary)},
    {"Asin", UNARY(ASIN)},
    {"Asinh", UNARY(ASINH)},
    {"Atan", UNARY(ATAN)},
    {"Atanh", UNARY(ATANH)},
    {"BitShift", .inputs = {2, 2}, .attributes = "direction", .lower = lower_shift},
    {"BitwiseAnd", BINARY(AND, lower_binary)},
    {"BitwiseNot", UNARY(NOT)},
    {"BitwiseOr", BINARY(OR, lower_binary)},
    {"BitwiseXor", BINARY(XOR, lower_binary)},
    {"Cast", .inputs = {1, 1}, .attributes = "to saturate round_mode", .lower = lower_cast},
    {"CastLike", .inputs = {2, 2}, .attributes = "saturate round_mode", .lower = lower_cast_like},
    {"Ceil", UNARY(CEIL)},
    {"Clip", .inputs = {1, 3}, .attributes = "min max", .lower = lower_clip},
    {"Cos", UNARY(COS)},
    {"Cosh", UNARY(COSH)},
    {"Div", BINARY(DIV, lower_div)},
    {"Equal", BINARY(EQ, lower_binary)},
    {"Erf", UNARY(ERF)},
    {"Exp", UNARY(EXP)},
    {"Floor", UNARY(FLOOR)},
    {"Greater", BINARY(LT, lower_swapped)},
    {"GreaterOrEqual", BINARY(LE, lower_swapped)},
    {"IsInf", .inputs = {1, 1}, .attributes = "detect_negative detect_positive",
     .lower = lower_is_inf},
    {"IsNaN", .inputs = {1, 1}, .lower = lower_is_nan},
    {"Less", BINARY(LT, lower_binary)},
    {"LessOrEqual", BINARY(LE, lower_binary)},
    {"Log", UNARY(LOG)},
    {"Max", .inputs = {1, VARIADIC}, .map = MAP_MAX, .lower = lower_variadic},
    {"Mean", .inputs = {1, VARIADIC}, .lower = lower_mean},
    {"Min", .inputs = {1, VARIADIC}, .map = MAP_MIN, .lower = lower_variadic},
    {"Mod", .inputs = {2, 2}, .attributes = "fmod", .lower = lower_mod},
    {"Mul", BINARY(MUL, lower_binary)},
    {"Neg", UNARY(NEG)},
    {"Not", UNARY(NOT)},
    {"Or", BINARY(OR, lower_binary)},
    {"Pow", BINARY(POW, lower_pow)},
    {"Reciprocal", .inputs = {1, 1}, .lower = lower_reciprocal},
    {"Round", UNARY(ROUND)},
    {"Sign", .inputs = {1, 1}, .lower = lower_sign},
    {"Sin", UNARY(SIN)},
    {"Sinh", UNARY(SINH)},
    {"Sqrt", UNARY(SQRT)},
    {"Sub", BINARY(SUB, lower_binary)},
    {"Sum", .inputs = {1, VARIADIC}, .map = MAP_ADD, .lower = lower_variadic},
    {"Tan", UNARY(TAN)},
    {"Where", .inputs = {3, 3}, .lower = lower_where},
    {"Xor", BINARY(XOR, lower_binary)},
    {0},
};
