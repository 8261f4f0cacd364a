/* gathers.c: makes one gather of two along neighbouring axes, such as those that reflect an image's
 * edges. A gather reads from memory, so each would be a pass over the image. */
#include "compiler/rewrite.h"

/* The constant vector of indices by which a gather lengthens its axis, or NULL. */
static struct value *lengthening_indices(struct builder *b, const struct value *v)
{
    if (v->prim != PRIM_GATHER || !v->varies || v->operands[1]->varies ||
        v->operands[1]->prim != PRIM_EXPAND || value_count(v) <= value_count(v->operands[0]))
        return NULL;
    struct value *indices = v->operands[1]->operands[0];
    const int64_t count = v->shape.dims[v->attr.axis];
    return value_count(indices) == count && indices->shape.dims[v->attr.axis] == count
               ? ir_reshape(b, indices, SHAPE(count))
               : NULL;
}

static struct value *join(void *context, struct builder *b, const struct value *old,
                          struct value **operands)
{
    (void)context;
    struct value *outer = graph_copy(b, old, operands);
    struct value *across = lengthening_indices(b, outer),
                 *down = across ? lengthening_indices(b, operands[0]) : NULL;
    if (!down || operands[0]->attr.axis + 1 != outer->attr.axis)
        return outer;
    struct value *x = operands[0]->operands[0];
    const int axis = operands[0]->attr.axis;
    const int64_t height = x->shape.dims[axis], width = x->shape.dims[axis + 1];
    struct value *places = ir_reshape(b, ir_iota(b, height * width), SHAPE(height, width));
    places = ir_gather(b, places, ir_reshape(b, down, SHAPE(value_count(down), 1)), 0);
    places = ir_gather(b, places, ir_reshape(b, across, SHAPE(1, value_count(across))), 1);
    places = ir_reshape(b, ir_cast(b, places, GPUD_INT32), SHAPE(1, value_count(places), 1));
    x = ir_reshape(b, x,
                   SHAPE(shape_span(&x->shape, 0, axis), height * width,
                         shape_span(&x->shape, axis + 2, x->shape.rank)));
    return ir_reshape(b, ir_gather(b, x, places, 1), outer->shape);
}

void join_gathers(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    rewrite_all(b, outputs, join, NULL);
}
