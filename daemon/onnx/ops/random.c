/* The sampling operators. Every row of every call gets a draw of its own, so `seed` is ignored. */
#include <math.h>

#include "onnx/formula.h"
#include "onnx/operators.h"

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
    struct value *y = scaled(b, ir_random(b, sample_shape(b, node)), high - low);
    return ir_cast(b, add(b, y, like(b, y, low)), sample_dtype(b, node));
}

/* The Box-Muller transform. */
static struct value *lower_normal(struct builder *b, const struct node *node)
{
    struct shape shape = sample_shape(b, node);
    struct value *radius = map1(b, MAP_SQRT, scaled(b, map1(b, MAP_LOG, ir_random(b, shape)), -2));
    struct value *y =
        multiply(b, radius, map1(b, MAP_COS, scaled(b, ir_random(b, shape), 2 * M_PI)));
    y = scaled(b, y, attr_float(b, node, "scale", 1));
    return ir_cast(b, add(b, y, like(b, y, attr_float(b, node, "mean", 0))), sample_dtype(b, node));
}

static struct value *lower_bernoulli(struct builder *b, const struct node *node)
{
    struct value *chance = ir_cast(b, node_input(b, node, 0), GPUD_FLOAT32);
    return ir_cast(b, map2(b, MAP_LT, ir_random(b, chance->shape), chance), sample_dtype(b, node));
}

/* The class whose log-probability is greatest once Gumbel noise is added. */
static struct value *lower_multinomial(struct builder *b, const struct node *node)
{
    struct value *x = widened(b, node_input(b, node, 0));
    require_rank(b, x, "the input", 2, 2);
    struct shape shape =
        SHAPE(x->shape.dims[0], attr_int(b, node, "sample_size", 1), x->shape.dims[1]);
    struct value *noise = map1(b, MAP_LOG, map1(b, MAP_NEG, map1(b, MAP_LOG, ir_random(b, shape))));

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
