/* recipes.c: models that between them reach every primitive, type and fast path, on odd shapes. */
#include <math.h>
#include <string.h>

#include "sample.h"

static const gpud_dtype all_dtypes[] = {
    GPUD_FLOAT32, GPUD_FLOAT64, GPUD_FLOAT16, GPUD_BFLOAT16, GPUD_INT8,   GPUD_INT16, GPUD_INT32,
    GPUD_INT64,   GPUD_UINT8,   GPUD_UINT16,  GPUD_UINT32,   GPUD_UINT64, GPUD_BOOL,
};

static bool is_defined(enum map_op op, gpud_dtype dtype)
{
    enum map_class applies = map_ops[op].applies;
    return !(applies == ON_NUMBERS && dtype == GPUD_BOOL) &&
           !(applies == ON_FLOATS && !dtype_is_float(dtype)) &&
           !(applies == ON_BITS && dtype_is_float(dtype));
}

static void every_operation(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *x = c->in[0], *y = c->in[1];
    for (enum map_op op = MAP_NEG; op < MAP_WHERE; op++) {
        if (is_defined(op, x->dtype))
            give(c, map_ops[op].operands == 1 ? map1(b, op, x) : map2(b, op, x, y));
    }
    give(c, ir_where(b, map2(b, MAP_LT, x, y), x, y));
    for (size_t i = 0; i < ARRAY_LEN(all_dtypes); i++)
        give(c, ir_cast(b, x, all_dtypes[i]));
    give(c, ir_reduce(b, MAP_MAX, x, 1 << 1));
    give(c, ir_argsort(b, x, false));
    give(c, ir_argsort(b, y, true));
}

#define OF_TYPE(dtype)                                                                 \
    {                                                                                  \
#dtype, every_operation,                                                       \
            {{2, {ROWS, 77 } }, {2, {ROWS, 77 } } }, {dtype, dtype }, .extremes = true \
    }

const struct recipe type_recipes[] = {
    OF_TYPE(GPUD_FLOAT32),
    OF_TYPE(GPUD_FLOAT64),
    OF_TYPE(GPUD_FLOAT16),
    OF_TYPE(GPUD_BFLOAT16),
    OF_TYPE(GPUD_INT8),
    OF_TYPE(GPUD_INT32),
    OF_TYPE(GPUD_INT64),
    OF_TYPE(GPUD_UINT16),
    OF_TYPE(GPUD_UINT64),
    OF_TYPE(GPUD_BOOL),
    {0},
};

static void movements(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *x = c->in[0], *turned = ir_permute(b, x, (int[]){0, 3, 1, 2});
    int64_t rows = x->shape.dims[0];
    const float half = 0.5F;
    give(c, ir_slice(b, ir_reshape(b, turned, SHAPE(rows, 10, 28)), 2, 27, 9, -3));
    give(c, ir_pad(b, ir_pad(b, turned, 1, 2, 1, &half), 3, 0, 1, NULL));
    give(c, ir_concat(b, (struct value *[]){x, map1(b, MAP_EXP, x), ir_slice(b, x, 2, 1, 2, 1)}, 3,
                      2));
    give(c, ir_move_axis(b, x, 0, 2));
    give(c, ir_slice(b, x, 1, 0, 0, 1));
    give(c, map2(b, MAP_ADD, x, ir_cast(b, ir_iota(b, 8), GPUD_FLOAT32)));
}

static void reductions(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *x = c->in[0];
    int64_t rows = x->shape.dims[0];
    static const int64_t lengths[] = {3, 7, 24, 140, 384, 13440};
    for (size_t i = 0; i < ARRAY_LEN(lengths); i++) {
        struct value *lines = ir_reshape(b, x, SHAPE(rows, 13440 / lengths[i], lengths[i]));
        give(c, softmax(c, lines));
        give(c, ir_reduce(b, MAP_MIN, lines, 1 << 1));
    }
    give(c, ir_reduce(b, MAP_ADD, ir_reshape(b, x, SHAPE(rows, 6, 35, 64)), 1 << 1 | 1 << 3));
    give(c, ir_cumsum(b, ir_reshape(b, x, SHAPE(rows, 192, 70))));
    give(c, ir_argsort(b, ir_reshape(b, x, SHAPE(rows, 12, 1120)), true));
    for (size_t i = 0; i < ARRAY_LEN(lengths) - 1; i++)
        give(c,
             ir_argsort(b, ir_reshape(b, x, SHAPE(rows, 13440 / lengths[i], lengths[i])), i % 2));
    give(c, ir_argsort(b, ir_reshape(b, x, SHAPE(rows, 4, 3360)), false));
    give(c, ir_reduce(b, MAP_ADD, ir_reshape(b, x, SHAPE(rows, 4480, 3)), 1 << 2));
    give(c, ir_reduce(b, MAP_ADD, ir_window(b, x, 1, 25, 1, 1), 1 << 2));
}

