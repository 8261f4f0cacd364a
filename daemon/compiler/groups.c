/* groups.c: shapes grouped convolutions for tensor cores.
 *
 * A batched product by weights, such as an ensemble's layer, becomes one. The rows of all units can
 * then share a tile, where each unit was a product by itself. Narrow groups are joined.
 */
#include "compiler/rewrite.h"

/* With more rows than this, a unit fills tiles alone. */
#define FEW_ROWS 128

/* The depth of one tensor core's product, and the least width that is whole packets. */
#define FULL_GROUP 16
#define PACKET 8

/* How many neighbouring groups become one. */
static int64_t count_joined(int64_t groups, int64_t depth, int64_t columns)
{
    int64_t best = 1;
    for (int64_t count = 1; (depth > 1 || columns > 1) && count * depth <= FULL_GROUP; count++) {
        if (groups % count == 0 && count * depth % PACKET == 0 && count * columns % PACKET == 0)
            best = count;
    }
    return best;
}

/* Each filter gets zeros for the channels of the groups that its own joins. An infinity there would
 * give NaN, so this is only for plans in which such a call runs again. */
static struct value *join_groups(struct builder *b, const struct value *old,
                                 struct value **operands)
{
    struct value *filters = operands[PRODUCT_RIGHT], sketch = *old;
    struct shape shape = filters->shape;
    const int64_t groups = old->attr.conv.groups, depth = shape.dims[CONV_AXES + 1],
                  columns = shape.dims[0] / groups, count = count_joined(groups, depth, columns);
    if (count == 1)
        return graph_copy(b, old, operands);
    const int64_t taps = shape_span(&shape, 1, CONV_AXES + 1);
    struct value *places = ir_iota(b, count);
    struct value *is_own = map2(b, MAP_EQ, ir_reshape(b, places, SHAPE(count, 1, 1, 1)),
                                ir_reshape(b, places, SHAPE(count, 1)));
    filters = ir_reshape(b, filters, SHAPE(groups / count, count, columns * taps, 1, depth));
    shape.dims[CONV_AXES + 1] *= count;
    operands[PRODUCT_RIGHT] =
        ir_reshape(b, ir_where(b, is_own, filters, ir_int(b, filters->dtype, 0)), shape);
    sketch.attr.conv.groups /= count;
    return graph_copy(b, &sketch, operands);
}

static struct value *group(void *context, struct builder *b, const struct value *old,
                           struct value **operands)
{
    const struct target *target = context;
    if (old->prim == PRIM_CONV && old->varies && old->dtype == GPUD_FLOAT32 &&
        !operands[PRODUCT_RIGHT]->varies && target->precision == PRECISION_FP16 &&
        target->reports_overflow)
        return join_groups(b, old, operands);
    if (old->prim != PRIM_MATMUL || !old->varies || operands[PRODUCT_RIGHT]->varies ||
        old->shape.dims[0] == 1 || old->shape.dims[1] > FEW_ROWS || old->dtype == GPUD_FLOAT64 ||
        old->dtype != operands[PRODUCT_LEFT]->dtype)
        return graph_copy(b, old, operands);
    const int64_t groups = old->shape.dims[0], m = old->shape.dims[1], n = old->shape.dims[2],
                  k = operands[PRODUCT_LEFT]->shape.dims[2];
    struct value *pixels = ir_move_axis(b, operands[PRODUCT_LEFT], 0, 1),
                 *filters = ir_move_axis(b, operands[PRODUCT_RIGHT], 2, 1);
    struct value *product = ir_conv(b, ir_reshape(b, pixels, SHAPE(1, 1, 1, m, groups * k)),
                                    ir_reshape(b, filters, SHAPE(groups * n, 1, 1, 1, k)),
                                    &(struct conv_geometry){groups, {1, 1, 1}, {1, 1, 1}});
    return ir_move_axis(b, ir_reshape(b, product, SHAPE(m, groups, n)), 1, 0);
}

void group_products(struct builder *b, struct outputs outputs, const struct target *target)
{
    rewrite_all(b, outputs, group, (void *)target);
}
