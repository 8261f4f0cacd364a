#include "compiler/lengths/rules.h"

#include <math.h>
#include <stdio.h>

#define MAX_FAULT_BYTES 256

/* One node on its way to the capacity. */
struct rule {
    struct masking *m;
    struct builder *b;
    const struct template_node *node;
    struct value sketch; /* With the capacity's shape and attributes. */
    struct padded *x, y; /* The result starts with its true elements first on every axis. */
    int axis;
};

/* Adds the primitive over the operands as they now are. */
static void emit(struct rule *r)
{
    const int count = r->node->operand_count;
    struct value **operands = builder_alloc(r->b, (size_t)count, sizeof(struct value *));
    for (int i = 0; operands && i < count; i++)
        operands[i] = r->x[i].value;
    builder_set_origin(r->b, r->sketch.origin);
    r->y.value = operands ? graph_copy(r->b, &r->sketch, operands) : graph_failure(r->b);
}

/* The result's axes, but those in `skipped`, get the layout of the first `count` operands. */
static void agree(struct rule *r, int count, unsigned skipped)
{
    for (int axis = 0; axis < r->node->rank; axis++) {
        if (!(skipped >> axis & 1))
            r->y.axes[axis] = layout_agree(r->m, r->x, count, axis);
    }
}

static int operand_size(const struct rule *r, int operand, int axis)
{
    return r->m->t->nodes[r->node->operands[operand]].dims[axis];
}

static struct value *number(struct rule *r, int64_t value)
{
    return ir_int(r->b, GPUD_INT64, value);
}

static struct value *result_positions(struct rule *r)
{
    return ir_iota(r->b, r->sketch.shape.dims[r->axis]);
}

/* ---- Maps and reductions ---- */

static bool is_zero(const struct value *v)
{
    v = v->prim == PRIM_EXPAND ? v->operands[0] : v;
    v = v->prim == PRIM_RESHAPE ? v->operands[0] : v;
    return v->data && value_count(v) == 1 && element_get_float(v->dtype, v->data, 0) == 0;
}

/* Does where(condition, 0, weights) zero a line of NaN as a whole, or leave it as a whole? */
static bool selects_whole_lines(const struct padded *condition, const struct padded *weights)
{
    bool is_uniform = true;
    for (int axis = 0; axis < MAX_RANK; axis++)
        is_uniform &= !(weights->softmax.axes >> axis & 1) || condition->axes[axis].is_uniform;
    const struct value *equal =
        value_is_map(condition->value, MAP_NOT) ? condition->value->operands[0] : NULL;
    return is_uniform ||
           (equal && value_is_map(equal, MAP_EQ) && equal->operands[0] == weights->value &&
            equal->operands[1] == weights->value);
}

static void follow_softmax(struct rule *r)
{
    struct padded *x = r->x, *last = &x[r->node->operand_count - 1];
    const enum map_op op = r->sketch.attr.op;
    const enum softmax_stage stage = last->softmax.stage;
    r->y.softmax.axes = last->softmax.axes;
    if (op == MAP_SUB && stage == SOFTMAX_GREATEST && last->softmax.source == x->value) {
        r->y.softmax.masked = map2(r->b, MAP_SUB, last->softmax.masked, last->value);
        r->y.softmax.stage = SOFTMAX_SHIFTED;
    } else if (op == MAP_EXP && stage == SOFTMAX_SHIFTED) {
        x->value = last->softmax.masked;
        r->y.softmax.stage = SOFTMAX_POWERS;
    } else if ((op == MAP_DIV && stage == SOFTMAX_SUM && last->softmax.source == x->value) ||
               (op == MAP_CAST && stage == SOFTMAX_WEIGHTS && dtype_is_float(r->sketch.dtype)) ||
               (op == MAP_WHERE && stage == SOFTMAX_WEIGHTS && is_zero(x[1].value) &&
                selects_whole_lines(x, last))) {
        r->y.softmax.stage = SOFTMAX_WEIGHTS;
    }
}

/* Does it depend on no input, and hold in its padding only what its true elements do? */
static bool is_like_a_bias(const struct rule *r, const struct padded *x)
{
    bool is_like = !x->value->varies;
    for (int axis = 0; axis < x->value->shape.rank; axis++)
        is_like &= x->axes[axis].is_uniform || !is_padded(r->m, &x->axes[axis]);
    return is_like;
}

