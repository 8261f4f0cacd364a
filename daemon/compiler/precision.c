/* precision.c: gives products the types and the widths that tensor cores want. */
#include "compiler/rewrite.h"

struct narrowing {
    gpud_dtype half;
    const bool *wide;
    bool *stored_narrow; /* It is, or only moves into, the operand of a narrow product. */
};

static bool is_narrowed_product(const struct narrowing *n, const struct value *v)
{
    return value_is_product(v) && v->dtype == GPUD_FLOAT32 && v->varies && !n->wide[v->position];
}

static struct value *on_halves(struct builder *b, const struct value *old, struct value **operands,
                               gpud_dtype half)
{
    struct value sketch = *old;
    sketch.dtype = half;
    for (int i = 0; i < old->operand_count; i++)
        operands[i] = operands[i] ? ir_cast(b, operands[i], half) : NULL;
    if (old->prim == PRIM_PAD) {
        sketch.attr.fill = 0;
        element_set_float(half, &sketch.attr.fill, 0,
                          element_get_float(GPUD_FLOAT32, &old->attr.fill, 0));
    }
    return ir_cast(b, graph_copy(b, &sketch, operands), GPUD_FLOAT32);
}

/* Every value keeps its type, so a narrow one appears as a half type widened. Users that want the
 * half type cast it back, which cancels. */
static struct value *narrow(void *context, struct builder *b, const struct value *old,
                            struct value **operands)
{
    const struct narrowing *n = context;
    bool marked = n->stored_narrow[old->position];
    if (is_narrowed_product(n, old) || (marked && old->prim == PRIM_CONCAT))
        return on_halves(b, old, operands, n->half);
    bool adds_numbers = old->prim == PRIM_PAD && old->attr.fill != 0;
    if (value_only_moves(old) && value_is_widened(operands[0]) && (marked || !adds_numbers) &&
        operands[0]->operands[0]->dtype == n->half)
        return on_halves(b, old, operands, n->half);
    struct value *copy = graph_copy(b, old, operands);
    if (marked && !value_only_moves(old) && old->prim != PRIM_INPUT)
        return ir_cast(b, ir_cast(b, copy, n->half), GPUD_FLOAT32);
    return copy;
}

void narrow_products(struct builder *b, struct outputs outputs, enum precision precision)
{
    if (precision != PRECISION_FP16 && precision != PRECISION_BF16)
        return;
    struct walk walk;
    struct narrowing n = {precision == PRECISION_FP16 ? GPUD_FLOAT16 : GPUD_BFLOAT16};
    n.stored_narrow = rewrite_prepare(b, outputs, &walk, sizeof(bool));
    n.wide = find_wide_values(b, &walk, precision);
    if (n.stored_narrow && n.wide) {
        for (size_t at = walk.count; at-- > 0;) {
            const struct value *v = walk.values[at];
            if (!is_narrowed_product(&n, v) && !(n.stored_narrow[at] && value_only_moves(v)))
                continue;
            for (int i = 0; i < v->operand_count; i++) {
                if (v->operands[i] && v->operands[i]->varies)
                    n.stored_narrow[v->operands[i]->position] = true;
            }
        }
        rewrite(b, &walk, outputs, narrow, &n);
    }
    walk_free(&walk);
}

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
    size_t multiple = 16 / dtype_size(old->dtype);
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

void pad_products(struct builder *b, struct outputs outputs)
{
    struct walk walk;
    void *padded = rewrite_prepare(b, outputs, &walk, sizeof(struct value *));
    if (padded)
        rewrite(b, &walk, outputs, pad, padded);
    walk_free(&walk);
}
