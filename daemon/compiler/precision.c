/* precision.c: gives products the types that tensor cores want. */
#include "compiler/rewrite.h"

struct narrowing {
    gpud_dtype half;
    const bool *wide;
    bool *stored_narrow; /* It is, or only moves into, the operand of a narrow product. */
};

static bool is_narrowed_product(const struct narrowing *n, const struct value *v)
{
    return value_is_product(v) && v->operands[PRODUCT_LEFT]->dtype == GPUD_FLOAT32 && v->varies &&
           !n->wide[v->position];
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

void narrow_products(struct builder *b, struct outputs outputs, const struct target *target)
{
    const enum precision precision = target->precision;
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
