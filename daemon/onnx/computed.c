#include "onnx/computed.h"

#include <math.h>

#include "compiler/fold.h"
#include "ir/counts.h"
#include "ir/graph.h"
#include "onnx/formula.h"
#include "onnx/interval.h"

/* How far the analyses look into a value. Beyond that they know nothing, which is always safe. */
#define MAX_DEPTH 12
#define MAX_TERMS 8

/* Pad's amounts are the longest list of sizes. */
#define MAX_LIST (INT64_C(2) * MAX_RANK)

#define LEAST_GUESS 256
#define LEAST_GUESS_IN_LOOP 64
#define GUESS_PER_INPUT_ELEMENT 4

static struct value *count_true(struct builder *b, struct value *mask)
{
    struct value *sum = ir_reduce(b, MAP_ADD, ir_cast(b, mask, GPUD_INT32), 1);
    return ir_cast(b, ir_reshape(b, sum, SCALAR_SHAPE), GPUD_INT64);
}

/* The bool vector whose true elements this scalar counts, or NULL. */
static struct value *counted_mask(struct builder *b, struct value *x)
{
    while (x->prim == PRIM_RESHAPE || (value_is_map(x, MAP_CAST) && value_is_index(x->operands[0])))
        x = x->operands[0];
    /* The sum of one element is that element, with no reduction. */
    if (x->prim == PRIM_REDUCE && x->attr.op == MAP_ADD)
        x = x->operands[0];
    if (!value_is_index(x) || !value_is_map(x, MAP_CAST) || x->operands[0]->dtype != GPUD_BOOL)
        return NULL;
    return ir_reshape(b, x->operands[0], SHAPE(value_count(x)));
}

/* A size that NonZero or Compress has made already, or -1. */
static int64_t selected_size(struct builder *b, struct value *size)
{
    const struct counts *counts = builder_counts(b);
    struct value *mask = counts->count ? counted_mask(b, size) : NULL;
    for (size_t i = 0; mask && i < counts->count; i++)
        if (counts->values[i] == count_true(b, mask))
            return counts->sizes[i];
    return -1;
}

static bool is_selected_size(struct builder *b, struct value *v)
{
    return (v->prim == PRIM_REDUCE || value_is_map(v, MAP_CAST)) && value_count(v) == 1 &&
           selected_size(b, v) >= 0;
}

/* Whatever follows a trimmed axis is computed too, and its count comes from a scan or a loop. */
bool is_computed(struct builder *b, struct value *v)
{
    if (!v || !v->varies)
        return false;
    struct walk walk = graph_walk(b, &v, 1, value_is_fixed);
    bool computed = false;
    for (size_t i = 0; i < walk.count; i++) {
        struct value *part = walk.values[i];
        computed |= is_selected_size(b, part);
        computed |= part->prim == PRIM_RANDOM || part->prim == PRIM_TURN ||
                    (part->prim == PRIM_SCAN && part->varies) ||
                    (part->prim == PRIM_INPUT && !part->offered);
    }
    walk_free(&walk);
    return computed;
}

/* ---- Elements ---- */

static struct value *find_element(struct builder *b, struct value *v, int64_t index, int depth);

/* The element of its operand that a slice or a permutation has at `index`. */
static int64_t moved_from(const struct value *v, int64_t index)
{
    const struct shape *from = &v->operands[0]->shape;
    int64_t source = 0;
    for (int axis = v->shape.rank; axis-- > 0; index /= v->shape.dims[axis]) {
        const int own = v->prim == PRIM_PERMUTE ? (uint8_t)v->attr.order[axis] : axis;
        int64_t at = index % v->shape.dims[axis];
        if (v->prim == PRIM_SLICE && axis == v->attr.axis)
            at = v->attr.start + at * v->attr.step;
        source += at * shape_span(from, own + 1, from->rank);
    }
    return source;
}

