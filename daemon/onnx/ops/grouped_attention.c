/* GroupQueryAttention of com.microsoft: causal attention over a cache whose rows have their own
 * lengths. */
#include <inttypes.h>
#include <math.h>

#include "onnx/formula.h"
#include "onnx/operators.h"

enum {
    IN_QUERY,
    IN_KEY,
    IN_VALUE,
    IN_PAST_KEY,
    IN_PAST_VALUE,
    IN_LAST_POSITIONS,
    IN_TOTAL_LENGTH,
    IN_COSINES,
    IN_SINES,
    IN_POSITIONS,
    IN_BIAS,
    IN_COUNT
};

enum {
    BATCH,
    HEADS,
    POSITIONS,
    WIDTH
};

/* Each is [batch, heads, positions, width]. Without a key, the query holds all three. */
static void split_heads(struct builder *b, const struct node *node, struct value *parts[3])
{
    const int64_t shared = attr_int(b, node, "kv_num_heads", 0);
    const int64_t heads[] = {attr_int(b, node, "num_heads", 0), shared, shared};
    const bool is_packed = !node_optional(node, IN_KEY);
    if (min_i64(heads[0], shared) < 1 || max_i64(heads[0], shared) > INT32_MAX)
        builder_fail(b, GPUD_INVALID, "attributes 'num_heads' and 'kv_num_heads' must be positive");
    for (int64_t i = 0, first = 0; i < 3; first += is_packed ? heads[i] : 0, i++) {
        struct value *x = parts[i] = node_input(b, node, is_packed ? IN_QUERY : (size_t)i);
        if (!require_rank(b, x, "a query, a key or a value", 3, 3))
            return;
        const int64_t all = is_packed ? heads[0] + 2 * shared : heads[i];
        x = ir_slice(b, split_axis(b, x, 2, all, x->shape.dims[2] / all), 2, first, heads[i], 1);
        parts[i] = ir_move_axis(b, x, 2, HEADS);
    }
}

static struct value *rotated(struct builder *b, const struct node *node, struct value *x,
                             struct value *at)
{
    struct value *cosines = node_input(b, node, IN_COSINES);
    if (!require_rank(b, cosines, "a cache", 2, 2))
        return x;
    const int64_t turned = 2 * cosines->shape.dims[1];
    const int64_t interleaved = attr_int(b, node, "rotary_interleaved", 0);
    const struct attribute attributes[] = {{"rotary_embedding_dim", ATTR_INT, 1, .ints = &turned},
                                           {"interleaved", ATTR_INT, 1, .ints = &interleaved}};
    const struct node plain = {
        .attributes = attributes, .attribute_count = ARRAY_LEN(attributes), .taken = node->taken};
    return node_lower_as(b, &plain, "RotaryEmbedding",
                         (struct value *[]){x, cosines, node_input(b, node, IN_SINES), at}, 4);
}

/* A cache of `room` positions, with x from each row's `start` on and zeros after it. */
static struct value *appended(struct builder *b, struct value *past, struct value *x,
                              struct value *start, int64_t room)
{
    const int64_t count = x->shape.dims[POSITIONS];
    struct value *at = subtract(b, along_axis(b, ir_iota(b, room), POSITIONS, 4), start);
    struct value *zero = like(b, at, 0);
    struct value *y = ir_gather(b, ir_pad(b, x, POSITIONS, 0, 1, NULL),
                                clamp(b, at, zero, ir_int(b, GPUD_INT64, count)), POSITIONS);
    if (!past)
        return y;
    past = ir_pad(b, past, POSITIONS, 0, room - past->shape.dims[POSITIONS], NULL);
    return ir_where(b, map2(b, MAP_LT, at, zero), past, y);
}

/* What is added to the scores. `at` has the queries' positions, and `last` each row's last. */
static struct value *causal_bias(struct builder *b, const struct node *node, struct value *at,
                                 struct value *last, const struct value *keys)
{
    const int64_t room = keys->shape.dims[POSITIONS];
    const int64_t window = attr_int(b, node, "local_window_size", -1);
    struct value *back = subtract(b, map2(b, MAP_MIN, at, last), ir_iota(b, room));
    struct value *shown = map2(b, MAP_LE, like(b, back, 0), back);
    if (window > 0)
        shown = map2(b, MAP_AND, shown, map2(b, MAP_LT, back, ir_int(b, GPUD_INT64, window)));
    struct value *bias = node_optional(node, IN_BIAS);
    if (bias && require_rank(b, bias, "the bias", 4, 4))
        bias = ir_pad(b, bias, WIDTH, 0, room - bias->shape.dims[WIDTH], NULL);
    return ir_where(b, shown, bias ? bias : like(b, keys, 0), like(b, keys, -INFINITY));
}

