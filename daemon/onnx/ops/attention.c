/* attention.c: attention, and the rotation that tells it positions. */
#include <inttypes.h>
#include <math.h>

#include "onnx/formula.h"
#include "onnx/operators.h"

/* Before this, a mask with one column broadcasts to all the keys. */
#define FIRST_SHORT_MASK_OPSET 24
#define FIRST_CAP_BEFORE_MASK_OPSET 25

/* A mask that adds this much or less is meant to hide. */
#define HIDING_BIAS (-1e4)

enum {
    IN_Q,
    IN_K,
    IN_V,
    IN_MASK,
    IN_PAST_KEY,
    IN_PAST_VALUE,
    IN_LENGTHS
};

/* The axes of queries, keys and values. Scores have the keys' positions last. */
enum {
    BATCH,
    HEADS,
    POSITIONS,
    WIDTH
};

/* An input as [batch, heads, positions, width]. One of three axes has its heads side by side. */
static struct value *by_head(struct builder *b, const struct node *node, size_t index,
                             const char *attribute)
{
    struct value *x = node_input(b, node, index);
    if (!require_rank(b, x, "an input", 3, 4) || x->shape.rank == 4)
        return x;
    const int64_t heads = attr_int(b, node, attribute, 0), width = x->shape.dims[2];
    if (heads < 1 || width % heads != 0)
        return builder_fail(b, GPUD_INVALID,
                            "attribute '%s' is %" PRId64 ", which does not divide %" PRId64,
                            attribute, heads, width);
    return ir_move_axis(b, split_axis(b, x, 2, heads, width / heads), 2, HEADS);
}

static struct value *like_first_input(struct builder *b, const struct node *node, struct value *y)
{
    if (node_input(b, node, 0)->shape.rank == 4)
        return y;
    return merge_axes(b, ir_move_axis(b, y, HEADS, 2), 2, 4);
}

/* The keys or the values, after those of the past, with a head for each of the queries'. */
static struct value *remembered(struct builder *b, const struct node *node, size_t index,
                                size_t past, int64_t heads)
{
    struct value *x = by_head(b, node, index, "kv_num_heads");
    if (node_optional(node, past))
        x = ir_concat(b, (struct value *[]){node_input(b, node, past), x}, 2, POSITIONS);
    node_set_output(node, index, x);
    const int64_t own = x->shape.dims[HEADS];
    if (own < 1 || heads % own != 0)
        return builder_fail(b, GPUD_INVALID,
                            "%" PRId64 " heads of queries cannot share %" PRId64 " of keys", heads,
                            own);
    return repeat_each(b, x, HEADS, heads / own);
}

/* The mask as numbers to add. It hides the keys that it is too short for. */
static struct value *additive_mask(struct builder *b, const struct node *node, struct value *mask,
                                   const struct value *scores)
{
    if (!require_rank(b, mask, "the mask", 1, 4))
        return mask;
    if (mask->dtype == GPUD_BOOL)
        mask = ir_where(b, mask, like(b, scores, 0), like(b, scores, -INFINITY));
    uint64_t hidden;
    element_set_extreme(scores->dtype, &hidden, false);
    mask = ir_cast(b, mask, scores->dtype);
    const int last = mask->shape.rank - 1;
    if (builder_failed(b))
        return mask;
    const int64_t columns = mask->shape.dims[last];
    if (columns != 1 || node->opset >= FIRST_SHORT_MASK_OPSET)
        mask = ir_pad(b, mask, last, 0, scores->shape.dims[WIDTH] - columns, &hidden);
    return ir_expand(b, mask, scores->shape);
}

/* The keys from these on are padding. NULL if there is none. */
static struct value *key_lengths(struct builder *b, const struct node *node,
                                 const struct value *scores)
{
    struct value *lengths = node_optional(node, IN_LENGTHS);
    return lengths ? ir_reshape(b, lengths, SHAPE(scores->shape.dims[BATCH], 1, 1, 1)) : NULL;
}

