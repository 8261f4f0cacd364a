/* The sampling operators. Every row of every call, and every turn of a loop, gets a draw of its
 * own, so `seed` is ignored. */
#include <math.h>

#include "ir/graph.h"
#include "onnx/formula.h"
#include "onnx/operators.h"

/* A hash has this many bits, so that its products fit an int64. A float32 takes the first
 * of them. */
#define HASH_BITS 31
#define DRAW_BITS 23

static struct value *hash(struct builder *b, struct value *x)
{
    static const int64_t factors[] = {0x7feb352d, 0x046ca68b, 0x2c1b3c6d};
    struct value *mask = int64_of(b, (INT64_C(1) << HASH_BITS) - 1);
    x = map2(b, MAP_AND, x, mask);
    for (size_t i = 0; i < ARRAY_LEN(factors); i++) {
        x = map2(b, MAP_XOR, x, map2(b, MAP_SHR, x, int64_of(b, HASH_BITS / 2)));
        x = map2(b, MAP_AND, multiply(b, x, int64_of(b, factors[i])), mask);
    }
    return x;
}

static struct value *turn_number(struct builder *b, const struct node *node, struct value *turn)
{
    for (const struct turn_counter *c = node->lowering->counter; c; c = c->outer)
        if (c->turn == turn)
            return c->number;
    return ir_reshape(b, ir_at_turn(b, turn, ir_iota(b, turn->attr.trips), 0, false), SCALAR_SHAPE);
}

/* As ir_random(). That is the same in every turn, so within loops it is hashed with their turns. */
static struct value *draw(struct builder *b, const struct node *node, struct shape shape)
{
    struct value *x = ir_random(b, shape), *key = int64_of(b, 1);
    if (!*graph_open_loop(b) || builder_failed(b))
        return x;
    for (struct value *turn = *graph_open_loop(b); turn; turn = turn->operands[0])
        key = hash(b, add(b, key, turn_number(b, node, turn)));
    x = hash(b, map2(b, MAP_XOR, ir_cast(b, scaled(b, x, 1U << HASH_BITS), GPUD_INT64), key));
    x = ir_cast(b, map2(b, MAP_SHR, x, int64_of(b, HASH_BITS - DRAW_BITS)), GPUD_FLOAT32);
    return scaled(b, add(b, x, like(b, x, 0.5)), 1.0 / (1 << DRAW_BITS));
}

/* The shape and the type come from the input, if there is one. */
static struct shape sample_shape(struct builder *b, const struct node *node)
{
    if (node_optional(node, 0))
        return node_input(b, node, 0)->shape;
    struct shape shape = SCALAR_SHAPE;
    attr_require(b, node, "shape");
    shape.rank = node_ints(b, node, "shape", 0, shape.dims, MAX_RANK);
    return shape;
}

static gpud_dtype sample_dtype(struct builder *b, const struct node *node)
{
    const struct value *x = node_optional(node, 0);
    return attr_dtype(b, node, "dtype", x ? x->dtype : GPUD_FLOAT32);
}

static struct value *lower_uniform(struct builder *b, const struct node *node)
{
    double low = attr_float(b, node, "low", 0), high = attr_float(b, node, "high", 1);
    struct value *y = scaled(b, draw(b, node, sample_shape(b, node)), high - low);
    return ir_cast(b, add(b, y, like(b, y, low)), sample_dtype(b, node));
}

/* The Box-Muller transform. */
static struct value *lower_normal(struct builder *b, const struct node *node)
{
    struct shape shape = sample_shape(b, node);
    struct value *radius = map1(b, MAP_SQRT, scaled(b, map1(b, MAP_LOG, draw(b, node, shape)), -2));
    struct value *y =
        multiply(b, radius, map1(b, MAP_COS, scaled(b, draw(b, node, shape), 2 * M_PI)));
    y = scaled(b, y, attr_float(b, node, "scale", 1));
    return ir_cast(b, add(b, y, like(b, y, attr_float(b, node, "mean", 0))), sample_dtype(b, node));
}

static struct value *lower_bernoulli(struct builder *b, const struct node *node)
{
    struct value *chance = ir_cast(b, node_input(b, node, 0), GPUD_FLOAT32);
    return ir_cast(b, map2(b, MAP_LT, draw(b, node, chance->shape), chance), sample_dtype(b, node));
}

/* The class whose log-probability is greatest once Gumbel noise is added. */
static struct value *lower_multinomial(struct builder *b, const struct node *node)
{
    struct value *x = widened(b, node_input(b, node, 0));
    require_rank(b, x, "the input", 2, 2);
    struct shape shape =
        SHAPE(x->shape.dims[0], attr_int(b, node, "sample_size", 1), x->shape.dims[1]);
    struct value *noise =
        map1(b, MAP_LOG, map1(b, MAP_NEG, map1(b, MAP_LOG, draw(b, node, shape))));

    /* Beside a large logit, the noise would be rounded away. */
    x = ir_cast(b, subtract(b, x, ir_reduce(b, MAP_MAX, x, 1U << 1)), GPUD_FLOAT32);
    struct value *best = arg_extreme(b, MAP_MAX, subtract(b, unsqueeze(b, x, 1), noise), 2, false);
    return ir_cast(b, squeeze(b, best, 1U << 2), attr_dtype(b, node, "dtype", GPUD_INT32));
}

const struct op_def random_ops[] = {
    {"Bernoulli", .inputs = {1, 1}, .attributes = "dtype seed", .lower = lower_bernoulli},
    {"Multinomial", .inputs = {1, 1}, .attributes = "dtype sample_size seed",
     .lower = lower_multinomial},
    {"RandomNormal", .attributes = "dtype mean scale seed shape", .lower = lower_normal},
    {"RandomNormalLike", .inputs = {1, 1}, .attributes = "dtype mean scale seed",
     .lower = lower_normal},
    {"RandomUniform", .attributes = "dtype high low seed shape", .lower = lower_uniform},
    {"RandomUniformLike", .inputs = {1, 1}, .attributes = "dtype high low seed",
     .lower = lower_uniform},
    {0},
};