static struct value *lower_grouped(struct builder *b, const struct node *node)
{
    struct value *query = node->inputs[IN_QUERY], *parts[] = {query, query, query};
    struct value *past = node_optional(node, IN_PAST_KEY);
    for (size_t i = IN_COUNT; i < node->input_count; i++)
        if (node->inputs[i])
            return builder_fail(b, GPUD_UNSUPPORTED, "input %zu is not supported", i);
    split_heads(b, node, parts);
    const int64_t total = node_int(b, node, IN_TOTAL_LENGTH);
    if (builder_failed(b) || (past && !require_rank(b, past, "the past", 4, 4)))
        return node->inputs[IN_QUERY];
    const int64_t rows = parts[IN_QUERY]->shape.dims[BATCH];
    const int64_t count = parts[IN_QUERY]->shape.dims[POSITIONS];
    if (!builder_require_fixed(b, count) || total < count)
        return builder_fail(b, GPUD_INVALID, "the total length, %" PRId64 ", is below %" PRId64,
                            total, count);

    /* The rows of a first prompt all start at 0, and are padded at their ends. */
    struct value *last = ir_reshape(
        b, ir_cast(b, node_indices(b, node, IN_LAST_POSITIONS), GPUD_INT64), SHAPE(rows, 1, 1, 1));
    struct value *start = subtract(b, last, ir_int(b, GPUD_INT64, count - 1));
    start = clamp(b, start, like(b, start, 0), ir_int(b, GPUD_INT64, total - count));
    struct value *at = add(b, start, unsqueeze(b, ir_iota(b, count), 1));
    for (int i = IN_QUERY; i <= IN_KEY && attr_int(b, node, "do_rotary", 0); i++) {
        struct value *given = node_optional(node, IN_POSITIONS);
        parts[i] =
            rotated(b, node, parts[i], given ? given : ir_reshape(b, at, SHAPE(rows, count)));
    }
    for (size_t i = IN_KEY; i <= IN_VALUE; i++) {
        parts[i] =
            appended(b, past ? node_input(b, node, IN_PAST_KEY + i - IN_KEY) : NULL, parts[i],
                     start, max_i64(total, past ? past->shape.dims[POSITIONS] : 0));
        node_set_output(node, i, parts[i]);
    }

    /* A scale or a cap of 0 asks for the default. */
    struct attribute attributes[2];
    struct node plain = {.attributes = attributes};
    for (int i = 0; i < 2; i++) {
        const char *name = i ? "softcap" : "scale";
        if (attr_float(b, node, name, 0) != 0)
            attributes[plain.attribute_count++] = *attr_find(node, name);
    }
    struct value *inputs[] = {parts[IN_QUERY], parts[IN_KEY], parts[IN_VALUE],
                              causal_bias(b, node, at, last, parts[IN_KEY])};
    struct value *y = node_lower_as(b, &plain, "Attention", inputs, ARRAY_LEN(inputs));
    return merge_axes(b, ir_move_axis(b, y, HEADS, 2), 2, 4);
}

static const char *lacks_form(const struct node *node)
{
    const struct attribute *smooth = attr_find(node, "smooth_softmax");
    const struct attribute *causal = attr_find(node, "causal");
    if (smooth && (smooth->type != ATTR_INT || smooth->ints[0] == 1))
        return "smooth_softmax";
    if (causal && !attr_is_set(node, "causal"))
        return "attention that is not causal";
    return attr_is_set(node, "qk_output") ? "qk_output" : NULL;
}

const struct op_def grouped_attention_ops[] = {
    {"GroupQueryAttention", .inputs = {1, VARIADIC}, .outputs = 4,
     .attributes = "causal do_rotary kv_num_heads local_window_size num_heads qk_output "
                   "rotary_interleaved scale smooth_softmax softcap",
     .lower = lower_grouped, .lacks = lacks_form,
     .limits = "causal, with no sinks, norms or quantized cache"},
    {0},
};
