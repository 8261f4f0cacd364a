/* Operators that sample an image in regions or at offsets that are data, and Col2Im. */
#include <inttypes.h>
#include <math.h>

#include "onnx/operators.h"
#include "onnx/ops/spatial.h"

#define MAX_SAMPLING_RATIO 64

/* An image's pixels as the rows of a matrix. */
struct pixels {
    struct value *rows; /* [images * height * width, channels] */
    int64_t height, width;
};

/* The two neighbours of coordinates along one axis. */
struct neighbours {
    struct value *index[2], *weight[2];
};

static struct value *between(struct builder *b, struct value *x, double low, double high)
{
    return map2(b, MAP_AND, map2(b, MAP_LE, like(b, x, low), x),
                map2(b, MAP_LE, x, like(b, x, high)));
}

/* A neighbour outside the image has a weight of 0. */
static struct neighbours neighbours_of(struct builder *b, struct value *x, int64_t size)
{
    struct neighbours n;
    x = clamp(b, x, like(b, x, -2), like(b, x, (double)size + 1));
    struct value *floor = map1(b, MAP_FLOOR, x), *part = subtract(b, x, floor);
    for (int i = 0; i < 2; i++) {
        struct value *at = add(b, floor, like(b, x, i));
        n.weight[i] = ir_where(b, between(b, at, 0, (double)size - 1),
                               i ? part : subtract(b, like(b, x, 1), part), like(b, x, 0));
        at = ir_cast(b, at, GPUD_INT64);
        n.index[i] = clamp(b, at, like(b, at, 0), ir_int(b, GPUD_INT64, size - 1));
    }
    return n;
}

/* Combines the four weighted pixels around each point. The channels are a new last axis. */
static struct value *bilinear(struct builder *b, enum map_op op, struct pixels p,
                              struct value *image, struct neighbours y, struct neighbours x)
{
    struct value *result = NULL;
    for (int tap = 0; tap < 4; tap++) {
        struct value *row =
            add(b, multiply(b, image, ir_int(b, GPUD_INT64, p.height)), y.index[tap / 2]);
        struct value *at =
            add(b, multiply(b, row, ir_int(b, GPUD_INT64, p.width)), x.index[tap % 2]);
        struct value *weight = multiply(b, y.weight[tap / 2], x.weight[tap % 2]);
        struct value *term =
            multiply(b, take(b, p.rows, at, 0), unsqueeze(b, weight, at->shape.rank));
        result = result ? map2(b, op, result, term) : term;
    }
    return result;
}

/* ---- RoiAlign. Its values are [regions, rows of bins, columns of bins, samples]. ---- */

struct bins {
    struct pixels pixels;
    enum map_op op;
    struct value *image;
    struct value *start[2], *size[2], *samples[2]; /* Of each bin, down and across. */
};

static struct value *sample_bins(struct builder *b, const struct bins *bins, struct value *number)
{
    const int64_t lengths[] = {bins->pixels.height, bins->pixels.width};
    struct value *down = map1(b, MAP_FLOOR, divide(b, number, bins->samples[1]));
    struct value *steps[] = {down, subtract(b, number, multiply(b, down, bins->samples[1]))};
    struct neighbours n[2];
    for (int a = 0; a < 2; a++) {
        struct value *x = multiply(b, add(b, steps[a], like(b, number, 0.5)), bins->size[a]);
        x = add(b, bins->start[a], divide(b, x, bins->samples[a]));
        /* Within a pixel of the edge, a sample takes the edge's value. */
        x = ir_where(b, between(b, x, -1, (double)lengths[a]),
                     clamp(b, x, like(b, x, 0), like(b, x, (double)lengths[a] - 1)),
                     like(b, x, -2));
        n[a] = neighbours_of(b, x, lengths[a]);
    }
    return bilinear(b, bins->op, bins->pixels, bins->image, n[0], n[1]);
}

