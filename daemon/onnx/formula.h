/* formula.h: the pieces that the lowerings of several operators share.
 *
 * Like those of builder.h, these leave their errors in the builder and may be called after one.
 * A set of axes has a bit for each, as in ir_reduce().
 */
#pragma once

#include "ir/builder.h"

/* ---- Checks ---- */

/* An axis that may count from the end, as one from 0 to rank - 1; 0 on failure. */
int normal_axis(struct builder *b, int64_t axis, int rank);

/* A list of such axes, with no repeats, as a set. */
unsigned normal_axes(struct builder *b, const int64_t *axes, int count, int rank);

/* The set of the axes [from, to). */
static inline unsigned axis_range(int from, int to)
{
    return from < to ? (1U << to) - (1U << from) : 0;
}

/* Fails, and returns false, unless the rank is in [min, max] and there was no error before. `what`
 * names the value, such as "input A". */
bool require_rank(struct builder *b, const struct value *x, const char *what, int min, int max);

/* Is it one element, at `data`, that a lowering may depend on? */
static inline bool is_literal(const struct value *x)
{
    return x->prim == PRIM_CONSTANT && !x->is_weight && !x->counts_rows && value_count(x) == 1;
}

/* ---- Arithmetic ---- */

/* A scalar of x's type. */
struct value *like(struct builder *b, const struct value *x, double number);

static inline struct value *add(struct builder *b, struct value *x, struct value *y)
{
    return map2(b, MAP_ADD, x, y);
}

static inline struct value *subtract(struct builder *b, struct value *x, struct value *y)
{
    return map2(b, MAP_SUB, x, y);
}

static inline struct value *multiply(struct builder *b, struct value *x, struct value *y)
{
    return map2(b, MAP_MUL, x, y);
}

static inline struct value *divide(struct builder *b, struct value *x, struct value *y)
{
    return map2(b, MAP_DIV, x, y);
}

/* x * factor; x itself if that is 1. */
struct value *scaled(struct builder *b, struct value *x, double factor);

/* min(max(x, low), high). Either bound may be NULL. */
struct value *clamp(struct builder *b, struct value *x, struct value *low, struct value *high);

/* x as float32 if it is float16 or bfloat16, so that a formula rounds only at its end. */
struct value *widened(struct builder *b, struct value *x);

/* The same, and an integer as float64. */
struct value *as_float(struct builder *b, struct value *x);

/* Rounds to the nearest integer, ties to even, adds the zero point, which may be NULL, and
 * saturates to the integer type `dtype`. */
struct value *quantize(struct builder *b, struct value *x, struct value *zero_point,
                       gpud_dtype dtype);

/* NumPy's matmul(): as ir_matmul(), and either operand may be a vector. */
struct value *matmul(struct builder *b, struct value *x, struct value *y);

/* ---- Shapes ---- */

/* Adds an axis of size 1, which is then number `axis`. */
struct value *unsqueeze(struct builder *b, struct value *x, int axis);

/* Removes a set of axes of size 1. */
struct value *squeeze(struct builder *b, struct value *x, unsigned axes);

/* Makes one axis of the axes [from, to), or two of sizes `outer` and `inner` of one. */
struct value *merge_axes(struct builder *b, struct value *x, int from, int to);
struct value *split_axis(struct builder *b, struct value *x, int axis, int64_t outer,
                         int64_t inner);

/* Adds an axis along which x is repeated `count` times. */
struct value *repeat_axis(struct builder *b, struct value *x, int axis, int64_t count);

/* NumPy's repeat(): each element of the axis comes `count` times in a row. */
struct value *repeat_each(struct builder *b, struct value *x, int axis, int64_t count);

/* Gives x `rank` axes by adding ones on both sides, so that its first axis becomes `axis`. This
 * lets a vector with an element for each channel broadcast. */
struct value *along_axis(struct builder *b, struct value *x, int axis, int rank);

/* The int64 position along one of x's axes, in a shape that broadcasts to x's. */
struct value *positions(struct builder *b, const struct value *x, int axis);

/* A tensor of one value. */
struct value *filled(struct builder *b, gpud_dtype dtype, struct shape shape, double number);

/* NumPy's take(): the axes of `indices` replace `axis`. ir_gather() is take_along_axis(). */
struct value *take(struct builder *b, struct value *x, struct value *indices, int axis);

/* ---- Reductions. The reduced axes stay, with size 1. ---- */

struct value *mean(struct builder *b, struct value *x, unsigned axes);

/* The int64 position of the first or the last greatest (MAP_MAX) or least (MAP_MIN) element. */
struct value *arg_extreme(struct builder *b, enum map_op op, struct value *x, int axis, bool last);

/* These keep x's shape. */
struct value *softmax(struct builder *b, struct value *x, unsigned axes);
struct value *log_softmax(struct builder *b, struct value *x, unsigned axes);

/* x / y, or x where y is zero. */
struct value *divide_unless_zero(struct builder *b, struct value *x, struct value *y);

/* x over its L1 or L2 norm. Zeros stay zeros. */
struct value *unit_norm(struct builder *b, struct value *x, unsigned axes, bool euclidean);

/* The squared Euclidean distance of each row of the matrix x from each of y. */
struct value *squared_distances(struct builder *b, struct value *x, struct value *y);

static inline struct value *int64_of(struct builder *b, int64_t number)
{
    return ir_int(b, GPUD_INT64, number);
}
