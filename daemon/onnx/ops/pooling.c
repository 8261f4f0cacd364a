/* pooling.c: reductions over sliding windows, or over whole images. */
#include "compiler/fold.h"
#include "onnx/operators.h"
#include "onnx/ops/spatial.h"

/* The axes that windows() adds after an image's. */
#define WINDOW_AXES axis_range(CHANNEL_AXIS + 1, CHANNEL_AXIS + 1 + CONV_AXES)

/* A window of 5 x 5 with stride 1 gains this much, and one of 3 x 3 less. */
#define LEAST_SEPARATION_GAIN 2.5

struct pool {
    struct window w;
    int64_t overhang[CONV_AXES]; /* How far ceil_mode's last window goes beyond the padding. */
};

static bool pool_read(struct builder *b, const struct node *node, const struct value *x,
                      struct pool *pool)
{
    struct window *w = &pool->w;
    if (!window_read(b, node, x, NULL, w))
        return false;
    window_pad_same(b, w);
    const bool rounds_up = attr_int(b, node, "ceil_mode", 0) != 0;
    for (int a = 0; a < CONV_AXES; a++) {
        const int64_t stride = w->strides[a], input_end = w->before[a] + w->lengths[a];
        const int64_t slack = input_end + w->after[a] - window_span(w, a);
        const int64_t start = ceil_div(max_i64(slack, 0), stride) * stride;
        const bool counts = rounds_up && slack > -stride && start < input_end;
        pool->overhang[a] = counts ? start - slack : 0;
    }
    return true;
}

static struct value *pad_for_windows(struct builder *b, const struct pool *pool,
                                     struct value *image, int a, const void *fill)
{
    return ir_pad(b, image, FIRST_SPATIAL + a, pool->w.before[a],
                  pool->w.after[a] + pool->overhang[a], fill);
}

static struct value *windows(struct builder *b, const struct pool *pool, struct value *image,
                             const void *fill)
{
    const struct window *w = &pool->w;
    for (int a = 0; a < CONV_AXES; a++)
        image = pad_for_windows(b, pool, image, a, fill);
    for (int a = 0; a < CONV_AXES; a++)
        image = ir_window(b, image, FIRST_SPATIAL + a, w->sizes[a], w->strides[a], w->dilations[a]);
    return image;
}

/* Large windows that overlap are reduced one axis at a time, if that visits far fewer elements.
 * Without padding, there may be only one window. The lengths have no say, so that all of them give
 * graphs of one form. */
static bool is_worth_separating(const struct window *w)
{
    double whole = 1, separate = 0;
    for (int a = 0; a < CONV_AXES; a++) {
        if (w->sizes[a] > 1 && w->before[a] + w->after[a] == 0)
            return false;
        whole *= (double)w->sizes[a];
        separate = separate * (double)w->strides[a] + (w->sizes[a] > 1 ? (double)w->sizes[a] : 0);
    }
    return whole >= LEAST_SEPARATION_GAIN * separate && separate > 0;
}

static struct value *reduce_windows(struct builder *b, const struct pool *pool, enum map_op op,
                                    struct value *image, const void *fill)
{
    const struct window *w = &pool->w;
    if (!is_worth_separating(w))
        return squeeze(b, ir_reduce(b, op, windows(b, pool, image, fill), WINDOW_AXES),
                       WINDOW_AXES);
    for (int a = 0; a < CONV_AXES; a++) {
        image = ir_window(b, pad_for_windows(b, pool, image, a, fill), FIRST_SPATIAL + a,
                          w->sizes[a], w->strides[a], w->dilations[a]);
        image = squeeze(b, ir_reduce(b, op, image, 2U << CHANNEL_AXIS), 2U << CHANNEL_AXIS);
    }
    return image;
}

static struct value *window_sums(struct builder *b, const struct pool *pool, struct value *image)
{
    return reduce_windows(b, pool, MAP_ADD, image, NULL);
}

static struct shape one_channel(const int64_t lengths[CONV_AXES])
{
    return SHAPE(1, lengths[0], lengths[1], lengths[2], 1);
}