/* Each region has its own number of samples, so this loops until the largest has had them all. */
static struct value *sample_adaptively(struct builder *b, const struct bins *bins,
                                       struct value *count, struct value *first)
{
    struct value *most = ir_reshape(b, ir_reduce(b, MAP_MAX, count, 1), SCALAR_SHAPE);
    struct value *one = like(b, count, 1), *turn = ir_loop_begin(b, INT32_MAX);
    struct value *now[] = {ir_carried(b, turn, first), ir_carried(b, turn, one),
                           ir_carried(b, turn, map2(b, MAP_LT, one, most))};
    struct value *more = map2(b, bins->op, now[0], sample_bins(b, bins, now[1]));
    struct value *number = add(b, now[1], one);
    struct value *next[] = {
        ir_where(b, unsqueeze(b, map2(b, MAP_LT, now[1], count), 4), more, now[0]), number,
        map2(b, MAP_LT, number, most)};
    return ir_loop_final(
        b, ir_loop_end(b, turn, &(struct loop_body){3, 0, now, next, .active = now[2]}), 0);
}

static void divide_regions(struct builder *b, const struct node *node, struct value *rois,
                           int64_t ratio, struct bins *bins)
{
    const int first_half_pixel_opset = 16;
    const char *mode = "coordinate_transformation_mode";
    const bool centered = attr_find(node, mode)
                              ? attr_choice(b, node, mode, "half_pixel output_half_pixel") == 0
                              : node->opset >= first_half_pixel_opset;
    rois = scaled(b, rois, attr_float(b, node, "spatial_scale", 1));
    rois = along_axis(b, subtract(b, rois, like(b, rois, centered ? 0.5 : 0)), 0, 4);
    for (int a = 0; a < 2; a++) {
        const int64_t count = attr_int(b, node, a ? "output_width" : "output_height", 1);
        struct value *start = ir_slice(b, rois, 1, 1 - a, 1, 1);
        struct value *extent = subtract(b, ir_slice(b, rois, 1, 3 - a, 1, 1), start);
        extent = centered ? extent : map2(b, MAP_MAX, extent, like(b, rois, 1));
        bins->size[a] = divide(b, extent, like(b, rois, (double)count));
        bins->samples[a] = ratio ? like(b, rois, (double)ratio)
                                 : map1(b, MAP_RELU, map1(b, MAP_CEIL, bins->size[a]));
        struct value *at = along_axis(b, ir_cast(b, ir_iota(b, count), rois->dtype), 1 + a, 4);
        bins->start[a] = add(b, start, multiply(b, at, bins->size[a]));
    }
}

static struct value *lower_roi_align(struct builder *b, const struct node *node)
{
    struct value *x = widened(b, node->inputs[0]), *rois = ir_cast(b, node->inputs[1], x->dtype);
    struct value *image = ir_cast(b, node_indices(b, node, 2), GPUD_INT64);
    const int64_t ratio = max_i64(attr_int(b, node, "sampling_ratio", 0), 0);
    if (!require_rank(b, x, "the input", 4, 4) ||
        !shape_equal(&rois->shape, &SHAPE(value_count(image), 4)))
        return builder_fail(b, GPUD_INVALID, "the regions %s do not fit the batch indices %s",
                            shape_label(&rois->shape).chars, shape_label(&image->shape).chars);
    if (ratio > MAX_SAMPLING_RATIO)
        return builder_fail(b, GPUD_UNSUPPORTED, "sampling_ratio is over %d", MAX_SAMPLING_RATIO);

