/* Linear quantization, and matrix products of quantized operands. */
#include "onnx/operators.h"
#include "onnx/quantized.h"

/* A scale or a zero point, shaped to broadcast to the input: one for all, one for each position
 * on an axis, or one for each block of positions. NULL if it is left out. */
static struct value *parameter(struct builder *b, const struct node *node, size_t index)
{
    struct value *x = node_input(b, node, 0), *given = node_optional(node, index);
    if (!given || value_count(given) == 1)
        return given ? ir_reshape(b, given, SCALAR_SHAPE) : NULL;
    int axis = attr_axis(b, node, "axis", 1, x->shape.rank);
    int64_t block = attr_int(b, node, "block_size", 0);
    return block ? spread_blocks(b, given, x, axis, block)
                 : ir_expand(b, along_axis(b, given, axis, x->shape.rank), x->shape);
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
    const struct narrow_type *narrow = node->narrow_output;
    if (narrow && dtype_is_float(narrow->dtype)) {
        x = zero ? add(b, ir_cast(b, x, zero->dtype), zero) : x;
        return narrow_cast(b, x, narrow, attr_int(b, node, "saturate", 1), MAP_ROUND);
    }
    if (narrow) {
        x = quantize(b, as_float(b, x), zero, narrow->dtype);
        return clamp(b, x, like(b, x, narrow->least), like(b, x, narrow->greatest));
    }
    return quantize(b, as_float(b, x), zero,
                    zero ? zero->dtype : optional_dtype(b, node, "output_dtype", GPUD_UINT8));
}

static struct value *lower_dequantize(struct builder *b, const struct node *node)
{
    struct value *y =
        dequantize(b, node_input(b, node, 0), parameter(b, node, 1), parameter(b, node, 2));
    return ir_cast(b, y, optional_dtype(b, node, "output_dtype", node_input(b, node, 1)->dtype));
}

static struct value *lower_dynamic_quantize(struct builder *b, const struct node *node)
{
    struct quantized y = quantize_dynamically(b, node_input(b, node, 0));
    node_set_output(node, 1, y.scale);
    node_set_output(node, 2, y.zero);
    return y.values;
}

static struct value *lower_matmul_integer(struct builder *b, const struct node *node)
{
    struct centered x = center(b, node->inputs[0], by_row(b, node_optional(node, 2)));
    struct centered y = center(b, node->inputs[1], by_column(b, node_optional(node, 3)));
    return ir_cast(b, integer_matmul(b, x, y), GPUD_INT32);
}

static struct value *lower_qlinear_matmul(struct builder *b, const struct node *node)
{
    /* ONNX's reference wraps a signed result up to release 1.21, and saturates it in 1.23. A scale
     * that a quantizer stored in the model was made for runtimes, which all saturate. */
    struct value *const *in = node->inputs;
    if (in[7]->dtype != GPUD_UINT8 && in[6]->varies)
        return builder_fail(b, GPUD_UNSUPPORTED, "a result of type %s needs a constant scale",
                            dtype_name(in[7]->dtype));
    struct value *sums = integer_matmul(b, center(b, in[0], by_row(b, in[2])),
                                        center(b, in[3], by_column(b, in[5])));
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
     .limits = "an int8 result needs a constant scale"},
    {"QuantizeLinear", .inputs = {2, 3},
     .attributes = "axis block_size output_dtype precision saturate", .lower = lower_quantize},
    {0},
};