/* Turns a position in a row-major plane into that in a column-major one. */
static struct value *column_major(struct builder *b, struct value *at, const int64_t *lengths)
{
    struct value *result = like(b, at, 0);
    for (int a = CONV_AXES - 1; a >= 0; a--) {
        struct value *length = ir_int(b, GPUD_INT64, lengths[a]);
        result = add(b, multiply(b, result, length), map2(b, MAP_REM, at, length));
        at = divide(b, at, length);
    }
    return result;
}

/* Where in the flattened input each window's first greatest element is. */
static struct value *max_indices(struct builder *b, const struct node *node,
                                 const struct pool *pool, struct value *all, struct value *greatest)
{
    const struct shape *shape = &node_input(b, node, 0)->shape;
    const int64_t area = shape_span(shape, 2, shape->rank);
    struct value *plane = ir_reshape(b, ir_iota(b, area), one_channel(pool->w.lengths));
    struct value *hit = map2(b, MAP_OR, map2(b, MAP_EQ, all, greatest),
                             map1(b, MAP_NOT, map2(b, MAP_EQ, all, all)));
    struct value *at =
        ir_where(b, hit, windows(b, pool, plane, &area), ir_int(b, GPUD_INT64, area));
    at = squeeze(b, ir_reduce(b, MAP_MIN, at, WINDOW_AXES), WINDOW_AXES);
    if (attr_int(b, node, "storage_order", 0) != 0)
        at = column_major(b, at, pool->w.lengths);

    struct value *planes = ir_reshape(b, ir_iota(b, shape->dims[0] * shape->dims[1]),
                                      SHAPE(shape->dims[0], 1, 1, 1, shape->dims[1]));
    return add(b, multiply(b, planes, ir_int(b, GPUD_INT64, area)), at);
}

static struct value *lower_max_pool(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    struct pool pool;
    if (!pool_read(b, node, x, &pool))
        return x;
    uint64_t least;
    element_set_extreme(x->dtype, &least, false);
    if (node->output_count == 1)
        return from_image(b, reduce_windows(b, &pool, MAP_MAX, to_image(b, x), &least),
                          pool.w.rank);
    struct value *all = windows(b, &pool, to_image(b, x), &least);
    struct value *greatest = ir_reduce(b, MAP_MAX, all, WINDOW_AXES);
    node_set_output(node, 1,
                    from_image(b, max_indices(b, node, &pool, all, greatest), pool.w.rank));
    return from_image(b, squeeze(b, greatest, WINDOW_AXES), pool.w.rank);
}

/* How many elements each window averages. What overhangs the padding never counts. */
static struct value *window_counts(struct builder *b, struct pool pool, bool counts_padding,
                                   gpud_dtype dtype)
{
    struct window *w = &pool.w;
    double whole = 1;
    bool all_whole = true;
    for (int a = 0; a < CONV_AXES; a++) {
        if (counts_padding) {
            w->lengths[a] += w->before[a] + w->after[a];
            w->before[a] = w->after[a] = 0;
        }
        whole *= (double)w->sizes[a];
        all_whole &= w->before[a] + w->after[a] + pool.overhang[a] == 0;
    }
    if (all_whole)
        return ir_float(b, dtype, whole);
    struct value *counts = window_sums(b, &pool, filled(b, dtype, one_channel(w->lengths), 1));
    return map2(b, MAP_MAX, counts, like(b, counts, 1));
}

static struct value *lower_average_pool(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    struct pool pool;
    if (!pool_read(b, node, x, &pool))
        return x;
    struct value *sums = window_sums(b, &pool, widened(b, to_image(b, x)));
    struct value *counts =
        window_counts(b, pool, attr_int(b, node, "count_include_pad", 0) != 0, sums->dtype);
    return from_image(b, ir_cast(b, divide(b, sums, counts), x->dtype), pool.w.rank);
}

