/* rewrite_recipes.c: models that a pass of the compiler gives fewer steps or less work. */
#include "sample.h"

static const struct conv_geometry valid = {1, {1, 1, 1}, {1, 1, 1}};

static struct value *layer_norm(struct canvas *c, struct value *x)
{
    struct builder *b = c->b;
    const int last = x->shape.rank - 1;
    struct value *share = ir_float(b, GPUD_FLOAT32, 1 / (double)x->shape.dims[last]);
    x = map2(b, MAP_SUB, x, map2(b, MAP_MUL, ir_reduce(b, MAP_ADD, x, 1U << last), share));
    struct value *squares = ir_reduce(b, MAP_ADD, map2(b, MAP_MUL, x, x), 1U << last);
    x = map2(b, MAP_DIV, x, map1(b, MAP_SQRT, map2(b, MAP_MUL, squares, share)));
    return map2(b, MAP_MUL, x, weights(c, 1, SHAPE(x->shape.dims[last])));
}

static void odd_norms(struct canvas *c)
{
    struct value *h = swish(c, layer_norm(c, dense_layer(c, c->in[0], 301)));
    h = map2(c->b, MAP_ADD, h, dense_layer(c, softmax(c, dense_layer(c, h, 37)), 301));
    give(c, dense_layer(c, layer_norm(c, h), 8));
}

static void norm_of_an_input(struct canvas *c)
{
    give(c, dense_layer(c, layer_norm(c, c->in[0]), 8));
}

/* Each column is divided by its own norm, which is 0 / 0 in the extra ones. */
static void nan_in_extra_columns(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *h = dense_layer(c, c->in[0], 21);
    struct value *squares = ir_reduce(b, MAP_ADD, map2(b, MAP_MUL, h, h), 1 << 1);
    h = map2(b, MAP_DIV, h, map1(b, MAP_SQRT, squares));
    give(c, dense_layer(c, map2(b, MAP_ADD, h, dense_layer(c, h, 21)), 8));
}

static void odd_depthwise(struct canvas *c)
{
    struct value *h = swish(c, conv(c, c->in[0], 29, 1, valid));
    h = conv(c, h, 29, 3, (struct conv_geometry){29, {1, 1, 1}, {1, 1, 1}, {0, 1, 1}});
    give(c, conv(c, swish(c, h), 8, 1, valid));
}

/* A gate of two products, and then one of the halves of a product. */
static void gates(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *x = c->in[0];
    struct value *h = map2(b, MAP_MUL, swish(c, dense_layer(c, x, 88)), dense_layer(c, x, 88));
    h = dense_layer(c, h, 2 * INT64_C(67));
    h = map2(b, MAP_MUL, ir_slice(b, h, 2, 0, 67, 1), swish(c, ir_slice(b, h, 2, 67, 67, 1)));
    give(c, dense_layer(c, h, 8));
}

static void cell_for_each_token(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *h = dense_layer(c, c->in[0], 3 * INT64_C(64)),
                 *result = ir_slice(b, h, 2, 0, 64, 1);
    for (int64_t start = 64; start < h->shape.dims[2]; start += 64)
        result = map2(b, MAP_MUL, result, map1(b, MAP_SIGMOID, ir_slice(b, h, 2, start, 64, 1)));
    give(c, result);
}

static struct value *roll(struct builder *b, struct value *x, int axis, int64_t shift)
{
    const int64_t rest = x->shape.dims[axis] - shift;
    struct value *parts[] = {ir_slice(b, x, axis, rest, shift, 1),
                             ir_slice(b, x, axis, 0, rest, 1)};
    return ir_concat(b, parts, 2, axis);
}

static void rotary_embedding(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *h = heads(c, c->in[0], 3, 16);
    struct value *parts[] = {map1(b, MAP_NEG, ir_slice(b, h, 3, 8, 8, 1)),
                             ir_slice(b, h, 3, 0, 8, 1)};
    const struct shape table = SHAPE(h->shape.dims[2], 16);
    give(c, map2(b, MAP_ADD, map2(b, MAP_MUL, h, weights(c, 1, table)),
                 map2(b, MAP_MUL, ir_concat(b, parts, 2, 3), weights(c, 1, table))));
}

static void shifted_windows(struct canvas *c)
{
    struct value *h = roll(c->b, roll(c->b, dense_layer(c, c->in[0], 16), 1, 2), 2, 3);
    give(c, dense_layer(c, layer_norm(c, h), 8));
}

/* Each turn reads other elements of the state than it replaces. */
static void shift_register(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *turn = ir_loop_begin(b, 5), *state = ir_carried(b, turn, c->in[0]);
    struct value *next = map2(b, MAP_ADD, map1(b, MAP_TANH, state), roll(b, state, 1, 1));
    give(c, ir_loop_final(b, ir_loop_end(b, turn, &(struct loop_body){1, 0, &state, &next}), 0));
}

/* As an LSTM's, its turn stores two states and a result, after values that merging
 * makes needless. */