    /* A negative index must not count from the end. */
    struct value *beyond = ir_int(b, GPUD_INT64, x->shape.dims[0]);
    builder_require_fixed(b, x->shape.dims[0]);
    image = ir_where(b, map2(b, MAP_LT, image, like(b, image, 0)), beyond,
                     map2(b, MAP_MIN, image, beyond));
    struct bins bins = {
        {merge_axes(b, ir_move_axis(b, x, 1, 3), 0, 3), x->shape.dims[2], x->shape.dims[3]},
        attr_choice(b, node, "mode", "avg max") ? MAP_MAX : MAP_ADD,
        along_axis(b, image, 0, 4),
    };
    divide_regions(b, node, rois, ratio, &bins);
    struct value *count = multiply(b, bins.samples[0], bins.samples[1]);
    struct value *numbers = ir_cast(b, ir_iota(b, max_i64(ratio * ratio, 1)), x->dtype);
    struct value *y = ir_reduce(b, bins.op, sample_bins(b, &bins, numbers), 1U << 3);
    if (!ratio)
        y = sample_adaptively(b, &bins, count, y);
    count = unsqueeze(b, count, count->shape.rank);
    y = ir_where(b, map2(b, MAP_LT, like(b, y, 0), count),
                 bins.op == MAP_ADD ? divide(b, y, count) : y, like(b, y, 0));
    return ir_cast(b, ir_move_axis(b, squeeze(b, y, 1U << 3), 3, 1), node->inputs[0]->dtype);
}

/* ---- DeformConv. Its values are [images, offset groups, taps, height, width]. ---- */

/* Where each tap lies before it is moved, along spatial axis `a` of the window. */
static struct value *tap_origins(struct builder *b, const struct window *w, int a, int64_t outputs)
{
    const int64_t across = w->sizes[CONV_AXES - 1];
    struct value *taps = ir_iota(b, w->sizes[CONV_AXES - 2] * across);
    taps = map2(b, a == CONV_AXES - 1 ? MAP_REM : MAP_DIV, taps, ir_int(b, GPUD_INT64, across));
    struct value *at = scaled(b, ir_iota(b, outputs), (double)w->strides[a]);
    at = along_axis(b, subtract(b, at, ir_int(b, GPUD_INT64, w->before[a])), 2 + a, 5);
    return add(b, at, along_axis(b, scaled(b, taps, (double)w->dilations[a]), 2, 5));
}

static struct value *lower_deform_conv(struct builder *b, const struct node *node)
{
    struct value *x = widened(b, node->inputs[0]), *filters = widened(b, node->inputs[1]);
    struct value *offsets = widened(b, node->inputs[2]), *mask = node_optional(node, 4);
    const int64_t groups = attr_int(b, node, "group", 1),
                  sets = attr_int(b, node, "offset_group", 1);
    struct window w;
    if (x->shape.rank != 4)
        return builder_fail(b, GPUD_UNSUPPORTED, "only images with two spatial axes are supported");
    if (!window_read(b, node, x, filters, &w) || !require_rank(b, offsets, "the offsets", 4, 4))
        return x;
    const int64_t images = x->shape.dims[0], channels = x->shape.dims[1],
                  taps = w.sizes[1] * w.sizes[2];
    if (groups < 1 || sets < 1 || channels % sets != 0 || channels % groups != 0)
        return builder_fail(b, GPUD_INVALID, "%" PRId64 " channels do not divide into the groups",
                            channels);

    struct shape shape = SHAPE(images, sets, taps, 0, 0);
    for (int a = 1; a < CONV_AXES; a++)
        shape.dims[2 + a] =
            (w.lengths[a] + w.before[a] + w.after[a] - window_span(&w, a)) / w.strides[a] + 1;
    offsets = ir_reshape(b, offsets, SHAPE(images, sets, taps, 2, shape.dims[3], shape.dims[4]));
    struct neighbours n[2];
    for (int a = 0; a < 2; a++) {
        struct value *origins = ir_cast(b, tap_origins(b, &w, 1 + a, shape.dims[3 + a]), x->dtype);
        struct value *moves = squeeze(b, ir_slice(b, offsets, 3, a, 1, 1), 1U << 3);
        n[a] = neighbours_of(b, add(b, origins, moves), w.lengths[1 + a]);
    }
    x = merge_axes(b, ir_move_axis(b, split_axis(b, x, 1, sets, channels / sets), 2, 4), 0, 4);
    builder_require_fixed(b, images);
    struct value *image = ir_reshape(b, ir_iota(b, images * sets), SHAPE(images, sets, 1, 1, 1));
    struct value *y =
        bilinear(b, MAP_ADD, (struct pixels){x, w.lengths[1], w.lengths[2]}, image, n[0], n[1]);
    if (mask)
        y = multiply(b, y, unsqueeze(b, ir_reshape(b, widened(b, mask), shape), 5));