static enum padding_content padding_after_map(const struct rule *r)
{
    bool is_finite = map_keeps_finite(&r->sketch);
    for (int i = 0; i < r->node->operand_count; i++)
        is_finite &= r->x[i].padding >= PADDING_FINITE || is_like_a_bias(r, &r->x[i]);
    return is_finite ? PADDING_FINITE : PADDING_UNKNOWN;
}

static void mask_map(struct rule *r)
{
    agree(r, r->node->operand_count, 0);
    r->y.padding = padding_after_map(r);
    follow_softmax(r);
    for (int axis = 0; r->y.softmax.stage == SOFTMAX_POWERS && axis < r->node->rank; axis++)
        r->y.axes[axis].is_uniform &= !(r->y.softmax.axes >> axis & 1);
    emit(r);
}

/* x, for a sum along these axes. */
static struct value *zeroed(struct masking *m, const struct padded *x, unsigned axes)
{
    if (x->softmax.stage == SOFTMAX_POWERS || x->softmax.stage == SOFTMAX_WEIGHTS)
        axes &= ~x->softmax.axes;
    return layout_fill(m, x, axes, 0);
}

/* Turns a variance's (y - mean)^2 into (mean - y)^2, which has the same bits. The normalisation
 * uses y - mean too, and a value with two users would be stored. */
static struct value *unshared_square(struct builder *b, struct value *x)
{
    if (!value_is_map(x, MAP_MUL) || x->operands[0] != x->operands[1] ||
        !value_is_map(x->operands[0], MAP_SUB) || x->operands[0]->operands[1]->prim != PRIM_EXPAND)
        return x;
    struct value *const *terms = x->operands[0]->operands;
    struct value *difference = map2(b, MAP_SUB, terms[1], terms[0]);
    return map2(b, MAP_MUL, difference, difference);
}

static bool is_window_of_padded(const struct value *x)
{
    const struct value *source = x;
    while (source->prim == PRIM_WINDOW)
        source = source->operands[0];
    return source != x && (source->prim == PRIM_PAD || source->prim == PRIM_GATHER);
}

static void mask_reduce(struct rule *r)
{
    const enum map_op op = r->sketch.attr.op;
    const unsigned axes = (unsigned)r->sketch.attr.axes;
    struct padded *x = r->x;
    agree(r, 1, axes);
    r->y.softmax.source = x->value;
    r->y.softmax.axes = axes;
    /* The model's own mask may hide all of a line that is only padding, and a softmax of that is
     * NaN. */
    if (r->m->zeroes_padding && (op == MAP_MAX || op == MAP_MIN) && !is_window_of_padded(x->value))
        x->value = layout_zero_varying(r->m, x, ~axes);
    if (op == MAP_ADD && layout_mask(r->m, x, axes))
        x->value = unshared_square(r->b, x->value);
    x->value = op == MAP_ADD ? zeroed(r->m, x, axes)
                             : layout_fill(r->m, x, axes, map_identity(op, x->value->dtype));
    r->y.softmax.masked = x->value;
    /* An empty line has no true element that is NaN when its padding is. */
    if (op == MAP_MAX && dtype_is_float(x->value->dtype) && !r->m->formulas)
        r->y.softmax.stage = SOFTMAX_GREATEST;
    if (op == MAP_ADD && x->softmax.stage == SOFTMAX_POWERS && x->softmax.axes == axes)
        r->y.softmax.stage = SOFTMAX_SUM;
    emit(r);
    /* A pool's windows in the padding hold only -inf, which would pass for an overflow of fp16. */
    if (op == MAP_MAX && is_window_of_padded(x->value)) {
        r->y.value = layout_fill(r->m, &r->y, ALL_AXES, 0);
        r->y.softmax.stage = SOFTMAX_NONE;
        r->y.padding = PADDING_ZERO;
    }
}

/* NaN sorts last, and ties keep their order, so the padding stays behind the true elements. */
static void mask_line(struct rule *r)
{
    const int last = r->node->rank - 1;
    const gpud_dtype dtype = r->x->value->dtype;
    layout_compact(r->m, r->x, last);
    agree(r, 1, 1U << last);
    if (r->node->prim == PRIM_SORT) {
        uint64_t fill = map_identity(r->sketch.attr.descending ? MAP_MAX : MAP_MIN, dtype);
        if (dtype_is_float(dtype) && !r->sketch.attr.descending)
            element_set_float(dtype, &fill, 0, NAN);
        r->x->value = layout_fill(r->m, r->x, 1U << last, fill);
    }
    emit(r);
}

