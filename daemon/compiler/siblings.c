/* siblings.c: makes one product of those that share their left operand, such as an attention's
 * queries, keys and values, or a network's heads. */
#include "compiler/rewrite.h"

/* Each sibling starts at a multiple of this many columns, so that its slice stays aligned. */
#define COLUMN_ALIGNMENT 8
#define MAX_SIBLINGS 16

struct family {
    const struct value *members[MAX_SIBLINGS];
    size_t count;
    struct value *merged;
};

struct kinship {
    bool needs_dense;           /* A user would have to copy it out of a wider product. */
    struct family *families[2]; /* Of the products that it is the left of: without and with ReLU. */
    struct family *family;      /* That it is a member of. */
};

static size_t aligned_columns(const struct value *product)
{
    return align_up((size_t)product->shape.dims[2], COLUMN_ALIGNMENT);
}

static struct value *merge(struct builder *b, const struct family *family, struct value *left)
{
    struct value *rights[MAX_SIBLINGS], *biases[MAX_SIBLINGS];
    struct value sketch = *family->members[0];
    sketch.shape.dims[2] = 0;
    for (size_t i = 0; i < family->count; i++) {
        const struct value *member = family->members[i];
        int64_t columns = member->shape.dims[2], extra = (int64_t)aligned_columns(member) - columns;
        struct value *bias = member->operands[PRODUCT_BIAS];
        bias = bias ? bias : ir_expand(b, ir_int(b, member->dtype, 0), SHAPE(columns));
        rights[i] = ir_pad(b, member->operands[PRODUCT_RIGHT], 2, 0, extra, NULL);
        biases[i] = ir_pad(b, bias, 0, 0, extra, NULL);
        sketch.shape.dims[2] += columns + extra;
    }
    struct value *operands[PRODUCT_OPERANDS] = {left, ir_concat(b, rights, family->count, 2),
                                                ir_concat(b, biases, family->count, 0)};
    return graph_copy(b, &sketch, operands);
}

static struct value *replace(void *context, struct builder *b, const struct value *old,
                             struct value **operands)
{
    struct family *family = ((const struct kinship *)context)[old->position].family;
    if (!family || family->count < 2)
        return graph_copy(b, old, operands);
    if (!family->merged)
        family->merged = merge(b, family, operands[PRODUCT_LEFT]);
    size_t start = 0;
    for (size_t i = 0; family->members[i] != old; i++)
        start += aligned_columns(family->members[i]);
    return ir_slice(b, family->merged, 2, (int64_t)start, old->shape.dims[2], 1);
}

static void enrol(struct builder *b, const struct value *v, struct kinship *kin)
{
    if (v->prim != PRIM_MATMUL || !v->varies || v->operands[PRODUCT_RIGHT]->varies ||
        v->operands[PRODUCT_ADDEND] || v->dtype == GPUD_FLOAT64 || kin[v->position].needs_dense)
        return;
    struct family **family =
        &kin[v->operands[PRODUCT_LEFT]->position].families[v->attr.op == MAP_RELU];
    if (!*family)
        *family = builder_alloc(b, 1, sizeof **family);
    if (*family && (*family)->count < MAX_SIBLINGS) {
        (*family)->members[(*family)->count++] = v;
        kin[v->position].family = *family;
    }
}

void merge_siblings(struct builder *b, struct outputs outputs)
{
    struct walk walk;
    struct kinship *kin = rewrite_prepare(b, outputs, &walk, sizeof *kin);
    for (size_t at = walk.count; kin && at-- > 0;) {
        const struct value *v = walk.values[at];
        if (v->prim == PRIM_CONV || (v->prim == PRIM_RESHAPE && kin[at].needs_dense))
            kin[v->operands[0]->position].needs_dense = true;
        if (value_is_product(v) && v->operands[PRODUCT_ADDEND])
            kin[v->operands[PRODUCT_ADDEND]->position].needs_dense = true;
        enrol(b, v, kin);
    }
    if (kin)
        rewrite(b, &walk, outputs, replace, kin);
    walk_free(&walk);
}
