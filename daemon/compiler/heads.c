/* heads.c: finds the two products of each attention, and readies them for one kernel: their heads
 * become multiples of 8 elements, and will lie in memory row by row. */
#include "compiler/rewrite.h"

#define HEAD_ALIGNMENT 8

struct head_note {
    const struct value *scorer; /* The product that the value is made from, element by element. */
    bool is_exponential;
    enum product_role role;
};

/* The queries may be weights, as in a Perceiver. */
static bool is_by_activation(const struct value *v)
{
    return v->prim == PRIM_MATMUL && v->operands[PRODUCT_RIGHT]->varies && v->dtype != GPUD_FLOAT64;
}

static void note_value(struct head_note *notes, const struct value *v)
{
    struct head_note *own = &notes[v->position];
    if (is_by_activation(v)) {
        const struct value *left = v->operands[PRODUCT_LEFT];
        const struct head_note *weights = &notes[left->position];
        if (weights->is_exponential && shape_equal(&weights->scorer->shape, &left->shape) &&
            notes[weights->scorer->position].role != PRODUCT_MIXES) {
            notes[weights->scorer->position].role = PRODUCT_SCORES;
            own->role = PRODUCT_MIXES;
        }
        own->scorer = v;
    }
    const bool keeps_elements = v->prim == PRIM_MAP || value_rearranges(v);
    for (int i = 0; keeps_elements && i < v->operand_count; i++) {
        const struct head_note *from = &notes[v->operands[i]->position];
        /* Of two products, such as scores and a bias for relative positions, either will do. */
        if (from->scorer && (!own->scorer || from->is_exponential))
            *own =
                (struct head_note){from->scorer, from->is_exponential || value_is_map(v, MAP_EXP)};
    }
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
    struct walk walk;
    struct head_note *notes = rewrite_prepare(b, outputs, &walk, sizeof *notes);
    for (size_t at = 0; notes && at < walk.count; at++) {
        if (!walk.values[at]->data)
            note_value(notes, walk.values[at]);
    }
    if (notes)
        rewrite(b, &walk, outputs, ready, notes);
    walk_free(&walk);
}