/* ---- Movements ---- */

static void mask_permute(struct rule *r)
{
    for (int axis = 0; axis < r->node->rank; axis++) {
        r->y.axes[axis] = r->x->axes[r->sketch.attr.order[axis]];
        r->y.softmax.axes |= (r->x->softmax.axes >> r->sketch.attr.order[axis] & 1) << axis;
    }
    if (r->x->softmax.stage == SOFTMAX_WEIGHTS)
        r->y.softmax.stage = SOFTMAX_WEIGHTS;
    r->y.padding = r->x->padding;
    emit(r);
}

static void mask_expand(struct rule *r)
{
    bool keeps_softmax = true;
    r->y.padding = r->x->padding;
    for (int axis = 0; axis < r->node->rank; axis++) {
        const int from = operand_size(r, 0, axis);
        if (from == r->node->dims[axis]) {
            r->y.axes[axis] = r->x->axes[axis];
            continue;
        }
        if (varies(r->m, from))
            builder_fail(r->b, GPUD_UNSUPPORTED, "whether it broadcasts changes with the sizes");
        r->y.axes[axis].is_uniform = true;
        if (varies(r->m, r->node->dims[axis]))
            r->y.padding = PADDING_UNKNOWN;
        keeps_softmax &= r->x->softmax.axes >> axis & 1;
    }
    if (keeps_softmax &&
        (r->x->softmax.stage == SOFTMAX_GREATEST || r->x->softmax.stage == SOFTMAX_SUM))
        r->y.softmax = r->x->softmax;
    r->y.value = ir_expand(r->b, r->x->value, r->sketch.shape);
}

/* For a primitive that needs the positions along one axis of its first operand. */
static void work_along_axis(struct rule *r)
{
    layout_compact(r->m, r->x, r->axis);
    agree(r, 1, 1U << r->axis | ALL_AXES << r->x->value->shape.rank);
}

static void mask_slice(struct rule *r)
{
    work_along_axis(r);
    if (!varies(r->m, r->node->amount)) {
        if (!is_padded(r->m, &r->x->axes[r->axis]) && !varies(r->m, r->node->dims[r->axis]))
            r->y.padding = r->x->padding;
        r->y.value = ir_slice(r->b, r->x->value, r->axis, r->sketch.attr.start,
                              r->sketch.shape.dims[r->axis], r->sketch.attr.step);
        return;
    }
    struct value *at = map2(r->b, MAP_MUL, result_positions(r), number(r, r->sketch.attr.step));
    at = map2(r->b, MAP_ADD, at, size_value(r->m, r->node->amount));
    r->y.value = take_clamped(r->b, r->x->value, at, r->axis);
}

static void mask_window(struct rule *r)
{
    work_along_axis(r);
    emit(r);
}

static void mask_pad(struct rule *r)
{
    work_along_axis(r);
    const uint64_t fill = r->sketch.attr.fill;
    const int64_t before = r->sketch.attr.before, size = r->x->value->shape.dims[r->axis];
    struct value *x = layout_fill(r->m, r->x, 1U << r->axis, fill);
    if (!varies(r->m, r->node->amount)) {
        r->y.value =
            ir_pad(r->b, x, r->axis, before, r->sketch.shape.dims[r->axis] - size - before, &fill);
        return;
    }
    /* Clamping sends the positions on either side to an element of fill. */
    struct value *at = map2(r->b, MAP_SUB, result_positions(r), size_value(r->m, r->node->amount));
    r->y.value = take_clamped(r->b, ir_pad(r->b, x, r->axis, 1, 1, &fill),
                              map2(r->b, MAP_ADD, at, number(r, 1)), r->axis);
}

