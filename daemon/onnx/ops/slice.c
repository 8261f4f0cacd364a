/* Operators that cut, join and extend axes. */
#include <inttypes.h>

#include "compiler/fold.h"
#include "ir/counts.h"
#include "onnx/computed.h"
#include "onnx/formula.h"
#include "onnx/operators.h"
#include "onnx/row_blocks.h"

/* No size is near this, so sums of a few such amounts cannot overflow. */
#define MAX_AMOUNT (INT64_C(1) << 58)

/* The least number that exporters write for "to the end"; it is tf2onnx's. */
#define OPEN_END 1000000000

enum pad_mode {
    PAD_CONSTANT,
    PAD_REFLECT,
    PAD_EDGE,
    PAD_WRAP
};

/* The axes that a node names, or else the first `fallback` axes. Returns how many. */
static int listed_axes(struct builder *b, const struct node *node, size_t index, int fallback,
                       int axes[MAX_RANK])
{
    int rank = node_input(b, node, 0)->shape.rank;
    int64_t list[MAX_RANK];
    int count = node_ints(b, node, "axes", index, list, MAX_RANK);
    if (count == 0)
        for (; count < fallback; count++)
            list[count] = count;
    normal_axes(b, list, count, rank);
    for (int i = 0; i < count; i++)
        axes[i] = normal_axis(b, list[i], rank);
    return count;
}

/* Where an empty slice starts does not matter, so its note has no axes. */
static void note_start(struct builder *b, const struct value *x, int axis, int64_t start,
                       int64_t count)
{
    struct shape note = {count > 0 ? x->shape.rank : 0};
    note.dims[axis] = start;
    counts_note(b, note);
}

/* Is this edge of a slice at the same block of rows, however many rows there are? */
static bool is_between_blocks(const struct builder *b, int64_t edge)
{
    return edge == 0 || builder_counts_rows(b, edge);
}

/* Python's x[start:end:step] on one axis. */
static struct value *slice_axis(struct builder *b, struct value *x, int axis, int64_t start,
                                int64_t end, int64_t step)
{
    int64_t size = x->shape.dims[axis];
    bool is_whole = end == size || end >= (builder_counts_rows(b, size) ? OPEN_END : size);
    if (start == 0 && step == 1 && is_whole && (end == size || !builder_counts_rows(b, end))) {
        note_start(b, x, axis, 0, size);
        return slice_front(b, x, axis, size);
    }
    const bool takes_blocks = builder_counts_rows(b, size) && step == 1 &&
                              is_between_blocks(b, start) &&
                              (is_between_blocks(b, end) || end >= max_i64(size, OPEN_END));
    if (!takes_blocks) {
        builder_require_fixed(b, size);
        builder_require_fixed(b, start);
        builder_require_fixed(b, end);
    }
    if (step == 0)
        return builder_fail(b, GPUD_INVALID, "a step is 0");

    step = min_i64(max_i64(step, -MAX_AMOUNT), MAX_AMOUNT);
    int64_t top = step > 0 ? size : size - 1;
    start = min_i64(max_i64(start < 0 ? start + size : start, 0), top);
    end = min_i64(max_i64(end < 0 ? end + size : end, step > 0 ? 0 : -1), top);
    int64_t count = step > 0 ? ceil_div(max_i64(end - start, 0), step)
                             : ceil_div(max_i64(start - end, 0), -step);
    note_start(b, x, axis, start, count);
    if (takes_blocks)
        return row_blocks_slice(b, x, axis, start, count);
    return start == 0 && step == 1 ? slice_front(b, x, axis, count)
                                   : ir_slice(b, x, axis, start, count, step);
}

static bool is_zero(struct builder *b, struct value *x)
{
    int64_t number;
    return !x->varies && fold_ints(b, x, &number, 1) == 1 && number == 0;
}

/* Is the scalar a greatest length or a total, which other nodes may also use as a size? */
static bool is_a_length(const struct value *x)
{
    while (value_is_map(x, MAP_CAST) || value_only_moves(x))
        x = x->operands[0];
    return x->prim == PRIM_REDUCE && (x->attr.op == MAP_MAX || x->attr.op == MAP_ADD);
}