    /* To [images, groups, a group's channels and taps, positions]. */
    y = ir_permute(b, y, (int[MAX_RANK]){0, 1, 5, 2, 3, 4});
    y = ir_reshape(b, y,
                   SHAPE(images, groups, channels / groups * taps, shape.dims[3] * shape.dims[4]));
    const int64_t count = filters->shape.dims[0];
    y = ir_matmul(b, split_axis(b, merge_axes(b, filters, 1, 4), 0, groups, count / groups), y);
    y = ir_reshape(b, y, SHAPE(images, count, shape.dims[3], shape.dims[4]));
    if (node_optional(node, 3))
        y = add(b, y, along_axis(b, widened(b, node->inputs[3]), 1, 4));
    return ir_cast(b, y, node->inputs[0]->dtype);
}

/* ---- Col2Im ---- */

static struct value *lower_col2im(struct builder *b, const struct node *node)
{
    struct value *x = node->inputs[0];
    const struct shape size = node_sizes(b, node, 1), block = node_sizes(b, node, 2);
    const int axes = size.rank;
    if (!require_rank(b, x, "the input", 3, 3) || axes < 1 || axes > CONV_AXES ||
        block.rank != axes)
        return builder_fail(b, GPUD_UNSUPPORTED,
                            "it needs 1 to %d spatial axes, and a block size for each", CONV_AXES);
    struct window w;
    if (!window_read(b, node, along_axis(b, filled(b, x->dtype, size, 0), 2, 2 + axes),
                     along_axis(b, filled(b, x->dtype, block, 0), 2, 2 + axes), &w))
        return x;

    /* The place of each [tap, block] in the padded image. */
    struct value *at = ir_int(b, GPUD_INT64, 0);
    struct shape padded = SHAPE(x->shape.dims[0], x->shape.dims[1] / shape_count(&block));
    for (int i = 0, a = CONV_AXES - axes; i < axes; i++, a++) {
        const int64_t length = padded.dims[padded.rank++] = w.lengths[a] + w.before[a] + w.after[a];
        struct value *taps = scaled(b, ir_iota(b, w.sizes[a]), (double)w.dilations[a]);
        struct value *blocks =
            ir_iota(b, max_i64(length - window_span(&w, a) + w.strides[a], 0) / w.strides[a]);
        at = add(b, multiply(b, at, ir_int(b, GPUD_INT64, length)),
                 along_axis(b, taps, i, 2 * axes));
        at = add(b, at, along_axis(b, scaled(b, blocks, (double)w.strides[a]), axes + i, 2 * axes));
    }
    x = ir_reshape(b, x, SHAPE(padded.dims[0], padded.dims[1], value_count(at)));
    struct value *y = merge_axes(b, filled(b, x->dtype, padded, 0), 2, padded.rank);
    y = ir_scatter(b, MAP_ADD, y, ir_reshape(b, at, SHAPE(1, 1, value_count(at))), x, 2);
    y = ir_reshape(b, y, padded);
    for (int i = 0, a = CONV_AXES - axes; i < axes; i++, a++)
        y = ir_slice(b, y, 2 + i, w.before[a], w.lengths[a], 1);
    return y;
}

/* ---- MaxRoiPool ---- */

/* As C's round(), which ONNX Runtime and torchvision use. */
static struct value *rounded_away(struct builder *b, struct value *x)
{
    struct value *size = map1(b, MAP_FLOOR, add(b, map1(b, MAP_ABS, x), like(b, x, 0.5)));
    return ir_where(b, map2(b, MAP_LT, x, like(b, x, 0)), map1(b, MAP_NEG, size), size);
}

