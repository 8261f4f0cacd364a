/* Discrete Fourier transforms, as products with a matrix of cosines. A long one is made of
 * shorter ones.
 *
 * The last axis holds a number's real part and, if it has size 2, its imaginary part. Products are
 * in float64, which no precision setting narrows, since weak frequencies lie beside
 * strong ones. */
#include <inttypes.h>
#include <math.h>

#include "compiler/fold.h"
#include "onnx/formula.h"
#include "onnx/operators.h"

#define MAX_DIRECT_LENGTH 2048
#define MAX_LENGTH (1 << 24)
#define MEL_SCALE 2595
#define MEL_BREAK_HERTZ 700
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

/* ---- Long transforms, of float64 lines [lines, points, 2] ---- */

static struct value *spectrum(struct builder *b, struct value *x, struct transform t);

static struct value *conjugate(struct builder *b, struct value *x)
{
    return multiply(b, x,
                    ir_cast(b, ir_constant(b, GPUD_FLOAT32, SHAPE(2), (float[]){1, -1}), x->dtype));
}

static struct value *complex_product(struct builder *b, struct value *x, struct value *y)
{
    const int last = y->shape.rank - 1;
    struct value *turned = ir_slice(b, conjugate(b, x), x->shape.rank - 1, 1, 2, -1);
    return add(b, multiply(b, x, ir_slice(b, y, last, 0, 1, 1)),
               multiply(b, turned, ir_slice(b, y, last, 1, 1, 1)));
}

/* e^(-2 pi i steps / period), for int64 steps. */
static struct value *roots(struct builder *b, struct value *steps, int64_t period)
{
    steps = ir_cast(b, map2(b, MAP_REM, steps, ir_int(b, GPUD_INT64, period)), GPUD_FLOAT64);
    struct value *angles =
        scaled(b, unsqueeze(b, steps, steps->shape.rank), 2 * M_PI / (double)period);
    return map1(b, MAP_COS,
                add(b, angles, scaled(b, ir_cast(b, ir_iota(b, 2), GPUD_FLOAT64), M_PI_2)));
}

static struct value *inverse_spectrum(struct builder *b, struct value *x, int64_t length)
{
    x = x->shape.dims[x->shape.rank - 1] == 2 ? conjugate(b, x) : x;
    return scaled(b, conjugate(b, spectrum(b, x, (struct transform){length})), 1 / (double)length);
}

/* Cooley and Tukey's step, for a length of outer * inner. */
static struct value *by_factors(struct builder *b, struct value *x, int64_t outer, int64_t inner)
{
    x = spectrum(b, ir_move_axis(b, split_axis(b, x, 1, outer, inner), 1, 2),
                 (struct transform){outer});
    struct value *steps = multiply(b, unsqueeze(b, ir_iota(b, inner), 1), ir_iota(b, outer));
    x = ir_move_axis(b, complex_product(b, x, roots(b, steps, outer * inner)), 1, 2);
    return merge_axes(b, ir_move_axis(b, spectrum(b, x, (struct transform){inner}), 1, 2), 1, 3);
}

/* Bluestein's form, a convolution whose length is a power of two. */
static struct value *by_chirp(struct builder *b, struct value *x, int64_t length)
{
    struct transform wide = {1};
    while (wide.length < 2 * length)
        wide.length *= 2;
    struct value *at = ir_iota(b, wide.length);
    at = map2(b, MAP_MIN, at, subtract(b, ir_int(b, GPUD_INT64, wide.length), at));
    struct value *chirps = roots(b, multiply(b, at, at), 2 * length);
    struct value *chirp = ir_slice(b, chirps, 0, 0, length, 1);
    x = complex_product(b, spectrum(b, complex_product(b, x, chirp), wide),
                        spectrum(b, conjugate(b, chirps), wide));
    return complex_product(b, ir_slice(b, inverse_spectrum(b, x, wide.length), 1, 0, length, 1),
                           chirp);
}

static struct value *long_spectrum(struct builder *b, struct value *x, struct transform t)
{
    const int axis = x->shape.rank - 2;
    struct shape shape = x->shape;
    shape.dims[axis] = t.onesided ? t.length / 2 + 1 : t.length;
    shape.dims[axis + 1] = 2;
    struct value *y = merge_axes(b, ir_cast(b, x, GPUD_FLOAT64), 0, axis);
    y = ir_pad(b, ir_pad(b, y, 1, 0, t.length - x->shape.dims[axis], NULL), 2, 0,
               2 - x->shape.dims[axis + 1], NULL);
    int64_t factor = (int64_t)sqrt((double)t.length);
    while (t.length % factor != 0)
        factor--;
    y = factor > 1 ? by_factors(b, y, factor, t.length / factor) : by_chirp(b, y, t.length);
    return ir_cast(b, ir_reshape(b, ir_slice(b, y, 1, 0, shape.dims[axis], 1), shape), x->dtype);
}

