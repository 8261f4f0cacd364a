/* The quantized operators of com.microsoft, which ONNX Runtime's quantizer and optimizer write. */
#include <inttypes.h>
#include <string.h>

#include "onnx/operators.h"
#include "onnx/ops/spatial.h"
#include "onnx/quantized.h"

/* ---- Float operators between a dequantization and a quantization ---- */

/* The input at `index`, whose scale and zero point follow it. */
static struct value *real_input(struct builder *b, const struct node *node, size_t index)
{
    return dequantize(b, node_input(b, node, index), by_column(b, node_input(b, node, index + 1)),
                      by_column(b, node_optional(node, index + 2)));
}

/* The scale is at `index`. Without a zero point after it, the result has the type `dtype`. */
static struct value *requantize(struct builder *b, const struct node *node, struct value *y,
                                size_t index, gpud_dtype dtype)
{
    struct value *zero = by_column(b, node_optional(node, index + 1));
    return quantize(b, divide(b, y, by_column(b, node_input(b, node, index))), zero,
                    zero ? zero->dtype : dtype);
}

static const char *float_name(const struct node *node)
{
    return node->op->name + strlen("QLinear");
}

static struct value *lower_unary(struct builder *b, const struct node *node)
{
    const bool channels_last = attr_int(b, node, "channels_last", 0) != 0;
    struct value *x = real_input(b, node, 0);
    const int last = x->shape.rank - 1;
    x = channels_last ? ir_move_axis(b, x, last, 1) : x;
    x = node_lower_as(b, node, float_name(node), &x, 1);
    x = channels_last ? ir_move_axis(b, x, 1, last) : x;
    return requantize(b, node, x, 3, node_input(b, node, 0)->dtype);
}

static struct value *lower_softmax(struct builder *b, const struct node *node)
{
    const int64_t first_single_axis_opset = 13;
    struct value *x = real_input(b, node, 0);
    const int axis = attr_axis(b, node, "axis", -1, x->shape.rank);
    const bool single = attr_int(b, node, "opset", 0) >= first_single_axis_opset;
    x = softmax(b, x, axis_range(axis, single ? axis + 1 : x->shape.rank));
    return requantize(b, node, x, 3, node_input(b, node, 0)->dtype);
}

static struct value *lower_binary(struct builder *b, const struct node *node)
{
    struct value *y = map2(b, node->op->map, real_input(b, node, 0), real_input(b, node, 3));
    return requantize(b, node, y, 6, node_input(b, node, 0)->dtype);
}

static struct value *lower_where(struct builder *b, const struct node *node)
{
    struct value *y =
        ir_where(b, node_input(b, node, 0), real_input(b, node, 1), real_input(b, node, 4));
    return requantize(b, node, y, 7, node_input(b, node, 1)->dtype);
}

static struct value *lower_concat(struct builder *b, const struct node *node)
{
    const size_t count = node->input_count / 3;
    struct value **parts = builder_alloc(b, count, sizeof *parts);
    for (size_t i = 0; parts && i < count; i++)
        parts[i] = real_input(b, node, 2 + 3 * i);
    return requantize(b, node, node_lower_as(b, node, "Concat", parts, count), 0,
                      node_input(b, node, 2)->dtype);
}

/* ---- The standard operators, with more types or with channels last ---- */

static struct value *lower_standard(struct builder *b, const struct node *node)
{
    return node_lower_as(b, node, node->op->name, node->inputs, node->input_count);
}

static struct value *lower_conv(struct builder *b, const struct node *node)
{
    if (!attr_int(b, node, "channels_last", 0))
        return lower_standard(b, node);
    return lower_channels_last(b, node, node->op->name);
}

static struct value *lower_max_pool(struct builder *b, const struct node *node)
{
    return lower_channels_last(b, node, "MaxPool");
}

/* ---- Products ---- */