/* As slice_axis(), for computed scalars. A window that only moves keeps a fixed width. */
static struct value *slice_computed(struct builder *b, const struct node *node, struct value *x,
                                    int axis, struct value *start, struct value *end, int64_t step)
{
    const int64_t size = x->shape.dims[axis], top = step > 0 ? size : size - 1;
    if (step == 0 || !builder_require_fixed(b, size) || size == 0)
        return step ? x : builder_fail(b, GPUD_INVALID, "a step is 0");
    step = min_i64(max_i64(step, -INT32_MAX), INT32_MAX);
    int64_t width;
    const bool is_deferred = node->deferred_axes >> axis & 1;
    if (step == 1 && !is_deferred && is_zero(b, start) && is_a_length(end)) {
        struct value *last = ir_int(b, GPUD_INT64, size - 1), *length = ir_cast(b, end, GPUD_INT64);
        struct value *fits = map2(
            b, MAP_EQ, length, clamp(b, length, like(b, last, 0), add(b, last, like(b, last, 1))));
        struct value *at = map2(b, MAP_MIN, ir_iota(b, computed_size(b, node, end, -1)), last);
        return take(
            b, x,
            checked(b, node, at, fits, CHECK_VALID, "a computed length must lie within its axis"),
            axis);
    }
    const bool is_window = step > 0 && !is_deferred && constant_difference(b, end, start, &width) &&
                           width > 0 && width <= size;
    struct value *first = computed_edge(b, start, size, 0, top),
                 *stride = ir_int(b, GPUD_INT64, step);
    struct value *distance =
        subtract(b, computed_edge(b, end, size, step > 0 ? 0 : -1, top), first);
    if (is_window)
        first =
            checked(b, node, first, map2(b, MAP_EQ, distance, ir_int(b, GPUD_INT64, width)),
                    CHECK_VALID, "a window whose position is computed must lie within its axis");

    /* A deferred slice's bound is the whole axis, since a quotient would need a formula that no
     * node's shape could check. */
    const int64_t most = ceil_div(is_window ? width : size, step > 0 ? step : -step);
    struct value *at = ir_iota(b, is_deferred ? size : most);
    if (!is_window) {
        distance = add(b, distance, ir_int(b, GPUD_INT64, step > 0 ? step - 1 : step + 1));
        at = (is_deferred ? ir_trim : keep_first)(b, at, 0,
                                                  map1(b, MAP_RELU, divide(b, distance, stride)));
    }
    at = add(b, first, multiply(b, at, stride));
    return take(b, x, clamp(b, at, like(b, at, 0), ir_int(b, GPUD_INT64, size - 1)), axis);
}

static struct value *lower_computed_slice(struct builder *b, const struct node *node)
{
    struct value *x = node->inputs[0], *starts = node_input(b, node, 1),
                 *ends = node_input(b, node, 2);
    int64_t steps[MAX_RANK];
    int axes[MAX_RANK];
    const int count = (int)min_i64(value_count(starts), MAX_RANK);
    const int step_count = node_ints(b, node, "steps", 4, steps, MAX_RANK);
    if (value_count(starts) != count || value_count(ends) != count ||
        listed_axes(b, node, 3, count, axes) != count || (step_count && step_count != count))
        return builder_fail(b, GPUD_INVALID, "the starts, ends, axes and steps differ in number");
    for (int i = 0; i < count && !builder_failed(b); i++) {
        struct value *start = element_of(b, starts, i), *end = element_of(b, ends, i);
        int64_t step = step_count ? steps[i] : 1, edges[2] = {0};
        if (is_computed(b, start) || is_computed(b, end) || node->deferred_axes >> axes[i] & 1) {
            x = slice_computed(b, node, x, axes[i], start, end, step);
            continue;
        }
        fold_ints(b, start, &edges[0], 1);
        fold_sizes(b, end, &edges[1], 1);
        x = slice_axis(b, x, axes[i], edges[0], edges[1], step);
    }
    return x;
}

