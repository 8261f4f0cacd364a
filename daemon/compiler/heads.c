/* heads.c: finds the two products of each attention, and readies them for one kernel.
 *
 * They are first transposed until the softmax runs along the rows of the scores, and its weights
 * stand on the left of the values. Networks whose channels come first write it the other way round,
 * as in v @ softmax(q.T @ k).T. Once the layouts are chosen, the heads become multiples of 8
 * elements, and will lie in memory row by row.
 */
#include "compiler/rewrite.h"

#define HEAD_ALIGNMENT 8

enum side {
    ROWS,
    COLUMNS,
    NEITHER,
};

/* Where an axis lies among a value's elements. A size of 0 means that it has been lost. */
struct axis_place {
    int64_t size, stride;
};

struct head_note {
    const struct value *scorer; /* The product that the value is made from, element by element. */
    struct axis_place sides[2]; /* The scorer's. */
    bool is_exponential;

    /* Of a product. */
    bool is_summed[2]; /* A sum of its exponentials runs along that side. */
    bool is_transposed;
    enum product_role role;
};

/* ---- Finding them ---- */

/* The queries may be weights, as in a Perceiver. */
static bool is_by_activation(const struct value *v)
{
    return v->prim == PRIM_MATMUL && v->operands[PRODUCT_RIGHT]->varies && v->dtype != GPUD_FLOAT64;
}

static struct axis_place place_of(const struct shape *shape, int axis)
{
    return (struct axis_place){shape->dims[axis], shape_span(shape, axis + 1, shape->rank)};
}

/* The side of the scorer that is this axis of v. */
static enum side side_at(const struct head_note *notes, const struct value *v, int axis)
{
    const struct axis_place place = place_of(&v->shape, axis), *sides = notes[v->position].sides;
    enum side side = ROWS;
    while (side < NEITHER && (sides[side].size != place.size || sides[side].stride != place.stride))
        side++;
    return side;
}

static void note_permute(struct head_note *notes, const struct value *v)
{
    struct axis_place *sides = notes[v->position].sides;
    sides[ROWS] = sides[COLUMNS] = (struct axis_place){0};
    for (int axis = 0; axis < v->shape.rank; axis++) {
        const enum side side = side_at(notes, v->operands[0], v->attr.order[axis]);
        if (side != NEITHER)
            sides[side] = place_of(&v->shape, axis);
    }
}

static void note_sum(struct head_note *notes, const struct value *v)
{
    const struct head_note *from = &notes[v->operands[0]->position];
    if (!from->is_exponential || __builtin_popcountll((uint64_t)v->attr.axes) != 1)
        return;
    const enum side side = side_at(notes, v->operands[0], __builtin_ctzll((uint64_t)v->attr.axes));
    if (side != NEITHER)
        notes[from->scorer->position].is_summed[side] = true;
}

/* Is this operand of the product a softmax along the axis that it sums over? If so, decides which
 * of the two products are transposed. One whose left operand is a weight would become a dense
 * layer. */
static bool note_orientation(struct head_note *notes, const struct value *mixer, int operand)
{
    const struct value *weights = mixer->operands[operand],
                       *scorer = notes[weights->position].scorer;
    const enum side keys = side_at(notes, weights, operand == PRODUCT_LEFT ? 2 : 1);
    if (!notes[weights->position].is_exponential || keys == NEITHER ||
        !notes[scorer->position].is_summed[keys] || scorer->shape.dims[0] != mixer->shape.dims[0] ||
        !mixer->operands[PRODUCT_LEFT]->varies ||
        (keys == ROWS && !scorer->operands[PRODUCT_LEFT]->varies))
        return false;
    notes[scorer->position].is_transposed |= keys == ROWS;
    notes[mixer->position].is_transposed = operand == PRODUCT_RIGHT;
    return true;
}