/* The parts are joined with their padding, and a gather then skips that between them. */
static void mask_concat(struct rule *r)
{
    struct builder *b = r->b;
    const int count = r->node->operand_count;
    agree(r, count, 1U << r->axis);
    r->y.padding = PADDING_ZERO;
    for (int i = 0; i < count; i++) {
        layout_compact(r->m, &r->x[i], r->axis);
        if (r->x[i].padding != PADDING_ZERO || is_padded(r->m, &r->x[i].axes[r->axis]))
            r->y.padding = PADDING_UNKNOWN;
    }
    emit(r);

    struct value *at = result_positions(r), *source = at, *end = number(r, 0);
    int last_padded = count - 2;
    while (last_padded >= 0 && !varies(r->m, operand_size(r, last_padded, r->axis)))
        last_padded--;
    for (int64_t i = 0, padded_end = 0; i <= last_padded; i++) {
        const int size = operand_size(r, (int)i, r->axis);
        end = map2(b, MAP_ADD, end, size_value(r->m, size));
        padded_end += capacity(r->m, size);
        struct value *skipped = map2(b, MAP_SUB, number(r, padded_end), end);
        /* A filler may be longer than its capacity. */
        if (r->m->formulas && r->x[i].axes[r->axis].is_uniform)
            source = map2(b, MAP_MIN, source, number(r, padded_end - 1));
        source = ir_where(b, map2(b, MAP_LT, at, end), source, map2(b, MAP_ADD, at, skipped));
    }
    if (source != at)
        r->y.value = take_clamped(b, r->y.value, source, r->axis);
}

/* ---- Loops. The true turns come first, and the rest leave the carried values as they are. ---- */

static int trips_of(const struct masking *m, const struct value *turn)
{
    int node = 0;
    while (m->made[node].value != turn)
        node++;
    return m->t->nodes[node].amount;
}

/* A bool scalar, or NULL if every turn is a true one. */
static struct value *is_true_turn(struct masking *m, struct value *turn)
{
    const int trips = trips_of(m, turn);
    if (!varies(m, trips))
        return NULL;
    struct value *at = ir_at_turn(m->b, turn, ir_iota(m->b, turn->attr.trips), 0, false);
    return map2(m->b, MAP_LT, ir_reshape(m->b, at, SCALAR_SHAPE), size_value(m, trips));
}

static struct value *reversed(struct rule *r, struct value *x, int size)
{
    struct value *last = map2(r->b, MAP_SUB, size_value(r->m, size), number(r, 1));
    return take_clamped(r->b, x, map2(r->b, MAP_SUB, last, ir_iota(r->b, capacity(r->m, size))),
                        r->axis);
}

static void compact_all(struct masking *m, struct padded *x)
{
    for (int axis = 0; x->value && axis < x->value->shape.rank; axis++)
        layout_compact(m, x, axis);
}

static void mask_in_loop(struct rule *r)
{
    compact_all(r->m, &r->x[1]);
    const int trips = trips_of(r->m, r->x[0].value);
    if (r->node->prim == PRIM_AT_TURN && r->sketch.attr.step < 0 && varies(r->m, trips)) {
        r->x[1].value = reversed(r, r->x[1].value, trips);
        r->sketch.attr.step = 1;
    }
    emit(r);
}

static void mask_loop(struct rule *r)
{
    struct value *turn = r->x[LOOP_TURN].value, *is_true = is_true_turn(r->m, turn);
    for (struct value *outer = turn->operands[0]; outer; outer = outer->operands[0]) {
        if (r->x[LOOP_ACTIVE].value && varies(r->m, trips_of(r->m, outer)))
            builder_fail(r->b, GPUD_UNSUPPORTED, "its condition might never fail in the padding");
    }
    for (int i = LOOP_FIRST_CARRIED; i < r->node->operand_count; i++)
        compact_all(r->m, &r->x[i]);
    for (int i = LOOP_FIRST_CARRIED; is_true && i < loop_first_stacked(&r->sketch); i += 2)
        r->x[i + 1].value = ir_where(r->b, is_true, r->x[i + 1].value, r->x[i].value);
    struct value *active = r->x[LOOP_ACTIVE].value;
    if (r->m->formulas)
        r->y.value = counts_end_loop(r->m, r->node, r->x,
                                     is_true && active ? map2(r->b, MAP_AND, is_true, active)
                                                       : (active ? active : is_true));
    else
        emit(r);
}

static void mask_result(struct rule *r)
{
    const bool reverses = r->sketch.attr.step < 0 && varies(r->m, r->node->dims[r->axis]);
    if (reverses)
        r->sketch.attr.step = 1;
    /* The loop may carry more values than it did. */
    const int first_stacked = loop_first_stacked(r->sketch.operands[0]);
    if (r->sketch.attr.start >= first_stacked)
        r->sketch.attr.start += loop_first_stacked(r->x->value) - first_stacked;
    emit(r);
    if (reverses)
        r->y.value = reversed(r, r->y.value, r->node->dims[r->axis]);
}

/* ---- Indices ---- */