static struct value *lower_qgemm(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *w = node_input(b, node, 3);
    require_rank(b, x, "input A", 2, 2);
    require_rank(b, w, "input B", 2, 2);
    x = attr_int(b, node, "transA", 0) ? ir_move_axis(b, x, 0, 1) : x;
    w = attr_int(b, node, "transB", 0) ? ir_move_axis(b, w, 0, 1) : w;
    struct value *sums = integer_matmul(b, center(b, x, by_column(b, node_optional(node, 2))),
                                        center(b, w, by_column(b, node_optional(node, 5))));
    if (node_optional(node, 6))
        sums = add(b, ir_cast(b, sums, GPUD_INT32), ir_expand(b, node->inputs[6], sums->shape));
    struct value *scale =
        scaled(b, by_column(b, node_input(b, node, 1)), attr_float(b, node, "alpha", 1));
    scale = multiply(b, scale, by_column(b, node_input(b, node, 4)));
    sums = ir_cast(b, sums, GPUD_FLOAT32);
    if (!node_optional(node, 7))
        return multiply(b, sums, scale);
    struct value *zero = by_column(b, node_optional(node, 8));
    return quantize(b, multiply(b, sums, divide(b, scale, by_column(b, node->inputs[7]))), zero,
                    zero ? zero->dtype : x->dtype);
}

static struct value *lower_integer_to_float(struct builder *b, const struct node *node)
{
    struct quantized x = {node->inputs[0], node->inputs[2], node_optional(node, 4)};
    struct quantized w = {node->inputs[1], node->inputs[3], node_optional(node, 5)};
    return quantized_linear(b, x, w, node_optional(node, 6));
}

static struct value *lower_dynamic_matmul(struct builder *b, const struct node *node)
{
    struct quantized w = {node->inputs[1], node->inputs[2], node_optional(node, 3)};
    return quantized_linear(b, quantize_dynamically(b, node->inputs[0]), w, node_optional(node, 4));
}

/* The first `count` numbers of `bits` bits that are packed along the last axis, lowest first. */
static struct value *unpack(struct builder *b, struct value *bytes, int64_t bits, int64_t count)
{
    const int last = bytes->shape.rank - 1;
    if (bits != 2 && bits != 4 && bits != CHAR_BIT)
        return builder_fail(b, GPUD_UNSUPPORTED,
                            "attribute 'bits' is %" PRId64 "; expected 2, 4 or 8", bits);
    struct value *shifts = scaled(b, ir_iota(b, CHAR_BIT / bits), (double)bits);
    struct value *x =
        map2(b, MAP_SHR, unsqueeze(b, bytes, last + 1), ir_cast(b, shifts, GPUD_UINT8));
    x = map2(b, MAP_AND, x, ir_int(b, GPUD_UINT8, (1 << bits) - 1));
    return ir_slice(b, merge_axes(b, x, last, last + 2), last, 0, count, 1);
}

/* Gives `rows` rows to a tensor that may have been stored flat. */
static struct value *in_rows(struct builder *b, struct value *x, int64_t rows)
{
    return ir_reshape(b, x, SHAPE(rows, value_count(x) / rows));
}

/* The weights are unpacked once, at load. */
static struct value *lower_matmul_nbits(struct builder *b, const struct node *node)
{
    struct value *x = node->inputs[0], *zero = node_optional(node, 3);
    const int64_t k = attr_int(b, node, "K", 0), n = attr_int(b, node, "N", 0);
    const int64_t bits = attr_int(b, node, "bits", 4), block = attr_int(b, node, "block_size", 0);
    if (k < 1 || n < 1)
        return builder_fail(b, GPUD_INVALID, "attributes 'K' and 'N' must be positive");
    struct value *w = unpack(b, in_rows(b, node->inputs[1], n), bits, k);
    struct value *scale = in_rows(b, node->inputs[2], n), *groups = node_optional(node, 4);
    if (builder_failed(b))
        return x;
    zero = zero ? in_rows(b, zero, n) : filled(b, GPUD_FLOAT32, scale->shape, 1 << (bits - 1));
    zero = zero->dtype == GPUD_UINT8 ? unpack(b, zero, bits, scale->shape.dims[1]) : zero;
    if (groups)
        groups = ir_slice(b, groups, 0, 0, k, 1);
    scale = groups ? take(b, scale, groups, 1) : spread_blocks(b, scale, w, 1, block);
    zero = groups ? take(b, zero, groups, 1) : spread_blocks(b, zero, w, 1, block);
    w = ir_cast(b, dequantize(b, w, scale, zero), x->dtype);
    struct value *y = matmul(b, x, ir_move_axis(b, w, 0, 1));
    return node_optional(node, 5) ? add(b, y, node->inputs[5]) : y;
}

