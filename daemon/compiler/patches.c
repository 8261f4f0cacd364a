/* patches.c: deepens a strided convolution over few channels, such as a network's first.
 *
 * Tensor cores want many channels. So each patch of stride by stride pixels becomes one pixel, in
 * the image and in the filters alike, and the stride becomes 1.
 */
#include "compiler/rewrite.h"

#define FEW_CHANNELS 4

/* Finds a patch's size on each axis, and returns whether it has more than one pixel. */
static bool find_patch(const struct value *v, int64_t patch[CONV_AXES])
{
    if (v->prim != PRIM_CONV || v->operands[PRODUCT_RIGHT]->varies)
        return false;
    const struct conv_geometry *g = &v->attr.conv;
    const struct shape *filters = &v->operands[PRODUCT_RIGHT]->shape;
    int64_t pixels = 1;
    for (int axis = 0; axis < CONV_AXES; axis++) {
        const bool covers = g->dilations[axis] == 1 && g->strides[axis] <= filters->dims[axis + 1];
        pixels *= patch[axis] = covers ? g->strides[axis] : 1;
    }
    return pixels > 1 && g->groups == 1 && filters->dims[CONV_AXES + 1] <= FEW_CHANNELS;
}

/* Pads or cuts each axis that has patches to hold `counts` of them, and folds those
 * into channels. */
static struct value *fold_patches(struct builder *b, struct value *x, const int64_t *patch,
                                  const int64_t *pads, const int64_t *counts)
{
    int64_t n[CONV_AXES];
    for (int axis = 0; axis < CONV_AXES; axis++) {
        n[axis] = patch[axis] > 1 ? counts[axis] : x->shape.dims[axis + 1];
        if (patch[axis] == 1)
            continue;
        int64_t size = counts[axis] * patch[axis];
        int64_t after = max_i64(size - pads[axis] - x->shape.dims[axis + 1], 0);
        x = ir_slice(b, ir_pad(b, x, axis + 1, pads[axis], after, NULL), axis + 1, 0, size, 1);
    }
    /* A patch's channels then come to a multiple of 8 whenever its pixels are even. */
    int64_t images = x->shape.dims[0], channels = x->shape.dims[4] == 3 ? 4 : x->shape.dims[4];
    x = ir_pad(b, x, 4, 0, channels - x->shape.dims[4], NULL);
    x = ir_reshape(b, x, SHAPE(images, n[0], patch[0], n[1], patch[1], n[2], patch[2] * channels));
    x = ir_permute(b, x, (int[MAX_RANK]){0, 1, 3, 5, 2, 4, 6});
    return ir_reshape(b, x,
                      SHAPE(images, n[0], n[1], n[2], patch[0] * patch[1] * patch[2] * channels));
}

static struct value *deepen(void *context, struct builder *b, const struct value *old,
                            struct value **operands)
{
    (void)context;
    int64_t patch[CONV_AXES], taps[CONV_AXES], pixels[CONV_AXES];
    if (!find_patch(old, patch))
        return graph_copy(b, old, operands);
    struct conv_geometry g = old->attr.conv;
    for (int axis = 0; axis < CONV_AXES; axis++) {
        taps[axis] = ceil_div(operands[PRODUCT_RIGHT]->shape.dims[axis + 1], patch[axis]);
        pixels[axis] = old->shape.dims[axis + 1] + taps[axis] - 1;
        g.strides[axis] /= patch[axis];
        g.pads[axis] = patch[axis] > 1 ? 0 : g.pads[axis];
    }
    return ir_conv(b, fold_patches(b, operands[PRODUCT_LEFT], patch, old->attr.conv.pads, pixels),
                   fold_patches(b, operands[PRODUCT_RIGHT], patch, (int64_t[CONV_AXES]){0}, taps),
                   &g);
}

void deepen_convolutions(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    rewrite_all(b, outputs, deepen, NULL);
}