static void indexing(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *x = c->in[0], *indices = c->in[1];
    struct value *updates = ir_gather(b, x, indices, 1);
    give(c, updates);
    give(c, ir_gather(b, weights(c, 1, SHAPE(1, 5, 24)), indices, 1));
    give(c, ir_scatter(b, MAP_NONE, x, indices, map1(b, MAP_EXP, updates), 1));
    give(c, ir_scatter(b, MAP_ADD, x, indices, updates, 1));
    give(c, ir_scatter(b, MAP_MAX, x, indices, map1(b, MAP_NEG, updates), 1));
}

static void narrow_layers(struct canvas *c)
{
    struct value *h = map1(c->b, MAP_TANH, dense_layer(c, c->in[0], 37));
    h = map2(c->b, MAP_ADD, h, dense_layer(c, map1(c->b, MAP_RELU, dense_layer(c, h, 101)), 37));
    h = ir_concat(c->b, (struct value *[]){h, c->in[0]}, 2, 1);
    give(c, softmax(c, dense_layer(c, h, 7)));
    give(c, dense_layer(c, h, 1));
}

static void wide_layers(struct canvas *c)
{
    struct value *h = map1(c->b, MAP_RELU, dense_layer(c, c->in[0], 424));
    h = map2(c->b, MAP_ADD, h, map1(c->b, MAP_RELU, dense_layer(c, h, 424)));
    h = map1(c->b, MAP_SIGMOID, dense_layer(c, h, 203));
    give(c, dense_layer(c, h, 5));
    give(c, h);
}

static const struct conv_geometry same = {1, {1, 1, 1}, {1, 1, 1}, {0, 1, 1}};
static const struct conv_geometry valid = {1, {1, 1, 1}, {1, 1, 1}};

static void tower_of(struct canvas *c, int64_t filters)
{
    struct builder *b = c->b;
    struct value *h = map1(b, MAP_RELU, conv(c, ir_move_axis(b, c->in[0], 1, 4), filters, 3, same));
    for (int block = 0; block < 2; block++) {
        struct value *inner = map1(b, MAP_RELU, conv(c, h, filters, 3, same));
        h = map1(b, MAP_RELU, map2(b, MAP_ADD, h, conv(c, inner, filters, 3, same)));
    }
    for (int64_t width = 3; width <= 16; width += 13) {
        struct value *head = ir_move_axis(b, map1(b, MAP_RELU, conv(c, h, width, 1, valid)), 4, 1);
        head = ir_reshape(b, head, SHAPE(h->shape.dims[0], shape_span(&head->shape, 1, 5)));
        give(c, dense_layer(c, head, 9));
    }
}

static void odd_tower(struct canvas *c)
{
    tower_of(c, 20);
}

static void tower_64(struct canvas *c)
{
    tower_of(c, 64);
}

static void tower_128(struct canvas *c)
{
    tower_of(c, 128);
}

static void tower_256(struct canvas *c)
{
    tower_of(c, 256);
}

static void odd_convolutions(struct canvas *c)
{
    struct builder *b = c->b;
    const float lowest = -INFINITY;
    struct value *h =
        conv(c, c->in[0], 12, 3, (struct conv_geometry){1, {1, 2, 1}, {1, 1, 2}, {0, 1, 0}});
    give(c, conv(c, h, 12, 3, (struct conv_geometry){12, {1, 1, 1}, {1, 1, 1}, {0, 1, 1}}));
    give(c, conv(c, h, 6, 2, (struct conv_geometry){3, {1, 1, 1}, {1, 1, 1}}));
    for (int axis = 2; axis <= 3; axis++)
        h = ir_window(b, ir_pad(b, h, axis, 1, 1, &lowest), axis, 3, 2, 1);
    give(c, ir_reduce(b, MAP_MAX, h, 3 << 5));
}

