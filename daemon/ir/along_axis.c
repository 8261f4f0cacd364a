/* along_axis.c: the primitives that reduce, index, sort or sum along an axis. */
#include "ir/graph.h"

static bool is_combiner(enum map_op op)
{
    return op == MAP_ADD || op == MAP_MUL || op == MAP_MAX || op == MAP_MIN;
}

struct value *ir_reduce(struct builder *b, enum map_op op, struct value *x, unsigned axes)
{
    if (!graph_can_add(b, &x, 1))
        return graph_failure(b);
    if (!is_combiner(op) || axes >> x->shape.rank)
        return builder_fail(b, GPUD_INTERNAL, "a reduction has a wrong operation or axis");
    if (x->dtype == GPUD_BOOL && map_ops[op].applies == ON_NUMBERS)
        return builder_fail(b, GPUD_INVALID, "%s does not apply to bool", map_ops[op].name);

    struct shape shape = x->shape;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (shape.dims[axis] == 1)
            axes &= ~(1U << axis);
        if (axes >> axis & 1)
            shape.dims[axis] = 1;
    }
    if (axes == 0)
        return x;
    if (value_count(x) == 0) {
        uint64_t identity = map_identity(op, x->dtype);
        return ir_expand(b, ir_constant(b, x->dtype, SCALAR_SHAPE, &identity), shape);
    }
    return graph_add(b, &(struct value){.prim = PRIM_REDUCE,
                                        .dtype = x->dtype,
                                        .shape = shape,
                                        .attr = {.op = op, .axes = axes},
                                        .operand_count = 1,
                                        .operands = &x});
}

static bool check_indices(struct builder *b, struct value *x, struct value *indices, int axis)
{
    if (!graph_has_axis(b, x, axis) || !graph_can_add(b, &indices, 1))
        return false;
    if (indices->dtype != GPUD_INT32 && indices->dtype != GPUD_INT64)
        builder_fail(b, GPUD_INVALID, "the indices are %s, not int32 or int64",
                     dtype_name(indices->dtype));
    else if (indices->shape.rank != x->shape.rank)
        builder_fail(b, GPUD_INVALID, "indices %s do not have the rank of %s",
                     shape_label(&indices->shape).chars, shape_label(&x->shape).chars);
    else if (x->shape.dims[axis] == 0 && value_count(indices) > 0)
        builder_fail(b, GPUD_INVALID, "cannot index the empty axis %d of %s", axis,
                     shape_label(&x->shape).chars);
    return !builder_failed(b);
}

struct value *ir_gather(struct builder *b, struct value *x, struct value *indices, int axis)
{
    if (!check_indices(b, x, indices, axis))
        return graph_failure(b);
    struct shape shape = ir_broadcast(b, shape_with_size(x->shape, axis, 1), indices->shape);
    struct value *operands[] = {ir_expand(b, x, shape_with_size(shape, axis, x->shape.dims[axis])),
                                ir_expand(b, indices, shape)};
    return graph_add(b, &(struct value){.prim = PRIM_GATHER,
                                        .dtype = x->dtype,
                                        .shape = shape,
                                        .attr.axis = axis,
                                        .operand_count = 2,
                                        .operands = operands});
}

struct value *ir_scatter(struct builder *b, enum map_op op, struct value *x, struct value *indices,
                         struct value *updates, int axis)
{
    if (!check_indices(b, x, indices, axis) || !graph_has_axis(b, updates, axis))
        return graph_failure(b);
    if (op != MAP_NONE && !is_combiner(op))
        return builder_fail(b, GPUD_INTERNAL, "cannot scatter with %s", map_ops[op].name);
    struct shape expected = shape_with_size(x->shape, axis, updates->shape.dims[axis]);
    if (updates->dtype != x->dtype || !shape_equal(&updates->shape, &expected))
        return builder_fail(b, GPUD_INVALID, "updates %s %s do not fit %s %s",
                            dtype_name(updates->dtype), shape_label(&updates->shape).chars,
                            dtype_name(x->dtype), shape_label(&x->shape).chars);
    if (value_count(updates) == 0)
        return x;
    if (x->dtype == GPUD_BOOL && op != MAP_NONE)
        op = op == MAP_ADD || op == MAP_MAX ? MAP_MAX : MAP_MIN;

    struct value *operands[] = {x, ir_expand(b, ir_cast(b, indices, GPUD_INT64), expected),
                                updates};
    return graph_add(b, &(struct value){.prim = PRIM_SCATTER,
                                        .dtype = x->dtype,
                                        .shape = x->shape,
                                        .attr = {.op = op, .axis = axis},
                                        .operand_count = 3,
                                        .operands = operands});
}

struct value *ir_argsort(struct builder *b, struct value *x, bool descending)
{
    if (!graph_has_axis(b, x, 0))
        return graph_failure(b);
    return graph_add(b, &(struct value){.prim = PRIM_SORT,
                                        .dtype = GPUD_INT64,
                                        .shape = x->shape,
                                        .attr.descending = descending,
                                        .operand_count = 1,
                                        .operands = &x});
}

struct value *ir_cumsum(struct builder *b, struct value *x)
{
    if (!graph_has_axis(b, x, 0))
        return graph_failure(b);
    if (x->dtype == GPUD_BOOL)
        return builder_fail(b, GPUD_INVALID, "cannot sum bool");
    return graph_add(b, &(struct value){.prim = PRIM_SCAN,
                                        .dtype = x->dtype,
                                        .shape = x->shape,
                                        .operand_count = 1,
                                        .operands = &x});
}
