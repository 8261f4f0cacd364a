#include "onnx/formula.h"

#include <inttypes.h>

#include "ir/counts.h"

int normal_axis(struct builder *b, int64_t axis, int rank)
{
    if (axis >= -rank && axis < rank)
        return (int)((uint64_t)(axis + rank) % (unsigned)rank);
    builder_fail(b, GPUD_INVALID, "there is no axis %" PRId64 " among %d axes", axis, rank);
    return 0;
}

unsigned normal_axes(struct builder *b, const int64_t *axes, int count, int rank)
{
    unsigned set = 0;
    for (int i = 0; i < count; i++) {
        unsigned bit = 1U << normal_axis(b, axes[i], rank);
        if (set & bit)
            builder_fail(b, GPUD_INVALID, "axis %" PRId64 " is named twice", axes[i]);
        set |= bit;
    }
    return builder_failed(b) ? 0 : set;
}

bool require_rank(struct builder *b, const struct value *x, const char *what, int min, int max)
{
    int rank = x->shape.rank;
    if (rank < min || rank > max) {
        const char *bound = rank < min ? "at least " : "at most ";
        builder_fail(b, GPUD_INVALID, "%s has the shape %s; expected a rank of %s%d", what,
                     shape_label(&x->shape).chars, min == max ? "" : bound, rank < min ? min : max);
    }
    return !builder_failed(b);
}

struct value *like(struct builder *b, const struct value *x, double number)
{
    return ir_float(b, x->dtype, number);
}

struct value *scaled(struct builder *b, struct value *x, double factor)
{
    return factor == 1 ? x : multiply(b, x, like(b, x, factor));
}

struct value *clamp(struct builder *b, struct value *x, struct value *low, struct value *high)
{
    x = low ? map2(b, MAP_MAX, x, low) : x;
    return high ? map2(b, MAP_MIN, x, high) : x;
}

struct value *widened(struct builder *b, struct value *x)
{
    return dtype_is_half(x->dtype) ? ir_cast(b, x, GPUD_FLOAT32) : x;
}

struct value *as_float(struct builder *b, struct value *x)
{
    return dtype_is_float(x->dtype) ? widened(b, x) : ir_cast(b, x, GPUD_FLOAT64);
}

struct value *quantize(struct builder *b, struct value *x, struct value *zero_point,
                       gpud_dtype dtype)
{
    if (dtype_kind(dtype) != KIND_SIGNED && dtype_kind(dtype) != KIND_UNSIGNED)
        return builder_fail(b, GPUD_INVALID, "cannot quantize to %s", dtype_name(dtype));
    uint64_t least, greatest;
    element_set_extreme(dtype, &least, false);
    element_set_extreme(dtype, &greatest, true);

    /* The bounds of wider integers are not exact in float32. */
    x = dtype_size(dtype) > 2 ? ir_cast(b, x, GPUD_FLOAT64) : widened(b, x);
    x = map1(b, MAP_ROUND, x);
    if (zero_point)
        x = add(b, x, ir_cast(b, zero_point, x->dtype));
    x = clamp(b, x, like(b, x, element_get_float(dtype, &least, 0)),
              like(b, x, element_get_float(dtype, &greatest, 0)));
    return ir_cast(b, x, dtype);
}

struct value *matmul(struct builder *b, struct value *x, struct value *y)
{
    bool is_row = x->shape.rank == 1, is_column = y->shape.rank == 1;
    struct value *product =
        ir_matmul(b, is_row ? unsqueeze(b, x, 0) : x, is_column ? unsqueeze(b, y, 1) : y);
    int rank = product->shape.rank;
    if (builder_failed(b))
        return product;
    return squeeze(b, product, (unsigned)is_row << (rank - 2) | (unsigned)is_column << (rank - 1));
}

/* Reshapes x, with the sizes of `middle` in place of its axes [from, to). */
static struct value *replace_axes(struct builder *b, struct value *x, int from, int to,
                                  struct shape middle)
{
    if (from < 0 || from > to || to > x->shape.rank)
        return builder_fail(b, GPUD_INVALID, "the shape %s has no axes %d to %d",
                            shape_label(&x->shape).chars, from, to);
    if (x->shape.rank - (to - from) + middle.rank > MAX_RANK)
        return builder_fail(b, GPUD_UNSUPPORTED, "it needs more than %d axes", MAX_RANK);