static void note_product(struct head_note *notes, const struct value *v)
{
    const struct value *left = v->operands[PRODUCT_LEFT];
    const struct head_note *weights = &notes[left->position];
    struct head_note *own = &notes[v->position];
    *own = (struct head_note){v, {place_of(&v->shape, 1), place_of(&v->shape, 2)}};
    if (weights->is_exponential && shape_equal(&weights->scorer->shape, &left->shape) &&
        notes[weights->scorer->position].role != PRODUCT_MIXES) {
        notes[weights->scorer->position].role = PRODUCT_SCORES;
        own->role = PRODUCT_MIXES;
    }
    if (!note_orientation(notes, v, PRODUCT_LEFT))
        note_orientation(notes, v, PRODUCT_RIGHT);
}

static void note_value(struct head_note *notes, const struct value *v)
{
    struct head_note *own = &notes[v->position];
    const bool keeps_elements = v->prim == PRIM_MAP || value_rearranges(v);
    for (int i = 0; keeps_elements && i < v->operand_count; i++) {
        const struct head_note *from = &notes[v->operands[i]->position];
        /* Of two products, such as scores and a bias for relative positions, either will do. */
        if (from->scorer && (!own->scorer || from->is_exponential))
            *own = (struct head_note){from->scorer,
                                      {from->sides[ROWS], from->sides[COLUMNS]},
                                      from->is_exponential || value_is_map(v, MAP_EXP)};
    }
    if (is_by_activation(v))
        note_product(notes, v);
    else if (v->prim == PRIM_PERMUTE)
        note_permute(notes, v);
    else if (v->prim == PRIM_REDUCE && v->attr.op == MAP_ADD)
        note_sum(notes, v);
}

static void rewrite_heads(struct builder *b, struct outputs outputs, rewrite_rule *rule)
{
    struct walk walk;
    struct head_note *notes = rewrite_prepare(b, outputs, &walk, sizeof *notes);
    for (size_t at = 0; notes && at < walk.count; at++) {
        if (!walk.values[at]->data)
            note_value(notes, walk.values[at]);
    }
    if (notes)
        rewrite(b, &walk, outputs, rule, notes);
    walk_free(&walk);
}

/* ---- Rewriting them ---- */

static struct value *orient(void *context, struct builder *b, const struct value *old,
                            struct value **operands)
{
    if (!((const struct head_note *)context)[old->position].is_transposed)
        return graph_copy(b, old, operands);
    struct value sketch = *old, *left = operands[PRODUCT_LEFT];
    sketch.shape = SHAPE(old->shape.dims[0], old->shape.dims[2], old->shape.dims[1]);
    operands[PRODUCT_LEFT] = ir_move_axis(b, operands[PRODUCT_RIGHT], 2, 1);
    operands[PRODUCT_RIGHT] = ir_move_axis(b, left, 2, 1);
    return ir_move_axis(b, graph_copy(b, &sketch, operands), 2, 1);
}

void orient_heads(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    rewrite_heads(b, outputs, orient);
}

static struct value *align(struct builder *b, struct value *x, int axis)
{
    return ir_pad(b, x, axis, 0, -x->shape.dims[axis] & (HEAD_ALIGNMENT - 1), NULL);
}

static struct value *ready(void *context, struct builder *b, const struct value *old,
                           struct value **operands)
{
    struct value sketch = *old;
    const enum product_role role = ((const struct head_note *)context)[old->position].role;
    if (role == PRODUCT_ALONE)
        return graph_copy(b, old, operands);
    sketch.attr.role = role;
    if (role == PRODUCT_SCORES)
        operands[PRODUCT_LEFT] = align(b, operands[PRODUCT_LEFT], 2);
    operands[PRODUCT_RIGHT] = align(b, operands[PRODUCT_RIGHT], role == PRODUCT_SCORES ? 1 : 2);
    if (builder_failed(b))
        return graph_failure(b);
    sketch.shape.dims[2] = operands[PRODUCT_RIGHT]->shape.dims[2];
    return ir_slice(b, graph_copy(b, &sketch, operands), 2, 0, old->shape.dims[2], 1);
}

void ready_heads(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    rewrite_heads(b, outputs, ready);
}
