/* gathers.c: multiplies rows before they are gathered, where a gather repeats them.
 *
 * A graph network multiplies each edge's copy of its nodes, joined to the edge's own features. Each
 * node is multiplied once instead, and the gathers become part of the edges' epilogue.
 */
#include "compiler/indexing.h"
#include "compiler/rewrite.h"

#define LEAST_REPEATS 2

static struct value *past_reshape(struct value *v)
{
    return v->prim == PRIM_RESHAPE ? v->operands[0] : v;
}

static int64_t last_size(const struct value *v)
{
    return v->shape.dims[v->shape.rank - 1];
}

/* The gather of whole rows that the value is, or NULL. */
static struct value *repeating_gather(struct value *v)
{
    struct value *gather = past_reshape(v);
    struct access indices;
    if (gather->prim != PRIM_GATHER || gather->attr.axis == gather->shape.rank - 1 ||
        last_size(gather) != last_size(v) || !gather->operands[0]->varies ||
        value_count(gather) < LEAST_REPEATS * value_count(gather->operands[0]) ||
        !access_of_movements(gather->operands[1], &indices))
        return NULL;
    return access_run(&indices) % last_size(v) == 0 ? gather : NULL;
}

/* `weights` is [1, k, n]. */
static struct value *gather_product(struct builder *b, struct value *gather, struct value *weights)
{
    struct value *source = gather->operands[0], sketch = *gather;
    struct shape shape = source->shape;
    const int last = shape.rank - 1;
    shape.dims[last] = sketch.shape.dims[last] = last_size(weights);
    struct value *rows =
        ir_reshape(b, source, SHAPE(1, value_count(source) / last_size(source), last_size(source)));
    struct value *operands[] = {
        ir_reshape(b, ir_matmul(b, rows, weights), shape),
        ir_expand(b, ir_slice(b, gather->operands[1], last, 0, 1, 1), sketch.shape)};
    /* A bad index is still reported as the gather's. */
    const char *product_origin = builder_set_origin(b, gather->origin);
    struct value *gathered = graph_copy(b, &sketch, operands);
    builder_set_origin(b, product_origin);
    return gathered;
}

static struct value *commute(void *context, struct builder *b, const struct value *old,
                             struct value **operands)
{
    (void)context;
    if (old->prim != PRIM_MATMUL || old->shape.dims[0] != 1 || operands[PRODUCT_RIGHT]->varies ||
        old->dtype != operands[PRODUCT_LEFT]->dtype)
        return graph_copy(b, old, operands);
    struct value *joined = past_reshape(operands[PRODUCT_LEFT]), *const *parts = operands;
    int count = 1;
    if (joined->prim == PRIM_CONCAT && joined->attr.axis == joined->shape.rank - 1 &&
        last_size(joined) == last_size(operands[PRODUCT_LEFT])) {
        parts = joined->operands;
        count = joined->operand_count;
    }
    struct value **plain = builder_alloc(b, 2 * (size_t)count, sizeof(struct value *)),
                 **weights = plain + count, *gathered = NULL;
    size_t plain_count = 0;
    for (int64_t i = 0, start = 0; plain && i < count; start += last_size(parts[i++])) {
        struct value *gather = repeating_gather(parts[i]),
                     *own = ir_slice(b, operands[PRODUCT_RIGHT], 1, start, last_size(parts[i]), 1);
        if (gather) {
            struct value *term = ir_reshape(b, gather_product(b, gather, own), old->shape);
            gathered = gathered ? map2(b, MAP_ADD, gathered, term) : term;
        } else {
            weights[plain_count] = own;
            plain[plain_count++] =
                ir_reshape(b, parts[i], SHAPE(1, old->shape.dims[1], last_size(parts[i])));
        }
    }
    if (!gathered || plain_count == 0)
        return gathered ? gathered : graph_copy(b, old, operands);
    return map2(
        b, MAP_ADD,
        ir_matmul(b, ir_concat(b, plain, plain_count, 2), ir_concat(b, weights, plain_count, 1)),
        gathered);
}

void commute_gathers(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    struct walk walk = graph_walk(b, outputs.values, outputs.count, value_is_known);
    rewrite(b, &walk, outputs, commute, NULL);
    walk_free(&walk);
}