/* How far each key lies after each query. The queries follow the past, or end with the keys. */
static struct value *key_distances(struct builder *b, const struct node *node,
                                   const struct value *scores)
{
    const struct value *past = node_optional(node, IN_PAST_KEY);
    struct value *lengths = past ? NULL : key_lengths(b, node, scores);
    const int64_t shift =
        past ? past->shape.dims[POSITIONS] : (lengths ? -scores->shape.dims[POSITIONS] : 0);
    builder_require_fixed(b, shift);
    struct value *query = add(b, positions(b, scores, POSITIONS), ir_int(b, GPUD_INT64, shift));
    return subtract(b, positions(b, scores, WIDTH), lengths ? add(b, query, lengths) : query);
}

/* Hides the keys for which x > limit. */
static struct value *hide_beyond(struct builder *b, struct value *bias, struct value *x,
                                 int64_t limit)
{
    return ir_where(b, map2(b, MAP_LE, x, ir_int(b, GPUD_INT64, limit)), bias,
                    like(b, bias, -INFINITY));
}

/* What all the kinds of mask add to the scores; the scalar 0 if there are none. */
static struct value *mask_bias(struct builder *b, const struct node *node,
                               const struct value *scores)
{
    struct value *mask = node_optional(node, IN_MASK), *lengths = key_lengths(b, node, scores);
    struct value *bias = mask ? additive_mask(b, node, mask, scores) : like(b, scores, 0);
    const int64_t left = attr_int(b, node, "left_window_size", -1);
    const int64_t right =
        attr_int(b, node, "is_causal", 0) ? 0 : attr_int(b, node, "right_window_size", -1);
    if (left >= 0)
        bias = hide_beyond(b, bias, map1(b, MAP_NEG, key_distances(b, node, scores)), left);
    if (right >= 0)
        bias = hide_beyond(b, bias, key_distances(b, node, scores), right);
    if (lengths)
        bias = hide_beyond(b, bias, subtract(b, positions(b, scores, WIDTH), lengths), -1);
    return bias;
}

static struct value *capped(struct builder *b, const struct node *node, struct value *scores)
{
    const double cap = attr_float(b, node, "softcap", 0);
    return cap > 0 ? scaled(b, map1(b, MAP_TANH, scaled(b, scores, 1 / cap)), cap) : scores;
}

/* Fills in what follows the product, stages[0], as qk_matmul_output_mode numbers it. */
static void weigh_keys(struct builder *b, const struct node *node, struct value *stages[4])
{
    struct value *bias = mask_bias(b, node, stages[0]);
    const bool has_mask = bias->shape.rank > 0;
    stages[1] = capped(b, node, stages[0]);
    stages[2] = has_mask ? add(b, stages[1], bias) : stages[1];
    if (node->opset < FIRST_CAP_BEFORE_MASK_OPSET && stages[1] == stages[0]) {
        stages[1] = stages[2];
    } else if (node->opset < FIRST_CAP_BEFORE_MASK_OPSET) {
        /* These opsets were published with the mask before the cap. What it hides stays hidden. */
        stages[1] = add(b, stages[0], bias);
        stages[2] = ir_where(b, map2(b, MAP_LE, bias, like(b, bias, HIDING_BIAS)), stages[2],
                             capped(b, node, stages[1]));
    }
    stages[3] = softmax(b, stages[2], 1U << WIDTH);
    if (has_mask) {
        /* A query that sees no key gives zeros. */
        struct value *most = ir_reduce(b, MAP_MAX, stages[2], 1U << WIDTH);
        stages[3] = ir_where(b, map2(b, MAP_EQ, most, like(b, most, -INFINITY)), like(b, most, 0),
                             stages[3]);
    }
}