static double norm_order(struct builder *b, const struct node *node)
{
    const struct attribute *p = attr_find(node, "p");
    return p && p->type == ATTR_FLOAT ? attr_float(b, node, "p", 2)
                                      : (double)attr_int(b, node, "p", 2);
}

static struct value *power(struct builder *b, struct value *x, double exponent)
{
    return map2(b, MAP_POW, map1(b, MAP_ABS, x), like(b, x, exponent));
}

static struct value *lower_lp_pool(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    struct pool pool;
    if (!pool_read(b, node, x, &pool))
        return x;
    const double p = norm_order(b, node);
    struct value *sums = window_sums(b, &pool, power(b, widened(b, to_image(b, x)), p));
    return from_image(b, ir_cast(b, power(b, sums, 1 / p), x->dtype), pool.w.rank);
}

enum {
    GLOBAL_AVERAGE,
    GLOBAL_LP,
    GLOBAL_MAX
};

static struct value *lower_global_pool(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    if (!require_rank(b, x, "the input", 2, MAX_RANK))
        return x;
    const int last = x->shape.rank - 1;
    const unsigned axes = axis_range(1, last);
    struct value *y = ir_move_axis(b, x, 1, last);
    if (node->op->variant == GLOBAL_AVERAGE) {
        y = mean(b, y, axes);
    } else if (node->op->variant == GLOBAL_MAX) {
        y = ir_reduce(b, MAP_MAX, y, axes);
    } else {
        const double p = norm_order(b, node);
        y = power(b, ir_reduce(b, MAP_ADD, power(b, widened(b, y), p), axes), 1 / p);
    }
    return ir_move_axis(b, ir_cast(b, y, x->dtype), last, 1);
}

static struct value *lower_max_unpool(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *indices = node_indices(b, node, 1);
    struct window w;
    if (!window_read(b, node, x, NULL, &w))
        return x;
    struct shape shape = x->shape;
    for (int axis = 2, a = 2 + CONV_AXES - w.rank; axis < w.rank; axis++, a++)
        shape.dims[axis] =
            (w.lengths[a] - 1) * w.strides[a] + w.sizes[a] - w.before[a] - w.after[a];

    /* ONNX's reference and ONNX Runtime read the indices differently when the two differ. */
    struct shape given = shape;
    if (node_optional(node, 2))
        given.rank = fold_sizes(b, node_input(b, node, 2), given.dims, MAX_RANK);
    if (!shape_equal(&given, &shape))
        return builder_fail(b, GPUD_UNSUPPORTED, "output_shape is %s, but the window implies %s",
                            shape_label(&given).chars, shape_label(&shape).chars);

    struct value *zeros = merge_axes(b, filled(b, x->dtype, shape, 0), 0, w.rank);
    indices = merge_axes(b, ir_expand(b, indices, x->shape), 0, w.rank);
    return ir_reshape(b, ir_scatter(b, MAP_NONE, zeros, indices, merge_axes(b, x, 0, w.rank), 0),
                      shape);
}

#define POOL(more, function)                                                                   \
    .inputs = {1, 1}, .attributes = WINDOW_ATTRIBUTES " ceil_mode " more, .lower = (function), \
    .limits = "1 to 3 spatial axes"
#define GLOBAL(kind) .inputs = {1, 1}, .lower = lower_global_pool, .variant = (kind)

const struct op_def pooling_ops[] = {
    {"AveragePool", POOL("count_include_pad", lower_average_pool)},
    {"GlobalAveragePool", GLOBAL(GLOBAL_AVERAGE)},
    {"GlobalLpPool", GLOBAL(GLOBAL_LP), .attributes = "p"},
    {"GlobalMaxPool", GLOBAL(GLOBAL_MAX)},
    {"LpPool", POOL("p", lower_lp_pool)},
    {"MaxPool", POOL("storage_order", lower_max_pool), .outputs = 2},
    {"MaxUnpool", .inputs = {2, 3}, .attributes = "kernel_shape pads strides",
     .lower = lower_max_unpool, .limits = "output_shape must be the shape that the window implies"},
    {0},
};