static void strided_stems(struct canvas *c)
{
    struct value *image = ir_move_axis(c->b, c->in[0], 1, 4);
    give(c, conv(c, image, 10, 7, (struct conv_geometry){1, {1, 2, 2}, {1, 1, 1}, {0, 3, 3}}));
    give(c, conv(c, image, 8, 4, (struct conv_geometry){1, {1, 4, 3}, {1, 1, 1}, {0, 0, 1}}));
    give(c, conv(c, image, 8, 4, (struct conv_geometry){1, {1, 4, 4}, {1, 1, 1}}));
}

static void attend(struct canvas *c, int64_t count, int64_t size, struct value *mask)
{
    struct builder *b = c->b;
    struct value *x = c->in[0], *queries = heads(c, x, count, size);
    struct value *scores = ir_matmul(b, queries, ir_move_axis(b, heads(c, x, count, size), 2, 3));
    scores = map2(b, MAP_MUL, scores, ir_float(b, GPUD_FLOAT32, 4 / sqrt((double)size)));
    scores = mask ? map2(b, MAP_ADD, scores, mask) : scores;
    struct value *mixed = ir_matmul(b, softmax(c, scores), heads(c, x, count, size));
    mixed = ir_reshape(b, ir_move_axis(b, mixed, 1, 2),
                       SHAPE(x->shape.dims[0], x->shape.dims[1], count * size));
    give(c, map2(b, MAP_ADD, x, dense_layer(c, mixed, x->shape.dims[2])));
}

static void attention(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *hidden = map2(b, MAP_LT, c->in[1], ir_float(b, GPUD_FLOAT32, 0));
    attend(c, 3, 32, NULL);
    attend(c, 2, 64, ir_where(b, hidden, ir_float(b, GPUD_FLOAT32, -1e9), c->in[1]));
    attend(c, 2, 5, NULL);
    attend(c, 1, 40, NULL);
}

/* Scores that rise from key to key, so that a softmax's base must leap again and again; that do so
 * far from zero; and that fall. */
static void steep_attention(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *keys = ir_cast(b, ir_iota(b, c->in[0]->shape.dims[1]), GPUD_FLOAT32);
    struct value *ramp = map2(b, MAP_MUL, keys, ir_float(b, GPUD_FLOAT32, 0.125));
    attend(c, 1, 64, ramp);
    attend(c, 1, 128, map2(b, MAP_SUB, ramp, ir_float(b, GPUD_FLOAT32, 100)));
    attend(c, 2, 24, map1(b, MAP_NEG, ramp));
}

/* Zeros for the keys within a distance before and after their query, and elsewhere `fill`. */
static struct value *band_mask(struct canvas *c, int64_t before, int64_t after, double fill)
{
    struct builder *b = c->b;
    struct value *keys = ir_iota(b, c->in[0]->shape.dims[1]);
    struct value *ahead = map2(b, MAP_SUB, keys, ir_reshape(b, keys, SHAPE(value_count(keys), 1)));
    struct value *hidden = map2(b, MAP_OR, map2(b, MAP_LT, ahead, ir_int(b, GPUD_INT64, -before)),
                                map2(b, MAP_LT, ir_int(b, GPUD_INT64, after), ahead));
    return ir_where(b, hidden, ir_float(b, GPUD_FLOAT32, fill), ir_float(b, GPUD_FLOAT32, 0));
}

/* Causal; sliding; only discouraging; and two bands, which are no band together. */
static void banded_attention(struct canvas *c)
{
    attend(c, 2, 32, band_mask(c, 1000, 0, -INFINITY));
    attend(c, 1, 24, band_mask(c, 70, 9, -1e9));
    attend(c, 1, 16, band_mask(c, 3, 3, -2));
    attend(c, 1, 8, map2(c->b, MAP_ADD, band_mask(c, 3, 3, -2), band_mask(c, 99, 0, -1e9)));
}

