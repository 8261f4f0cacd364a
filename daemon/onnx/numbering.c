#include "onnx/numbering.h"

#include "compiler/fold.h"

/* Exporters use a few of each; the bounds keep lowering linear. */
#define MAX_TERMS 8
#define MAX_CHOICES 6

/* The operand's axis that such a movement carries to `axis` unchanged, or -1. */
static int source_axis(const struct value *v, int axis)
{
    const struct shape *to = &v->shape, *from = &v->operands[0]->shape;
    if (v->prim == PRIM_PERMUTE)
        return (unsigned char)v->attr.order[axis];
    if (v->prim == PRIM_EXPAND)
        return from->dims[axis] == to->dims[axis] ? axis : -1;
    for (int i = 0; i < from->rank; i++)
        if (from->dims[i] == to->dims[axis] && shape_span(from, 0, i) == shape_span(to, 0, axis))
            return i;
    return -1;
}

/* The value behind v's movements, in which `*axis` is then found. It is -1 if they lose it. */
static const struct value *follow_axis(const struct value *v, int *axis)
{
    for (int i = 0; i < MAX_MOVEMENTS_IN_A_ROW && *axis >= 0 && value_keeps_every_element(v); i++) {
        *axis = source_axis(v, *axis);
        v = v->operands[0];
    }
    return v;
}

static bool is_index_cast(const struct value *v, gpud_dtype from, gpud_dtype to)
{
    return value_is_map(v, MAP_CAST) && v->dtype == to && v->operands[0]->dtype == from;
}

/* Is every element its own position along the axis? */
static bool is_position(const struct value *v, int axis)
{
    v = follow_axis(v, &axis);
    if (is_index_cast(v, GPUD_INT64, GPUD_INT32) && value_count(v) <= INT32_MAX)
        v = follow_axis(v->operands[0], &axis);
    return v->prim == PRIM_IOTA && axis >= 0;
}

/* Unlike value_elements(), it looks behind folded values too. */
static struct value *elements_of(struct value *v)
{
    for (int i = 0; i < MAX_MOVEMENTS_IN_A_ROW && value_keeps_every_element(v); i++)
        v = v->operands[0];
    return v;
}

int numbering_peel_tuples(struct builder *b, const struct value *x, struct value **indices,
                          int first)
{
    const struct value *tuples = *indices;
    if (builder_is_symbolic(b) && is_index_cast(tuples, GPUD_INT32, GPUD_INT64))
        tuples = tuples->operands[0];
    int last = tuples->shape.rank - 1, count = 0;
    if (tuples->prim != PRIM_CONCAT || tuples->attr.axis != last)
        return first;
    for (; count + 1 < tuples->operand_count && first + count < last; count++) {
        const struct value *part = tuples->operands[count];
        int axis = first + count;
        if (part->shape.dims[last] != 1 || part->shape.dims[axis] != x->shape.dims[axis] ||
            !is_position(part, axis))
            break;
    }
    if (count > 0)
        *indices =
            ir_concat(b, tuples->operands + count, (size_t)(tuples->operand_count - count), last);
    return first + count;
}

/* Is every element `width` times its position on the first axis? */
static bool is_start(struct builder *b, const struct value *v, int64_t width)
{
    int axis = 0;
    v = follow_axis(v, &axis);
    if (axis < 0 || !value_is_map(v, MAP_MUL) || !is_position(v->operands[0], axis))
        return false;
    struct value *factor = elements_of(v->operands[1]);
    int64_t number;
    return !factor->varies && !factor->is_weight && value_count(factor) == 1 &&
           fold_sizes(b, factor, &number, 1) == 1 && number == width;
}

static int64_t greatest_offset(struct builder *b, struct value *v, int64_t limit, int depth);

/* The same for elements that data chooses among offsets, as ArgMax and TopK do. */
static int64_t greatest_choice(struct builder *b, struct value *v, int64_t limit, int depth)
{
    if (v->prim == PRIM_SORT) {
        const int64_t length = v->shape.dims[v->shape.rank - 1];
        return length <= limit && !builder_counts_rows(b, length) ? length - 1 : -1;
    }
    const bool picks = v->prim == PRIM_REDUCE && (v->attr.op == MAP_MIN || v->attr.op == MAP_MAX);
    if (picks || v->prim == PRIM_SLICE || v->prim == PRIM_GATHER)
        return greatest_offset(b, v->operands[0], limit, depth);
    if (!value_is_map(v, MAP_WHERE))
        return -1;
    const int64_t first = greatest_offset(b, v->operands[1], limit, depth),
                  second = greatest_offset(b, v->operands[2], limit, depth);
    return min_i64(first, second) < 0 ? -1 : max_i64(first, second);
}

/* A bound on v's elements, if they are surely in [0, limit); otherwise -1. */
static int64_t greatest_offset(struct builder *b, struct value *v, int64_t limit, int depth)
{
    v = elements_of(v);
    if (v->varies)
        return depth > 0 && builder_is_symbolic(b) ? greatest_choice(b, v, limit, depth - 1) : -1;
    int64_t count = value_count(v), greatest = -1;
    if (count > limit || v->counts_rows || builder_counts_rows(b, count))
        return -1;
    if (v->prim == PRIM_IOTA)
        return count - 1;
    const void *data = v->prim == PRIM_CONSTANT ? fold_data(b, v) : NULL;
    for (size_t i = 0; data && i < (size_t)count; i++) {
        int64_t offset = element_get_int(v->dtype, data, i);
        if (offset < 0 || offset >= limit)
            return -1;
        greatest = max_i64(greatest, offset);
    }
    return greatest;
}

struct value *numbering_peel_flat(struct builder *b, struct value *indices, int64_t size)
{
    const struct shape *shape = &indices->shape;
    if (!value_is_map(indices, MAP_ADD) || shape->rank == 0 || size % shape->dims[0] != 0)
        return NULL;
    int64_t width = size / shape->dims[0], room = width;

    /* Takes offsets off the sum, one term at a time, until only the rows' starts are left. */
    struct value *rest = indices, *offsets = NULL;
    for (int i = 0; i < MAX_TERMS && value_is_map(rest, MAP_ADD); i++) {
        int side = greatest_offset(b, rest->operands[1], room, MAX_CHOICES) >= 0;
        int64_t greatest = greatest_offset(b, rest->operands[side], room, MAX_CHOICES);
        if (greatest < 0)
            break;
        room -= greatest;
        offsets = offsets ? map2(b, MAP_ADD, offsets, rest->operands[side]) : rest->operands[side];
        rest = rest->operands[!side];
        if (rest->prim == PRIM_EXPAND && rest->operands[0]->shape.dims[0] == shape->dims[0])
            rest = rest->operands[0];
    }
    return offsets && is_start(b, rest, width) ? offsets : NULL;
}