/* As node_ints(), for numbers that may count rows. */
static int listed_sizes(struct builder *b, const struct node *node, const char *name, size_t index,
                        int64_t *out, int capacity)
{
    if (node_optional(node, index))
        return fold_sizes(b, node->inputs[index], out, capacity);
    const int count = node_ints(b, node, name, index, out, capacity);
    for (int i = 0; i < count; i++)
        builder_require_fixed(b, out[i]);
    return count;
}

static struct value *lower_slice(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *sizes = node_optional(node, 2);
    if (!sizes || !node_optional(node, 1))
        attr_require(b, node, "starts");
    if ((sizes && node->deferred_axes) || is_computed(b, sizes) ||
        is_computed(b, node_optional(node, 1)))
        return lower_computed_slice(b, node);
    int64_t starts[MAX_RANK], ends[MAX_RANK], steps[MAX_RANK];
    int axes[MAX_RANK];
    int count = listed_sizes(b, node, "starts", 1, starts, MAX_RANK);
    int end_count = listed_sizes(b, node, "ends", 2, ends, MAX_RANK);
    int step_count = node_ints(b, node, "steps", 4, steps, MAX_RANK);
    if (end_count != count || listed_axes(b, node, 3, count, axes) != count ||
        (step_count && step_count != count))
        return builder_fail(b, GPUD_INVALID,
                            "there are %d starts, but not as many ends, axes and steps", count);
    for (int i = 0; i < count && !builder_failed(b); i++)
        x = slice_axis(b, x, axes[i], starts[i], ends[i], step_count ? steps[i] : 1);
    return x;
}

/* PyTorch lets a list start as an empty vector, whatever is then joined to it. */
static struct value *lower_concat(struct builder *b, const struct node *node)
{
    attr_require(b, node, "axis");
    struct value **parts = builder_alloc(b, node->input_count, sizeof *parts);
    size_t count = 0;
    for (size_t i = 0; parts && i < node->input_count; i++) {
        struct value *x = node_input(b, node, i);
        if (!shape_equal(&x->shape, &SHAPE(0)))
            parts[count++] = x;
    }
    if (count == 0)
        return node->inputs[0];
    return row_blocks_join(b, parts, count, attr_axis(b, node, "axis", 0, parts[0]->shape.rank));
}

static struct value *lower_split(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    int axis = attr_axis(b, node, "axis", 0, x->shape.rank), count = (int)node->output_count;
    int64_t size = x->shape.dims[axis], start = 0;
    int64_t *parts = builder_alloc(b, node->output_count, sizeof *parts);
    if (!parts)
        return x;
    struct value *sizes = node_optional(node, 1);
    if (sizes && value_count(sizes) == count && (is_computed(b, sizes) || node->deferred_axes)) {
        split_computed(b, node, x, axis, sizes, node->outputs);
        return node->outputs[0];
    }
    int given = listed_sizes(b, node, "split", 1, parts, count);
    if ((given ? given : attr_int(b, node, "num_outputs", count)) != count)
        return builder_fail(b, GPUD_INVALID, "the number of parts is not that of the %d outputs",
                            count);
    if (!given && size % count != 0)
        builder_require_fixed(b, size);
    if (!given && size % count != 0 && !attr_find(node, "num_outputs"))
        return builder_fail(b, GPUD_INVALID, "%" PRId64 " does not divide into %d equal parts",
                            size, count);

    for (int i = 0; i < count && !builder_failed(b); i++) {
        int64_t part = given ? parts[i] : min_i64(ceil_div(size, count), size - start);
        note_start(b, x, axis, start, part);
        node_set_output(node, (size_t)i, row_blocks_slice(b, x, axis, start, part));
        start += builder_failed(b) ? 0 : part;
    }
    if (start != size)
        return builder_fail(b, GPUD_INVALID, "the parts add up to %" PRId64 "; expected %" PRId64,
                            start, size);
    return node->outputs[0];
}