static struct value *mapped_element(struct builder *b, struct value *v, int64_t index, int depth)
{
    struct value *operands[3] = {0}, sketch = *v;
    for (int i = 0; i < v->operand_count; i++)
        operands[i] = find_element(b, v->operands[i], index, depth);
    sketch.shape = SCALAR_SHAPE;
    return graph_copy(b, &sketch, operands);
}

static struct value *find_element(struct builder *b, struct value *v, int64_t index, int depth)
{
    struct value *x = v->operand_count ? v->operands[0] : NULL;
    const bool is_list = v->shape.rank == 1;
    /* Two counts may be equal in one probe, which then folds what only one of them needed folded.
     * An element of a shape is therefore read from the shape itself. */
    const bool moves_sizes =
        builder_counts(b)->count > 0 && !v->varies && !v->is_weight && value_only_moves(v);
    if (x && (moves_sizes || (v->varies && !v->data)) && depth-- > 0 && !builder_failed(b)) {
        if (v->prim == PRIM_RESHAPE || (v->prim == PRIM_EXPAND && value_count(x) == 1))
            return find_element(b, x, v->prim == PRIM_RESHAPE ? index : 0, depth);
        if (v->prim == PRIM_SLICE || v->prim == PRIM_PERMUTE)
            return find_element(b, x, moved_from(v, index), depth);
        if (v->prim == PRIM_MAP && value_count(v) <= MAX_LIST && !is_selected_size(b, v))
            return mapped_element(b, v, index, depth);
        for (int i = 0; v->prim == PRIM_CONCAT && is_list; index -= value_count(v->operands[i++]))
            if (index < value_count(v->operands[i]))
                return find_element(b, v->operands[i], index, depth);
    }
    /* Whether a constant has been folded yet must not make two sizes of one. */
    if (v->data && !v->varies && !v->counts_rows && !v->is_weight && index < value_count(v))
        return ir_constant(b, v->dtype, SCALAR_SHAPE,
                           (const char *)v->data + (size_t)index * dtype_size(v->dtype));
    v = ir_slice(b, ir_reshape(b, v, SHAPE(value_count(v))), 0, index, 1, 1);
    return ir_reshape(b, v, SCALAR_SHAPE);
}

struct value *element_of(struct builder *b, struct value *list, int64_t index)
{
    return find_element(b, list, index, MAX_DEPTH);
}

/* ---- Differences. The arithmetic wraps, as the graph's does. ---- */

struct linear_form {
    uint64_t constant, factors[MAX_TERMS];
    const struct value *terms[MAX_TERMS];
    int count;
    bool is_full;
};

static uint64_t fixed_number(struct builder *b, struct value *v)
{
    int64_t number = 0;
    fold_ints(b, v, &number, 1);
    return (uint64_t)number;
}

static void add_terms(struct builder *b, struct linear_form *form, struct value *v, uint64_t factor,
                      int depth)
{
    const enum map_op op = v->prim == PRIM_MAP && depth-- > 0 ? v->attr.op : MAP_NONE;
    struct value *x = op ? v->operands[0] : NULL,
                 *y = op ? v->operands[v->operand_count - 1] : NULL;
    if (!v->varies) {
        form->constant += factor * fixed_number(b, v);
    } else if (op == MAP_ADD || op == MAP_SUB) {
        add_terms(b, form, x, factor, depth);
        add_terms(b, form, y, op == MAP_ADD ? factor : -factor, depth);
    } else if (op == MAP_MUL && !(x->varies && y->varies)) {
        add_terms(b, form, x->varies ? x : y, factor * fixed_number(b, x->varies ? y : x), depth);
    } else if (op == MAP_CAST && value_is_index(x) && value_is_index(v)) {
        add_terms(b, form, x, factor, depth);
    } else {
        int at = 0;
        while (at < form->count && form->terms[at] != v)
            at++;
        form->is_full |= at == MAX_TERMS;
        if (form->is_full)
            return;
        form->count += at == form->count;
        form->terms[at] = v;
        form->factors[at] += factor;
    }
}