static void two_states(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *start = ir_slice(b, c->in[0], 1, 0, 1, 1), *turn = ir_loop_begin(b, 5);
    struct value *states[] = {ir_carried(b, turn, start), ir_carried(b, turn, start)};
    struct value *sums = map2(b, MAP_ADD, dense_layer(c, states[0], 16), states[1]);
    struct value *cell =
        map2(b, MAP_MUL, map1(b, MAP_SIGMOID, sums), ir_at_turn(b, turn, c->in[0], 1, false));
    struct value *next[] = {map2(b, MAP_MUL, sums, map1(b, MAP_TANH, cell)), cell};
    struct value *loop = ir_loop_end(b, turn, &(struct loop_body){2, 1, states, next, next});
    give(c, ir_loop_stacked(b, loop, 0, 1, false));
}

static void repeated_edges(struct canvas *c)
{
    struct builder *b = c->b;
    static const int32_t down[] = {1, 0, 1, 2, 3, 4, -2}, across[] = {0, 0, 1, 2, 3, 4, 5, -1, 4};
    struct value *h = conv(c, c->in[0], 8, 1, valid);
    h = ir_gather(b, h, ir_constant(b, GPUD_INT32, SHAPE(1, 1, 7, 1, 1), down), 2);
    h = ir_gather(b, h, ir_constant(b, GPUD_INT32, SHAPE(1, 1, 1, 9, 1), across), 3);
    give(c, conv(c, h, 8, 3, valid));
}

static void explicit_zeros(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *h = conv(c, c->in[0], 8, 1, valid);
    h = conv(c, ir_pad(b, ir_pad(b, h, 2, 1, 1, NULL), 3, 2, 2, NULL), 8, 3, valid);
    give(c, conv(c, ir_pad(b, h, 3, 1, 3, NULL), 8, 3, valid));
}

static void latent_for_each_point(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *points = c->in[0];
    struct value *parts[] = {
        points, ir_expand(b, c->in[1], SHAPE(points->shape.dims[0], points->shape.dims[1], 200))};
    give(c, dense_layer(c, swish(c, dense_layer(c, ir_concat(b, parts, 2, 2), 40)), 1));
}

static void learned_queries(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *keys = ir_move_axis(b, heads(c, c->in[0], 2, 16), 2, 3);
    struct value *scores = ir_matmul(b, weights(c, 16, SHAPE(2, 5, 16)), keys);
    struct value *mixed = ir_matmul(b, softmax(c, scores), heads(c, c->in[0], 2, 16));
    give(c, dense_layer(c, mixed, 8));
}

/* As PyTorch's exporter writes it, with its constants as initializers. */
static void attention_with_stored_constants(struct canvas *c)
{
    static const float root_of_scale = 0.5F, zero = 0;
    struct builder *b = c->b;
    struct value *scale = ir_weight(b, GPUD_FLOAT32, SCALAR_SHAPE, &root_of_scale), *parts[3];
    for (int i = 0; i < 3; i++)
        parts[i] = heads(c, c->in[0], 2, 16);
    struct value *shares =
        softmax(c, ir_matmul(b, map2(b, MAP_MUL, parts[0], scale),
                             map2(b, MAP_MUL, ir_move_axis(b, parts[1], 2, 3), scale)));
    shares = ir_where(b, map1(b, MAP_NOT, map2(b, MAP_EQ, shares, shares)),
                      ir_weight(b, GPUD_FLOAT32, SCALAR_SHAPE, &zero), shares);
    give(c, dense_layer(c, ir_matmul(b, shares, parts[2]), 8));
}

static void long_columns(struct canvas *c)
{
    give(c, ir_reduce(c->b, MAP_ADD, map1(c->b, MAP_ABS, c->in[0]), 1 << 1));
}

const struct recipe rewrite_recipes[] = {
    {"odd norms", odd_norms, {{2, {ROWS, 16}}}},
    {"odd norms of tokens", odd_norms, {{3, {ROWS, 19, 16}}}},
    {"norm of an input", norm_of_an_input, {{2, {ROWS, 301}}}},
    {"NaN in extra columns", nan_in_extra_columns, {{3, {ROWS, 9, 8}}}},
    {"odd depthwise", odd_depthwise, {{5, {ROWS, 1, 9, 7, 8}}}},
    {"gates", gates, {{3, {ROWS, 19, 24}}}},
    {"cell for each token", cell_for_each_token, {{3, {ROWS, 19, 24}}}},
    {"rotary embedding", rotary_embedding, {{3, {ROWS, 11, 8}}}},
    {"shifted windows", shifted_windows, {{4, {ROWS, 7, 5, 8}}}},
    {"shift register", shift_register, {{2, {ROWS, 1000}}}},
    {"two states", two_states, {{3, {ROWS, 5, 16}}}},
    {"repeated edges", repeated_edges, {{5, {ROWS, 1, 5, 6, 8}}}},
    {"explicit zeros", explicit_zeros, {{5, {ROWS, 1, 5, 6, 8}}}},
    {"latent for each point", latent_for_each_point, {{3, {ROWS, 53, 3}}, {3, {ROWS, 1, 200}}}},
    {"learned queries", learned_queries, {{3, {ROWS, 77, 8}}}},
    {"stored constants", attention_with_stored_constants, {{3, {ROWS, 19, 8}}}},
    {"long columns", long_columns, {{3, {ROWS, 70001, 2}}}},
    {0},
};
