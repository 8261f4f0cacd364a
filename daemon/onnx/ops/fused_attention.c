/* The attention operators of com.microsoft. Each ends in the standard Attention. */
#include <inttypes.h>
#include <math.h>

#include "onnx/operators.h"
#include "onnx/quantized.h"

#define DEFAULT_MASK_FILTER (-10000.0)

enum {
    QUERY,
    KEY,
    VALUE,
    PARTS
};

enum {
    BATCH,
    HEADS,
    POSITIONS,
    WIDTH
};

/* As [batch, heads, positions, width]. One of three axes has its heads side by side. */
static struct value *by_head(struct builder *b, const struct node *node, struct value *x)
{
    const int64_t heads = attr_int(b, node, "num_heads", 0);
    if (!require_rank(b, x, "a query, a key or a value", 3, 4) || x->shape.rank == 4)
        return x;
    if (heads < 1 || x->shape.dims[2] % heads != 0)
        return builder_fail(b, GPUD_INVALID, "%" PRId64 " heads do not divide a width of %" PRId64,
                            heads, x->shape.dims[2]);
    return ir_move_axis(b, split_axis(b, x, 2, heads, x->shape.dims[2] / heads), 2, HEADS);
}

/* Which keys a mask shows. It has lengths, ends and then starts, or a flag for each key or pair. */
static struct value *shown_keys(struct builder *b, struct value *mask, const struct value *keys)
{
    const int64_t batch = keys->shape.dims[BATCH];
    if (!require_rank(b, mask, "the mask", 1, 3))
        return mask;
    if (mask->shape.rank > 1) {
        mask = unsqueeze(b, mask->shape.rank == 2 ? unsqueeze(b, mask, 1) : mask, HEADS);
        return map2(b, MAP_LT, like(b, mask, 0), mask);
    }
    if (value_count(mask) != batch && value_count(mask) != 2 * batch)
        return builder_fail(b, GPUD_UNSUPPORTED, "a mask of %s does not fit a batch of %" PRId64,
                            shape_label(&mask->shape).chars, batch);
    struct value *at = ir_cast(b, ir_iota(b, keys->shape.dims[POSITIONS]), mask->dtype);
    struct value *shown =
        map2(b, MAP_LT, at, along_axis(b, ir_slice(b, mask, 0, 0, batch, 1), BATCH, 4));
    if (value_count(mask) == batch)
        return shown;
    struct value *starts = along_axis(b, ir_slice(b, mask, 0, batch, batch, 1), BATCH, 4);
    return map2(b, MAP_AND, shown, map2(b, MAP_LE, starts, at));
}

/* The keys and values include the past. `mask` and `bias` may be NULL. */
static struct value *attend(struct builder *b, const struct node *node, struct value *parts[PARTS],
                            struct value *mask, struct value *bias)
{
    struct value *q = parts[QUERY];
    const int64_t queries = q->shape.dims[POSITIONS], keys = parts[KEY]->shape.dims[POSITIONS];
    if (mask) {
        const double filter = attr_float(b, node, "mask_filter_value", DEFAULT_MASK_FILTER);
        mask = ir_where(b, shown_keys(b, mask, parts[KEY]), like(b, q, 0), like(b, q, filter));
        bias = bias ? add(b, bias, mask) : mask;
    }
    if (attr_int(b, node, "unidirectional", 0) && builder_require_fixed(b, keys)) {
        struct value *last = add(b, along_axis(b, ir_iota(b, queries), POSITIONS, 4),
                                 ir_int(b, GPUD_INT64, keys - queries));
        bias = ir_where(b, map2(b, MAP_LE, ir_iota(b, keys), last), bias ? bias : like(b, q, 0),
                        like(b, q, -INFINITY));
    }
    if (bias)
        bias = ir_expand(b, bias, ir_broadcast(b, bias->shape, SHAPE(keys)));

    /* A scale of 0 asks for the default. */
    struct node plain = {.attributes = attr_find(node, "scale"),
                         .attribute_count = attr_float(b, node, "scale", 0) != 0};
    struct value *y = node_lower_as(b, &plain, "Attention",
                                    (struct value *[]){q, parts[KEY], parts[VALUE], bias}, 4);
    return merge_axes(b, ir_move_axis(b, y, HEADS, 2), 2, 4);
}

static struct value *after_past(struct builder *b, struct value *past, struct value *x)
{
    return past ? ir_concat(b, (struct value *[]){past, x}, 2, POSITIONS) : x;
}

/* `all` has the queries, keys and values side by side. `past` is [2, batch, heads, ...]. */
static struct value *attend_packed(struct builder *b, const struct node *node, struct value *all,
                                   struct value *mask, struct value *past, struct value *bias)
{
    size_t count;
    const int64_t *widths = attr_ints(b, node, "qkv_hidden_sizes", &count);
    if (count != 0 && count != PARTS)
        builder_fail(b, GPUD_INVALID, "attribute 'qkv_hidden_sizes' has %zu values", count);
    if (!require_rank(b, all, "the input", 3, 3))
        return all;
    struct value *parts[PARTS];
    for (int64_t i = 0, start = 0; i < PARTS; i++) {
        const int64_t width = count ? widths[i] : all->shape.dims[2] / PARTS;
        parts[i] = by_head(b, node, ir_slice(b, all, 2, start, width, 1));
        start += builder_failed(b) ? 0 : width;
        if (past && i != QUERY)
            parts[i] = after_past(b, squeeze(b, ir_slice(b, past, 0, i - KEY, 1, 1), 1), parts[i]);
    }
    if (shape_equal(&parts[KEY]->shape, &parts[VALUE]->shape)) {
        struct value *present[] = {unsqueeze(b, parts[KEY], 0), unsqueeze(b, parts[VALUE], 0)};
        node_set_output(node, 1, ir_concat(b, present, 2, 0));
    }
    return attend(b, node, parts, mask, bias);
}