bool constant_difference(struct builder *b, struct value *x, struct value *y, int64_t *difference)
{
    struct linear_form form = {0};
    add_terms(b, &form, x, 1, MAX_DEPTH);
    add_terms(b, &form, y, UINT64_MAX, MAX_DEPTH);
    bool cancels = !form.is_full;
    for (int i = 0; i < form.count; i++)
        cancels &= form.factors[i] == 0;
    *difference = (int64_t)form.constant;
    return cancels;
}

/* ---- Bounds ---- */

static int64_t longest_input_axis(struct builder *b, struct value *v)
{
    struct walk walk = graph_walk(b, &v, 1, value_is_fixed);
    int64_t longest = 0;
    for (size_t i = 0; i < walk.count; i++) {
        const struct value *part = walk.values[i];
        for (int axis = 0; part->prim == PRIM_INPUT && axis < part->shape.rank; axis++)
            longest = max_i64(longest, min_i64(part->shape.dims[axis], INT32_MAX));
    }
    walk_free(&walk);
    return longest;
}

int64_t guess_bound(struct builder *b, struct value *v)
{
    return max_i64(GUESS_PER_INPUT_ELEMENT * longest_input_axis(b, v), LEAST_GUESS)
           << 2 * builder_counts(b)->growth;
}

int64_t guess_bound_in_loop(struct builder *b, struct value *v)
{
    const int64_t longest = longest_input_axis(b, v);
    return max_i64(longest + longest / 4, LEAST_GUESS_IN_LOOP) << 2 * builder_counts(b)->growth;
}

/* ---- Counts ---- */

static struct value *check_if_taken(struct builder *b, const struct node *node, struct value *holds,
                                    enum check kind, const char *message)
{
    if (node->taken)
        holds = map2(b, MAP_OR, holds, map1(b, MAP_NOT, node->taken));
    return ir_check(b, holds, kind, message);
}

struct value *checked(struct builder *b, const struct node *node, struct value *x,
                      struct value *holds, enum check kind, const char *message)
{
    return ir_where(b, check_if_taken(b, node, holds, kind, message), x, like(b, x, 0));
}

void require_of_call(struct builder *b, const struct node *node, struct value *holds,
                     const char *message)
{
    if (holds->turn)
        builder_fail(b, GPUD_UNSUPPORTED, "a size within a loop depends on data");
    check_if_taken(b, node, holds, CHECK_VALID, message);
}

struct value *computed_edge(struct builder *b, struct value *at, int64_t size, int64_t least,
                            int64_t top)
{
    at = ir_cast(b, at, GPUD_INT64);
    at = ir_where(b, map2(b, MAP_LT, at, like(b, at, 0)), add(b, at, ir_int(b, GPUD_INT64, size)),
                  at);
    return clamp(b, at, ir_int(b, GPUD_INT64, least), ir_int(b, GPUD_INT64, top));
}

struct value *keep_first(struct builder *b, struct value *x, int axis, struct value *count)
{
    if (count->varies)
        return ir_trim(b, x, axis, count);
    /* What it is made of stays unfolded, since that may follow from another count. */
    int64_t known = 0;
    if (builder_counts(b)->count == 0)
        known = (int64_t)fixed_number(b, count);
    else
        fold_into(b, ir_cast(b, count, GPUD_INT64), &known);
    return ir_slice(b, x, axis, 0, known, 1);
}

struct value *with_size(struct builder *b, const struct node *node, struct value *x, int axis,
                        int64_t size, const char *message)
{
    if (builder_counts(b)->count == 0 || builder_failed(b))
        return x;
    struct value *own = ir_int(b, GPUD_INT64, x->shape.dims[axis]);
    x = checked(b, node, x, map2(b, MAP_EQ, own, ir_int(b, GPUD_INT64, size)), CHECK_VALID,
                message);
    return ir_slice(b, ir_pad(b, x, axis, 0, size, NULL), axis, 0, size, 1);
}

struct value *slice_front(struct builder *b, struct value *x, int axis, int64_t count)
{
    struct value *y = ir_slice(b, x, axis, 0, count, 1);
    if (y != x || builder_counts(b)->count == 0)
        return y;
    return graph_add(
        b, &(struct value){PRIM_SLICE, x->dtype, x->shape, {.axis = axis, .step = 1}, 1, &x});
}