static const char *lacks_prepacking(const struct node *node)
{
    return attr_is_set(node, "weight_prepacked") ? "weights that are packed for one GPU" : NULL;
}

/* The codes of bitsandbytes: FP4, and then NF4. The first of a byte is in its high bits. */
static struct value *lower_matmul_bnb4(struct builder *b, const struct node *node)
{
    static const float levels[2][16] = {
        {0, 1 / 192.0F, 2 / 3.0F, 1, 1 / 3.0F, 0.5F, 1 / 6.0F, 0.25F, 0, -1 / 192.0F, -2 / 3.0F, -1,
         -1 / 3.0F, -0.5F, -1 / 6.0F, -0.25F},
        {-1, -0.6961928F, -0.52507305F, -0.39491749F, -0.28444138F, -0.18477343F, -0.091050036F, 0,
         0.0795803F, 0.1609302F, 0.2461123F, 0.33791524F, 0.44070983F, 0.562617F, 0.72295684F, 1},
    };
    const int64_t k = attr_int(b, node, "K", 0), n = attr_int(b, node, "N", 0);
    const int64_t type = attr_int(b, node, "quant_type", -1);
    if (min_i64(k, n) < 1 || max_i64(k, n) > INT32_MAX || type < 0 || type > 1)
        return builder_fail(b, GPUD_INVALID, "attribute 'K', 'N' or 'quant_type' is out of range");
    struct value *x = node->inputs[0], *bytes = node->inputs[1], *scale = node->inputs[2];
    struct value *w = unpack(b, ir_reshape(b, bytes, SHAPE(value_count(bytes), 1)), 4, 2);
    w = ir_slice(b, merge_axes(b, ir_slice(b, w, 1, 1, 2, -1), 0, 2), 0, 0, n * k, 1);
    w = take(b, ir_constant(b, GPUD_FLOAT32, SHAPE(16), levels[type]), ir_cast(b, w, GPUD_INT32),
             0);
    scale = ir_reshape(b, scale, SHAPE(value_count(scale)));
    w = dequantize(b, w, spread_blocks(b, scale, w, 0, attr_int(b, node, "block_size", 0)), NULL);
    w = ir_reshape(b, ir_cast(b, w, x->dtype), SHAPE(n, k));
    return matmul(b, x, attr_int(b, node, "transB", 1) ? ir_move_axis(b, w, 0, 1) : w);
}

static struct value *lower_gather_blocks(struct builder *b, const struct node *node)
{
    struct value *data = node->inputs[0], *scale = node->inputs[2], *zero = node_optional(node, 3);
    const int rank = data->shape.rank, axis = attr_axis(b, node, "quantize_axis", 1, rank);
    const int64_t block = attr_int(b, node, "block_size", 128), bits = attr_int(b, node, "bits", 4);
    if (!require_rank(b, scale, "the scale", rank, rank))
        return data;
    if (!node->narrow_input) {
        data = unpack(b, data, bits, data->shape.dims[rank - 1] * CHAR_BIT / max_i64(bits, 1));
        if (builder_failed(b))
            return data;
        zero = zero ? unpack(b, zero, bits, scale->shape.dims[rank - 1])
                    : filled(b, GPUD_UINT8, scale->shape, 1 << (bits - 1));
    }
    zero = zero ? spread_blocks(b, zero, data, axis, block) : NULL;
    struct value *table = dequantize(b, data, spread_blocks(b, scale, data, axis, block), zero);
    return take(b, ir_cast(b, table, scale->dtype), node_indices(b, node, 1),
                attr_axis(b, node, "gather_axis", 0, rank));
}

