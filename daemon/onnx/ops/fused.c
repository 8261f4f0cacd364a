/* The operators of com.microsoft that stand for a few standard ones. */
#include <string.h>

#include "onnx/operators.h"
#include "onnx/ops/spatial.h"
#include "onnx/quantized.h"

#define SKIP_NORM_EPSILON 1e-12F

/* Lowers a standard operator with these attributes in place of the node's. */
static struct value *lower_with(struct builder *b, const struct node *node, const char *name,
                                const struct attribute *attributes, size_t attribute_count,
                                struct value **inputs, size_t count)
{
    struct node other = *node;
    other.attributes = attributes;
    other.attribute_count = attribute_count;
    return node_lower_as(b, &other, name, inputs, count);
}

static struct value *plus_optional(struct builder *b, struct value *x, struct value *addend)
{
    return addend ? add(b, x, ir_expand(b, addend, x->shape)) : x;
}

/* ---- Products with an activation ---- */

static struct value *activate(struct builder *b, const struct node *node, struct value *x,
                              const struct attribute *parameters, size_t count)
{
    static const char known[] = "Clip Elu HardSigmoid HardSwish LeakyRelu Relu Selu Sigmoid "
                                "Softplus Softsign Tanh ThresholdedRelu";
    const char *name = attr_string(b, node, "activation", "");
    if (!*name)
        return x;
    attr_choice(b, node, "activation", known);
    return builder_failed(b) ? x : lower_with(b, node, name, parameters, count, &x, 1);
}

static struct value *lower_fused_conv(struct builder *b, const struct node *node)
{
    size_t count;
    const float *given = attr_floats(b, node, "activation_params", &count);
    const bool clips = strcmp(attr_string(b, node, "activation", ""), "Clip") == 0;
    const struct attribute parameters[] = {
        {clips ? "min" : "alpha", ATTR_FLOAT, 1, .floats = given},
        {clips ? "max" : "beta", ATTR_FLOAT, 1, .floats = count > 1 ? given + 1 : NULL}};
    struct value *y = node_lower_as(b, node, "Conv", node->inputs, min_size(node->input_count, 3));
    return activate(b, node, plus_optional(b, y, node_optional(node, 3)), parameters,
                    min_size(count, 2));
}

/* The filters have their channels last too. */
static struct value *lower_nhwc_conv(struct builder *b, const struct node *node)
{
    struct value *filters = node->inputs[1];
    struct node plain = *node;
    plain.input_count = 3;
    plain.inputs =
        (struct value *[]){node->inputs[0], ir_move_axis(b, filters, filters->shape.rank - 1, 1),
                           node_optional(node, 2)};
    return lower_channels_last(b, &plain, "Conv");
}

static struct value *lower_fused_gemm(struct builder *b, const struct node *node)
{
    static const char *const names[] = {"activation_alpha", "activation_beta", "activation_gamma"};
    struct attribute parameters[ARRAY_LEN(names)];
    size_t count = 0;
    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        const struct attribute *given = attr_find(node, names[i]);
        if (given) {
            parameters[count] = *given;
            parameters[count++].name = names[i] + strlen("activation_");
        }
    }
    return activate(b, node, node_lower_as(b, node, "Gemm", node->inputs, node->input_count),
                    parameters, count);
}

static struct value *matmul_operand(struct builder *b, const struct node *node, size_t index)
{
    struct value *x = node->inputs[index];
    const int rank = x->shape.rank;
    if (rank > 2 && attr_int(b, node, index ? "transBatchB" : "transBatchA", 0))
        x = ir_move_axis(b, x, 0, rank - 2);
    if (rank > 1 && attr_int(b, node, index ? "transB" : "transA", 0))
        x = ir_move_axis(b, x, rank - 1, rank - 2);
    return x;
}

static struct value *lower_fused_matmul(struct builder *b, const struct node *node)
{
    struct value *y = matmul(b, matmul_operand(b, node, 0), matmul_operand(b, node, 1));
    return scaled(b, y, attr_float(b, node, "alpha", 1));
}

static struct value *lower_cdist(struct builder *b, const struct node *node)
{
    const bool squared = attr_choice(b, node, "metric", "sqeuclidean euclidean") == 0;
    require_rank(b, node->inputs[0], "input A", 2, 2);
    require_rank(b, node->inputs[1], "input B", 2, 2);
    struct value *y = squared_distances(b, node->inputs[0], node->inputs[1]);
    return squared ? y : map1(b, MAP_SQRT, y);
}

/* ---- GELUs ---- */

static struct value *lower_gelu(struct builder *b, const struct node *node)
{
    static const char *const form = "tanh";
    const struct attribute approximate = {"approximate", ATTR_STRING, 1, .strings = &form};
    struct value *x = plus_optional(b, node->inputs[0], node_optional(node, 1));
    return lower_with(b, node, "Gelu", &approximate, (size_t)node->op->variant, &x, 1);
}

static struct value *lower_gemm_gelu(struct builder *b, const struct node *node)
{
    struct node rest = *node;
    rest.input_count = 2;
    rest.inputs =
        (struct value *[]){matmul(b, node->inputs[0], node->inputs[1]), node_optional(node, 2)};
    return lower_gelu(b, &rest);
}

static struct value *lower_quick_gelu(struct builder *b, const struct node *node)
{
    const float alpha = (float)attr_float(b, node, "alpha", 1.702F);
    const struct attribute slope = {"alpha", ATTR_FLOAT, 1, .floats = &alpha};
    return lower_with(b, node, "Swish", &slope, 1, node->inputs, 1);
}

/* ---- Layer norms ---- */

