/* repeats.c: multiplies rows before a gather or a broadcast repeats them.
 *
 * A graph network multiplies each edge's copy of its nodes, joined to the edge's own features. Each
 * node is multiplied once instead, and the gathers become part of the edges' epilogue. The same
 * goes for a latent that is joined to each point of a set.
 */
#include "compiler/indexing.h"
#include "compiler/rewrite.h"

#define LEAST_REPEATS 2

/* A smaller broadcast is not worth a product of its own. */
#define LEAST_BROADCAST_REPEATS 16
#define LEAST_BROADCAST_WIDTH 32

/* Gives `part` times `weights`, which is [1, k, n], in any shape; or NULL unless the part repeats
 * its rows. */
typedef struct value *early_product(struct builder *b, struct value *part, struct value *weights);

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

static struct value *rows_times(struct builder *b, struct value *x, struct value *weights)
{
    struct shape shape = x->shape;
    shape.dims[shape.rank - 1] = last_size(weights);
    struct value *rows = ir_reshape(b, x, SHAPE(1, value_count(x) / last_size(x), last_size(x)));
    return ir_reshape(b, ir_matmul(b, rows, weights), shape);
}

static struct value *gather_product(struct builder *b, struct value *part, struct value *weights)
{
    struct value *gather = repeating_gather(part);
    if (!gather)
        return NULL;
    struct value sketch = *gather;
    const int last = sketch.shape.rank - 1;
    sketch.shape.dims[last] = last_size(weights);
    struct value *operands[] = {
        rows_times(b, gather->operands[0], weights),
        ir_expand(b, ir_slice(b, gather->operands[1], last, 0, 1, 1), sketch.shape)};
    /* A bad index is still reported as the gather's. */
    const char *product_origin = builder_set_origin(b, gather->origin);
    struct value *gathered = graph_copy(b, &sketch, operands);
    builder_set_origin(b, product_origin);
    return gathered;
}

static struct value *broadcast_product(struct builder *b, struct value *part, struct value *weights)
{
    const int64_t width = last_size(part);
    struct access a;
    if (!part->varies || width < LEAST_BROADCAST_WIDTH || !access_of_movements(part, &a) ||
        a.guard_count > 0)
        return NULL;
    /* The loop dimensions that count whole rows become axes. */
    struct shape shape = {0};
    int64_t rest = value_count(part), repeats = 1;
    for (int d = 0; d < min_i64(a.loop_dims, MAX_RANK - 2) && rest / a.sizes[d] % width == 0; d++) {
        rest /= shape.dims[shape.rank++] = a.sizes[d];
        repeats *= a.at.strides[d] == 0 ? a.sizes[d] : 1;
    }
    if (repeats < LEAST_BROADCAST_REPEATS)
        return NULL;
    shape.dims[shape.rank++] = rest / width;
    shape.dims[shape.rank++] = width;
    struct value *distinct = ir_reshape(b, part, shape);
    for (int axis = 0; axis < shape.rank - 2; axis++)
        distinct = a.at.strides[axis] == 0 ? ir_slice(b, distinct, axis, 0, 1, 1) : distinct;
    shape.dims[shape.rank - 1] = last_size(weights);
    return ir_expand(b, rows_times(b, distinct, weights), shape);
}

static struct value *commute(void *context, struct builder *b, const struct value *old,
                             struct value **operands)
{
    early_product *const *multiply_early = context;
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
                 **weights = plain + count, *repeated = NULL;
    size_t plain_count = 0;
    for (int64_t i = 0, start = 0; plain && i < count; start += last_size(parts[i++])) {
        struct value *own = ir_slice(b, operands[PRODUCT_RIGHT], 1, start, last_size(parts[i]), 1),
                     *term = (*multiply_early)(b, parts[i], own);
        if (term) {
            term = ir_reshape(b, term, old->shape);
            repeated = repeated ? map2(b, MAP_ADD, repeated, term) : term;
        } else {
            weights[plain_count] = own;
            plain[plain_count++] =
                ir_reshape(b, parts[i], SHAPE(1, old->shape.dims[1], last_size(parts[i])));
        }
    }
    if (!repeated || plain_count == 0)
        return repeated ? repeated : graph_copy(b, old, operands);
    return map2(
        b, MAP_ADD,
        ir_matmul(b, ir_concat(b, plain, plain_count, 2), ir_concat(b, weights, plain_count, 1)),
        repeated);
}

void commute_gathers(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    rewrite_all(b, outputs, commute, (void *)&(early_product *){gather_product});
}

void commute_broadcasts(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    rewrite_all(b, outputs, commute, (void *)&(early_product *){broadcast_product});
}
