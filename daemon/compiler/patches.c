/* patches.c: deepens a strided convolution over few channels, such as an image network's first.
 *
 * Tensor cores want many channels. So each patch of stride by stride pixels becomes one pixel, in
 * the image and in the filters alike, and the stride becomes 1.
 */
#include "compiler/rewrite.h"

#define FEW_CHANNELS 4

static bool has_patches(const struct value *v)
{
    if (v->prim != PRIM_CONV || v->operands[PRODUCT_RIGHT]->varies)
        return false;
    const struct conv_geometry *g = &v->attr.conv;
    const struct shape *in = &v->operands[PRODUCT_LEFT]->shape;
    const struct shape *filters = &v->operands[PRODUCT_RIGHT]->shape;
    for (int axis = 1; axis < CONV_AXES; axis++) {
        if (g->strides[axis] == 1 || g->dilations[axis] != 1 ||
            g->strides[axis] > filters->dims[axis + 1])
            return false;
    }
    return g->groups == 1 && in->dims[1] == 1 && g->pads[0] == 0 && in->dims[4] <= FEW_CHANNELS;
}

/* Pads or cuts the height and the width to hold `counts` patches, and folds those into channels. */
static struct value *fold_patches(struct builder *b, struct value *x, const int64_t *strides,
                                  const int64_t *pads, const int64_t *counts)
{
    for (int axis = 1; axis < CONV_AXES; axis++) {
        int64_t size = counts[axis] * strides[axis];
        int64_t after = max_i64(size - pads[axis] - x->shape.dims[axis + 1], 0);
        x = ir_slice(b, ir_pad(b, x, axis + 1, pads[axis], after, NULL), axis + 1, 0, size, 1);
    }
    /* A patch's channels then come to a multiple of 8 whenever its pixels are even. */
    int64_t images = x->shape.dims[0], channels = x->shape.dims[4] == 3 ? 4 : x->shape.dims[4];
    x = ir_pad(b, x, 4, 0, channels - x->shape.dims[4], NULL);
    x = ir_reshape(b, x, SHAPE(images, counts[1], strides[1], counts[2], strides[2] * channels));
    return ir_reshape(b, ir_move_axis(b, x, 2, 3),
                      SHAPE(images, 1, counts[1], counts[2], strides[1] * strides[2] * channels));
}

static struct value *deepen(void *context, struct builder *b, const struct value *old,
                            struct value **operands)
{
    (void)context;
    if (!has_patches(old))
        return graph_copy(b, old, operands);
    const struct conv_geometry *g = &old->attr.conv, plain = {1, {1, 1, 1}, {1, 1, 1}};
    int64_t taps[CONV_AXES], pixels[CONV_AXES];
    for (int axis = 0; axis < CONV_AXES; axis++) {
        taps[axis] = ceil_div(operands[PRODUCT_RIGHT]->shape.dims[axis + 1], g->strides[axis]);
        pixels[axis] = old->shape.dims[axis + 1] + taps[axis] - 1;
    }
    return ir_conv(b, fold_patches(b, operands[PRODUCT_LEFT], g->strides, g->pads, pixels),
                   fold_patches(b, operands[PRODUCT_RIGHT], g->strides, plain.pads, taps), &plain);
}

void deepen_convolutions(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    struct walk walk = graph_walk(b, outputs.values, outputs.count, value_is_known);
    rewrite(b, &walk, outputs, deepen, NULL);
    walk_free(&walk);
}
