/* epilogue.c: folds the scales, biases, residuals and ReLU that follow a product into it, since
 * libraries know those. What is left becomes a kernel, which may still run on the accumulator. */
#include <string.h>

#include "compiler/fold.h"
#include "compiler/indexing.h"
#include "compiler/rewrite.h"

struct usage {
    size_t users;
    bool feeds_product;
};

/* A scale that was folded into weights. */
struct folding {
    struct value *weights;
    bool is_refused;
    struct folding *next;
};

struct epilogues {
    struct usage *usage;
    const struct range *ranges;
    struct folding *foldings;
};

/* The vector that a constant repeats along the product's last axis, or NULL. */
static struct value *per_column(struct builder *b, struct value *v, const struct value *product)
{
    int64_t columns = product->shape.dims[product->shape.rank - 1];
    struct view view = {.shape = SHAPE(value_count(v) / columns, columns)};
    struct access access;
    if (v->varies || !access_of_movements(v, &access) || !access_as_view(&access, &view) ||
        view.strides[0] != 0)
        return NULL;
    return ir_reshape(b, ir_slice(b, ir_reshape(b, v, view.shape), 0, 0, 1, 1), SHAPE(columns));
}

static bool is_full_size(const struct value *v)
{
    struct access access;
    return v->varies && (!access_of_movements(v, &access) || access_repeats(&access) == 1);
}

/* NULL if they were found to leave the range of float16. */
static struct value *scale_weights(struct epilogues *e, struct builder *b,
                                   const struct value *product, enum map_op op, struct value *scale)
{
    struct value *spread = product->prim == PRIM_CONV
                               ? ir_reshape(b, scale, SHAPE(value_count(scale), 1, 1, 1, 1))
                               : scale;
    struct value *weights = map2(b, op, product->operands[PRODUCT_RIGHT], spread);
    for (const struct folding *known = e->foldings; known; known = known->next) {
        if (known->weights == weights)
            return known->is_refused ? NULL : weights;
    }
    struct folding *folding = builder_alloc(b, 1, sizeof *folding);
    if (folding) {
        *folding = (struct folding){weights, .next = e->foldings};
        e->foldings = folding;
    }
    return weights;
}

/* Refuses the scales that leave a column's weights too large or too small for float16, and returns
 * whether there is one. */
static bool refuse_scales(struct builder *b, struct folding *folding, const struct folding *checked)
{
    bool any = false;
    for (; folding != checked && !builder_failed(b); folding = folding->next) {
        const unsigned axes = folding->weights->shape.rank == 3 ? 0x3 : 0x1e;
        struct value *most = ir_cast(
            b, ir_reduce(b, MAP_MAX, map1(b, MAP_ABS, folding->weights), axes), GPUD_FLOAT32);
        float *columns = builder_alloc(b, (size_t)value_count(most), sizeof *columns);
        if (columns)
            fold_into(b, most, columns);
        for (int64_t i = 0; columns && i < value_count(most); i++)
            folding->is_refused |=
                columns[i] != 0 && !(columns[i] >= FLOAT16_FINE && columns[i] <= FLOAT16_MAX);
        any |= folding->is_refused;
    }
    return any;
}

/* `product op other` as one product, or NULL. */
static struct value *absorb(struct epilogues *e, struct builder *b, const struct value *product,
                            enum map_op op, struct value *other, bool may_scale, bool may_add)
{
    struct value sketch = *product, *operands[PRODUCT_OPERANDS];
    for (int i = 0; i < PRODUCT_OPERANDS; i++)
        operands[i] = product->operands[i];
    struct value *bias = operands[PRODUCT_BIAS], *addend = operands[PRODUCT_ADDEND];
    struct value *vector = op == MAP_RELU ? NULL : per_column(b, other, product);

    if (op == MAP_RELU) {
        sketch.attr.op = MAP_RELU;
    } else if (vector && (op == MAP_ADD || op == MAP_SUB)) {
        vector = op == MAP_SUB ? map1(b, MAP_NEG, vector) : vector;
        operands[PRODUCT_BIAS] = bias ? map2(b, MAP_ADD, bias, vector) : vector;
    } else if (vector && (op == MAP_MUL || op == MAP_DIV) && may_scale && !addend &&
               !operands[PRODUCT_RIGHT]->varies &&
               operands[PRODUCT_RIGHT]->dtype == product->dtype) {
        operands[PRODUCT_RIGHT] = scale_weights(e, b, product, op, vector);
        if (!operands[PRODUCT_RIGHT])
            return NULL;
        operands[PRODUCT_BIAS] = bias ? map2(b, op, bias, vector) : NULL;
    } else if (op == MAP_ADD && may_add && !addend && is_full_size(other)) {
        operands[PRODUCT_ADDEND] = other;
    } else {
        return NULL;
    }
    return graph_copy(b, &sketch, operands);
}

