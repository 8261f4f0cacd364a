/* Discrete Fourier transforms, as products with a matrix of cosines.
 *
 * The last axis holds a number's real part and, if it has size 2, its imaginary part. Products are
 * in float64, which no precision setting narrows, since weak frequencies lie beside strong ones.
 */
#include <inttypes.h>
#include <math.h>

#include "onnx/formula.h"
#include "onnx/operators.h"

#define MAX_LENGTH 4096
#define FIRST_AXIS_INPUT_OPSET 20

struct transform {
    int64_t length;
    bool onesided;
};

static struct value *numbers_along(struct builder *b, int64_t count, int axis)
{
    return along_axis(b, ir_cast(b, ir_iota(b, count), GPUD_FLOAT64), axis, 4);
}

/* [points, parts, frequencies, 2]: what each part of a point adds to each of a frequency. */
static struct value *basis(struct builder *b, struct transform t, int64_t points, int64_t parts)
{
    struct value *point = numbers_along(b, points, 0), *length = like(b, point, (double)t.length);
    struct value *frequency = numbers_along(b, t.onesided ? t.length / 2 + 1 : t.length, 2);
    struct value *turns =
        divide(b, map2(b, MAP_REM, multiply(b, point, frequency), length), length);
    struct value *quarters = subtract(b, numbers_along(b, parts, 1), numbers_along(b, 2, 3));
    return map1(b, MAP_COS, subtract(b, scaled(b, quarters, M_PI_2), scaled(b, turns, 2 * M_PI)));
}

/* Along the last axis but one, which is cut or extended with zeros to fit. */
static struct value *spectrum(struct builder *b, struct value *x, struct transform t)
{
    if (!require_rank(b, x, "the signal", 2, MAX_RANK))
        return x;
    int axis = x->shape.rank - 2;
    int64_t parts = x->shape.dims[axis + 1];
    if (parts < 1 || parts > 2)
        return builder_fail(b, GPUD_INVALID, "the last axis has size %" PRId64 "; expected 1 or 2",
                            parts);
    if (t.length < 1 || t.length > MAX_LENGTH)
        return builder_fail(b, t.length < 1 ? GPUD_INVALID : GPUD_UNSUPPORTED,
                            "the length is %" PRId64 "; expected 1 to %d", t.length, MAX_LENGTH);

    int64_t points = min_i64(x->shape.dims[axis], t.length);
    struct value *waves = basis(b, t, points, parts);
    struct value *lines = merge_axes(b, ir_slice(b, x, axis, 0, points, 1), axis, axis + 2);
    struct value *y =
        matmul(b, ir_cast(b, lines, GPUD_FLOAT64), merge_axes(b, merge_axes(b, waves, 2, 4), 0, 2));
    return ir_cast(b, split_axis(b, y, axis, waves->shape.dims[2], waves->shape.dims[3]), x->dtype);
}

static const char *lacks_inverse(const struct node *node)
{
    const struct attribute *inverse = attr_find(node, "inverse");
    return inverse && (inverse->type != ATTR_INT || inverse->ints[0]) ? "the inverse" : NULL;
}

static struct value *lower_dft(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    int rank = x->shape.rank;
    int64_t fallback = node->opset < FIRST_AXIS_INPUT_OPSET ? attr_int(b, node, "axis", 1) : -2;
    int axis = normal_axis(b, node_optional(node, 2) ? node_int(b, node, 2) : fallback, rank);
    if (axis == rank - 1)
        return builder_fail(b, GPUD_INVALID, "the last axis holds real and imaginary parts");

    builder_require_fixed(b, x->shape.dims[axis]);
    struct transform t = {node_optional(node, 1) ? node_int(b, node, 1) : x->shape.dims[axis],
                          attr_int(b, node, "onesided", 0)};
    return ir_move_axis(b, spectrum(b, ir_move_axis(b, x, axis, rank - 2), t), rank - 2, axis);
}

static struct value *lower_stft(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *window = node_optional(node, 2);
    x = x->shape.rank == 2 ? unsqueeze(b, x, 2) : x; /* As PyTorch writes a real signal. */
    require_rank(b, x, "the signal", 3, 3);
    builder_require_fixed(b, x->shape.dims[1]);
    struct transform t = {window ? value_count(window) : x->shape.dims[1],
                          attr_int(b, node, "onesided", 1)};
    t.length = node_optional(node, 3) ? node_int(b, node, 3) : t.length;

    struct value *frames = ir_window(b, x, 1, t.length, node_int(b, node, 1), 1);
    frames = window ? multiply(b, frames, ir_reshape(b, window, SHAPE(t.length))) : frames;
    return spectrum(b, ir_move_axis(b, frames, 3, 2), t);
}

const struct op_def fourier_ops[] = {
    {"DFT", .inputs = {1, 3}, .attributes = "axis inverse onesided", .lower = lower_dft,
     .lacks = lacks_inverse, .limits = "forward only, at most 4,096 points"},
    {"STFT", .inputs = {2, 4}, .attributes = "onesided", .lower = lower_stft,
     .limits = "at most 4,096 points"},
    {0},
};