    struct shape shape = x->shape;
    shape.rank = from;
    for (int i = 0; i < middle.rank; i++)
        shape.dims[shape.rank++] = middle.dims[i];
    for (int i = to; i < x->shape.rank; i++)
        shape.dims[shape.rank++] = x->shape.dims[i];
    return ir_reshape(b, x, shape);
}

struct value *unsqueeze(struct builder *b, struct value *x, int axis)
{
    return replace_axes(b, x, axis, axis, SHAPE(1));
}

struct value *squeeze(struct builder *b, struct value *x, unsigned axes)
{
    struct shape shape = SCALAR_SHAPE;
    for (int axis = 0; axis < x->shape.rank; axis++) {
        if (!(axes >> axis & 1))
            shape.dims[shape.rank++] = x->shape.dims[axis];
        else if (x->shape.dims[axis] != 1)
            return builder_fail(b, GPUD_INVALID, "axis %d of %s does not have size 1", axis,
                                shape_label(&x->shape).chars);
    }
    return ir_reshape(b, x, shape);
}

struct value *merge_axes(struct builder *b, struct value *x, int from, int to)
{
    int64_t size = from >= 0 && to <= x->shape.rank ? shape_span(&x->shape, from, to) : 0;
    return replace_axes(b, x, from, to, SHAPE(size));
}

struct value *split_axis(struct builder *b, struct value *x, int axis, int64_t outer, int64_t inner)
{
    return replace_axes(b, x, axis, axis + 1, SHAPE(outer, inner));
}

struct value *repeat_axis(struct builder *b, struct value *x, int axis, int64_t count)
{
    x = unsqueeze(b, x, axis);
    if (builder_failed(b))
        return x;
    struct shape shape = x->shape;
    shape.dims[axis] = count;
    return ir_expand(b, x, shape);
}

struct value *repeat_each(struct builder *b, struct value *x, int axis, int64_t count)
{
    return merge_axes(b, repeat_axis(b, x, axis + 1, count), axis, axis + 2);
}

struct value *along_axis(struct builder *b, struct value *x, int axis, int rank)
{
    if (rank > MAX_RANK)
        return builder_fail(b, GPUD_UNSUPPORTED, "it needs more than %d axes", MAX_RANK);
    if (axis < 0 || axis + x->shape.rank > rank)
        return builder_fail(b, GPUD_INVALID, "the shape %s does not fit at axis %d of %d",
                            shape_label(&x->shape).chars, axis, rank);

    struct shape shape = {.rank = rank};
    for (int i = 0; i < rank; i++)
        shape.dims[i] = i >= axis && i - axis < x->shape.rank ? x->shape.dims[i - axis] : 1;
    return ir_reshape(b, x, shape);
}

struct value *positions(struct builder *b, const struct value *x, int axis)
{
    axis = normal_axis(b, axis, x->shape.rank);
    return along_axis(b, ir_iota(b, x->shape.dims[axis]), axis, x->shape.rank);
}

struct value *filled(struct builder *b, gpud_dtype dtype, struct shape shape, double number)
{
    return ir_expand(b, ir_float(b, dtype, number), shape);
}

struct value *take(struct builder *b, struct value *x, struct value *indices, int axis)
{
    /* The indices keep their axes, so that one which counts rows is left alone. */
    int count = indices->shape.rank;
    for (int i = 1; i < count; i++)
        x = unsqueeze(b, x, axis);
    indices = along_axis(b, indices, axis, x->shape.rank);
    return count ? ir_gather(b, x, indices, axis + count - 1)
                 : squeeze(b, ir_gather(b, x, indices, axis), 1U << axis);
}

struct value *mean(struct builder *b, struct value *x, unsigned axes)
{
    int64_t count = 1;
    for (int axis = 0; axis < x->shape.rank; axis++)
        count *= axes >> axis & 1 ? x->shape.dims[axis] : 1;
    builder_require_fixed(b, count);

