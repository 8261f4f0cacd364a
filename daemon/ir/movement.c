/* movement.c: the primitives that move elements and compute nothing. */
#include <inttypes.h>
#include <string.h>

#include "ir/graph.h"

static struct value *add_movement(struct builder *b, enum prim prim, struct value *x,
                                  struct shape shape, struct attributes attr)
{
    return graph_add(b, &(struct value){.prim = prim,
                                        .dtype = x->dtype,
                                        .shape = shape,
                                        .attr = attr,
                                        .operand_count = 1,
                                        .operands = &x});
}

static bool check_shape(struct builder *b, const struct shape *shape)
{
    size_t bytes;
    gpud_error err;
    if (shape_bytes(shape, 1, &bytes, &err) != GPUD_OK)
        builder_fail(b, err.status, "%s", err.message);
    return !builder_failed(b);
}

/* A size made from the row count must stay a multiple of it, or Shape would take it for a constant.
 * The proof cannot see to that, since it never meets a value of which only the shape is used. */
static void keep_rows_countable(struct builder *b, int64_t size, int64_t new_size)
{
    if (builder_counts_rows(b, size) && !builder_counts_rows(b, new_size))
        builder_fail(b, GPUD_UNSUPPORTED, "it works along the rows");
}

struct value *ir_reshape(struct builder *b, struct value *x, struct shape shape)
{
    if (!graph_can_add(b, &x, 1) || !check_shape(b, &shape))
        return graph_failure(b);
    if (shape_count(&shape) != value_count(x))
        return builder_fail(b, GPUD_INVALID, "cannot reshape %s to %s",
                            shape_label(&x->shape).chars, shape_label(&shape).chars);
    if (x->prim == PRIM_RESHAPE)
        x = x->operands[0];
    if (shape_equal(&x->shape, &shape))
        return x;
    return add_movement(b, PRIM_RESHAPE, x, shape, (struct attributes){0});
}

struct value *ir_permute(struct builder *b, struct value *x, const int *order)
{
    if (!graph_can_add(b, &x, 1))
        return graph_failure(b);
    struct shape shape = x->shape;
    struct attributes attr = {0};
    unsigned seen = 0;
    for (int i = 0; i < shape.rank; i++) {
        if (order[i] < 0 || order[i] >= shape.rank || seen >> order[i] & 1)
            return builder_fail(b, GPUD_INVALID, "the order is not a permutation of %d axes",
                                shape.rank);
        seen |= 1U << order[i];
        shape.dims[i] = x->shape.dims[order[i]];
        attr.order[i] = (int8_t)(x->prim == PRIM_PERMUTE ? x->attr.order[order[i]] : order[i]);
    }
    if (x->prim == PRIM_PERMUTE)
        x = x->operands[0];

    /* Moving only axes of size 1 moves no element. */
    int last = -1;
    for (int i = 0; i < shape.rank; i++) {
        if (shape.dims[i] == 1)
            continue;
        if (attr.order[i] < last)
            return add_movement(b, PRIM_PERMUTE, x, shape, attr);
        last = (unsigned char)attr.order[i];
    }
    return ir_reshape(b, x, shape);
}

struct value *ir_move_axis(struct builder *b, struct value *x, int from, int to)
{
    if (!graph_has_axis(b, x, from) || !graph_has_axis(b, x, to))
        return graph_failure(b);
    int order[MAX_RANK] = {0};
    for (int i = 0, next = 0; i < x->shape.rank; i++) {
        next += next == from;
        order[i] = i == to ? from : next++;
    }
    return ir_permute(b, x, order);
}

struct value *ir_expand(struct builder *b, struct value *x, struct shape shape)
{
    if (!graph_can_add(b, &x, 1) || !check_shape(b, &shape))
        return graph_failure(b);
    if (shape_equal(&x->shape, &shape))
        return x;
    struct shape joint = ir_broadcast(b, x->shape, shape);
    if (!shape_equal(&joint, &shape))
        return builder_fail(b, GPUD_INVALID, "cannot expand %s to %s", shape_label(&x->shape).chars,
                            shape_label(&shape).chars);
    if (x->prim == PRIM_EXPAND)
        x = x->operands[0];

    /* The primitive keeps its operand's rank. */
    struct shape padded = shape;
    int added = shape.rank - x->shape.rank;
    for (int axis = 0; axis < shape.rank; axis++)
        padded.dims[axis] = axis < added ? 1 : x->shape.dims[axis - added];
    x = ir_reshape(b, x, padded);
    if (shape_equal(&padded, &shape))
        return x;
    return add_movement(b, PRIM_EXPAND, x, shape, (struct attributes){0});
}