/* An addend has the product's type and lies in memory. So it must bear rounding, and must not be
 * something that the kernel after the product could compute in passing. */
static bool suits_as_addend(const struct epilogues *e, const struct value *old,
                            const struct value *now)
{
    bool is_shared = e->usage[old->position].users > 1;
    for (; value_rearranges(old); old = old->operands[0])
        is_shared |= e->usage[old->operands[0]->position].users > 1;
    now = now->prim == PRIM_RESHAPE ? now->operands[0] : now;
    return !e->ranges[old->position].precise && !value_only_moves(now) &&
           now->prim != PRIM_AT_TURN && (is_shared || value_is_product(now));
}

static struct value *fuse_map(void *context, struct builder *b, const struct value *old,
                              struct value **operands)
{
    struct epilogues *e = context;
    /* The GPU's libraries have no epilogues for float64. */
    if (old->prim != PRIM_MAP || old->operand_count > 2 || old->dtype == GPUD_FLOAT64 ||
        !old->varies || e->ranges[old->position].wide)
        return graph_copy(b, old, operands);

    /* Of two products, the later one takes the earlier as its addend. */
    enum map_op op = old->attr.op;
    int last = old->operand_count - 1, sides = op == MAP_ADD || op == MAP_MUL ? 2 : 1;
    int first = sides == 2 && operands[1]->id > operands[0]->id;
    for (int i = 0; i < sides; i++) {
        int side = first ^ i;
        const struct value *product = operands[side];
        if (!value_is_product(product) || !product->varies || product->attr.op != MAP_NONE ||
            e->usage[old->operands[side]->position].users != 1 ||
            old->operands[side]->turn != old->turn ||
            e->ranges[old->operands[last - side]->position].wide ||
            e->ranges[old->operands[last - side]->position].large ||
            product->operands[PRODUCT_RIGHT]->varies)
            continue;
        /* A last scale, as from normalised to physical units, is free in the final kernel, where
         * it cannot overflow a half type. */
        struct value *fused =
            absorb(e, b, product, op, operands[last - side], e->usage[old->position].feeds_product,
                   suits_as_addend(e, old->operands[last - side], operands[last - side]));
        if (fused)
            return fused;
    }
    return graph_copy(b, old, operands);
}

static void fuse_once(struct builder *b, struct outputs outputs, const struct target *target,
                      struct folding **foldings)
{
    struct walk walk;
    struct epilogues e = {rewrite_prepare(b, outputs, &walk, sizeof *e.usage),
                          .foldings = *foldings};
    e.ranges = find_ranges(b, &walk, target);
    if (e.usage && e.ranges) {
        for (size_t i = 0; i < outputs.count; i++)
            e.usage[outputs.values[i]->position].users++;
        for (size_t at = walk.count; at-- > 0;) {
            const struct value *v = walk.values[at];
            for (int i = 0; i < v->operand_count && v->operands[i]; i++) {
                struct usage *usage = &e.usage[v->operands[i]->position];
                usage->users++;
                usage->feeds_product |= value_is_product(v) || e.usage[at].feeds_product;
            }
        }
        rewrite(b, &walk, outputs, fuse_map, &e);
    }
    walk_free(&walk);
    *foldings = e.foldings;
}

/* A rule may not evaluate anything, so the scales are checked afterwards, and the pass is made
 * again without those that fail. */
void fuse_epilogues(struct builder *b, struct outputs outputs, const struct target *target)
{
    struct value *before[MAX_PORTS];
    struct folding *foldings = NULL, *checked;
    memcpy((void *)before, (void *)outputs.values, outputs.count * sizeof(struct value *));
    do {
        checked = foldings;
        memcpy((void *)outputs.values, (void *)before, outputs.count * sizeof(struct value *));
        fuse_once(b, outputs, target, &foldings);
    } while (target->precision == PRECISION_FP16 && refuse_scales(b, foldings, checked));
}
