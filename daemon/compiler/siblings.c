/* siblings.c: makes one product of those that share their left operand, such as an attention's
 * queries, keys and values, or a network's heads.
 *
 * The two sides of a gate, as in SwiGLU, are kept or made two products instead. The gate is then
 * the epilogue of the second, which spares a pass over both results. */
#include "compiler/rewrite.h"

/* Each sibling starts at a multiple of this many columns, so that its slice stays aligned. */
#define COLUMN_ALIGNMENT 8
#define MAX_SIBLINGS 16

/* Smaller products run in chains, where fewer layers matter more. */
#define LEAST_GATED_ROWS 16
#define LEAST_GATED_COLUMNS 64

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

    /* The product, or the half of one, that it is made from element by element. */
    const struct value *side;
    bool is_gated; /* Of such a side: it is multiplied by another that has the same left operand. */
    bool needs_whole; /* Some user is not a gated slice. */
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

/* ---- Gates ---- */

static bool is_by_weight(const struct value *v)
{
    return v->prim == PRIM_MATMUL && v->varies && !v->operands[PRODUCT_RIGHT]->varies &&
           !v->operands[PRODUCT_ADDEND] && v->dtype != GPUD_FLOAT64;
}

/* The product by a weight that the value is, or half of whose columns it is; or NULL. A recurrent
 * cell's three or four parts are better off as one product. */
static const struct value *product_behind(const struct value *v)
{
    if (v->prim != PRIM_SLICE || v->attr.axis != v->shape.rank - 1 || v->attr.step != 1)
        return is_by_weight(v) ? v : NULL;
    const struct value *whole = v->operands[0],
                       *product = whole->prim == PRIM_RESHAPE ? whole->operands[0] : whole;
    const int64_t columns = whole->shape.dims[v->attr.axis];
    return is_by_weight(product) && product->shape.dims[2] == columns &&
                   2 * v->shape.dims[v->attr.axis] == columns
               ? product
               : NULL;
}

static void find_gates(const struct value *v, struct sibling_info *info)
{
    const struct value **own = &info[v->position].side, *product = product_behind(v);
    if (product && product->shape.dims[1] >= LEAST_GATED_ROWS &&
        v->shape.dims[v->shape.rank - 1] >= LEAST_GATED_COLUMNS)
        *own = v;
    for (int i = 0; (v->prim == PRIM_MAP || v->prim == PRIM_RESHAPE) && i < v->operand_count; i++) {
        const struct value *other = info[v->operands[i]->position].side;
        if (value_is_map(v, MAP_MUL) && *own && other && other != *own &&
            product_behind(other)->operands[PRODUCT_LEFT] ==
                product_behind(*own)->operands[PRODUCT_LEFT])
            info[other->position].is_gated = info[(*own)->position].is_gated = true;
        *own = *own ? *own : other;
    }
}

static void note_whole_operands(const struct value *v, struct sibling_info *info)
{
    const struct sibling_info *own = &info[v->position];
    if (v->data || (v->prim == PRIM_RESHAPE && !own->needs_whole) ||
        (v->prim == PRIM_SLICE && own->is_gated))
        return;
    for (int i = 0; i < v->operand_count; i++) {
        if (v->operands[i])
            info[v->operands[i]->position].needs_whole = true;
    }
}

/* `whole` is the slice's operand. */
static struct value *split_off(struct builder *b, const struct value *slice, struct value *whole)
{
    struct value sketch = *(whole->prim == PRIM_RESHAPE ? whole->operands[0] : whole);
    struct value *bias = sketch.operands[PRODUCT_BIAS];
    const int64_t start = slice->attr.start, columns = slice->shape.dims[slice->attr.axis];
    struct value *operands[PRODUCT_OPERANDS] = {
        sketch.operands[PRODUCT_LEFT],
        ir_slice(b, sketch.operands[PRODUCT_RIGHT], 2, start, columns, 1),
        bias ? ir_slice(b, bias, 0, start, columns, 1) : NULL};
    sketch.shape.dims[2] = columns;
    return ir_reshape(b, graph_copy(b, &sketch, operands), slice->shape);
}

/* ---- The pass ---- */

static struct value *replace(void *context, struct builder *b, const struct value *old,
                             struct value **operands)
{
    const struct sibling_info *info = context;
    if (old->prim == PRIM_SLICE && info[old->position].is_gated &&
        !info[product_behind(old)->position].needs_whole)
        return split_off(b, old, operands[0]);
    struct sibling_group *group = info[old->position].group;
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
    const struct sibling_info *own = &info[v->position];
    if (!is_by_weight(v) || own->needs_dense || own->is_gated || !own->needs_whole)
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
    for (size_t at = 0; info && at < walk.count; at++) {
        if (!walk.values[at]->data)
            find_gates(walk.values[at], info);
    }
    for (size_t i = 0; info && i < outputs.count; i++)
        info[outputs.values[i]->position].needs_whole = true;
    for (size_t at = walk.count; info && at-- > 0;) {
        const struct value *v = walk.values[at];
        if (v->prim == PRIM_CONV || (v->prim == PRIM_RESHAPE && info[at].needs_dense))
            info[v->operands[0]->position].needs_dense = true;
        if (value_is_product(v) && v->operands[PRODUCT_ADDEND])
            info[v->operands[PRODUCT_ADDEND]->position].needs_dense = true;
        note_whole_operands(v, info);
        enrol(b, v, info);
    }
    if (info)
        rewrite(b, &walk, outputs, replace, info);
    walk_free(&walk);
}