/* The keys are computed after their product, and two queries share each. Then windows of tokens. */
static void shared_heads(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *x = c->in[0], *parts[3];
    const int64_t rows = x->shape.dims[0], tokens = x->shape.dims[1];
    for (int i = 0; i < 2; i++) {
        struct value *own = heads(c, x, 3, 24);
        own = i ? own : map2(b, MAP_MUL, own, weights(c, 1, SHAPE(tokens, 24)));
        own = ir_expand(b, ir_reshape(b, own, SHAPE(rows, 3, 1, tokens, 24)),
                        SHAPE(rows, 3, 2, tokens, 24));
        parts[i] = ir_reshape(b, own, SHAPE(rows, 6, tokens, 24));
    }
    struct value *scores = ir_matmul(b, heads(c, x, 6, 24), ir_move_axis(b, parts[0], 2, 3));
    give(c, ir_matmul(b, softmax(c, scores), parts[1]));

    const struct shape windows = SHAPE(rows, 3, tokens / 3, 2, 16);
    for (int i = 0; i < 3; i++)
        parts[i] = ir_move_axis(b, ir_reshape(b, dense_layer(c, x, 32), windows), 3, 2);
    scores = ir_matmul(b, parts[0], ir_move_axis(b, parts[1], 3, 4));
    struct value *mixed = ir_move_axis(b, ir_matmul(b, softmax(c, scores), parts[2]), 2, 3);
    give(c, dense_layer(c, ir_reshape(b, mixed, SHAPE(rows, tokens, 32)), 8));
}

static void ensemble(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *h = map1(b, MAP_TANH, ir_matmul(b, c->in[0], weights(c, 11, SHAPE(5, 11, 36))));
    h = map2(b, MAP_ADD, ir_matmul(b, h, weights(c, 36, SHAPE(5, 36, 40))),
             weights(c, 9, SHAPE(5, 1, 40)));
    give(c, ir_matmul(b, map1(b, MAP_RELU, h), weights(c, 40, SHAPE(5, 40, 3))));
}

static void constant_operands(struct canvas *c)
{
    give(c, ir_matmul(c->b, weights(c, 5, SHAPE(7, 5)), c->in[0]));
    give(c, ir_matmul(c->b, weights(c, 5, SHAPE(3, 2, 5)), c->in[0]));
    give(c, ir_matmul(c->b, c->in[0], weights(c, 9, SHAPE(3, 9, 1))));
}

static void mixed_rows(struct canvas *c)
{
    struct value *h = dense_layer(c, c->in[0], 6);
    give(c, map2(c->b, MAP_SUB, h, ir_reduce(c->b, MAP_MAX, h, 1 << 0)));
}

/* Wide enough for every tile, with epilogues that read a row, a column and a whole array. */
static void token_layers(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *x = c->in[0], *h = dense_layer(c, x, 384);
    h = map2(b, MAP_MUL, h, map1(b, MAP_ERF, h));
    h = map2(b, MAP_MUL, dense_layer(c, h, 72), ir_reduce(b, MAP_MAX, x, 1 << 2));
    give(c, map2(b, MAP_ADD, x, map2(b, MAP_MUL, h, weights(c, 1, SHAPE(72)))));
    give(c, ir_move_axis(b, map1(b, MAP_TANH, dense_layer(c, x, 96)), 1, 2));
}

static struct value *centred(struct canvas *c, struct value *x)
{
    return map2(c->b, MAP_SUB, x, ir_reduce(c->b, MAP_MAX, x, 1 << 2));
}

/* Hidden layers that are too wide to hold and end within a chunk; and one that is deep. */
static void feed_forward(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *x = centred(c, dense_layer(c, c->in[0], 200));
    x = map2(b, MAP_ADD, x, dense_layer(c, swish(c, dense_layer(c, x, 344)), 200));
    x = dense_layer(c, map1(b, MAP_RELU, dense_layer(c, centred(c, x), 296)), 40);
    x = swish(c, dense_layer(c, x, 4136));
    give(c, ir_reduce(b, MAP_MAX, x, 1 << 1));
    give(c, swish(c, dense_layer(c, x, 72)));
}

