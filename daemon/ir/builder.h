/* builder.h: makes a graph of primitives, checking types and shapes as it goes.
 *
 * Thread: one at a time. Ownership: the builder owns every value.
 *
 * It remembers its first error. From then on, every function returns a harmless float32 scalar,
 * so a formula needs no checks between its steps; a loop should stop on builder_failed(). A NULL
 * operand is an error too. Axes count from 0. Equal computations give the same value.
 *
 * The row count may be symbolic. It then appears in shapes as the prime SYMBOLIC_ROWS, so that
 * ordinary arithmetic carries it through reshapes: a size counts rows if it is a multiple of it.
 * Any failure in that mode only means that the rows were not shown to be independent.
 */
#pragma once

#include "common/region.h"
#include "ir/value.h"
#include "ir/watch.h"

#define SYMBOLIC_ROWS INT64_C(1048583)

struct builder;

/* NULL if out of memory. */
struct builder *builder_create(bool symbolic);
void builder_free(struct builder *b);

/* Has the builder fail soon after the watch says so. The watch outlives it, or is NULL. */
void builder_watch(struct builder *b, const struct compile_watch *watch);

/* Records an error, unless there is one already, and returns the harmless scalar. */
struct value *builder_fail(struct builder *b, gpud_status status, const char *format, ...)
    PRINTF_LIKE(3, 4);
bool builder_failed(const struct builder *b);

/* The first error, prefixed with the origin at that time; or GPUD_OK. */
gpud_status builder_status(const struct builder *b, gpud_error *err);

/* Names the node being lowered, such as "node 'fc1' (Gemm)". The text must outlive the builder.
 * Returns the name that it replaces. */
const char *builder_set_origin(struct builder *b, const char *origin);

/* Zeroed memory that lives as long as the builder, which bounds the total. NULL, with the error
 * recorded, on failure. */
void *builder_alloc(struct builder *b, size_t count, size_t element_bytes);

bool builder_is_symbolic(const struct builder *b);

/* Does this size stand for a multiple of the row count? */
bool builder_counts_rows(const struct builder *b, int64_t size);

/* Call this before a size decides anything but a shape: a constant, a loop, a branch. It fails,
 * and returns false, if the size counts rows. */
bool builder_require_fixed(struct builder *b, int64_t size);

/* ---- Sources ---- */

struct value *ir_input(struct builder *b, size_t index, gpud_dtype dtype, struct shape shape);

/* A trained tensor. `data` is borrowed, aligned for its type, and outlives the model's plans. */
struct value *ir_weight(struct builder *b, gpud_dtype dtype, struct shape shape, const void *data);

/* `data` is copied. */
struct value *ir_constant(struct builder *b, gpud_dtype dtype, struct shape shape,
                          const void *data);
struct value *ir_float(struct builder *b, gpud_dtype dtype, double value);
struct value *ir_int(struct builder *b, gpud_dtype dtype, int64_t value);

/* An int64 vector of sizes. The only way in which a size that counts rows may become a value. */
struct value *ir_sizes(struct builder *b, const int64_t *sizes, int count);

/* The int64 vector 0, 1, ... count - 1. */
struct value *ir_iota(struct builder *b, int64_t count);

/* float32 in the open interval (0, 1), drawn anew for every element, row and call. */
struct value *ir_random(struct builder *b, struct shape shape);

/* ---- Elementwise. Operands have one type, and broadcast as in NumPy. ---- */

struct value *map1(struct builder *b, enum map_op op, struct value *x);
struct value *map2(struct builder *b, enum map_op op, struct value *x, struct value *y);
struct value *ir_where(struct builder *b, struct value *condition, struct value *x,
                       struct value *y);
struct value *ir_cast(struct builder *b, struct value *x, gpud_dtype dtype);

/* The two conditions together. `x` may be NULL, for one that always holds. */
static inline struct value *both(struct builder *b, struct value *x, struct value *y)
{
    return x ? map2(b, MAP_AND, x, y) : y;
}

/* The shape that two shapes broadcast to. */
struct shape ir_broadcast(struct builder *b, struct shape x, struct shape y);

/* ---- Movement ---- */

struct value *ir_reshape(struct builder *b, struct value *x, struct shape shape);

/* Axis i of the result is axis order[i] of x. */
struct value *ir_permute(struct builder *b, struct value *x, const int *order);
struct value *ir_move_axis(struct builder *b, struct value *x, int from, int to);

/* Broadcasts x to exactly `shape`. */
struct value *ir_expand(struct builder *b, struct value *x, struct shape shape);

/* Elements start, start + step, ... of an axis; `count` of them, all in range. Step may be < 0. */
struct value *ir_slice(struct builder *b, struct value *x, int axis, int64_t start, int64_t count,
                       int64_t step);

/* Sliding windows along an axis, as many as fit. The axis then counts windows, and a new last axis
 * runs through one: result[.., i, .., j] = x[.., i * step + j * dilation, ..]. */
