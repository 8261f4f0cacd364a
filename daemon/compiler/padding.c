/* padding.c: widens products to the multiples of 16 bytes that tensor cores want. */
#include "compiler/rewrite.h"

/* Narrower groups gain less than the copies cost, and cuDNN has kernels for them. */
#define LEAST_PADDED_GROUP 8

/* Parts that are all narrower than this cost little to write element by element. */
#define WIDE_PART 32

/* Pads or cuts each of the axis's `groups` parts to `size`. */
static struct value *resize(struct builder *b, struct value *x, int axis, int64_t groups,
                            int64_t size)
{
    if (!x || x->shape.dims[axis] == groups * size)
        return x;
    struct shape shape = x->shape;
    const int64_t old = shape.dims[axis] / groups;
    const int along = groups > 1 ? 1 : axis;
    if (groups > 1)
        x = ir_reshape(b, x,
                       SHAPE(shape_span(&shape, 0, axis) * groups, old,
                             shape_span(&shape, axis + 1, shape.rank)));
    x = size > old ? ir_pad(b, x, along, 0, size - old, NULL) : ir_slice(b, x, along, 0, size, 1);
    shape.dims[axis] = groups * size;
    return ir_reshape(b, x, shape);
}

/* Where the left operand is joined from parts, each is padded, so that it is written in whole
 * packets. `axis` is the depth of the right operand. */
static void pad_parts(struct builder *b, struct value **operands, int axis, size_t multiple)
{
    struct value *left = operands[PRODUCT_LEFT],
                 *joined = left->prim == PRIM_RESHAPE ? left->operands[0] : left;
    const int last = joined->shape.rank - 1;
    if (joined->prim != PRIM_CONCAT || joined->attr.axis != last ||
        joined->shape.dims[last] != operands[PRODUCT_RIGHT]->shape.dims[axis])
        return;
    const size_t count = (size_t)joined->operand_count;
    struct value **parts = builder_alloc(b, 2 * count, sizeof(struct value *));
    int64_t start = 0, depth = 0, widest = 0;
    for (size_t i = 0; parts && i < count; i++) {
        const int64_t size = joined->operands[i]->shape.dims[last],
                      padded = (int64_t)align_up((size_t)size, multiple);
        parts[i] = resize(b, joined->operands[i], last, 1, padded);
        parts[count + i] =
            resize(b, ir_slice(b, operands[PRODUCT_RIGHT], axis, start, size, 1), axis, 1, padded);
        start += size;
        depth += padded;
        widest = max_i64(widest, size);
    }
    if (!parts || depth == start || depth > 2 * start || widest < WIDE_PART)
        return;
    struct shape shape = left->shape;
    shape.dims[shape.rank - 1] = depth;
    operands[PRODUCT_LEFT] = ir_reshape(b, ir_concat(b, parts, count, last), shape);
    operands[PRODUCT_RIGHT] = ir_concat(b, parts + count, count, axis);
}

/* A padded result is cut, and padded anew for the next product: where an operand is infinite, its
 * extra columns are NaN and not zeros. */
static struct value *pad(void *context, struct builder *b, const struct value *old,
                         struct value **operands)
{
    (void)context;
    if (!value_is_product(old) || old->dtype == GPUD_FLOAT64 || !old->varies ||
        operands[PRODUCT_RIGHT]->varies)
        return graph_copy(b, old, operands);

    const bool is_conv = old->prim == PRIM_CONV;
    const int last = old->shape.rank - 1, depth_axis = is_conv ? last : 1;
    const int64_t groups = is_conv ? old->attr.conv.groups : 1;
    const size_t multiple = 16 / dtype_size(operands[PRODUCT_LEFT]->dtype);
    if (groups == 1)
        pad_parts(b, operands, depth_axis, multiple);
    const int64_t depth = operands[PRODUCT_RIGHT]->shape.dims[depth_axis],
                  columns = old->shape.dims[last] / groups;
    if (builder_failed(b) || (groups > 1 && depth < LEAST_PADDED_GROUP))
        return graph_copy(b, old, operands);

    const int64_t k = (int64_t)align_up((size_t)depth, multiple),
                  n = (int64_t)align_up((size_t)columns, multiple);
    struct value *right = resize(b, operands[PRODUCT_RIGHT], depth_axis, 1, k);
    operands[PRODUCT_LEFT] = resize(b, operands[PRODUCT_LEFT], last, groups, k);
    operands[PRODUCT_RIGHT] = resize(b, right, is_conv ? 0 : last, groups, n);
    operands[PRODUCT_BIAS] = resize(b, operands[PRODUCT_BIAS], 0, groups, n);
    operands[PRODUCT_ADDEND] = resize(b, operands[PRODUCT_ADDEND], last, groups, n);

    struct value sketch = *old;
    sketch.shape.dims[last] = groups * n;
    return resize(b, graph_copy(b, &sketch, operands), last, groups, columns);
}

void pad_products(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    struct walk walk = graph_walk(b, outputs.values, outputs.count, value_is_known);
    rewrite(b, &walk, outputs, pad, NULL);
    walk_free(&walk);
}
