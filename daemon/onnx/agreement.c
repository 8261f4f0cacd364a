#include "onnx/agreement.h"

#include "ir/counts.h"
#include "onnx/computed.h"

#define ELEMENTWISE                                                                              \
    "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub " \
    "Sum Where Xor"

/* The size of an input on an axis that counts from the last, or 1 if it need not agree there. */
static int64_t size_to_agree(const struct node *node, size_t input, int from_end)
{
    const struct value *x = node->inputs[input];
    const int axis = x ? x->shape.rank - 1 - from_end : -1;
    if (axis < 0)
        return 1;
    bool agrees = node_is(node, ELEMENTWISE) || (node_is(node, "ScatterElements") && input > 0);
    const struct attribute *joined = node_is(node, "Concat") ? attr_find(node, "axis") : NULL;
    if (joined && joined->type == ATTR_INT)
        agrees = joined->ints[0] != axis && joined->ints[0] != -1 - from_end;
    return agrees ? x->shape.dims[axis] : 1;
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
    for (int from_end = 0; from_end < MAX_RANK; from_end++) {
        int64_t led = 1;
        size_t leader = 0;
        bool differ = false;
        for (size_t i = 0; i < min_size(node->input_count, UINT8_MAX); i++) {
            const int64_t size = size_to_agree(node, i, from_end);
            if (size == 1 || size == led)
                continue;
            differ = led != 1;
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
        const int64_t size = size_to_agree(node, leader, from_end);
        for (size_t i = 0; i < node->input_count; i++) {
            struct value *x = node->inputs[i];
            if (i != leader && (size_to_agree(node, i, from_end) != 1 || node_is(node, "Concat")) &&
                x && x->shape.rank > from_end)
                node->inputs[i] = with_size(b, node, x, x->shape.rank - 1 - from_end, size,
                                            "its inputs differ in a size that depends on data");
        }
    }
}
