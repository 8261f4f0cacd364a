#include "compiler/lengths/layout.h"

#include <string.h>

/* The factors of several axes in a row. */
struct factor_list {
    int count, sizes[MAX_RANK * MAX_FACTORS];
};

struct value *size_value(struct masking *m, int size)
{
    struct size_template *t = m->t;
    if (!varies(m, size))
        return ir_int(m->b, GPUD_INT64, capacity(m, size));
    if (m->formulas)
        return counts_size(m, size);
    if (t->sizes[size].slot == NO_INDEX) {
        if (t->free_slot == t->hidden_counts[HIDDEN_INTEGERS])
            return builder_fail(m->b, GPUD_UNSUPPORTED, "the model has too many different sizes");
        t->sizes[size].slot = t->free_slot++;
    }
    struct value *slot = ir_slice(m->b, m->hidden[HIDDEN_INTEGERS], 0, t->sizes[size].slot, 1, 1);
    return ir_reshape(m->b, slot, SCALAR_SHAPE);
}

/* The size outer * inner; or, if `divides`, the size that gives `outer` when multiplied so. */
static int derive(struct masking *m, int outer, int inner, bool divides)
{
    struct size_template *t = m->t;
    int64_t at[MAX_PROBES] = {0};
    for (int p = 0; p < t->probe_count; p++) {
        const int64_t x = t->sizes[outer].at[p], y = t->sizes[inner].at[p];
        at[p] = divides ? x / y : x * y;
    }
    const int size = template_size(t, at);
    const struct equation e = {divides ? outer : size, divides ? size : outer, inner};
    for (int i = 0; i < t->equation_count; i++) {
        if (memcmp(&t->equations[i], &e, sizeof e) == 0)
            return size;
    }
    struct equation *all =
        region_grow(&t->memory, t->equations, (size_t)t->equation_count, sizeof e);
    if (size == NO_INDEX || !all) {
        builder_fail(m->b, GPUD_NO_MEMORY, "out of host memory");
        return outer;
    }
    t->equations = all;
    all[t->equation_count++] = e;
    t->sizes[size].is_extent = true;
    return size;
}

static int axis_size(struct masking *m, const struct axis_layout *axis)
{
    int size = axis->factors[0];
    for (int i = 1; i < axis->count; i++)
        size = derive(m, size, axis->factors[i], false);
    return size;
}

struct value *along(struct builder *b, struct value *vector, int axis, int rank)
{
    struct shape shape = {rank};
    for (int i = 0; i < rank; i++)
        shape.dims[i] = i == axis ? value_count(vector) : 1;
    return ir_reshape(b, vector, shape);
}

struct value *take_clamped(struct builder *b, struct value *x, struct value *indices, int axis)
{
    indices = map2(b, MAP_MAX, indices, ir_int(b, GPUD_INT64, 0));
    indices = map2(b, MAP_MIN, indices, ir_int(b, GPUD_INT64, x->shape.dims[axis] - 1));
    return ir_gather(b, x, along(b, indices, axis, x->shape.rank), axis);
}

static struct value *axis_mask(struct masking *m, const struct axis_layout *axis)
{
    struct shape shape = {axis->count};
    struct value *mask = NULL;
    for (int i = 0; i < axis->count; i++) {
        const int size = axis->factors[i];
        shape.dims[i] = capacity(m, size);
        if (!varies(m, size))
            continue;
        struct value *inside =
            map2(m->b, MAP_LT, ir_iota(m->b, shape.dims[i]), size_value(m, size));
        mask = both(m->b, mask, along(m->b, inside, i, shape.rank));
    }
    return ir_expand(m->b, mask, shape);
}

struct value *layout_mask(struct masking *m, const struct padded *x, unsigned axes)
{
    struct value *mask = NULL;
    const int rank = x->value->shape.rank;
    for (int axis = 0; axis < rank; axis++) {
        if (axes >> axis & 1 && is_padded(m, &x->axes[axis]))
            mask = both(m->b, mask, along(m->b, axis_mask(m, &x->axes[axis]), axis, rank));
    }
    return mask;
}

