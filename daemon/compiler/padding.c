/* padding.c: widens products to the multiples of 16 bytes that tensor cores want. */
#include "compiler/columns.h"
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

static bool may_pad(const struct value *v)
{
    return value_is_product(v) && v->dtype != GPUD_FLOAT64 && v->varies &&
           !v->operands[PRODUCT_RIGHT]->varies;
}

static bool is_depthwise(const struct value *v)
{
    return v->prim == PRIM_CONV && v->attr.conv.groups == v->shape.dims[CONV_AXES + 1] &&
           v->operands[PRODUCT_RIGHT]->shape.dims[CONV_AXES + 1] == 1 && v->attr.conv.groups > 1;
}

/* Its channels never meet, so it takes the extra ones that its image has. */
static struct value *pad_depthwise(struct builder *b, const struct value *old,
                                   struct value **operands)
{
    struct value *wide = columns_uncut(operands[PRODUCT_LEFT]), sketch = *old;
    if (!wide)
        return graph_copy(b, old, operands);
    const int last = CONV_AXES + 1;
    const int64_t channels = wide->shape.dims[last];
    sketch.shape.dims[last] = sketch.attr.conv.groups = channels;
    operands[PRODUCT_LEFT] = wide;
    operands[PRODUCT_RIGHT] = resize(b, operands[PRODUCT_RIGHT], 0, 1, channels);
    operands[PRODUCT_BIAS] = resize(b, operands[PRODUCT_BIAS], 0, 1, channels);
    if (operands[PRODUCT_ADDEND])
        operands[PRODUCT_ADDEND] = columns_widen(b, operands[PRODUCT_ADDEND], channels);
    return resize(b, graph_copy(b, &sketch, operands), last, 1, old->shape.dims[last]);
}

/* A padded result is cut, and its extra columns are zeroed anew for the next product: where an
 * operand is infinite, they are NaN. */
static struct value *pad_product(struct builder *b, const struct value *old,
                                 struct value **operands)
{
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
    operands[PRODUCT_LEFT] = groups == 1 && k > depth
                                 ? columns_zero_extend(b, operands[PRODUCT_LEFT], k)
                                 : resize(b, operands[PRODUCT_LEFT], last, groups, k);
    operands[PRODUCT_RIGHT] = resize(b, right, is_conv ? 0 : last, groups, n);
    operands[PRODUCT_BIAS] = resize(b, operands[PRODUCT_BIAS], 0, groups, n);
    operands[PRODUCT_ADDEND] = groups == 1 && operands[PRODUCT_ADDEND]
                                   ? columns_widen(b, operands[PRODUCT_ADDEND], n)
                                   : resize(b, operands[PRODUCT_ADDEND], last, groups, n);

    struct value sketch = *old;
    sketch.shape.dims[last] = groups * n;
    return resize(b, graph_copy(b, &sketch, operands), last, groups, columns);
}

static struct value *pad(void *context, struct builder *b, const struct value *old,
                         struct value **operands)
{
    const bool *feeds_product = context;
    if (may_pad(old))
        return (is_depthwise(old) ? pad_depthwise : pad_product)(b, old, operands);
    struct value *sunk = feeds_product[old->position] && old->varies && columns_can_widen(old)
                             ? columns_sink_cut(b, old, operands)
                             : NULL;
    return sunk ? sunk : graph_copy(b, old, operands);
}

void pad_products(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    struct walk walk;
    bool *feeds_product = rewrite_prepare(b, outputs, &walk, sizeof *feeds_product);
    for (size_t at = walk.count; feeds_product && at-- > 0;) {
        const struct value *v = walk.values[at];
        const bool passes_on =
            may_pad(v) || (feeds_product[at] && v->varies && columns_can_widen(v));
        for (int i = 0; passes_on && i < v->operand_count; i++) {
            if (v->operands[i])
                feeds_product[v->operands[i]->position] = true;
        }
    }
    if (feeds_product)
        rewrite(b, &walk, outputs, pad, feeds_product);
    walk_free(&walk);
}
