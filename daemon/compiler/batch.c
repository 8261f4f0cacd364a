/* batch.c: proves that a graph treats its rows independently, and reduces it to one row.
 *
 * At most one axis of a value may count rows. The proof follows that axis, and the place of the
 * rows within it, through every primitive.
 */
#include "compiler/fold.h"
#include "compiler/rewrite.h"

static const struct row_axis no_rows = {-1};

static struct row_axis mixes(struct builder *b, const char *how)
{
    builder_fail(b, GPUD_UNSUPPORTED, "%s", how);
    return no_rows;
}

static int find_row_axis(struct builder *b, const struct shape *shape)
{
    int found = -1;
    for (int axis = 0; axis < shape->rank; axis++) {
        if (!builder_counts_rows(b, shape->dims[axis]))
            continue;
        if (found >= 0 || builder_counts_rows(b, shape->dims[axis] / SYMBOLIC_ROWS))
            mixes(b, "it pairs rows with each other");
        found = axis;
    }
    return found;
}

/* The axis of an operand along which a primitive is not elementwise, as a set of bits. */
static int64_t working_axes(const struct value *v, int operand)
{
    switch (v->prim) {
    case PRIM_REDUCE:
        return v->attr.axes;
    case PRIM_GATHER:
        return operand == 0 ? INT64_C(1) << v->attr.axis : 0;
    case PRIM_AT_TURN:
    case PRIM_SLICE:
    case PRIM_WINDOW:
    case PRIM_PAD:
    case PRIM_CONCAT:
    case PRIM_SCATTER:
        return INT64_C(1) << v->attr.axis;
    case PRIM_SORT:
    case PRIM_SCAN:
        return INT64_C(1) << (v->shape.rank - 1);
    case PRIM_MATMUL:
        return operand == PRODUCT_LEFT ? 1 << 2 : 1 << 1;
    case PRIM_CONV:
        return operand == PRODUCT_LEFT ? ~INT64_C(1) : ~INT64_C(0);
    default:
        return 0;
    }
}

static struct row_axis through_reshape(struct builder *b, const struct value *v, int axis,
                                       struct row_axis from)
{
    const struct shape *source = &v->operands[0]->shape;
    int64_t span_before = shape_span(source, from.axis + 1, source->rank);
    int64_t span = shape_span(&v->shape, axis + 1, v->shape.rank);
    if (from.inner == 0 && span == span_before && v->shape.dims[axis] == source->dims[from.axis])
        return (struct row_axis){axis, 0};
    int64_t inner = from.inner ? from.inner : source->dims[from.axis] / SYMBOLIC_ROWS;
    int64_t stride = inner * span_before;
    if (stride % span != 0 || v->shape.dims[axis] / SYMBOLIC_ROWS % (stride / span) != 0)
        return mixes(b, "it reshapes across rows");
    return (struct row_axis){axis, stride / span};
}

/* Each row's carried values must stay that row's. */
static struct row_axis through_loop(struct builder *b, const struct value *loop,
                                    const struct row_axis *places)
{
    for (int i = LOOP_FIRST_CARRIED; i < loop_first_stacked(loop); i += 2) {
        struct row_axis next = places[loop->operands[i + 1]->position];
        if (next.axis >= 0 && next.inner && next.inner != places[loop->operands[i]->position].inner)
            return mixes(b, "it pairs rows with each other");
    }
    return no_rows;
}

static struct row_axis follow(struct builder *b, const struct value *v,
                              const struct row_axis *places)
{
    struct row_axis place = {find_row_axis(b, &v->shape), v->prim == PRIM_INPUT};
    if (v->data)
        return v->counts_rows ? mixes(b, "it computes with the number of rows") : place;
    if (v->prim == PRIM_IOTA && place.axis >= 0)
        return mixes(b, "it numbers the rows");
    if (v->prim == PRIM_RANDOM && place.axis < 0 && builder_is_symbolic(b))
        return mixes(b, "its random draw is shared by all rows");

    if (v->prim == PRIM_LOOP)
        return through_loop(b, v, places);
    if (v->prim == PRIM_RESULT)
        return places[v->operands[0]->operands[v->attr.start]->position];

    bool inherits = false;
    for (int i = 0; i < v->operand_count && v->operands[i]; i++) {
        struct row_axis from = places[v->operands[i]->position];
        if (from.axis < 0)
            continue;
        if (working_axes(v, i) >> from.axis & 1 || place.axis < 0)
            return mixes(b, "it works along the rows");
        if (v->prim == PRIM_RESHAPE)
            return through_reshape(b, v, place.axis, from);
        if (place.inner && from.inner && place.inner != from.inner)
            return mixes(b, "it pairs rows with each other");
        place.inner = max_i64(place.inner, from.inner);
        inherits = true;
    }
    /* Padding, say, can reach the size by chance. */
    if (place.axis >= 0 && !inherits && v->operand_count > 0 && v->prim != PRIM_EXPAND)
        return mixes(b, "a size cannot be told from the number of rows");
    if (v->prim == PRIM_CARRIED && place.axis >= 0 && place.inner == 0)
        place.inner = v->shape.dims[place.axis] / SYMBOLIC_ROWS;
    return place;
}

static struct value *one_row(void *context, struct builder *b, const struct value *old,
                             struct value **operands)
{
    struct row_axis *places = context;
    struct row_axis place = places[old->position] = follow(b, old, places);
    struct value sketch = *old;
    if (place.axis >= 0)
        sketch.shape.dims[place.axis] /= SYMBOLIC_ROWS;
    if (old->data) {
        sketch.is_weight &= old->prim == PRIM_CONSTANT;
        sketch.prim = PRIM_CONSTANT;
    } else if (old->prim == PRIM_EXPAND) {
        return ir_expand(b, operands[0], sketch.shape);
    }
    return graph_copy(b, &sketch, operands);
}

void separate_rows(struct builder *b, struct outputs outputs, struct row_axis *places)
{
    fold_loose_ends(b, outputs.values, outputs.count);
    struct walk walk;
    struct row_axis *all = rewrite_prepare(b, outputs, &walk, sizeof *all);
    struct value **before = builder_alloc(b, outputs.count, sizeof(struct value *));
    if (all && before) {
        for (size_t i = 0; i < outputs.count; i++)
            before[i] = outputs.values[i];
        rewrite(b, &walk, outputs, one_row, all);
        for (size_t i = 0; i < outputs.count; i++)
            places[i] = all[before[i]->position];
    }
    walk_free(&walk);
    graph_end_symbolic(b);
}
