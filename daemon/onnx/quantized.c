#include "onnx/quantized.h"

#include <inttypes.h>

#include "compiler/fold.h"

#define EXACT_SUM (INT64_C(1) << 24)

/* Tensor cores want each chunk to start at a multiple of this. */
#define CHUNK_ALIGNMENT 32

struct centered center(struct builder *b, struct value *x, struct value *zero)
{
    if (x->dtype != GPUD_INT8 && x->dtype != GPUD_UINT8)
        builder_fail(b, GPUD_INVALID, "an operand is %s; expected int8 or uint8",
                     dtype_name(x->dtype));
    if (zero && zero->dtype != x->dtype)
        builder_fail(b, GPUD_INVALID, "a zero point is %s, but its tensor is %s",
                     dtype_name(zero->dtype), dtype_name(x->dtype));
    const int64_t least = x->dtype == GPUD_INT8 ? INT8_MIN : 0, greatest = least + UINT8_MAX;
    struct centered c = {ir_cast(b, x, GPUD_FLOAT32), max_i64(-least, greatest)};
    if (zero) {
        const void *known = zero->varies ? NULL : fold_data(b, zero);
        c.limit = known ? 1 : UINT8_MAX;
        for (size_t i = 0; known && i < (size_t)value_count(zero); i++) {
            int64_t point = element_get_int(zero->dtype, known, i);
            c.limit = max_i64(c.limit, max_i64(point - least, greatest - point));
        }
        c.values = subtract(b, c.values, ir_expand(b, ir_cast(b, zero, GPUD_FLOAT32), x->shape));
    }
    c.values = ir_cast(b, c.values, GPUD_FLOAT16);
    return c;
}

/* The most terms that a sum may have. */
static int64_t exact_terms(struct centered x, struct centered y)
{
    return EXACT_SUM / (x.limit * y.limit) / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT;
}

struct value *integer_matmul(struct builder *b, struct centered x, struct centered y)
{
    const bool is_row = x.values->shape.rank == 1, is_column = y.values->shape.rank == 1;
    struct value *left = is_row ? unsqueeze(b, x.values, 0) : x.values;
    struct value *right = is_column ? unsqueeze(b, y.values, 1) : y.values;
    if (!require_rank(b, left, "input A", 2, MAX_RANK) ||
        !require_rank(b, right, "input B", 2, MAX_RANK))
        return left;
    const int columns = left->shape.rank - 1, rows = right->shape.rank - 2;
    const int64_t k = left->shape.dims[columns], chunk = exact_terms(x, y);
    const bool is_short = k <= chunk || k != right->shape.dims[rows];

    struct value *sums = is_short ? ir_matmul_wide(b, left, right) : ir_int(b, GPUD_INT32, 0);
    for (int64_t start = 0; !is_short && start < k && builder_require_fixed(b, k); start += chunk) {
        const int64_t count = min_i64(chunk, k - start);
        struct value *part = ir_matmul_wide(b, ir_slice(b, left, columns, start, count, 1),
                                            ir_slice(b, right, rows, start, count, 1));
        part = ir_cast(b, part, GPUD_INT32);
        sums = start == 0 ? part : add(b, sums, part);
    }
    const int rank = sums->shape.rank;
    if (builder_failed(b))
        return sums;
    return squeeze(b, sums, (unsigned)is_row << (rank - 2) | (unsigned)is_column << (rank - 1));
}

/* One filter for each channel: a few multiplications each, which need no matrix product. */
static struct value *depthwise_sums(struct builder *b, struct value *patches, struct value *filters,
                                    gpud_dtype dtype)
{
    const int first_tap = CONV_AXES + 2;
    const unsigned taps = axis_range(first_tap, first_tap + CONV_AXES);
    filters = squeeze(b, filters, 1U << (CONV_AXES + 1));
    struct value *terms = multiply(b, ir_cast(b, patches, dtype), ir_cast(b, filters, dtype));
    return squeeze(b, ir_reduce(b, MAP_ADD, terms, taps), taps);
}