/* A graph network's messages: gathers, narrow layers, a norm and a residual. */
static void messages(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *edges = swish(c, dense_layer(c, c->in[0], 128));
    struct value *ends = ir_gather(b, dense_layer(c, c->in[1], 128), c->in[2], 1);
    struct value *h = dense_layer(c, ir_concat(b, (struct value *[]){edges, ends}, 2, 2), 88);
    h = dense_layer(c, map1(b, MAP_RELU, h), 128);
    h = map2(b, MAP_ADD, edges, map2(b, MAP_SUB, h, ir_reduce(b, MAP_MAX, h, 1 << 2)));
    give(c, h);
    for (int i = 0; i < 3; i++)
        h = map1(b, MAP_TANH, dense_layer(c, h, 37));
    give(c, h);
}

/* Rows that are added to the nodes that they go to, with long and with short packets. */
static void summed_messages(struct canvas *c)
{
    struct builder *b = c->b;
    for (int64_t width = 136; width >= 40; width -= 96) {
        struct value *h = dense_layer(c, swish(c, dense_layer(c, c->in[0], width)), width);
        struct value *zeros =
            ir_expand(b, ir_float(b, GPUD_FLOAT32, 0), SHAPE(h->shape.dims[0], 6, width));
        give(c, dense_layer(c, ir_scatter(b, MAP_ADD, zeros, c->in[1], centred(c, h), 1), 8));
    }
}

static void inverted_bottleneck(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *x = conv(c, c->in[0], 16, 3, same), *h = swish(c, conv(c, x, 72, 1, valid));
    give(c, conv(c, h, 72, 5, (struct conv_geometry){72, {1, 2, 2}, {1, 1, 1}, {0, 2, 2}}));
    h = swish(c, conv(c, h, 72, 7, (struct conv_geometry){72, {1, 1, 1}, {1, 1, 1}, {0, 3, 3}}));
    h = map2(b, MAP_MUL, h, map1(b, MAP_SIGMOID, ir_reduce(b, MAP_MAX, h, 1 << 2 | 1 << 3)));
    give(c, map2(b, MAP_ADD, x, conv(c, h, 16, 3, same)));
    give(c,
         swish(c, conv(c, h, 128, 3, (struct conv_geometry){1, {1, 2, 1}, {1, 1, 2}, {0, 1, 2}})));
    give(c, conv(c, swish(c, conv(c, x, 32, 3, same)), 64, 3, valid));
}

/* Filters that need one, two and three steps on the tensor cores, with any padding. */
static void depthwise_layers(struct canvas *c)
{
    struct value *h = swish(c, conv(c, c->in[0], 40, 1, valid));
    for (int64_t size = 2; size <= 11; size += 3)
        h = swish(c,
                  conv(c, h, 40, size,
                       (struct conv_geometry){40, {1, 1, 1}, {1, 1, 1}, {0, size / 2, size / 3}}));
    give(c, h);
    h = ir_reshape(c->b, h, SHAPE(h->shape.dims[0], 1, 1, h->shape.dims[2] * h->shape.dims[3], 40));
    give(c, ir_conv(c->b, h, weights(c, 31, SHAPE(40, 1, 1, 31, 1)),
                    &(struct conv_geometry){40, {1, 1, 1}, {1, 1, 1}, {0, 0, 15}}));
}

/* Stride 1 with widths that no tower has, and with uneven filters and padding. */
static void board_layers(struct canvas *c)
{
    struct value *x = conv(c, c->in[0], 48, 3, same), *h = swish(c, conv(c, x, 96, 3, same));
    h = swish(c, map2(c->b, MAP_ADD, x, conv(c, h, 48, 3, same)));
    h = conv(c, h, 32, 4, (struct conv_geometry){1, {1, 1, 1}, {1, 1, 2}, {0, 1, 4}});
    give(c, conv(c, h, 24, 3, valid));
    give(c, swish(c, conv(c, c->in[0], 120, 3, same)));
}

static void volume_layers(struct canvas *c)
{
    const struct conv_geometry padded = {1, {1, 1, 1}, {2, 1, 1}, {1, 1, 1}};
    struct value *h = swish(c, conv(c, swish(c, conv(c, c->in[0], 40, 3, padded)), 72, 3, padded));
    give(c, conv(c, h, 40, 3, (struct conv_geometry){1, {2, 1, 2}, {1, 1, 1}, {1, 0, 1}}));
    give(c, conv(c, h, 40, 3, (struct conv_geometry){1, {2, 1, 1}, {1, 1, 1}, {0, 1, 1}}));
}

