#include "onnx/agreement.h"

#include "ir/counts.h"
#include "onnx/computed.h"
#include "onnx/formula.h"

#define ELEMENTWISE                                                                              \
    "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub " \
    "Sum Where Xor"

#define MISMATCH "its inputs differ in a size that depends on data"
#define ANY_SIZE (-1)

/* Is this axis of x the one that the node works along? */
static bool is_own_axis(const struct node *node, const struct value *x, int axis)
{
    const struct attribute *own = attr_find(node, "axis");
    const int64_t named = own && own->type == ATTR_INT ? own->ints[0] : 0;
    return named == axis || named == axis - x->shape.rank;
}

/* The axis of an input that must agree with the others' at this place from the end, or -1. The
 * last place of a product is its depth. */
static int axis_to_agree(const struct node *node, size_t input, int from_end)
{
    const struct value *x = node->inputs[input];
    const int axis = x ? x->shape.rank - 1 - from_end : -1;
    if (axis < 0)
        return -1;
    if (node_is(node, ELEMENTWISE) || (node_is(node, "ScatterElements") && input > 0))
        return axis;
    if (node_is(node, "MatMul") && from_end != 1)
        return from_end == 0 && input == 1 && axis > 0 ? axis - 1 : axis;
    return node_is(node, "Concat GatherElements") && !is_own_axis(node, x, axis) ? axis : -1;
}

/* That axis's size, or ANY_SIZE if there is none or it broadcasts. */
static int64_t size_to_agree(const struct node *node, size_t input, int from_end)
{
    const int axis = axis_to_agree(node, input, from_end);
    if (axis < 0 || !node->inputs[input])
        return ANY_SIZE;
    const int64_t size = node->inputs[input]->shape.dims[axis];
    const bool broadcasts = node_is(node, ELEMENTWISE) || (node_is(node, "MatMul") && from_end > 0);
    return size == 1 && broadcasts ? ANY_SIZE : size;
}

static bool is_a_count(const struct counts *counts, int64_t size)
{
    bool found = false;
    for (size_t i = 0; i < counts->count; i++)
        found |= counts->sizes[i] == size;
    return found;
}

/* A fixed size makes the best leader, since later nodes may need it too. */
void agreement_report(struct builder *b, const struct node *node)
{
    struct counts *counts = builder_counts(b);
    if (counts->count == 0 || counts->misfit.origin || builder_status(b, NULL) != GPUD_INVALID)
        return;
    if (node_is(node, "Expand Reshape") && node->inputs[0] && value_count(node->inputs[0]) > 0)
        counts_note_misfit(b, 0, 0);
    for (int from_end = 0; from_end < MAX_RANK; from_end++) {
        int64_t led = ANY_SIZE;
        size_t leader = 0;
        bool differ = false;
        for (size_t i = 0; i < min_size(node->input_count, UINT8_MAX); i++) {
            const int64_t size = size_to_agree(node, i, from_end);
            if (size == ANY_SIZE || size == led)
                continue;
            differ = led != ANY_SIZE;
            if (!differ || (is_a_count(counts, led) && !is_a_count(counts, size))) {
                led = size;
                leader = i;
            }
        }
        if (differ)
            counts_note_misfit(b, from_end, (uint8_t)leader);
    }
}

void agreement_enforce(struct builder *b, const struct node *node)
{
    const struct deferral *d = counts_deferral(b);
    for (int from_end = 0; d && from_end < MAX_RANK; from_end++) {
        if (!d->leaders[from_end])
            continue;
        const size_t leader = d->leaders[from_end] - 1U;
        const int axis = axis_to_agree(node, leader, from_end);
        for (size_t i = 0; axis >= 0 && i < node->input_count; i++) {
            if (i != leader && size_to_agree(node, i, from_end) != ANY_SIZE)
                node->inputs[i] =
                    with_size(b, node, node->inputs[i], axis_to_agree(node, i, from_end),
                              node->inputs[leader]->shape.dims[axis], MISMATCH);
        }
    }
}

bool agreement_is_needed(struct builder *b)
{
    const struct deferral *d = counts_deferral(b);
    return d && d->leaders[0];
}

struct value *agreement_broadcast(struct builder *b, const struct node *node, struct value *x,
                                  struct shape shape)
{
    for (int axis = 0; axis < x->shape.rank; axis++) {
        const int other = axis + shape.rank - x->shape.rank;
        if (other >= 0 && shape.dims[other] != 1 && x->shape.dims[axis] != 1)
            x = with_size(b, node, x, axis, shape.dims[other], MISMATCH);
    }
    return x;
}

struct value *agreement_reshape(struct builder *b, const struct node *node, struct value *x,
                                struct shape shape, int free_axis)
{
    const int64_t count = value_count(x), known = shape_count(&shape);
    /* The quotient is a count of its own, since few probes would give a whole one. */
    if (free_axis >= 0)
        shape.dims[free_axis] = ir_trim(b, ir_iota(b, max_i64(count / known, 1)), 0,
                                        divide(b, int64_of(b, count), int64_of(b, known)))
                                    ->shape.dims[0];
    x = with_size(b, node, ir_reshape(b, x, SHAPE(count)), 0, shape_count(&shape),
                  "a size that depends on data does not fit the new shape");
    return ir_reshape(b, x, shape);
}