/* It selects, and never multiplies, since the padding may hold NaN. */
struct value *layout_fill(struct masking *m, const struct padded *x, unsigned axes, uint64_t fill)
{
    struct value *mask = fill == 0 && x->padding == PADDING_ZERO ? NULL : layout_mask(m, x, axes);
    if (!mask)
        return x->value;
    return ir_where(m->b, mask, x->value, ir_constant(m->b, x->value->dtype, SCALAR_SHAPE, &fill));
}

static unsigned uniform_padded_axes(const struct masking *m, const struct padded *x)
{
    unsigned axes = 0;
    for (int axis = 0; axis < x->value->shape.rank; axis++)
        axes |= (unsigned)(x->axes[axis].is_uniform && is_padded(m, &x->axes[axis])) << axis;
    return axes;
}

struct value *layout_zero_varying(struct masking *m, const struct padded *x, unsigned axes)
{
    return layout_fill(m, x, axes & ~uniform_padded_axes(m, x), 0);
}

void layout_zero(struct masking *m, struct padded *x)
{
    const bool is_uniform = uniform_padded_axes(m, x) != 0;
    if (x->softmax.stage != SOFTMAX_NONE || (is_uniform && !m->zeroes_padding))
        return;
    x->value = layout_zero_varying(m, x, ALL_AXES);
    if (!is_uniform)
        x->padding = PADDING_ZERO;
}

/* Gathers an axis that has the factors `from` into one that has the factors `to`. The true elements
 * keep their order. */
static struct value *regroup(struct masking *m, struct value *x, int axis, const int *from,
                             int from_count, const int *to, int to_count)
{
    struct builder *b = m->b;
    struct value *rest = ir_int(b, GPUD_INT64, 0), *index = rest;
    for (int i = 0; i < to_count; i++) {
        struct value *digit = along(b, ir_iota(b, capacity(m, to[i])), i, to_count);
        rest = i ? map2(b, MAP_ADD, map2(b, MAP_MUL, rest, size_value(m, to[i])), digit) : digit;
    }
    int64_t stride = 1;
    for (int i = from_count - 1; i >= 0; stride *= capacity(m, from[i--])) {
        struct value *digit = i ? map2(b, MAP_REM, rest, size_value(m, from[i])) : rest;
        index = map2(b, MAP_ADD, index, map2(b, MAP_MUL, digit, ir_int(b, GPUD_INT64, stride)));
        rest = i ? map2(b, MAP_DIV, rest, size_value(m, from[i])) : rest;
    }
    return take_clamped(b, x, index, axis);
}

void layout_compact(struct masking *m, struct padded *x, int axis)
{
    struct axis_layout *layout = &x->axes[axis];
    if (layout->count == 1)
        return;
    const int size = axis_size(m, layout);
    if (!layout->is_uniform)
        x->value = regroup(m, x->value, axis, layout->factors, layout->count, &size, 1);
    *layout = (struct axis_layout){1, {size}, layout->is_uniform};
    x->softmax.stage = SOFTMAX_NONE;
    x->padding = PADDING_UNKNOWN;
}

struct axis_layout layout_agree(struct masking *m, struct padded *values, int count, int axis)
{
    const struct axis_layout *first = NULL;
    bool differ = false;
    for (int i = 0; i < count; i++) {
        const struct axis_layout *own = &values[i].axes[axis];
        if (own->is_uniform)
            continue;
        first = first ? first : own;
        differ |= own->count != first->count ||
                  memcmp(own->factors, first->factors, (size_t)own->count * sizeof(int)) != 0;
    }
    for (int i = 0; differ && i < count; i++)
        layout_compact(m, &values[i], axis);
    const struct axis_layout agreed = first ? *first : values[0].axes[axis];
    for (int i = 0; i < count; i++) {
        const bool is_uniform = values[i].axes[axis].is_uniform;
        values[i].axes[axis] = agreed;
        values[i].axes[axis].is_uniform = is_uniform;
    }
    return agreed;
}

/* ---- Reshaping ---- */

/* A fixed factor joins the one before it, whose true elements then still come first. */
static void append_factor(struct masking *m, struct factor_list *list, int size)
{
    if (!varies(m, size) && capacity(m, size) == 1)
        return;
    if (list->count > 0 && !varies(m, size))
        list->sizes[list->count - 1] = derive(m, list->sizes[list->count - 1], size, false);
    else
        list->sizes[list->count++] = size;
}

