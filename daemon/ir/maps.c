/* maps.c: the elementwise primitive. */
#include "ir/graph.h"

struct shape ir_broadcast(struct builder *b, struct shape x, struct shape y)
{
    struct shape result = x.rank >= y.rank ? x : y;
    const struct shape *shorter = x.rank >= y.rank ? &y : &x;
    for (int axis = 0; axis < shorter->rank; axis++) {
        int64_t *size = &result.dims[result.rank - shorter->rank + axis];
        if (*size == 1) {
            *size = shorter->dims[axis];
        } else if (shorter->dims[axis] != 1 && shorter->dims[axis] != *size) {
            builder_fail(b, GPUD_INVALID, "shapes %s and %s do not broadcast",
                         shape_label(&x).chars, shape_label(&y).chars);
            return SCALAR_SHAPE;
        }
    }
    return result;
}

static bool applies_to(enum map_class applies, gpud_dtype dtype)
{
    switch (applies) {
    case ON_NUMBERS:
        return dtype != GPUD_BOOL;
    case ON_FLOATS:
        return dtype_is_float(dtype);
    case ON_BITS:
        return !dtype_is_float(dtype);
    default:
        return true;
    }
}

static struct value *add_map(struct builder *b, enum map_op op, struct value **operands, int count)
{
    if (!graph_can_add(b, operands, (size_t)count))
        return graph_failure(b);
    const struct map_info *info = &map_ops[op];
    gpud_dtype dtype = operands[count - 1]->dtype;
    if (info->operands != count || op == MAP_CAST)
        return builder_fail(b, GPUD_INTERNAL, "%s does not take %d operands", info->name, count);
    if (count > 1 && operands[count - 2]->dtype != dtype)
        return builder_fail(b, GPUD_INVALID, "%s got both %s and %s", info->name,
                            dtype_name(operands[count - 2]->dtype), dtype_name(dtype));
    if (!applies_to(info->applies, dtype))
        return builder_fail(b, GPUD_INVALID, "%s does not apply to %s", info->name,
                            dtype_name(dtype));

    struct shape shape = SCALAR_SHAPE;
    for (int i = 0; i < count; i++)
        shape = ir_broadcast(b, shape, operands[i]->shape);
    for (int i = 0; i < count; i++)
        operands[i] = ir_expand(b, operands[i], shape);
    return graph_add(b, &(struct value){.prim = PRIM_MAP,
                                        .dtype = info->applies == COMPARES ? GPUD_BOOL : dtype,
                                        .shape = shape,
                                        .attr.op = op,
                                        .operand_count = count,
                                        .operands = operands});
}

struct value *map1(struct builder *b, enum map_op op, struct value *x)
{
    return add_map(b, op, &x, 1);
}

struct value *map2(struct builder *b, enum map_op op, struct value *x, struct value *y)
{
    return add_map(b, op, (struct value *[]){x, y}, 2);
}

struct value *ir_where(struct builder *b, struct value *condition, struct value *x, struct value *y)
{
    if (condition && condition->dtype != GPUD_BOOL)
        return builder_fail(b, GPUD_INVALID, "the condition is %s, not bool",
                            dtype_name(condition->dtype));
    return add_map(b, MAP_WHERE, (struct value *[]){condition, x, y}, 3);
}

struct value *ir_cast(struct builder *b, struct value *x, gpud_dtype dtype)
{
    if (!graph_can_add(b, &x, 1))
        return graph_failure(b);
    if (x->dtype == dtype)
        return x;
    if (value_is_widened(x) && x->operands[0]->dtype == dtype)
        return x->operands[0];
    return graph_add(b, &(struct value){.prim = PRIM_MAP,
                                        .dtype = dtype,
                                        .shape = x->shape,
                                        .attr.op = MAP_CAST,
                                        .operand_count = 1,
                                        .operands = &x});
}
