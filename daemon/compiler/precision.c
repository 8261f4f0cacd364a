/* precision.c: gives products the half types that tensor cores want, and keeps their operands in
 * those. */
#include "compiler/rewrite.h"

/* How a value's users want it. */
struct demand {
    bool narrow, wide;
};

struct narrowing {
    gpud_dtype half;
    const struct range *ranges;
    struct demand *demands;
};

static bool is_narrowed_product(const struct narrowing *n, const struct value *v)
{
    const struct range *range = &n->ranges[v->position];
    return value_is_product(v) && v->operands[PRODUCT_LEFT]->dtype == GPUD_FLOAT32 && v->varies &&
           !range->wide && !range->tiny;
}

/* An activation is rounded once for all its users. A precise value only if all would round it. */
static bool is_stored_narrow(const struct narrowing *n, const struct value *v)
{
    const struct demand *demand = &n->demands[v->position];
    const struct range *range = &n->ranges[v->position];
    return v->dtype == GPUD_FLOAT32 && demand->narrow && !range->wide &&
           !(range->precise && demand->wide);
}

static bool is_broadcast(const struct value *v)
{
    while (value_rearranges(v))
        v = v->operands[0];
    return v->prim == PRIM_EXPAND;
}

/* Would rounding the operand do the same as rounding the result? */
static bool selects_from(const struct value *v, int operand)
{
    if (v->prim == PRIM_REDUCE)
        return v->attr.op == MAP_MAX || v->attr.op == MAP_MIN;
    return value_only_moves(v) || v->prim == PRIM_CONCAT ||
           (v->prim == PRIM_GATHER && operand == 0);
}

/* Is the operand an activation that a gate scales, as in squeeze-and-excitation? */
static bool is_gated(const struct narrowing *n, const struct value *v, int operand)
{
    return value_is_map(v, MAP_MUL) && v->operands[1 - operand]->varies &&
           is_broadcast(v->operands[1 - operand]) && !is_broadcast(v->operands[operand]) &&
           !n->ranges[v->operands[operand]->position].precise;
}

static void find_demands(struct narrowing *n, const struct walk *walk, struct outputs outputs)
{
    for (size_t i = 0; i < outputs.count; i++)
        n->demands[outputs.values[i]->position].wide = true;
    for (size_t at = walk->count; at-- > 0;) {
        const struct value *v = walk->values[at];
        if (!v->varies || v->data)
            continue;
        const bool narrows_all = is_narrowed_product(n, v);
        for (int i = 0; i < v->operand_count; i++) {
            /* A map has all its operands. */
            if (v->prim != PRIM_MAP && !v->operands[i])
                continue;
            const bool narrow = narrows_all || (is_stored_narrow(n, v) &&
                                                (selects_from(v, i) || is_gated(n, v, i)));
            struct demand *demand = &n->demands[v->operands[i]->position];
            if (v->operands[i]->varies)
                *(narrow ? &demand->narrow : &demand->wide) = true;
        }
    }
}

static struct value *on_halves(struct builder *b, const struct value *old, struct value **operands,
                               gpud_dtype half)
{
    struct value sketch = *old;
    sketch.dtype = half;
    for (int i = 0; i < old->operand_count; i++) {
        if (operands[i] && operands[i]->dtype == GPUD_FLOAT32)
            operands[i] = ir_cast(b, operands[i], half);
    }
    if (old->prim == PRIM_PAD) {
        sketch.attr.fill = 0;
        element_set_float(half, &sketch.attr.fill, 0,
                          element_get_float(GPUD_FLOAT32, &old->attr.fill, 0));
    }
    return ir_cast(b, graph_copy(b, &sketch, operands), GPUD_FLOAT32);
}

static bool is_half(const struct narrowing *n, const struct value *v)
{
    return value_is_widened(v) && v->operands[0]->dtype == n->half;
}

/* A mean or an extreme of halves has their range, and loses no more by rounding than they have. */
static bool is_pool_of_halves(const struct narrowing *n, const struct value *v)
{
    v = value_viewed(v);
    const bool divides = value_is_map(v, MAP_DIV);
    const struct value *pool = divides ? value_viewed(v->operands[0]) : v;
    if (pool->data || pool->prim != PRIM_REDUCE || !is_half(n, value_viewed(pool->operands[0])))
        return false;
    const double terms = (double)value_count(pool->operands[0]) / (double)value_count(pool);
    return divides ? pool->attr.op == MAP_ADD && broadcast_number(v->operands[1]) == terms
                   : selects_from(pool, 0);
}

static bool joins_halves(const struct narrowing *n, struct value *const *parts, int count)
{
    bool has_half = false;
    for (int i = 0; i < count; i++) {
        if (is_half(n, parts[i]))
            has_half = true;
        else if (!is_pool_of_halves(n, parts[i]))
            return false;
    }
    return has_half;
}

/* Every value keeps its type, so a narrow one appears as a half type widened. Users that want the
 * half type cast it back, which cancels. */
static struct value *narrow(void *context, struct builder *b, const struct value *old,
                            struct value **operands)
{
    const struct narrowing *n = context;
    const bool marked = is_stored_narrow(n, old);
    if (is_narrowed_product(n, old) ||
        (old->prim == PRIM_CONCAT && (marked || joins_halves(n, operands, old->operand_count))))
        return on_halves(b, old, operands, n->half);
    const bool adds_numbers = old->prim == PRIM_PAD && old->attr.fill != 0;
    struct value *source = value_only_moves(old) || old->prim == PRIM_GATHER ? operands[0]
                           : old->prim == PRIM_AT_TURN                       ? operands[1]
                                                                             : NULL;
    if (source && is_half(n, source) && (marked || !adds_numbers))
        return on_halves(b, old, operands, n->half);
    struct value *copy = graph_copy(b, old, operands);
    if (marked && !value_only_moves(old) && old->prim != PRIM_INPUT && old->prim != PRIM_CARRIED)
        return ir_cast(b, ir_cast(b, copy, n->half), GPUD_FLOAT32);
    return copy;
}

void narrow_products(struct builder *b, struct outputs outputs, const struct target *target)
{
    if (target->precision != PRECISION_FP16 && target->precision != PRECISION_BF16)
        return;
    struct walk walk;
    struct narrowing n = {target->precision == PRECISION_FP16 ? GPUD_FLOAT16 : GPUD_BFLOAT16};
    n.demands = rewrite_prepare(b, outputs, &walk, sizeof *n.demands);
    n.ranges = find_ranges(b, &walk, target);
    if (n.demands && n.ranges) {
        find_demands(&n, &walk, outputs);
        rewrite(b, &walk, outputs, narrow, &n);
    }
    walk_free(&walk);
}