/* Groups that are joined, that fill a patch, and that are wide enough for the copy engine. */
static void grouped_layers(struct canvas *c)
{
    struct conv_geometry g = same;
    struct value *h = swish(c, conv(c, c->in[0], 144, 3, same));
    static const int64_t groups[] = {36, 9, 3, 72};
    for (size_t i = 0; i < ARRAY_LEN(groups); i++) {
        g.groups = groups[i];
        h = swish(c, conv(c, h, 144, 3, g));
    }
    g = (struct conv_geometry){2, {1, 1, 1}, {1, 1, 1}};
    give(c, conv(c, h, 80, 1, g));
}

static void volume_groups(struct canvas *c)
{
    struct conv_geometry g = {1, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}};
    struct value *h = swish(c, conv(c, swish(c, conv(c, c->in[0], 16, 3, g)), 24, 3, g));
    g.groups = 24;
    g.dilations[2] = 5;
    give(c, conv(c, h, 24, 3, g));
}

static struct value *along_line(struct canvas *c, struct value *x, int64_t groups, int64_t dilation,
                                int64_t pad)
{
    const struct conv_geometry g = {groups, {1, 1, 1}, {1, 1, dilation}, {0, 0, pad}};
    const int64_t depth = x->shape.dims[4] / groups;
    return ir_conv(c->b, x, weights(c, 3 * depth, SHAPE(72, 1, 1, 3, depth)), &g);
}

/* Padded before the filter or cut after it, with taps that are near and far. */
static void causal_layers(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *h = c->in[0];
    for (int64_t dilation = 1; dilation <= 144; dilation *= 12) {
        h = map1(b, MAP_TANH,
                 along_line(c, ir_pad(b, h, 3, 2 * dilation, 0, NULL), 1, dilation, 0));
        h = map1(b, MAP_TANH,
                 ir_slice(b, along_line(c, h, dilation == 144 ? 72 : 1, dilation, 2 * dilation), 3,
                          0, h->shape.dims[3], 1));
    }
    give(c, h);
}

/* Kernels that read or write across their rows, and columns that take several warps. */
static void transpositions(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *x = dense_layer(c, c->in[0], 176), *turned = ir_move_axis(b, x, 1, 2);
    struct value *mixed = ir_move_axis(b, dense_layer(c, turned, x->shape.dims[1]), 1, 2);
    give(c, dense_layer(c, softmax(c, map2(b, MAP_ADD, x, mixed)), 8));
    give(c, map1(b, MAP_TANH, ir_move_axis(b, c->in[0], 1, 2)));
    give(c, map2(b, MAP_SUB, x, ir_reduce(b, MAP_MAX, x, 1 << 1)));
}

static void group_norm(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *h = conv(c, c->in[0], 32, 3, same), *image = ir_move_axis(b, h, 4, 1);
    const int64_t rows = h->shape.dims[0], length = shape_span(&h->shape, 1, 5) / 4;
    struct value *groups = ir_reshape(b, image, SHAPE(rows, 4, length));
    struct value *share = ir_float(b, GPUD_FLOAT32, 1 / (double)length);
    struct value *mean = map2(b, MAP_MUL, ir_reduce(b, MAP_ADD, groups, 1 << 2), share);
    groups = map2(b, MAP_SUB, groups, mean);
    struct value *squares = ir_reduce(b, MAP_ADD, map2(b, MAP_MUL, groups, groups), 1 << 2);
    groups = map2(b, MAP_DIV, groups, map1(b, MAP_SQRT, map2(b, MAP_MUL, squares, share)));
    h = ir_move_axis(b, ir_reshape(b, groups, image->shape), 1, 4);
    give(c, conv(c, swish(c, h), 3, 3, same));
}

static void recur(struct canvas *c, struct value *x, bool reversed)
{
    struct builder *b = c->b;
    const int64_t width = x->shape.dims[2];
    struct value *start = ir_slice(b, x, 1, 0, 1, 1);
    struct value *turn = ir_loop_begin(b, x->shape.dims[1]), *state = ir_carried(b, turn, start);
    struct value *fed =
        map2(b, MAP_MUL, dense_layer(c, state, width), ir_float(b, GPUD_FLOAT32, 0.5));
    struct value *next =
        map1(b, MAP_TANH, map2(b, MAP_ADD, fed, ir_at_turn(b, turn, x, 1, reversed)));
    struct value *loop = ir_loop_end(b, turn, &(struct loop_body){1, 1, &state, &next, &next});
    give(c, ir_loop_final(b, loop, 0));
    give(c, ir_loop_stacked(b, loop, 0, 1, reversed));
}