/* Sets `quotient` to x / y, if y divides x in every probe. */
static bool divide(const struct masking *m, const struct size *x, const struct size *y,
                   struct size *quotient)
{
    struct size result = {0};
    for (int p = 0; p < m->t->probe_count; p++) {
        if (y->at[p] < 1 || x->at[p] % y->at[p] != 0)
            return false;
        result.at[p] = x->at[p] / y->at[p];
        result.varies |= result.at[p] != result.at[0];
    }
    *quotient = result;
    return true;
}

/* Takes the factors of an axis from `*next` on. False if one would have to be split into a part
 * that varies within another, which moves elements. */
static bool take_factors(struct masking *m, struct factor_list *list, int *next, int size,
                         struct axis_layout *axis)
{
    struct size needed = m->t->sizes[size], inner;
    *axis = (struct axis_layout){0};
    while (needed.varies || needed.at[0] != 1) {
        if (*next == list->count || axis->count == MAX_FACTORS)
            return false;
        const int factor = list->sizes[*next];
        if (divide(m, &needed, &m->t->sizes[factor], &needed)) {
            axis->factors[axis->count++] = factor;
            ++*next;
            continue;
        }
        if (!divide(m, &m->t->sizes[factor], &needed, &inner) || inner.varies)
            return false;
        const int rest = template_size(m->t, inner.at);
        if (rest == NO_INDEX)
            return false;
        axis->factors[axis->count++] = derive(m, factor, rest, true);
        list->sizes[*next] = rest;
        break;
    }
    if (axis->count == 0)
        *axis = plain_axis(size);
    /* This adds the equations by which binding checks the factors against the axis. */
    return axis_size(m, axis) == size;
}

static bool has_size(struct masking *m, const struct axis_layout *axis, int size)
{
    return axis_size(m, axis) == size;
}

/* Axes that a reshape keeps, at the start and at the end, keep their layouts. */
struct padded layout_reshape(struct masking *m, const struct padded *x,
                             const struct template_node *node)
{
    struct padded y = {0};
    const struct shape *from = &x->value->shape;
    int first = 0, end = from->rank, new_end = node->rank;
    for (; end > 0 && new_end > 0 && has_size(m, &x->axes[end - 1], node->dims[new_end - 1]);)
        y.axes[--new_end] = x->axes[--end];
    for (; first < min_i64(end, new_end) && has_size(m, &x->axes[first], node->dims[first]);
         first++)
        y.axes[first] = x->axes[first];
    if (x->softmax.stage == SOFTMAX_WEIGHTS && x->softmax.axes % (1U << end) == 0) {
        y.softmax.stage = SOFTMAX_WEIGHTS;
        y.softmax.axes = x->softmax.axes >> end << new_end;
    }

    struct factor_list all = {0};
    for (int axis = first; axis < end; axis++) {
        for (int i = 0; i < x->axes[axis].count; i++)
            append_factor(m, &all, x->axes[axis].factors[i]);
    }
    struct factor_list rest = all;
    bool is_free = true;
    for (int axis = first, next = 0; axis < new_end && is_free; axis++)
        is_free = take_factors(m, &rest, &next, node->dims[axis], &y.axes[axis]);

    y.value = x->value;
    y.padding = is_free ? x->padding : PADDING_UNKNOWN;
    if (!is_free) {
        y.value = ir_reshape(m->b, y.value,
                             SHAPE(shape_span(from, 0, first), shape_span(from, first, end),
                                   shape_span(from, end, from->rank)));
        y.value = regroup(m, y.value, 1, all.sizes, all.count, node->dims + first, new_end - first);
        for (int axis = first; axis < new_end; axis++)
            y.axes[axis] = plain_axis(node->dims[axis]);
    }
    struct shape shape = {node->rank};
    for (int axis = 0; axis < node->rank; axis++)
        shape.dims[axis] = capacity(m, node->dims[axis]);
    y.value = ir_reshape(m->b, y.value, shape);
    return y;
}