struct value *integer_conv(struct builder *b, struct centered x, struct centered filters,
                           const struct conv_geometry *geometry)
{
    /* This checks the operands, and is never computed. */
    const struct shape shape = ir_conv(b, x.values, filters.values, geometry)->shape;
    if (builder_failed(b) || value_count(x.values) == 0 || value_count(filters.values) == 0)
        return filled(b, GPUD_FLOAT32, shape, 0);

    /* [images, depth, height, width, channels, and three axes of taps] */
    struct value *patches = x.values;
    for (int a = 0; a < CONV_AXES; a++) {
        patches = ir_pad(b, patches, 1 + a, geometry->pads[a], geometry->pads[a], NULL);
        patches = ir_window(b, patches, 1 + a, filters.values->shape.dims[1 + a],
                            geometry->strides[a], geometry->dilations[a]);
    }
    const int channels = CONV_AXES + 1;
    const int64_t groups = geometry->groups, count = shape.dims[channels];
    const int64_t terms = value_count(filters.values) / count;
    if (count == groups && filters.values->shape.dims[channels] == 1)
        return depthwise_sums(b, patches, filters.values,
                              terms <= exact_terms(x, filters) ? GPUD_FLOAT32 : GPUD_INT32);

    patches = merge_axes(b, merge_axes(b, patches, channels + 1, channels + 4), 0, channels);
    patches = split_axis(b, patches, 1, groups, filters.values->shape.dims[channels]);
    x.values = merge_axes(b, ir_permute(b, patches, (int[MAX_RANK]){1, 0, 3, 2}), 2, 4);
    filters.values =
        ir_move_axis(b, ir_reshape(b, filters.values, SHAPE(groups, count / groups, terms)), 1, 2);
    return ir_reshape(b, ir_move_axis(b, integer_matmul(b, x, filters), 0, 1), shape);
}

struct value *by_row(struct builder *b, struct value *given)
{
    given = by_column(b, given);
    return given && given->shape.rank == 1 ? unsqueeze(b, given, 1) : given;
}

struct value *by_column(struct builder *b, struct value *given)
{
    return given && value_count(given) == 1 ? ir_reshape(b, given, SCALAR_SHAPE) : given;
}

struct value *dequantize(struct builder *b, struct value *x, struct value *scale,
                         struct value *zero)
{
    const bool is_wide = !dtype_is_float(x->dtype) && dtype_size(x->dtype) > 2;
    const gpud_dtype exact = is_wide ? GPUD_INT32 : GPUD_FLOAT32;
    x = ir_cast(b, x, exact);
    x = zero ? subtract(b, x, ir_cast(b, zero, exact)) : x;
    return multiply(b, ir_cast(b, x, GPUD_FLOAT32), ir_cast(b, scale, GPUD_FLOAT32));
}

struct quantized quantize_dynamically(struct builder *b, struct value *x)
{
    struct value *nought = like(b, x, 0), *low = x, *high = x;
    /* One axis at a time, so that the rows of a large tensor are reduced side by side. */
    for (int axis = x->shape.rank; axis-- > 0;) {
        low = squeeze(b, ir_reduce(b, MAP_MIN, low, 1U << axis), 1U << axis);
        high = squeeze(b, ir_reduce(b, MAP_MAX, high, 1U << axis), 1U << axis);
    }
    low = clamp(b, low, NULL, nought);
    high = clamp(b, high, nought, NULL);
    struct value *scale = ir_where(b, map2(b, MAP_EQ, low, high), like(b, x, 1),
                                   divide(b, subtract(b, high, low), like(b, x, UINT8_MAX)));
    struct value *zero = quantize(b, map1(b, MAP_NEG, divide(b, low, scale)), NULL, GPUD_UINT8);
    return (struct quantized){quantize(b, divide(b, x, scale), zero, GPUD_UINT8), scale, zero};
}

struct value *quantized_linear(struct builder *b, struct quantized x, struct quantized w,
                               struct value *bias)
{
    struct value *sums = integer_matmul(b, center(b, x.values, by_row(b, x.zero)),
                                        center(b, w.values, by_column(b, w.zero)));
    struct value *scale =
        multiply(b, widened(b, by_row(b, x.scale)), widened(b, by_column(b, w.scale)));
    struct value *y = multiply(b, ir_cast(b, sums, scale->dtype), scale);
    return ir_cast(b, bias ? add(b, y, widened(b, bias)) : y, w.scale->dtype);
}

struct value *spread_blocks(struct builder *b, struct value *given, const struct value *x, int axis,
                            int64_t block)
{
    const int64_t size = x->shape.dims[axis];
    if (block < 1 || block > INT32_MAX || given->shape.rank != x->shape.rank ||
        given->shape.dims[axis] != ceil_div(size, block))
        return builder_fail(b, GPUD_INVALID,
                            "a scale or a zero point, %s, does not cover %s in blocks of %" PRId64,
                            shape_label(&given->shape).chars, shape_label(&x->shape).chars, block);
    given = repeat_each(b, given, axis, min_i64(block, size));
    return ir_expand(b, ir_slice(b, given, axis, 0, size, 1), x->shape);
}