/* Where each element of a padded axis comes from. */
static struct value *pad_sources(struct builder *b, enum pad_mode mode, int64_t size,
                                 int64_t before, int64_t after)
{
    struct value *at = ir_iota(b, before + size + after);
    if (mode == PAD_EDGE || size == 1)
        return clamp(b, subtract(b, at, ir_int(b, GPUD_INT64, before)), like(b, at, 0),
                     ir_int(b, GPUD_INT64, size - 1));

    int64_t period = mode == PAD_WRAP ? size : 2 * (size - 1);
    struct value *length = ir_int(b, GPUD_INT64, period);
    at = map2(b, MAP_REM, add(b, at, ir_int(b, GPUD_INT64, period - before % period)), length);
    return mode == PAD_WRAP ? at : map2(b, MAP_MIN, at, subtract(b, length, at));
}

/* A negative amount crops, before anything is added. */
static struct value *pad_axis(struct builder *b, struct value *x, int axis, int64_t before,
                              int64_t after, enum pad_mode mode, const void *fill)
{
    int64_t size = x->shape.dims[axis];
    /* An amount may follow from a count. Where the probes crop, a smaller count may then need
     * padding, so all of them both pad and slice. */
    const bool may_vary = mode == PAD_CONSTANT && builder_counts(b)->count > 0;
    if ((before == 0 && after == 0 && !may_vary) || !builder_require_fixed(b, size))
        return x;
    if (min_i64(before, after) < -size || max_i64(before, after) > MAX_AMOUNT)
        return builder_fail(b, GPUD_INVALID,
                            "cannot pad %" PRId64 " elements by %" PRId64 " and %" PRId64, size,
                            before, after);
    size += min_i64(before, 0) + min_i64(after, 0);
    if (may_vary) {
        x = ir_pad(b, x, axis, max_i64(before, 0), max_i64(after, 0) + 1, fill);
        return ir_slice(b, x, axis, max_i64(-before, 0),
                        size + max_i64(before, 0) + max_i64(after, 0), 1);
    }
    x = ir_slice(b, x, axis, max_i64(-before, 0), size, 1);
    before = max_i64(before, 0);
    after = max_i64(after, 0);
    if (mode == PAD_CONSTANT || before + after == 0)
        return ir_pad(b, x, axis, before, after, fill);
    if (size <= 0)
        return builder_fail(b, GPUD_INVALID, "axis %d has no elements to pad with", axis);
    return take(b, x, pad_sources(b, mode, size, before, after), axis);
}

/* The same for computed scalars. */
static struct value *pad_computed(struct builder *b, const struct node *node, struct value *x,
                                  int axis, struct value *before, struct value *after,
                                  enum pad_mode mode, const void *fill)
{
    if (mode != PAD_CONSTANT && mode != PAD_EDGE)
        return builder_fail(b, GPUD_UNSUPPORTED,
                            "amounts from data need the mode constant or edge");
    if (!builder_require_fixed(b, x->shape.dims[axis]))
        return x;
    struct value *size = ir_int(b, GPUD_INT64, x->shape.dims[axis]), *one = like(b, size, 1);
    struct value *total = add(b, add(b, before, after), size);
    int64_t length;
    if (node->deferred_axes & DEFERRED_UNFITTED ||
        !constant_difference(b, total, like(b, size, 0), &length))
        length = computed_size(b, node, total, -1);
    struct value *at = subtract(b, ir_iota(b, length), before);
    if (mode == PAD_EDGE)
        return take(b, x, clamp(b, at, like(b, at, 0), subtract(b, size, one)), axis);
    at = add(b, clamp(b, at, like(b, at, -1), size), one);
    return take(b, ir_pad(b, x, axis, 1, 1, fill), at, axis);
}

