/* padding.c: widens products to the multiples of 16 bytes that tensor cores want. */
#include "compiler/rewrite.h"

static struct value *pad_to(struct builder *b, struct value *x, int axis, int64_t size)
{
    return x ? ir_pad(b, x, axis, 0, size - x->shape.dims[axis], NULL) : NULL;
}

/* Widens the last axis with zeros. What a padded product cut off is zeros already. */
static struct value *pad_columns(struct builder *b, struct value *x, int64_t size,
                                 struct value *padded_product)
{
    if (!x)
        return NULL;
    int last = x->shape.rank - 1;
    if (!padded_product || x->shape.dims[last] == size ||
        padded_product->shape.dims[padded_product->shape.rank - 1] != size ||
        value_count(padded_product) / size != value_count(x) / x->shape.dims[last])
        return pad_to(b, x, last, size);
    struct shape shape = x->shape;
    shape.dims[last] = size;
    return ir_reshape(b, padded_product, shape);
}

/* The context tells, by position, the wider product that a value is the start of. */
static struct value *pad(void *context, struct builder *b, const struct value *old,
                         struct value **operands)
{
    struct value **padded = context;
    if (old->prim == PRIM_RESHAPE)
        padded[old->position] = padded[old->operands[0]->position];
    if (!value_is_product(old) || old->dtype == GPUD_FLOAT64 || !old->varies ||
        operands[PRODUCT_RIGHT]->varies || old->attr.conv.groups > 1)
        return graph_copy(b, old, operands);

    bool is_conv = old->prim == PRIM_CONV;
    int last = old->shape.rank - 1;
    size_t multiple = 16 / dtype_size(operands[PRODUCT_LEFT]->dtype);
    int64_t k = (int64_t)align_up((size_t)operands[PRODUCT_LEFT]->shape.dims[last], multiple);
    int64_t n = (int64_t)align_up((size_t)old->shape.dims[last], multiple);
    struct value *right = pad_to(b, operands[PRODUCT_RIGHT], is_conv ? last : 1, k);
    const struct value *left = old->operands[PRODUCT_LEFT], *addend = old->operands[PRODUCT_ADDEND];
    operands[PRODUCT_LEFT] = pad_columns(b, operands[PRODUCT_LEFT], k, padded[left->position]);
    operands[PRODUCT_RIGHT] = pad_to(b, right, is_conv ? 0 : last, n);
    operands[PRODUCT_BIAS] = pad_to(b, operands[PRODUCT_BIAS], 0, n);
    operands[PRODUCT_ADDEND] =
        pad_columns(b, operands[PRODUCT_ADDEND], n, addend ? padded[addend->position] : NULL);

    struct value sketch = *old;
    sketch.shape.dims[last] = n;
    struct value *wider = graph_copy(b, &sketch, operands);
    padded[old->position] = wider;
    return ir_slice(b, wider, last, 0, old->shape.dims[last], 1);
}

void pad_products(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    struct walk walk;
    void *padded = rewrite_prepare(b, outputs, &walk, sizeof(struct value *));
    if (padded)
        rewrite(b, &walk, outputs, pad, padded);
    walk_free(&walk);
}