int64_t computed_size(struct builder *b, const struct node *node, struct value *size, int64_t limit)
{
    /* Nodes that use one size must arrive at one count. */
    size = element_of(b, ir_cast(b, size, GPUD_INT64), 0);
    while (value_is_map(size, MAP_CAST) && value_is_index(size->operands[0]))
        size = size->operands[0];
    size = ir_cast(b, size, GPUD_INT64);
    if (limit < 0 && selected_size(b, size) >= 0)
        return selected_size(b, size);
    node->lowering->has_computed_sizes |= limit < 0;
    const int64_t pinned = node->lowering->pinned_size;
    if (limit < 0 && pinned) {
        require_of_call(b, node, map2(b, MAP_EQ, size, ir_int(b, GPUD_INT64, pinned)),
                        "a size that is computed from data does not fit the inputs' shapes");
        return pinned;
    }
    if (limit < 0) {
        /* One more than is needed, so that it does not fit another axis by chance. */
        const int64_t guess = size->turn ? guess_bound_in_loop(b, size) : guess_bound(b, size);
        const double proved = size->varies ? interval_of(b, size).high : INFINITY;
        limit = 1 + (int64_t)fmax(fmin(proved, (double)guess), 1);
        size = checked(b, node, size, map2(b, MAP_LE, size, ir_int(b, GPUD_INT64, limit)),
                       CHECK_BOUND, "a size that is computed from data is too large for the plan");
    }
    size = clamp(b, size, like(b, size, 0), ir_int(b, GPUD_INT64, limit));
    return ir_trim(b, ir_iota(b, limit), 0, size)->shape.dims[0];
}

struct value *true_positions(struct builder *b, struct value *mask, struct value **count)
{
    const int64_t size = mask->shape.dims[0];
    builder_require_fixed(b, size);
    struct value *ones = ir_cast(b, mask, GPUD_INT32), *at = ir_iota(b, size);
    *count = count_true(b, mask);

    /* The false elements go after the true ones, so that no two go to one place. */
    struct value *before = ir_cast(b, subtract(b, ir_cumsum(b, ones), ones), GPUD_INT64);
    struct value *places = ir_where(b, mask, before, add(b, *count, subtract(b, at, before)));
    return ir_scatter(b, MAP_NONE, filled(b, GPUD_INT64, SHAPE(size), 0), places, at, 0);
}

void split_computed(struct builder *b, const struct node *node, struct value *x, int axis,
                    struct value *sizes, struct value **parts)
{
    builder_require_fixed(b, x->shape.dims[axis]);
    struct value *all = ir_cast(b, ir_reshape(b, sizes, SHAPE(value_count(sizes))), GPUD_INT64);
    struct value *start = ir_int(b, GPUD_INT64, 0),
                 *end = ir_int(b, GPUD_INT64, x->shape.dims[axis]);
    struct value *fits = map2(b, MAP_AND, map2(b, MAP_LE, start, ir_reduce(b, MAP_MIN, all, 1)),
                              map2(b, MAP_EQ, ir_reduce(b, MAP_ADD, all, 1), end));
    start =
        checked(b, node, start, fits, CHECK_VALID, "the parts do not add up to the axis's size");

    /* The added element is there to be read by a call that fails. */
    x = ir_pad(b, x, axis, 0, 1, NULL);
    for (int64_t i = 0; i < value_count(sizes) && !builder_failed(b); i++) {
        struct value *size = element_of(b, sizes, i);
        const int64_t length = is_computed(b, size) || node->deferred_axes
                                   ? computed_size(b, node, size, -1)
                                   : (int64_t)fixed_number(b, size);
        struct value *at = add(b, start, ir_iota(b, length));
        parts[i] = take(b, x, clamp(b, at, like(b, at, 0), end), axis);
        start = add(b, start, ir_cast(b, size, GPUD_INT64));
    }
}