/* Which positions of an axis lie in each bin, as [regions, bins, positions]. `edges` has each
 * region's first and last position. */
static struct value *bin_members(struct builder *b, struct value *edges, int64_t bins, int64_t size)
{
    struct value *first = unsqueeze(b, ir_slice(b, edges, 1, 0, 1, 1), 2), *one = like(b, edges, 1);
    struct value *last = unsqueeze(b, ir_slice(b, edges, 1, 1, 1, 1), 2);
    struct value *step = divide(b, clamp(b, add(b, subtract(b, last, first), one), one, NULL),
                                like(b, edges, (double)bins));
    struct value *bin = unsqueeze(b, ir_cast(b, ir_iota(b, bins), edges->dtype), 1);
    struct value *at = subtract(b, ir_cast(b, ir_iota(b, size), edges->dtype), first);
    return map2(b, MAP_AND, map2(b, MAP_LE, map1(b, MAP_FLOOR, multiply(b, bin, step)), at),
                map2(b, MAP_LT, at, map1(b, MAP_CEIL, multiply(b, add(b, bin, one), step))));
}

static struct value *lower_max_roi_pool(struct builder *b, const struct node *node)
{
    struct value *x = node->inputs[0], *rois = ir_cast(b, node->inputs[1], GPUD_FLOAT32);
    size_t count;
    const int64_t *bins = attr_ints(b, node, "pooled_shape", &count);
    if (count != 2 || bins[0] < 1 || bins[1] < 1)
        return builder_fail(b, GPUD_INVALID, "attribute 'pooled_shape' needs two positive sizes");
    if (!require_rank(b, x, "the input", 4, 4) || !require_rank(b, rois, "the regions", 2, 2))
        return x;
    struct value *image =
        ir_cast(b, squeeze(b, ir_slice(b, rois, 1, 0, 1, 1), 1U << 1), GPUD_INT64);
    image = node->taken ? ir_where(b, node->taken, image, like(b, image, 0)) : image;
    rois = rounded_away(b, scaled(b, rois, attr_float(b, node, "spatial_scale", 1)));

    /* One axis at a time: [regions, channels, other axis, bins, positions]. */
    struct value *y = take(b, x, image, 0), *is_filled = ir_int(b, GPUD_BOOL, 1);
    for (int a = 0; a < 2 && builder_require_fixed(b, x->shape.dims[2 + a]); a++) {
        struct value *members =
            bin_members(b, ir_slice(b, rois, 1, 2 - a, 2, 2), bins[a], x->shape.dims[2 + a]);
        members = unsqueeze(b, unsqueeze(b, members, 1), 1);
        y = ir_where(b, members, unsqueeze(b, ir_move_axis(b, y, 2, 3), 3), like(b, x, -INFINITY));
        y = squeeze(b, ir_reduce(b, MAP_MAX, y, 1U << 4), 1U << 4);
        struct value *any = squeeze(b, ir_reduce(b, MAP_MAX, members, 1U << 4), 1U << 4);
        is_filled = map2(b, MAP_AND, is_filled, a ? any : ir_move_axis(b, any, 3, 2));
    }
    return ir_where(b, is_filled, y, like(b, x, 0));
}

const struct op_def regions_ops[] = {
    {"Col2Im", .inputs = {3, 3}, .attributes = "dilations pads strides", .lower = lower_col2im,
     .limits = "1 to 3 spatial axes"},
    {"DeformConv", .inputs = {3, 5},
     .attributes = "dilations group kernel_shape offset_group pads strides",
     .lower = lower_deform_conv, .limits = "2 spatial axes"},
    {"MaxRoiPool", .inputs = {2, 2}, .attributes = "pooled_shape spatial_scale",
     .lower = lower_max_roi_pool},
    {"RoiAlign", .inputs = {3, 3},
     .attributes = "coordinate_transformation_mode mode output_height output_width sampling_ratio "
                   "spatial_scale",
     .lower = lower_roi_align},
    {0},
};