/* ---- Recurrence ---- */

/* From [directions, inputs, gates], with a scale for each direction or gate, to LSTM's form. */
static struct value *lstm_weights(struct builder *b, const struct node *node, size_t index,
                                  size_t scale)
{
    struct value *w = ir_move_axis(b, node_input(b, node, index), 1, 2);
    return dequantize(b, w, along_axis(b, node_input(b, node, scale), 0, 3),
                      along_axis(b, node_input(b, node, scale + 1), 0, 3));
}

static struct value *lower_dynamic_lstm(struct builder *b, const struct node *node)
{
    enum {
        LSTM_INPUTS = 8
    };
    struct value *inputs[LSTM_INPUTS];
    for (size_t i = 0; i < LSTM_INPUTS; i++)
        inputs[i] = node_optional(node, i);
    inputs[1] = lstm_weights(b, node, 1, LSTM_INPUTS);
    inputs[2] = lstm_weights(b, node, 2, LSTM_INPUTS + 2);
    struct node rounding = *node;
    rounding.quantizes_operands = true;
    return node_lower_as(b, &rounding, "LSTM", inputs, LSTM_INPUTS);
}

#define UNARY(names) .inputs = {2, 5}, .attributes = (names), .lower = lower_unary

const struct op_def qlinear_ops[] = {
    {"DequantizeLinear", .inputs = {2, 3}, .attributes = "axis", .lower = lower_standard},
    {"DynamicQuantizeLSTM", .inputs = {3, 12}, .outputs = 3,
     .attributes = "activation_alpha activation_beta activations clip direction hidden_size "
                   "input_forget",
     .lower = lower_dynamic_lstm},
    {"DynamicQuantizeMatMul", .inputs = {3, 5}, .lower = lower_dynamic_matmul},
    {"GatherBlockQuantized", .inputs = {3, 4},
     .attributes = "bits block_size gather_axis quantize_axis", .lower = lower_gather_blocks},
    {"MatMulBnb4", .inputs = {3, 3}, .attributes = "K N block_size quant_type training_mode transB",
     .lower = lower_matmul_bnb4},
    {"MatMulIntegerToFloat", .inputs = {4, 7}, .lower = lower_integer_to_float},
    {"MatMulNBits", .inputs = {3, 6},
     .attributes = "K N accuracy_level bits block_size weight_prepacked",
     .lower = lower_matmul_nbits, .lacks = lacks_prepacking},
    {"NhwcMaxPool", .inputs = {1, 1}, .attributes = WINDOW_ATTRIBUTES " ceil_mode",
     .lower = lower_max_pool},
    {"QGemm", .inputs = {2, 9}, .attributes = "alpha transA transB", .lower = lower_qgemm},
    {"QLinearAdd", .inputs = {2, 8}, .lower = lower_binary, .map = MAP_ADD},
    {"QLinearAveragePool", UNARY(WINDOW_ATTRIBUTES " ceil_mode channels_last count_include_pad")},
    {"QLinearConcat", .inputs = {4, VARIADIC}, .attributes = "axis", .lower = lower_concat},
    {"QLinearConv", .inputs = {8, 9}, .attributes = WINDOW_ATTRIBUTES " channels_last group",
     .lower = lower_conv},
    {"QLinearGlobalAveragePool", UNARY("channels_last")},
    {"QLinearLeakyRelu", UNARY("alpha")},
    {"QLinearMul", .inputs = {2, 8}, .lower = lower_binary, .map = MAP_MUL},
    {"QLinearReduceMean", UNARY("axes keepdims")},
    {"QLinearSigmoid", UNARY(NULL)},
    {"QLinearSoftmax", .inputs = {2, 5}, .attributes = "axis opset", .lower = lower_softmax},
    {"QLinearWhere", .inputs = {3, 9}, .lower = lower_where},
    {"QuantizeLinear", .inputs = {2, 3}, .attributes = "axis", .lower = lower_standard},
    {0},
};
