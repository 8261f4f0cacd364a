/* Linear quantization, and matrix products of quantized operands. */
#include <inttypes.h>

#include "onnx/formula.h"
#include "onnx/operators.h"

/* A scale or a zero point, shaped to broadcast to the input: one for all, one for each position
 * on an axis, or one for each block of positions. NULL if it is left out. */
static struct value *parameter(struct builder *b, const struct node *node, size_t index)
{
    struct value *x = node_input(b, node, 0), *given = node_optional(node, index);
    if (!given || value_count(given) == 1)
        return given ? ir_reshape(b, given, SCALAR_SHAPE) : NULL;
    int axis = attr_axis(b, node, "axis", 1, x->shape.rank);
    int64_t block = attr_int(b, node, "block_size", 0), size = x->shape.dims[axis];
    if (block == 0)
        return ir_expand(b, along_axis(b, given, axis, x->shape.rank), x->shape);

    if (block < 0 || given->shape.rank != x->shape.rank ||
        given->shape.dims[axis] != ceil_div(size, block))
        return builder_fail(b, GPUD_INVALID,
                            "input %zu, %s, does not cover %s in blocks of %" PRId64, index,
                            shape_label(&given->shape).chars, shape_label(&x->shape).chars, block);
    given = repeat_each(b, given, axis, min_i64(block, size));
    return ir_expand(b, ir_slice(b, given, axis, 0, size, 1), x->shape);
}

/* In these attributes, 0 asks for the default. */
static gpud_dtype optional_dtype(struct builder *b, const struct node *node, const char *name,
                                 gpud_dtype fallback)
{
    return attr_int(b, node, name, 0) ? attr_dtype(b, node, name, fallback) : fallback;
}

static struct value *lower_quantize(struct builder *b, const struct node *node)
{
    struct value *scale = parameter(b, node, 1), *zero = parameter(b, node, 2);
    gpud_dtype precision = optional_dtype(b, node, "precision", node_input(b, node, 1)->dtype);
    struct value *x = widened(b, ir_cast(b, node_input(b, node, 0), precision));
    x = ir_cast(b, divide(b, x, ir_cast(b, scale, x->dtype)), precision);
    return quantize(b, as_float(b, x), zero,
                    zero ? zero->dtype : optional_dtype(b, node, "output_dtype", GPUD_UINT8));
}

static struct value *centered(struct builder *b, struct value *x, struct value *zero)
{
    x = ir_cast(b, x, GPUD_INT32);
    return zero ? subtract(b, x, ir_cast(b, zero, GPUD_INT32)) : x;
}

static struct value *lower_dequantize(struct builder *b, const struct node *node)
{
    struct value *steps = centered(b, node_input(b, node, 0), parameter(b, node, 2));
    struct value *y = multiply(b, ir_cast(b, steps, GPUD_FLOAT32),
                               ir_cast(b, parameter(b, node, 1), GPUD_FLOAT32));
    return ir_cast(b, y, optional_dtype(b, node, "output_dtype", node_input(b, node, 1)->dtype));
}

static struct value *lower_dynamic_quantize(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *nought = like(b, x, 0);
    unsigned all = axis_range(0, x->shape.rank);
    struct value *low = clamp(b, squeeze(b, ir_reduce(b, MAP_MIN, x, all), all), NULL, nought);
    struct value *high = clamp(b, squeeze(b, ir_reduce(b, MAP_MAX, x, all), all), nought, NULL);
    struct value *scale = ir_where(b, map2(b, MAP_EQ, low, high), like(b, x, 1),
                                   divide(b, subtract(b, high, low), like(b, x, UINT8_MAX)));
    struct value *zero = quantize(b, map1(b, MAP_NEG, divide(b, low, scale)), NULL, GPUD_UINT8);
    node_set_output(node, 1, scale);
    node_set_output(node, 2, zero);
    return quantize(b, divide(b, x, scale), zero, GPUD_UINT8);
}

/* A parameter of a product's left operand, where a vector has an element for each row. */
static struct value *by_row(struct builder *b, struct value *given)
{
    if (given && value_count(given) == 1)
        return ir_reshape(b, given, SCALAR_SHAPE);
    return given && given->shape.rank == 1 ? unsqueeze(b, given, 1) : given;
}

static struct value *by_column(struct builder *b, struct value *given)
{
    return given && value_count(given) == 1 ? ir_reshape(b, given, SCALAR_SHAPE) : given;
}

static struct value *lower_matmul_integer(struct builder *b, const struct node *node)
{
    return matmul(b, centered(b, node_input(b, node, 0), by_row(b, node_optional(node, 2))),
                  centered(b, node_input(b, node, 1), by_column(b, node_optional(node, 3))));
}

static struct value *lower_qlinear_matmul(struct builder *b, const struct node *node)
{
    /* ONNX's test cases wrap a signed result up to release 1.21, and saturate it in 1.23. */
    struct value *const *in = node->inputs;
    if (in[7]->dtype != GPUD_UINT8)
        return builder_fail(b, GPUD_UNSUPPORTED, "a result of type %s is not supported",
                            dtype_name(in[7]->dtype));
    struct value *sums =
        matmul(b, centered(b, in[0], by_row(b, in[2])), centered(b, in[3], by_column(b, in[5])));
    struct value *scale =
        multiply(b, widened(b, by_row(b, in[1])), widened(b, by_column(b, in[4])));
    scale = divide(b, scale, widened(b, by_row(b, in[6])));
    return quantize(b, multiply(b, ir_cast(b, sums, scale->dtype), scale), by_row(b, in[7]),
                    in[7]->dtype);
}

const struct op_def quantize_ops[] = {
    {"DequantizeLinear", .inputs = {2, 3}, .attributes = "axis block_size output_dtype",
     .lower = lower_dequantize},
    {"DynamicQuantizeLinear", .inputs = {1, 1}, .outputs = 3, .lower = lower_dynamic_quantize},
    {"MatMulInteger", .inputs = {2, 4}, .lower = lower_matmul_integer},
    {"QLinearMatMul", .inputs = {8, 8}, .lower = lower_qlinear_matmul,
     .limits = "the result is uint8"},
    {"QuantizeLinear", .inputs = {2, 3},
     .attributes = "axis block_size output_dtype precision saturate", .lower = lower_quantize},
    {0},
};
