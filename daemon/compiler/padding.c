/* padding.c: widens products to the multiples of 16 bytes that tensor cores want. */
#include "compiler/rewrite.h"

static struct value *pad_to(struct builder *b, struct value *x, int axis, int64_t size)
{
    return x ? ir_pad(b, x, axis, 0, size - x->shape.dims[axis], NULL) : NULL;
}

/* A padded result is cut, and padded anew for the next product: where an operand is infinite, its
 * extra columns are NaN and not zeros. */
static struct value *pad(void *context, struct builder *b, const struct value *old,
                         struct value **operands)
{
    (void)context;
    if (!value_is_product(old) || old->dtype == GPUD_FLOAT64 || !old->varies ||
        operands[PRODUCT_RIGHT]->varies || old->attr.conv.groups > 1)
        return graph_copy(b, old, operands);

    bool is_conv = old->prim == PRIM_CONV;
    int last = old->shape.rank - 1;
    size_t multiple = 16 / dtype_size(operands[PRODUCT_LEFT]->dtype);
    int64_t k = (int64_t)align_up((size_t)operands[PRODUCT_LEFT]->shape.dims[last], multiple);
    int64_t n = (int64_t)align_up((size_t)old->shape.dims[last], multiple);
    struct value *right = pad_to(b, operands[PRODUCT_RIGHT], is_conv ? last : 1, k);
    operands[PRODUCT_LEFT] = pad_to(b, operands[PRODUCT_LEFT], last, k);
    operands[PRODUCT_RIGHT] = pad_to(b, right, is_conv ? 0 : last, n);
    operands[PRODUCT_BIAS] = pad_to(b, operands[PRODUCT_BIAS], 0, n);
    operands[PRODUCT_ADDEND] = pad_to(b, operands[PRODUCT_ADDEND], last, n);

    struct value sketch = *old;
    sketch.shape.dims[last] = n;
    return ir_slice(b, graph_copy(b, &sketch, operands), last, 0, old->shape.dims[last], 1);
}

void pad_products(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    struct walk walk = graph_walk(b, outputs.values, outputs.count, value_is_known);
    rewrite(b, &walk, outputs, pad, NULL);
    walk_free(&walk);
}