/* ---- Operators ---- */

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
    if (t.length > MAX_DIRECT_LENGTH)
        return long_spectrum(b, ir_slice(b, x, axis, 0, points, 1), t);
    struct value *waves = basis(b, t, points, parts);
    struct value *lines = merge_axes(b, ir_slice(b, x, axis, 0, points, 1), axis, axis + 2);
    struct value *y =
        matmul(b, ir_cast(b, lines, GPUD_FLOAT64), merge_axes(b, merge_axes(b, waves, 2, 4), 0, 2));
    return ir_cast(b, split_axis(b, y, axis, waves->shape.dims[2], waves->shape.dims[3]), x->dtype);
}

/* The real signal whose spectrum starts with x. Most frequencies also stand for their mirrors. */
static struct value *real_signal(struct builder *b, struct value *x, int64_t length)
{
    const int axis = x->shape.rank - 2;
    x = ir_slice(b, x, axis, 0, min_i64(x->shape.dims[axis], length / 2 + 1), 1);
    struct value *twice = scaled(b, positions(b, x, axis), 2);
    struct value *is_alone =
        map2(b, MAP_EQ, map2(b, MAP_REM, twice, ir_int(b, GPUD_INT64, length)), like(b, twice, 0));
    return ir_slice(b, inverse_spectrum(b, ir_where(b, is_alone, x, scaled(b, x, 2)), length),
                    axis + 1, 0, 1, 1);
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
    const bool inverse = attr_int(b, node, "inverse", 0) != 0;
    struct transform t = {x->shape.dims[axis], attr_int(b, node, "onesided", 0)};
    if (node_optional(node, 1))
        t.length = node_int(b, node, 1);
    else if (inverse && t.onesided)
        t.length = 2 * (t.length - 1);
    if (!require_rank(b, x, "the signal", 2, MAX_RANK))
        return x;
    struct value *y = ir_move_axis(b, widened(b, x), axis, rank - 2);
    if (inverse)
        y = t.onesided ? real_signal(b, y, t.length) : inverse_spectrum(b, y, t.length);
    else
        y = spectrum(b, y, t);
    return ir_cast(b, ir_move_axis(b, y, rank - 2, axis), x->dtype);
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

static double mel_input(struct builder *b, const struct node *node, size_t index)
{
    const double *hertz =
        fold_data(b, ir_cast(b, ir_reshape(b, node->inputs[index], SCALAR_SHAPE), GPUD_FLOAT64));
    return hertz ? MEL_SCALE * log10(1 + *hertz / MEL_BREAK_HERTZ) : 0;
}

/* Triangles whose corners are evenly spaced in mels, and rounded down to frequency bins. */
static struct value *lower_mel_matrix(struct builder *b, const struct node *node)
{
    const int64_t bands = node_int(b, node, 0), length = node_int(b, node, 1),
                  rate = node_int(b, node, 2);
    if (bands < 0 || bands > MAX_LENGTH || length < 0 || length > MAX_LENGTH || rate < 1)
        return builder_fail(b, GPUD_INVALID, "a size or the sample rate is out of range");
    const double low = mel_input(b, node, 3),
                 step = (mel_input(b, node, 4) - low) / (double)(bands + 2);
    double *corners = builder_alloc(b, (size_t)bands + 2, sizeof *corners);
    for (int64_t i = 0; corners && i < bands + 2; i++) {
        const double hertz = MEL_BREAK_HERTZ * (pow(10, (low + step * (double)i) / MEL_SCALE) - 1);
        corners[i] = floor((double)(length + 1) * hertz / (double)rate);
    }
    if (!corners)
        return node->inputs[0];
    struct value *edges[3],
        *bin = unsqueeze(b, ir_cast(b, ir_iota(b, length / 2 + 1), GPUD_FLOAT64), 1);
    for (int i = 0; i < 3; i++)
        edges[i] = ir_constant(b, GPUD_FLOAT64, SHAPE(bands), corners + i);
    struct value *foot = ir_where(b, map2(b, MAP_LT, bin, edges[1]), edges[0], edges[2]);
    struct value *y =
        map1(b, MAP_RELU, divide(b, subtract(b, bin, foot), subtract(b, edges[1], foot)));
    y = ir_where(b, map2(b, MAP_EQ, foot, edges[1]), like(b, y, 0), y);
    y = ir_where(b, map2(b, MAP_EQ, bin, edges[1]), like(b, y, 1), y);
    return ir_cast(b, y, attr_dtype(b, node, "output_datatype", GPUD_FLOAT32));
}

const struct op_def fourier_ops[] = {
    {"DFT", .inputs = {1, 3}, .attributes = "axis inverse onesided", .lower = lower_dft},
    {"MelWeightMatrix", .inputs = {5, 5}, .attributes = "output_datatype",
     .lower = lower_mel_matrix},
    {"STFT", .inputs = {2, 4}, .attributes = "onesided", .lower = lower_stft},
    {0},
};