struct value *ir_window(struct builder *b, struct value *x, int axis, int64_t size, int64_t step,
                        int64_t dilation);

/* Extends an axis with `fill`, one element of x's type; NULL is zero. Neither amount is < 0. */
struct value *ir_pad(struct builder *b, struct value *x, int axis, int64_t before, int64_t after,
                     const void *fill);

/* A bool vector of `size` elements, whose first `count` are true. It is a guard, and no weight. */
struct value *ir_prefix_mask(struct builder *b, int64_t count, int64_t size);

struct value *ir_concat(struct builder *b, struct value *const *parts, size_t count, int axis);

/* ---- Along an axis ---- */

/* Combines the axes whose bits are set, with MAP_ADD, MAP_MUL, MAP_MAX or MAP_MIN. They stay, with
 * size 1. An empty axis gives the operation's identity. */
struct value *ir_reduce(struct builder *b, enum map_op op, struct value *x, unsigned axes);

/* result[.., i, ..] = x[.., indices[.., i, ..], ..]. Both have one rank, and broadcast on the other
 * axes. Indices are int32 or int64, and negative ones count from the end. One that is out of range
 * fails its request. */
struct value *ir_gather(struct builder *b, struct value *x, struct value *indices, int axis);

enum check {
    CHECK_VALID = 1, /* The call is wrong. */
    CHECK_BOUND,     /* A size that comes from data is beyond the bound that the plan assumed. */
};

/* Returns the bool scalar `holds`. A unit that computes it fails with `message` if it is false.
 * This is a gather, whose `index` attribute is the kind and whose origin is the message. One of
 * kind CHECK_VALID is computed even if no output needs it (checks.h). */
struct value *ir_check(struct builder *b, struct value *holds, enum check kind,
                       const char *message);

/* x, with x[.., indices[.., i, ..], ..] replaced by updates[.., i, ..] (MAP_NONE) or combined with
 * it (MAP_ADD, MAP_MUL, MAP_MAX, MAP_MIN), in order of i. With MAP_NONE, as in ONNX, a repeated
 * index may give any of its updates. Indices are as for ir_gather, and broadcast to the shape of
 * `updates`, which equals x's on the other axes. */
struct value *ir_scatter(struct builder *b, enum map_op op, struct value *x, struct value *indices,
                         struct value *updates, int axis);

/* The int64 indices that sort the last axis. Ties keep their order, and NaN is the greatest. */
struct value *ir_argsort(struct builder *b, struct value *x, bool descending);

/* Running sums along the last axis, each including its own element. */
struct value *ir_cumsum(struct builder *b, struct value *x);

/* ---- Products ---- */

/* [.., m, k] times [.., k, n], of any number type. Ranks are 2 or more; leading axes broadcast. */
struct value *ir_matmul(struct builder *b, struct value *x, struct value *y);

/* Likewise, for half types, with the float32 sums as the result. */
struct value *ir_matmul_wide(struct builder *b, struct value *x, struct value *y);

/* Channels last, floats only: x is [images, depth, height, width, channels], and `filters` is
 * [count, depth, height, width, channels / groups]. The result is laid out like x. */
struct value *ir_conv(struct builder *b, struct value *x, struct value *filters,
                      const struct conv_geometry *geometry);

/* ---- Loops. A body is made of ordinary values, between a beginning and an end. Those that depend
 * on the loop may be used only within it. A random draw is the same in every turn. ---- */

/* Returns the turn, which only names the loop. It lies within any loop that has begun and not
 * ended. */
struct value *ir_loop_begin(struct builder *b, int64_t trips);

/* A value that is `initial` in the first turn, and the last turn's `next` after that. */
struct value *ir_carried(struct builder *b, struct value *turn, struct value *initial);

/* The turn's slice of an axis that has an element for each trip. The axis stays, with size 1. */
struct value *ir_at_turn(struct builder *b, struct value *turn, struct value *x, int axis,
                         bool reversed);

struct loop_body {
    size_t carried_count, stacked_count;
    struct value *const *carried, *const *next;
    struct value *const *stacked; /* Kept from every turn. */

    /* NULL, or one of `carried`: a bool scalar. Once it is false, the unit's carried values stay as
     * they are and its stacked ones are unspecified. The body still runs while any unit of the
     * batch is active, so it must mask the indices that could then be out of range. */
    struct value *active;
};

/* Returns the loop, which only the next two take. */
struct value *ir_loop_end(struct builder *b, struct value *turn, const struct loop_body *body);

/* A carried value after the last turn. */
struct value *ir_loop_final(struct builder *b, struct value *loop, size_t index);

/* A stacked value of all turns, joined along one of its axes of size 1. */
struct value *ir_loop_stacked(struct builder *b, struct value *loop, size_t index, int axis,
                              bool reversed);