static void recurrence(struct canvas *c)
{
    recur(c, dense_layer(c, c->in[0], 20), false);
    recur(c, dense_layer(c, c->in[0], 264), true);
}

static void two_directions(struct canvas *c)
{
    struct value *x = dense_layer(c, c->in[0], 72);
    recur(c, x, false);
    recur(c, x, true);
}

/* A cell with two states and any number of gates, which stops early in some rows. */
static struct value *gate(struct canvas *c, int64_t width, int count)
{
    struct builder *b = c->b;
    struct value *x = dense_layer(c, c->in[0], count * width), *gates[4];
    struct value *start = ir_slice(b, ir_slice(b, x, 1, 0, 1, 1), 2, 0, width, 1);
    struct value *turn = ir_loop_begin(b, x->shape.dims[1]);
    struct value *states[] = {ir_carried(b, turn, map1(b, MAP_TANH, start)),
                              ir_carried(b, turn, start)};
    struct value *sums = map2(b, MAP_ADD, dense_layer(c, states[0], count * width),
                              ir_at_turn(b, turn, x, 1, false));
    for (int i = 0; i < 4; i++)
        gates[i] = map1(b, MAP_SIGMOID, ir_slice(b, sums, 2, i % count * width, width, 1));
    struct value *kept = map2(b, MAP_SUB, map2(b, MAP_MUL, gates[0], states[1]),
                              map2(b, MAP_MUL, gates[1], gates[2]));
    struct value *goes_on = map2(b, MAP_LT, ir_float(b, GPUD_FLOAT32, -0.5),
                                 ir_at_turn(b, turn, ir_slice(b, c->in[0], 2, 0, 1, 1), 1, false));
    struct value *next[] = {
        ir_where(b, goes_on, map2(b, MAP_MUL, gates[3], map1(b, MAP_TANH, kept)), states[0]),
        ir_where(b, goes_on, kept, states[1])};
    struct value *loop = ir_loop_end(b, turn, &(struct loop_body){2, 1, states, next, next});
    give(c, ir_loop_final(b, loop, 1));
    return ir_loop_stacked(b, loop, 0, 1, false);
}

static void gated_recurrence(struct canvas *c)
{
    give(c, gate(c, 50, 3));
    give(c, gate(c, 128, 4));
    give(c, gate(c, 200, 2));
    give(c, gate(c, 376, 4));
}

/* Doubles the input until it is large. */
static void while_loop(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *turn = ir_loop_begin(b, 30);
    struct value *carried[] = {
        ir_carried(b, turn, c->in[0]),
        ir_carried(
            b, turn,
            ir_reshape(b, ir_cast(b, ir_float(b, GPUD_FLOAT32, 1), GPUD_BOOL), (struct shape){0}))};
    struct value *doubled = map2(b, MAP_ADD, carried[0], carried[0]);
    struct value *greatest = ir_reshape(b, ir_reduce(b, MAP_MAX, doubled, 3), (struct shape){0});
    struct value *next[] = {doubled, map2(b, MAP_LT, greatest, ir_float(b, GPUD_FLOAT32, 100))};
    give(c, ir_loop_final(
                b, ir_loop_end(b, turn, &(struct loop_body){2, 0, carried, next, NULL, carried[1]}),
                0));
}