static struct value *pad_by_data(struct builder *b, const struct node *node, struct value *x,
                                 const int *axes, int count, enum pad_mode mode, const void *fill)
{
    struct value *pads = ir_cast(b, node->inputs[1], GPUD_INT64);
    for (int i = 0; i < count && !builder_failed(b); i++) {
        struct value *before = element_of(b, pads, i), *after = element_of(b, pads, count + i);
        int64_t amounts[2] = {0};
        if (is_computed(b, before) || is_computed(b, after) || node->deferred_axes >> axes[i] & 1) {
            x = pad_computed(b, node, x, axes[i], before, after, mode, fill);
            continue;
        }
        fold_ints(b, before, &amounts[0], 1);
        fold_ints(b, after, &amounts[1], 1);
        x = pad_axis(b, x, axes[i], amounts[0], amounts[1], mode, fill);
    }
    return x;
}

static struct value *pad(struct builder *b, const struct node *node, struct value *x,
                         enum pad_mode mode, const void *fill)
{
    int axes[MAX_RANK];
    int64_t pads[2 * MAX_RANK];
    int count = listed_axes(b, node, 3, x->shape.rank, axes);
    struct value *amounts = node_optional(node, 1);
    if (amounts && (is_computed(b, amounts) || node->deferred_axes) &&
        value_count(amounts) == 2 * (int64_t)count)
        return pad_by_data(b, node, x, axes, count, mode, fill);
    int given = node_ints(b, node, "pads", 1, pads, 2 * MAX_RANK);
    if (given != 2 * count)
        return builder_fail(b, GPUD_INVALID, "there are %d pads; expected %d", given, 2 * count);
    struct shape fronts = {x->shape.rank};
    for (int i = 0; i < count && !builder_failed(b); i++) {
        x = pad_axis(b, x, axes[i], pads[i], pads[count + i], mode, fill);
        fronts.dims[axes[i]] = max_i64(pads[i], 0);
    }
    counts_note(b, fronts);
    return x;
}

static struct value *lower_pad(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *fill = node_optional(node, 2);
    enum pad_mode mode = (enum pad_mode)attr_choice(b, node, "mode", "constant reflect edge wrap");
    if (!fill || value_count(fill) == 0 || mode != PAD_CONSTANT)
        fill = like(b, x, attr_float(b, node, "value", 0));
    if (is_literal(fill) && fill->dtype == x->dtype)
        return pad(b, node, x, mode, fill->data);

    struct value *inside = pad(b, node, filled(b, GPUD_BOOL, x->shape, 1), mode, NULL);
    return ir_where(b, inside, pad(b, node, x, mode, NULL), ir_reshape(b, fill, SCALAR_SHAPE));
}

static struct value *lower_center_crop_pad(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    int axes[MAX_RANK];
    struct shape target = node_sizes(b, node, 1);
    size_t bytes;
    if (listed_axes(b, node, 2, x->shape.rank, axes) != target.rank ||
        shape_bytes(&target, 1, &bytes, NULL) != GPUD_OK)
        return builder_fail(b, GPUD_INVALID, "the shape %s does not fit the axes",
                            shape_label(&target).chars);
    for (int i = 0; i < target.rank && !builder_failed(b); i++) {
        int64_t change = target.dims[i] - x->shape.dims[axes[i]];
        if (change != 0)
            builder_require_fixed(b, target.dims[i]);
        x = pad_axis(b, x, axes[i], change / 2, change - change / 2, PAD_CONSTANT, NULL);
    }
    return x;
}

const struct op_def slice_ops[] = {
    {"CenterCropPad", .inputs = {2, 2}, .attributes = "axes", .lower = lower_center_crop_pad},
    {"Concat", .inputs = {1, VARIADIC}, .attributes = "axis", .lower = lower_concat},
    {"Pad", .inputs = {1, 4}, .attributes = "mode pads value", .lower = lower_pad},
    {"Slice", .inputs = {1, 5}, .attributes = "axes starts ends", .lower = lower_slice},
    {"Split", .inputs = {1, 2}, .outputs = VARIADIC, .attributes = "axis num_outputs split",
     .lower = lower_split},
    {0},
};