static struct value *normalize(struct builder *b, const struct node *node, const char *name,
                               struct value *x, struct value *scale, struct value *bias)
{
    const float floor = (float)attr_float(b, node, "epsilon", SKIP_NORM_EPSILON);
    const struct attribute epsilon = {"epsilon", ATTR_FLOAT, 1, .floats = &floor};
    return lower_with(b, node, name, &epsilon, 1, (struct value *[]){x, scale, bias}, 3);
}

static struct value *lower_skip_norm(struct builder *b, const struct node *node)
{
    const bool simplified = node->op->variant;
    struct value *x = plus_optional(b, node->inputs[0], node_optional(node, simplified ? 3 : 4));
    x = plus_optional(b, x, node->inputs[1]);
    node_set_output(node, 3, x);
    if (simplified)
        return normalize(b, node, "RMSNormalization", x, node->inputs[2], NULL);
    return normalize(b, node, "LayerNormalization", x, node->inputs[2], node_optional(node, 3));
}

enum {
    EMBED_TOKENS,
    EMBED_SEGMENTS,
    EMBED_TOKEN_TABLE,
    EMBED_POSITION_TABLE,
    EMBED_SEGMENT_TABLE,
    EMBED_GAMMA,
    EMBED_BETA,
    EMBED_MASK,
    EMBED_POSITIONS,
    EMBED_FIRST_SCALE = EMBED_POSITIONS, /* In the quantized form. */
    EMBED_FIRST_ZERO = EMBED_FIRST_SCALE + 5,
};

/* One of the five trained inputs, or the rows of it that `indices` name. */
static struct value *embedding(struct builder *b, const struct node *node, size_t index,
                               struct value *indices)
{
    struct value *x = node_input(b, node, index);
    const size_t place = index - EMBED_TOKEN_TABLE;
    x = indices ? take(b, x, indices, 0) : x;
    if (!node->op->variant)
        return x;
    return dequantize(b, x, by_column(b, node_input(b, node, EMBED_FIRST_SCALE + place)),
                      by_column(b, node_input(b, node, EMBED_FIRST_ZERO + place)));
}

static struct value *lower_embed_norm(struct builder *b, const struct node *node)
{
    struct value *tokens = node_indices(b, node, EMBED_TOKENS);
    if (!require_rank(b, tokens, "input_ids", 2, 2))
        return tokens;
    const bool is_placed = !node->op->variant && node_optional(node, EMBED_POSITIONS);
    struct value *at = is_placed ? node_indices(b, node, EMBED_POSITIONS) : positions(b, tokens, 1);
    struct value *x = add(b, embedding(b, node, EMBED_TOKEN_TABLE, tokens),
                          embedding(b, node, EMBED_POSITION_TABLE, at));
    if (node_optional(node, EMBED_SEGMENTS))
        x = add(b, x,
                embedding(b, node, EMBED_SEGMENT_TABLE, node_indices(b, node, EMBED_SEGMENTS)));
    struct value *y =
        normalize(b, node, "LayerNormalization", x, embedding(b, node, EMBED_GAMMA, NULL),
                  embedding(b, node, EMBED_BETA, NULL));

    struct value *mask = node_optional(node, EMBED_MASK);
    mask = mask ? ir_cast(b, map2(b, MAP_EQ, mask, like(b, mask, 1)), GPUD_INT32)
                : filled(b, GPUD_INT32, tokens->shape, 0);
    node_set_output(node, 1, squeeze(b, ir_reduce(b, MAP_ADD, mask, 1U << 1), 1U << 1));
    node_set_output(node, 2, x);
    return y;
}

#define SKIP_NORM .outputs = 4, .attributes = "epsilon", .lower = lower_skip_norm

const struct op_def fused_ops[] = {
    {"BiasGelu", .inputs = {2, 2}, .lower = lower_gelu},
    {"CDist", .inputs = {2, 2}, .attributes = "metric", .lower = lower_cdist},
    {"EmbedLayerNormalization", .inputs = {1, 9}, .outputs = 3,
     .attributes = "epsilon mask_index_type", .lower = lower_embed_norm},
    {"FastGelu", .inputs = {1, 2}, .lower = lower_gelu, .variant = true},
    {"FusedConv", .inputs = {2, 4},
     .attributes = WINDOW_ATTRIBUTES " activation activation_params group",
     .lower = lower_fused_conv},
    {"FusedGemm", .inputs = {2, 3},
     .attributes = "activation activation_alpha activation_beta activation_gamma alpha beta "
                   "transA transB",
     .lower = lower_fused_gemm},
    {"FusedMatMul", .inputs = {2, 2}, .attributes = "alpha transA transB transBatchA transBatchB",
     .lower = lower_fused_matmul},
    {"Gelu", .inputs = {1, 1}, .lower = lower_gelu},
    {"GemmFastGelu", .inputs = {2, 3}, .lower = lower_gemm_gelu, .variant = true},
    {"NhwcConv", .inputs = {2, 3}, .attributes = WINDOW_ATTRIBUTES " group",
     .lower = lower_nhwc_conv},
    {"QEmbedLayerNormalization", .inputs = {1, 18}, .outputs = 2, .attributes = "epsilon",
     .lower = lower_embed_norm, .variant = true},
    {"QuickGelu", .inputs = {1, 1}, .attributes = "alpha", .lower = lower_quick_gelu},
    {"SkipLayerNormalization", .inputs = {3, 5}, SKIP_NORM},
    {"SkipSimplifiedLayerNormalization", .inputs = {3, 4}, SKIP_NORM, .variant = true},
    {"TransposeMatMul", .inputs = {2, 2}, .attributes = "alpha transA transB",
     .lower = lower_fused_matmul},
    {0},
};
