/* groups.c: makes a grouped convolution of a batched product by weights, such as an ensemble's
 * layer. The rows of all units can then share a tile, where each unit was a product by itself. */
#include "compiler/rewrite.h"

/* With more rows than this, a unit fills tiles alone. */
#define FEW_ROWS 128

static struct value *group(void *context, struct builder *b, const struct value *old,
                           struct value **operands)
{
    (void)context;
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
    (void)target;
    struct walk walk = graph_walk(b, outputs.values, outputs.count, value_is_known);
    rewrite(b, &walk, outputs, group, NULL);
    walk_free(&walk);
}