const struct recipe network_recipes[] = {
    {"movements", movements, {{4, {ROWS, 5, 7, 8}}}},
    {"reductions", reductions, {{2, {ROWS, 13440}}}},
    {"indexing", indexing, {{3, {ROWS, 6, 4}}, {3, {ROWS, 9, 1}}}, {GPUD_FLOAT32, GPUD_INT32}},
    {"narrow layers", narrow_layers, {{2, {ROWS, 13}}}},
    {"wide layers", wide_layers, {{2, {ROWS, 84}}}},
    {"odd tower", odd_tower, {{5, {ROWS, 3, 1, 5, 4}}}},
    {"tower of 64", tower_64, {{5, {ROWS, 17, 1, 9, 9}}}},
    {"tower of 128", tower_128, {{5, {ROWS, 3, 1, 5, 7}}}},
    {"tower of 256", tower_256, {{5, {ROWS, 2, 1, 3, 4}}}},
    {"odd convolutions", odd_convolutions, {{5, {ROWS, 1, 11, 13, 5}}}},
    {"strided stems", strided_stems, {{5, {ROWS, 3, 1, 18, 21}}}},
    {"volume convolutions", odd_convolutions, {{5, {ROWS, 4, 7, 9, 2}}}},
    {"attention", attention, {{3, {ROWS, 77, 24}}, {4, {ROWS, 1, 1, 77}}}},
    {"even attention", attention, {{3, {ROWS, 48, 16}}, {4, {ROWS, 1, 48, 48}}}},
    {"short attention", attention, {{3, {ROWS, 3, 16}}, {4, {ROWS, 1, 1, 3}}}},
    {"long attention", attention, {{3, {ROWS, 333, 16}}, {4, {ROWS, 1, 1, 333}}}},
    {"steep attention", steep_attention, {{3, {ROWS, 250, 16}}}},
    {"banded attention", banded_attention, {{3, {ROWS, 333, 16}}}},
    {"shared attention", shared_heads, {{3, {ROWS, 39, 16}}}},
    {"ensemble", ensemble, {{2, {ROWS, 11}}}},
    {"messages",
     messages,
     {{3, {ROWS, 53, 5}}, {3, {ROWS, 6, 7}}, {3, {ROWS, 53, 1}}},
     {GPUD_FLOAT32, GPUD_FLOAT32, GPUD_INT32}},
    {"summed messages",
     summed_messages,
     {{3, {ROWS, 53, 5}}, {3, {ROWS, 53, 1}}},
     {GPUD_FLOAT32, GPUD_INT32}},
    {"token layers", token_layers, {{3, {ROWS, 45, 72}}}},
    {"feed forward", feed_forward, {{3, {ROWS, 45, 72}}}},
    {"depthwise layers", depthwise_layers, {{5, {ROWS, 1, 21, 35, 3}}}},
    {"inverted bottleneck", inverted_bottleneck, {{5, {ROWS, 1, 23, 19, 3}}}},
    {"board layers", board_layers, {{5, {ROWS, 1, 11, 10, 4}}}},
    {"volume layers", volume_layers, {{5, {ROWS, 5, 9, 7, 3}}}},
    {"grouped layers", grouped_layers, {{5, {ROWS, 1, 14, 13, 3}}}},
    {"volume groups", volume_groups, {{5, {ROWS, 6, 15, 14, 2}}}},
    {"causal layers", causal_layers, {{5, {ROWS, 1, 1, 371, 5}}}},
    {"transpositions", transpositions, {{3, {ROWS, 240, 40}}}},
    {"odd transpositions", transpositions, {{3, {ROWS, 91, 24}}}},
    {"group norm", group_norm, {{5, {ROWS, 1, 48, 40, 4}}}},
    {"small group norm", group_norm, {{5, {ROWS, 1, 7, 9, 4}}}},
    {"ragged group norm", group_norm, {{5, {ROWS, 1, 1, 1031, 8}}}},
    {"gated recurrence", gated_recurrence, {{3, {ROWS, 7, 6}}}},
    {"recurrence", recurrence, {{3, {ROWS, 9, 6}}}},
    {"two directions", two_directions, {{3, {ROWS, 9, 6}}}},
    {"while loop", while_loop, {{2, {ROWS, 5}}}},
    {"constant operands", constant_operands, {{4, {ROWS, 3, 5, 9}}}},
    {"mixed rows", mixed_rows, {{2, {ROWS, 11}}}},
    {0},
};

const struct recipe *recipe_named(const char *name)
{
    const struct recipe *const lists[] = {network_recipes, rewrite_recipes};
    for (size_t i = 0; i < ARRAY_LEN(lists); i++) {
        for (const struct recipe *recipe = lists[i]; recipe->name; recipe++) {
            if (strcmp(recipe->name, name) == 0)
                return recipe;
        }
    }
    return NULL;
}