struct value *ir_slice(struct builder *b, struct value *x, int axis, int64_t start, int64_t count,
                       int64_t step)
{
    if (!graph_has_axis(b, x, axis))
        return graph_failure(b);
    int64_t size = x->shape.dims[axis], last = 0;
    if (count <= 1)
        step = 1;
    if (count < 0 || step == 0 ||
        (count > 0 &&
         (start < 0 || start >= size || __builtin_mul_overflow(count - 1, step, &last) ||
          last < -start || last >= size - start)))
        return builder_fail(b, GPUD_INVALID,
                            "%" PRId64 " elements from %" PRId64 " by %" PRId64
                            " do not fit axis %d of %s",
                            count, start, step, axis, shape_label(&x->shape).chars);
    if (count == size && step == 1)
        return x;
    struct shape shape = x->shape;
    shape.dims[axis] = count;
    return add_movement(b, PRIM_SLICE, x, shape,
                        (struct attributes){.axis = axis, .start = start, .step = step});
}

struct value *ir_window(struct builder *b, struct value *x, int axis, int64_t size, int64_t step,
                        int64_t dilation)
{
    if (!graph_has_axis(b, x, axis))
        return graph_failure(b);
    int64_t reach, length = x->shape.dims[axis];
    if (size < 1 || step < 1 || dilation < 1 ||
        __builtin_mul_overflow(size - 1, dilation, &reach) || reach >= length)
        return builder_fail(b, GPUD_INVALID,
                            "a window of %" PRId64 " with step %" PRId64 " and dilation %" PRId64
                            " does not fit a length of %" PRId64,
                            size, step, dilation, length);
    if (x->shape.rank == MAX_RANK)
        return builder_fail(b, GPUD_UNSUPPORTED, "a window needs more than %d axes", MAX_RANK);
    struct shape shape = x->shape;
    shape.dims[axis] = (length - reach - 1) / step + 1;
    shape.dims[shape.rank++] = size;
    keep_rows_countable(b, length, shape.dims[axis]);
    return add_movement(b, PRIM_WINDOW, x, shape,
                        (struct attributes){.axis = axis,
                                            .step = min_i64(step, length),
                                            .dilation = min_i64(dilation, length)});
}

struct value *ir_pad(struct builder *b, struct value *x, int axis, int64_t before, int64_t after,
                     const void *fill)
{
    if (!graph_has_axis(b, x, axis))
        return graph_failure(b);
    if (before == 0 && after == 0)
        return x;
    struct shape shape = x->shape;
    int64_t *size = &shape.dims[axis];
    if (before < 0 || after < 0 || __builtin_add_overflow(*size, before, size) ||
        __builtin_add_overflow(*size, after, size))
        return builder_fail(b, GPUD_INVALID, "cannot pad by %" PRId64 " and %" PRId64, before,
                            after);
    keep_rows_countable(b, x->shape.dims[axis], *size);
    struct attributes attr = {.axis = axis, .before = before};
    if (fill)
        memcpy(&attr.fill, fill, dtype_size(x->dtype));
    if (value_count(x) == 0)
        return ir_expand(b, ir_constant(b, x->dtype, SCALAR_SHAPE, &attr.fill), shape);
    return add_movement(b, PRIM_PAD, x, shape, attr);
}

struct value *ir_prefix_mask(struct builder *b, int64_t count, int64_t size)
{
    return ir_pad(b, ir_expand(b, ir_int(b, GPUD_BOOL, 1), SHAPE(count)), 0, 0, size - count, NULL);
}

struct value *ir_concat(struct builder *b, struct value *const *parts, size_t count, int axis)
{
    if (count == 0 || count > INT32_MAX)
        return builder_fail(b, GPUD_INVALID, "cannot join %zu tensors", count);
    struct value **kept = builder_alloc(b, count, sizeof(struct value *));
    if (!kept || !graph_can_add(b, parts, count) || !graph_has_axis(b, parts[0], axis))
        return graph_failure(b);

    struct shape shape = parts[0]->shape;
    int64_t total = 0;
    int kept_count = 0;
    for (size_t i = 0; i < count; i++) {
        shape.dims[axis] = parts[i]->shape.dims[axis];
        if (parts[i]->dtype != parts[0]->dtype || !shape_equal(&shape, &parts[i]->shape) ||
            __builtin_add_overflow(total, shape.dims[axis], &total))
            return builder_fail(b, GPUD_INVALID, "cannot join %s %s and %s %s on axis %d",
                                dtype_name(parts[0]->dtype), shape_label(&parts[0]->shape).chars,
                                dtype_name(parts[i]->dtype), shape_label(&parts[i]->shape).chars,
                                axis);
        if (shape.dims[axis] > 0)
            kept[kept_count++] = parts[i];
    }
    if (kept_count == 1)
        return kept[0];
    for (int i = 0; i < kept_count; i++)
        keep_rows_countable(b, kept[i]->shape.dims[axis], total);
    shape.dims[axis] = total;
    return graph_add(b, &(struct value){.prim = PRIM_CONCAT,
                                        .dtype = parts[0]->dtype,
                                        .shape = shape,
                                        .attr.axis = axis,
                                        .operand_count = kept_count,
                                        .operands = kept});
}