static struct value *lower_attention(struct builder *b, const struct node *node)
{
    struct value *all = matmul(b, node->inputs[0], node->inputs[1]);
    all = node_optional(node, 2) ? add(b, all, node->inputs[2]) : all;
    return attend_packed(b, node, all, node_optional(node, 3), node_optional(node, 4),
                         node_optional(node, 5));
}

static struct value *lower_qattention(struct builder *b, const struct node *node)
{
    struct quantized x = {node->inputs[0], node->inputs[3], node_optional(node, 6)};
    struct quantized w = {node->inputs[1], node->inputs[4], node_optional(node, 7)};
    return attend_packed(b, node, quantized_linear(b, x, w, node->inputs[2]),
                         node_optional(node, 5), node_optional(node, 8), NULL);
}

/* A tensor of five axes, [batch, positions, heads, parts, width], holds the parts after it too. */
static struct value *head_part(struct builder *b, const struct node *node, int part)
{
    for (int first = QUERY; first <= KEY && first <= part; first++) {
        struct value *x = node_optional(node, (size_t)first);
        if (x && x->shape.rank == 5)
            return merge_axes(b, ir_slice(b, x, 3, part - first, 1, 1), 2, 5);
    }
    return node_input(b, node, (size_t)part);
}

static struct value *lower_multi_head(struct builder *b, const struct node *node)
{
    struct value *parts[PARTS], *bias = node_optional(node, 3);
    for (int64_t i = 0, start = 0; i < PARTS; i++) {
        struct value *x = head_part(b, node, (int)i);
        if (bias && x->shape.rank == 3) {
            x = add(b, x, ir_slice(b, bias, 0, start, x->shape.dims[2], 1));
            start += x->shape.dims[2];
        }
        parts[i] = by_head(b, node, x);
        if (i != QUERY) {
            parts[i] = after_past(b, node_optional(node, 5 + (size_t)i), parts[i]);
            node_set_output(node, (size_t)i, parts[i]);
        }
    }
    return attend(b, node, parts, node_optional(node, 4), node_optional(node, 5));
}

/* One position stands for a run that starts there. */
static struct value *lower_rotary(struct builder *b, const struct node *node)
{
    struct value *x = node->inputs[0], *at = node->inputs[1], *cosines = node->inputs[2];
    if (!require_rank(b, x, "the input", 3, 4) || !require_rank(b, cosines, "a cache", 2, 2))
        return x;
    if (value_count(at) == 1)
        at = add(b, ir_reshape(b, at, SHAPE(1, 1)), ir_iota(b, x->shape.dims[x->shape.rank - 2]));
    const int64_t given = attr_int(b, node, "num_heads", 0);
    const int64_t heads = given ? given : x->shape.dims[2] / max_i64(cosines->shape.dims[1], 1) / 2;
    const int64_t turned = 2 * cosines->shape.dims[1];
    const int64_t interleaved = attr_int(b, node, "interleaved", 0);
    const struct attribute attributes[] = {{"num_heads", ATTR_INT, 1, .ints = &heads},
                                           {"rotary_embedding_dim", ATTR_INT, 1, .ints = &turned},
                                           {"interleaved", ATTR_INT, 1, .ints = &interleaved}};
    struct node plain = *node;
    plain.attributes = attributes;
    plain.attribute_count = ARRAY_LEN(attributes);
    return node_lower_as(b, &plain, node->op->name,
                         (struct value *[]){x, cosines, node->inputs[3], at}, 4);
}

static const char *lacks_packed_rows(const struct node *node)
{
    return attr_is_set(node, "is_packed_batching") ? "is_packed_batching" : NULL;
}

static const char *lacks_decoding(const struct node *node)
{
    if (attr_is_set(node, "do_rotary"))
        return "do_rotary";
    return attr_is_set(node, "past_present_share_buffer") ? "past_present_share_buffer" : NULL;
}

#define COMMON "mask_filter_value num_heads scale unidirectional"
#define DECODING " do_rotary past_present_share_buffer"

const struct op_def fused_attention_ops[] = {
    {"Attention", .inputs = {2, 7}, .outputs = 2,
     .attributes = COMMON DECODING " qkv_hidden_sizes rotary_embedding_dim",
     .lower = lower_attention, .lacks = lacks_decoding, .limits = "no rotation or shared cache"},
    {"QAttention", .inputs = {5, 9}, .outputs = 2, .attributes = COMMON DECODING,
     .lower = lower_qattention, .lacks = lacks_decoding, .limits = "no rotation or shared cache"},
    {"MultiHeadAttention", .inputs = {1, 8}, .outputs = 3, .attributes = COMMON,
     .lower = lower_multi_head},
    {"RotaryEmbedding", .inputs = {4, 4},
     .attributes = "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
     .lower = lower_rotary, .lacks = lacks_packed_rows},
    {0},
};
