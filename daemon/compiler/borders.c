/* borders.c: has a convolution add the zeros that pad its image, and leave out the pixels that are
 * cut from its result. Causal filters and TensorFlow's "same" padding then need no copies. */
#include "compiler/indexing.h"
#include "compiler/rewrite.h"

#define WIDEST_DEPTHWISE_FILTER 64

struct borders {
    const struct target *target;
    size_t *users; /* By position. */
};

/* Libraries pad both sides alike, so this is for what a GPU's own kernels can run. */
static bool may_be_uneven(const struct borders *p, const struct value *conv)
{
    const struct value *filters = conv->operands[PRODUCT_RIGHT];
    const int64_t groups = conv->attr.conv.groups;
    const bool is_depthwise = filters->shape.dims[0] == groups && filters->shape.dims[4] == 1 &&
                              filters->shape.dims[3] <= WIDEST_DEPTHWISE_FILTER;
    return !p->target->pads_evenly && !filters->varies && conv->dtype != GPUD_FLOAT64 &&
           (groups == 1 || is_depthwise);
}

/* Sets the padding after an axis to what the sketch's shape needs. Returns whether that is even. */
static bool fit_end(struct value *sketch, const struct value *x, int axis)
{
    struct conv_geometry *g = &sketch->attr.conv;
    const int a = axis - 1;
    const int64_t needed =
        (sketch->shape.dims[axis] - 1) * g->strides[a] +
        (sketch->operands[PRODUCT_RIGHT]->shape.dims[axis] - 1) * g->dilations[a] + 1;
    const int64_t missing = needed - x->shape.dims[axis] - 2 * g->pads[a];
    g->more_after[a] = missing <= 0 && missing > -g->strides[a] ? 0 : missing;
    return g->more_after[a] == 0;
}

/* Returns what remains of the image. */
static struct value *absorb_zeros(const struct borders *p, struct builder *b, struct value *sketch,
                                  struct value *x, int depth)
{
    const struct value *pad = x->prim == PRIM_RESHAPE ? x->operands[0] : x;
    const int axis = pad->prim == PRIM_PAD && pad->attr.fill == 0 && depth > 0
                         ? axis_after_reshape(&pad->shape, pad->attr.axis, &x->shape)
                         : -1;
    if (axis < 1 || axis > CONV_AXES)
        return x;
    struct shape inside = x->shape;
    inside.dims[axis] = pad->operands[0]->shape.dims[pad->attr.axis];
    int64_t before = pad->attr.before, after = x->shape.dims[axis] - inside.dims[axis] - before;
    const int64_t taken = may_be_uneven(p, sketch) ? before : min_i64(before, after);
    sketch->attr.conv.pads[axis - 1] += taken;
    x = absorb_zeros(p, b, sketch, ir_reshape(b, pad->operands[0], inside), depth - 1);
    if (!may_be_uneven(p, sketch))
        return ir_pad(b, x, axis, before - taken, after - taken, NULL);
    if (!builder_failed(b))
        fit_end(sketch, x, axis);
    return x;
}

static bool is_only_use_of_conv(const struct borders *p, const struct value *v)
{
    while (p->users[v->position] == 1 && !v->data &&
           (v->prim == PRIM_RESHAPE || v->prim == PRIM_SLICE))
        v = v->operands[0];
    return p->users[v->position] == 1 && !v->data && v->prim == PRIM_CONV;
}

/* The slice of x as a smaller convolution, or NULL. */
static struct value *absorb_slice(const struct borders *p, struct builder *b,
                                  const struct value *slice, struct value *x)
{
    const struct value *conv = x->prim == PRIM_RESHAPE ? x->operands[0] : x;
    if (conv->prim != PRIM_CONV || conv->operands[PRODUCT_ADDEND] || slice->attr.step != 1 ||
        !is_only_use_of_conv(p, slice->operands[0]))
        return NULL;
    const int axis = axis_after_reshape(&x->shape, slice->attr.axis, &conv->shape);
    if (axis < 1 || axis > CONV_AXES)
        return NULL;
    struct value sketch = *conv;
    struct conv_geometry *g = &sketch.attr.conv;
    sketch.shape.dims[axis] = slice->shape.dims[slice->attr.axis];
    g->pads[axis - 1] -= slice->attr.start * g->strides[axis - 1];
    const bool is_even = fit_end(&sketch, conv->operands[PRODUCT_LEFT], axis);
    if (g->pads[axis - 1] < 0 || !(is_even || may_be_uneven(p, conv)))
        return NULL;
    return ir_reshape(b, graph_copy(b, &sketch, conv->operands), slice->shape);
}

static struct value *absorb(void *context, struct builder *b, const struct value *old,
                            struct value **operands)
{
    struct value sketch = *old, *cut = NULL;
    if (old->varies && old->prim == PRIM_CONV)
        operands[PRODUCT_LEFT] =
            absorb_zeros(context, b, &sketch, operands[PRODUCT_LEFT], CONV_AXES);
    else if (old->varies && old->prim == PRIM_SLICE)
        cut = absorb_slice(context, b, old, operands[0]);
    return cut ? cut : graph_copy(b, &sketch, operands);
}

void absorb_borders(struct builder *b, struct outputs outputs, const struct target *target)
{
    struct walk walk;
    struct borders p = {target, rewrite_prepare(b, outputs, &walk, sizeof *p.users)};
    for (size_t at = 0; p.users && at < walk.count; at++) {
        const struct value *v = walk.values[at];
        for (int i = 0; !v->data && i < v->operand_count; i++) {
            if (v->operands[i])
                p.users[v->operands[i]->position]++;
        }
    }
    for (size_t i = 0; p.users && i < outputs.count; i++)
        p.users[outputs.values[i]->position]++;
    if (p.users)
        rewrite(b, &walk, outputs, absorb, &p);
    walk_free(&walk);
}