    struct value *wide = widened(b, x);
    if (!dtype_is_float(x->dtype) && dtype_size(x->dtype) < sizeof(int64_t))
        wide = ir_cast(b, x, GPUD_INT64);
    struct value *sum = ir_reduce(b, MAP_ADD, wide, axes);
    /* The mean of nothing is 0, as in ONNX Runtime. A size from data is 0 only at run time. */
    struct value *terms = ir_int(b, sum->dtype, max_i64(count, 1));
    if (builder_counts(b)->count > 0)
        terms = map2(b, MAP_MAX, terms, like(b, terms, 1));
    return ir_cast(b, divide(b, sum, terms), x->dtype);
}

struct value *arg_extreme(struct builder *b, enum map_op op, struct value *x, int axis, bool last)
{
    struct value *at = positions(b, x, axis);
    if (builder_failed(b) || x->shape.dims[axis] == 0)
        return builder_fail(b, GPUD_INVALID, "axis %d is empty", axis);

    /* A NaN is the extreme of its line, but equals nothing. */
    struct value *hit = map2(b, MAP_EQ, x, ir_reduce(b, op, x, 1U << axis));
    if (dtype_is_float(x->dtype))
        hit = map2(b, MAP_OR, hit, map1(b, MAP_NOT, map2(b, MAP_EQ, x, x)));
    struct value *miss = ir_int(b, GPUD_INT64, last ? 0 : x->shape.dims[axis] - 1);
    return ir_reduce(b, last ? MAP_MAX : MAP_MIN, ir_where(b, hit, at, miss), 1U << axis);
}

/* x less its greatest element, so that e^x cannot overflow. Some models have done that already. */
static struct value *below_zero(struct builder *b, struct value *x, unsigned axes)
{
    x = widened(b, x);
    if (value_is_map(x, MAP_SUB) &&
        x->operands[1] == ir_expand(b, ir_reduce(b, MAP_MAX, x->operands[0], axes), x->shape))
        return x;
    return subtract(b, x, ir_reduce(b, MAP_MAX, x, axes));
}

struct value *softmax(struct builder *b, struct value *x, unsigned axes)
{
    struct value *powers = map1(b, MAP_EXP, below_zero(b, x, axes));
    return ir_cast(b, divide(b, powers, ir_reduce(b, MAP_ADD, powers, axes)), x->dtype);
}

struct value *log_softmax(struct builder *b, struct value *x, unsigned axes)
{
    struct value *shifted = below_zero(b, x, axes);
    struct value *sum = ir_reduce(b, MAP_ADD, map1(b, MAP_EXP, shifted), axes);
    return ir_cast(b, subtract(b, shifted, map1(b, MAP_LOG, sum)), x->dtype);
}

struct value *divide_unless_zero(struct builder *b, struct value *x, struct value *y)
{
    return divide(b, x, ir_where(b, map2(b, MAP_EQ, y, like(b, y, 0)), like(b, y, 1), y));
}

struct value *unit_norm(struct builder *b, struct value *x, unsigned axes, bool euclidean)
{
    struct value *terms = euclidean ? multiply(b, x, x) : map1(b, MAP_ABS, x);
    struct value *sum = ir_reduce(b, MAP_ADD, terms, axes);
    return divide_unless_zero(b, x, euclidean ? map1(b, MAP_SQRT, sum) : sum);
}

/* Differences are taken first, since expanding the square loses the distances of near points. */
struct value *squared_distances(struct builder *b, struct value *x, struct value *y)
{
    if (x->shape.dims[1] != y->shape.dims[1])
        return builder_fail(b, GPUD_INVALID, "the rows of %s and %s differ in length",
                            shape_label(&x->shape).chars, shape_label(&y->shape).chars);
    struct value *gaps = subtract(b, unsqueeze(b, x, 1), y);
    return squeeze(b, ir_reduce(b, MAP_ADD, multiply(b, gaps, gaps), 1U << 2), 1U << 2);
}