/* The usual message names the size of the axis, which would be the capacity. */
static void hide_size_from_fault(struct rule *r)
{
    char *message = builder_alloc(r->b, MAX_FAULT_BYTES, 1);
    if (message)
        (void)snprintf(message, MAX_FAULT_BYTES, "%.200s: an index is out of range",
                       r->sketch.origin ? r->sketch.origin : "the model");
    r->sketch.attr.index = CHECK_VALID;
    r->sketch.origin = message;
}

/* Gives indices their meaning on the true axis of the first operand: a negative one counts from
 * its end, and one beyond it becomes `outside`. Those in the padding become `spare`. */
static struct value *true_indices(struct rule *r, int64_t outside, struct value *spare)
{
    struct builder *b = r->b;
    struct padded indices = r->x[1];
    const struct shape shape = indices.value->shape;
    /* Indices that are repeated along an axis need no mask there, unless it can be empty. */
    unsigned axes = ALL_AXES;
    if (indices.value->prim == PRIM_EXPAND && !r->m->formulas) {
        indices.value = indices.value->operands[0];
        for (int axis = 0; axis < shape.rank; axis++)
            axes &= ~((unsigned)(indices.value->shape.dims[axis] == 1 && axis != r->axis) << axis);
    }
    struct value *mask = layout_mask(r->m, &indices, axes);
    struct value *turn = r->x[0].value->turn, *own = indices.value->turn;
    for (turn = !turn || (own && own->id > turn->id) ? own : turn; turn; turn = turn->operands[0]) {
        struct value *is_true = is_true_turn(r->m, turn);
        mask = mask && is_true ? map2(b, MAP_AND, mask, is_true) : (mask ? mask : is_true);
    }
    const int size = operand_size(r, 0, r->axis);
    if (!mask && !varies(r->m, size) && outside == capacity(r->m, size))
        return r->x[1].value;

    struct value *at = ir_cast(b, indices.value, GPUD_INT64);
    if (varies(r->m, size) || outside != capacity(r->m, size)) {
        struct value *length = size_value(r->m, size), *zero = number(r, 0);
        at = ir_where(b, map2(b, MAP_LT, at, zero), map2(b, MAP_ADD, at, length), at);
        struct value *inside =
            map2(b, MAP_AND, map2(b, MAP_LE, zero, at), map2(b, MAP_LT, at, length));
        at = ir_where(b, inside, at, number(r, outside));
        hide_size_from_fault(r);
    }
    return ir_expand(b, mask ? ir_where(b, mask, at, spare) : at, shape);
}

static void mask_gather(struct rule *r)
{
    layout_compact(r->m, r->x, r->axis);
    agree(r, 2, 1U << r->axis);
    r->y.axes[r->axis] = r->x[1].axes[r->axis];
    struct value *indices = true_indices(r, r->x->value->shape.dims[r->axis], number(r, 0));
    for (int axis = 0; indices != r->x[1].value && axis < r->node->rank; axis++)
        r->y.axes[axis].is_uniform = false;
    r->x[1].value = indices;
    emit(r);
}

/* Updates in the padding combine the identity with some element, or replace an added one. */
static void mask_scatter(struct rule *r)
{
    struct builder *b = r->b;
    const enum map_op op = r->sketch.attr.op;
    const int64_t size = r->sketch.shape.dims[r->axis];
    layout_compact(r->m, r->x, r->axis);
    agree(r, 3, 1U << r->axis);
    for (int axis = 0; axis < r->node->rank; axis++)
        r->y.axes[axis].is_uniform = false;
    const struct axis_layout updated = layout_agree(r->m, r->x + 1, 2, r->axis);
    if (op == MAP_NONE && is_padded(r->m, &updated)) {
        r->x[1].value = true_indices(r, size + 1, number(r, size));
        r->x[0].value = ir_pad(b, r->x->value, r->axis, 0, 1, NULL);
        r->sketch.shape = r->x->value->shape;
        emit(r);
        r->y.value = ir_slice(b, r->y.value, r->axis, 0, size, 1);
        return;
    }
    /* Spreading them keeps atomic updates from piling up on one element. */
    struct value *spread = ir_iota(b, r->x[1].value->shape.dims[r->axis]);
    spread = along(b, map2(b, MAP_REM, spread, number(r, size)), r->axis, r->node->rank);
    r->x[1].value = true_indices(r, size, spread);
    r->x[2].value = layout_fill(r->m, &r->x[2], 1U << r->axis, map_identity(op, r->sketch.dtype));
    emit(r);
}