static struct value *lower_attention(struct builder *b, const struct node *node)
{
    struct value *q = by_head(b, node, IN_Q, "q_num_heads");
    struct value *k = remembered(b, node, IN_K, IN_PAST_KEY, q->shape.dims[HEADS]);
    struct value *v = remembered(b, node, IN_V, IN_PAST_VALUE, q->shape.dims[HEADS]);
    const int64_t shown = attr_int(b, node, "qk_matmul_output_mode", 0);
    if (!builder_require_fixed(b, q->shape.dims[WIDTH]) || shown < 0 || shown > 3)
        return builder_fail(b, GPUD_INVALID,
                            "attribute 'qk_matmul_output_mode' is %" PRId64 "; expected 0 to 3",
                            shown);
    const double scale = attr_float(b, node, "scale", 1 / sqrt((double)q->shape.dims[WIDTH]));

    /* Scaling the queries first keeps the product within the range of float16. */
    struct value *stages[4];
    stages[0] = widened(b, ir_matmul(b, scaled(b, q, scale), ir_move_axis(b, k, WIDTH, POSITIONS)));
    weigh_keys(b, node, stages);
    node_set_output(node, 3, ir_cast(b, stages[shown], q->dtype));
    struct value *y = ir_matmul(b, ir_cast(b, stages[3], v->dtype), v);
    return like_first_input(b, node, ir_cast(b, y, q->dtype));
}

/* The cosines or the sines, as [batch, 1, positions, pairs]. */
static struct value *angles(struct builder *b, const struct node *node, size_t index,
                            struct shape shape)
{
    struct value *table = node_input(b, node, index);
    if (node_optional(node, 3))
        table = take(b, table, node_indices(b, node, 3), 0);
    require_rank(b, table, "a cache", 3, 3);
    return ir_expand(b, unsqueeze(b, table, HEADS), shape);
}

static struct value *lower_rotary_embedding(struct builder *b, const struct node *node)
{
    struct value *x = by_head(b, node, 0, "num_heads");
    const int64_t width = x->shape.dims[WIDTH];
    int64_t turned = attr_int(b, node, "rotary_embedding_dim", 0);
    turned = turned ? turned : width;
    if (!builder_require_fixed(b, width) || turned < 0 || turned > width || turned % 2 != 0)
        return builder_fail(b, GPUD_INVALID, "cannot rotate %" PRId64 " of a width of %" PRId64,
                            turned, width);

    const bool interleaved = attr_int(b, node, "interleaved", 0) != 0;
    const int64_t pairs = turned / 2, step = interleaved ? 2 : 1;
    struct value *real = ir_slice(b, x, WIDTH, 0, pairs, step);
    struct value *imaginary = ir_slice(b, x, WIDTH, interleaved ? 1 : pairs, pairs, step);
    struct value *cosine = angles(b, node, 1, real->shape), *sine = angles(b, node, 2, real->shape);
    const int axis = interleaved ? WIDTH + 1 : WIDTH;
    struct value *halves[] = {
        unsqueeze(b, subtract(b, multiply(b, cosine, real), multiply(b, sine, imaginary)), axis),
        unsqueeze(b, add(b, multiply(b, sine, real), multiply(b, cosine, imaginary)), axis),
    };
    struct value *parts[] = {merge_axes(b, ir_concat(b, halves, 2, axis), WIDTH, WIDTH + 2),
                             ir_slice(b, x, WIDTH, turned, width - turned, 1)};
    return like_first_input(b, node, ir_concat(b, parts, 2, WIDTH));
}

const struct op_def attention_ops[] = {
    {"Attention", .inputs = {3, 7}, .outputs = 4,
     .attributes = "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap "
                   "softmax_precision left_window_size right_window_size",
     .lower = lower_attention,
     .limits = "Before opset 25, softcap comes after the mask, as in onnx 1.21"},
    {"RotaryEmbedding", .inputs = {3, 4},
     .attributes = "interleaved num_heads rotary_embedding_dim", .lower = lower_rotary_embedding},
    {0},
};
