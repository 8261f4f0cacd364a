/* siblings.c: makes one product of those that share their left operand, such as an attention's
 * queries, keys and values, or a network's heads. */
#include "compiler/rewrite.h"

/* Each sibling starts at a multiple of this many columns, so that its slice stays aligned. */
#define COLUMN_ALIGNMENT 8
#define MAX_SIBLINGS 16

struct sibling_group {
    const struct value *members[MAX_SIBLINGS];
    size_t count;
    struct value *merged;
};

struct sibling_info {
    bool needs_dense; /* A user would have to copy it out of a wider product. */
    struct sibling_group
        *groups[2]; /* Of the products that it is the left of: without and with ReLU. */
    struct sibling_group *group; /* That it is a member of. */
};

static size_t aligned_columns(const struct value *product)
{
    return align_up((size_t)product->shape.dims[2], COLUMN_ALIGNMENT);
}

static struct value *merge(struct builder *b, const struct sibling_group *group, struct value *left)
{
    struct value *rights[MAX_SIBLINGS], *biases[MAX_SIBLINGS];
    struct value sketch = *group->members[0];
    sketch.shape.dims[2] = 0;
    for (size_t i = 0; i < group->count; i++) {
        const struct value *member = group->members[i];
        int64_t columns = member->shape.dims[2], extra = (int64_t)aligned_columns(member) - columns;
        struct value *bias = member->operands[PRODUCT_BIAS];
        bias = bias ? bias : ir_expand(b, ir_int(b, member->dtype, 0), SHAPE(columns));
        rights[i] = ir_pad(b, member->operands[PRODUCT_RIGHT], 2, 0, extra, NULL);
        biases[i] = ir_pad(b, bias, 0, 0, extra, NULL);
        sketch.shape.dims[2] += columns + extra;
    }
    struct value *operands[PRODUCT_OPERANDS] = {left, ir_concat(b, rights, group->count, 2),
                                                ir_concat(b, biases, group->count, 0)};
    return graph_copy(b, &sketch, operands);
}

static struct value *replace(void *context, struct builder *b, const struct value *old,
                             struct value **operands)
{
    struct sibling_group *group = ((const struct sibling_info *)context)[old->position].group;
    if (!group || group->count < 2)
        return graph_copy(b, old, operands);
    if (!group->merged)
        group->merged = merge(b, group, operands[PRODUCT_LEFT]);
    size_t start = 0;
    for (size_t i = 0; group->members[i] != old; i++)
        start += aligned_columns(group->members[i]);
    return ir_slice(b, group->merged, 2, (int64_t)start, old->shape.dims[2], 1);
}

static void enrol(struct builder *b, const struct value *v, struct sibling_info *info)
{
    if (v->prim != PRIM_MATMUL || !v->varies || v->operands[PRODUCT_RIGHT]->varies ||
        v->operands[PRODUCT_ADDEND] || v->dtype == GPUD_FLOAT64 || info[v->position].needs_dense)
        return;
    struct sibling_group **group =
        &info[v->operands[PRODUCT_LEFT]->position].groups[v->attr.op == MAP_RELU];
    if (!*group)
        *group = builder_alloc(b, 1, sizeof **group);
    if (*group && (*group)->count < MAX_SIBLINGS) {
        (*group)->members[(*group)->count++] = v;
        info[v->position].group = *group;
    }
}

void merge_siblings(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    struct walk walk;
    struct sibling_info *info = rewrite_prepare(b, outputs, &walk, sizeof *info);
    for (size_t at = walk.count; info && at-- > 0;) {
        const struct value *v = walk.values[at];
        if (v->prim == PRIM_CONV || (v->prim == PRIM_RESHAPE && info[at].needs_dense))
            info[v->operands[0]->position].needs_dense = true;
        if (value_is_product(v) && v->operands[PRODUCT_ADDEND])
            info[v->operands[PRODUCT_ADDEND]->position].needs_dense = true;
        enrol(b, v, info);
    }
    if (info)
        rewrite(b, &walk, outputs, replace, info);
    walk_free(&walk);
}