/* ---- Products ---- */

static void mask_matmul(struct rule *r)
{
    struct padded *left = &r->x[PRODUCT_LEFT], *right = &r->x[PRODUCT_RIGHT];
    const struct axis_layout *a = &left->axes[2], *b = &right->axes[1];
    bool same = a->count == b->count;
    for (int i = 0; same && i < a->count; i++)
        same = a->factors[i] == b->factors[i];
    if (!same) {
        layout_compact(r->m, left, 2);
        layout_compact(r->m, right, 1);
    }
    r->y.axes[0] = layout_agree(r->m, r->x, 2, 0);
    r->y.axes[1] = left->axes[1];
    r->y.axes[2] = right->axes[2];
    left->value = zeroed(r->m, left, 1U << 2);
    if (right->padding < PADDING_FINITE)
        right->value = zeroed(r->m, right, 1U << 1);
    if (left->padding == PADDING_ZERO && is_like_a_bias(r, right) &&
        !is_padded(r->m, &right->axes[2]))
        r->y.padding = PADDING_FINITE;
    emit(r);
}

/* Windows that stay within the true elements are masked too, since fast algorithms work on tiles,
 * through which a NaN would spread. */
static void mask_conv(struct rule *r)
{
    struct padded *x = &r->x[PRODUCT_LEFT];
    const struct shape *filters = &r->x[PRODUCT_RIGHT].value->shape;
    for (int axis = 0; axis < filters->rank; axis++) {
        if (varies(r->m, operand_size(r, PRODUCT_RIGHT, axis)))
            builder_fail(r->b, GPUD_UNSUPPORTED, "the size of its filters varies");
    }
    for (int a = 0; a < CONV_AXES; a++)
        layout_compact(r->m, x, a + 1);
    r->y.axes[0] = x->axes[0];
    if (conv_needs_zeros(r->m, r->node))
        x->value = layout_fill(r->m, x, (1U << (CONV_AXES + 1)) - 2, 0);
    emit(r);
}

static void mask_reshape(struct rule *r)
{
    r->y = layout_reshape(r->m, r->x, r->node);
}

static void (*const rules[])(struct rule *r) = {
    [PRIM_INPUT] = emit,
    [PRIM_IOTA] = emit,
    [PRIM_RANDOM] = emit,
    [PRIM_MAP] = mask_map,
    [PRIM_REDUCE] = mask_reduce,
    [PRIM_GATHER] = mask_gather,
    [PRIM_RESHAPE] = mask_reshape,
    [PRIM_PERMUTE] = mask_permute,
    [PRIM_EXPAND] = mask_expand,
    [PRIM_SLICE] = mask_slice,
    [PRIM_WINDOW] = mask_window,
    [PRIM_PAD] = mask_pad,
    [PRIM_CONCAT] = mask_concat,
    [PRIM_SCATTER] = mask_scatter,
    [PRIM_SORT] = mask_line,
    [PRIM_SCAN] = mask_line,
    [PRIM_MATMUL] = mask_matmul,
    [PRIM_CONV] = mask_conv,
    [PRIM_TURN] = emit,
    [PRIM_CARRIED] = mask_in_loop,
    [PRIM_AT_TURN] = mask_in_loop,
    [PRIM_LOOP] = mask_loop,
    [PRIM_RESULT] = mask_result,
};

struct padded mask_primitive(struct masking *m, int node, struct padded *x)
{
    struct rule r = {m, m->b, &m->t->nodes[node], *m->t->nodes[node].sample, x};
    r.axis = r.node->axis;
    for (int axis = 0; axis < r.node->rank; axis++) {
        r.sketch.shape.dims[axis] = capacity(m, r.node->dims[axis]);
        r.y.axes[axis] = plain_axis(r.node->dims[axis]);
    }
    if (r.node->prim == PRIM_SLICE)
        r.sketch.attr.start = capacity(m, r.node->amount);
    if (r.node->prim == PRIM_PAD)
        r.sketch.attr.before = capacity(m, r.node->amount);
    if (r.node->prim < ARRAY_LEN(rules) && rules[r.node->prim])
        rules[r.node->prim](&r);
    else
        r.y.value = builder_fail(m->b, GPUD_UNSUPPORTED, "it cannot work on padded tensors");
    return r.y;
}
