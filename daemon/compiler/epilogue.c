/* epilogue.c: folds the maps that follow a product into it. */
#include "compiler/indexing.h"
#include "compiler/rewrite.h"

#define MAX_MOVEMENTS 8

struct usage {
    size_t users;
    bool feeds_product;
};

struct epilogues {
    struct usage *usage;
    const bool *wide;
};

/* How a value's elements are found behind the movements that make it. */
static bool trace(const struct value *v, struct access *access)
{
    *access = access_identity(value_count(v));
    for (int i = 0; i < MAX_MOVEMENTS && value_only_moves(v); i++, v = v->operands[0]) {
        struct view view = view_of_movement(v);
        if (!access_through(access, &view))
            return false;
    }
    return true;
}

/* The vector that a constant repeats along the product's last axis, or NULL. */
static struct value *per_column(struct builder *b, struct value *v, const struct value *product)
{
    int64_t columns = product->shape.dims[product->shape.rank - 1];
    struct view view = {.shape = SHAPE(value_count(v) / columns, columns)};
    struct access access;
    if (v->varies || !trace(v, &access) || !access_as_view(&access, &view) || view.strides[0] != 0)
        return NULL;
    return ir_reshape(b, ir_slice(b, ir_reshape(b, v, view.shape), 0, 0, 1, 1), SHAPE(columns));
}

static bool is_full_size(const struct value *v)
{
    struct access access;
    return v->varies && (!trace(v, &access) || access_repeats(&access) == 1);
}

static struct value *scale_weights(struct builder *b, const struct value *product, enum map_op op,
                                   struct value *scale)
{
    if (product->prim == PRIM_CONV)
        scale = ir_reshape(b, scale, SHAPE(value_count(scale), 1, 1, 1, 1));
    return map2(b, op, product->operands[PRODUCT_RIGHT], scale);
}

/* `product op other` as one product, or NULL. */
static struct value *absorb(struct builder *b, const struct value *product, enum map_op op,
                            struct value *other, bool may_scale)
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
               !operands[PRODUCT_RIGHT]->varies) {
        operands[PRODUCT_RIGHT] = scale_weights(b, product, op, vector);
        operands[PRODUCT_BIAS] = bias ? map2(b, op, bias, vector) : NULL;
    } else if (op == MAP_ADD && !addend && is_full_size(other)) {
        operands[PRODUCT_ADDEND] = other;
    } else {
        return NULL;
    }
    return graph_copy(b, &sketch, operands);
}

static struct value *fuse_map(void *context, struct builder *b, const struct value *old,
                              struct value **operands)
{
    const struct epilogues *e = context;
    /* The GPU's libraries have no epilogues for float64. */
    if (old->prim != PRIM_MAP || old->operand_count > 2 || old->dtype == GPUD_FLOAT64 ||
        !old->varies || e->wide[old->position])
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
            old->operands[side]->turn != old->turn || e->wide[old->operands[last - side]->position])
            continue;
        /* A last scale, as from normalised to physical units, is free in the final kernel, where
         * it cannot overflow a half type. */
        struct value *fused =
            absorb(b, product, op, operands[last - side], e->usage[old->position].feeds_product);
        if (fused)
            return fused;
    }
    return graph_copy(b, old, operands);
}

void fuse_epilogues(struct builder *b, struct outputs outputs, const struct target *target)
{
    const enum precision precision = target->precision;
    struct walk walk;
    struct epilogues e = {rewrite_prepare(b, outputs, &walk, sizeof *e.usage)};
    e.wide = find_wide_values(b, &walk, precision);
    if (e.usage && e.wide) {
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
}
