/* convolution.c: plain, transposed and quantized convolutions. */
#include <inttypes.h>

#include "onnx/operators.h"
#include "onnx/ops/spatial.h"
#include "onnx/quantized.h"

/* Both have ONNX's layout. Returns x as an image, with the padding that the geometry lacks. */
static struct value *read_geometry(struct builder *b, const struct node *node, struct value *x,
                                   const struct value *filters, struct conv_geometry *geometry)
{
    struct window w;
    *geometry = (struct conv_geometry){.groups = attr_int(b, node, "group", 1)};
    if (!window_read(b, node, x, filters, &w))
        return x;
    window_pad_same(b, &w);

    x = to_image(b, x);
    for (int a = 0; a < CONV_AXES; a++) {
        const int64_t both = min_i64(w.before[a], w.after[a]);
        geometry->strides[a] = w.strides[a];
        geometry->dilations[a] = w.dilations[a];
        geometry->pads[a] = both;
        x = ir_pad(b, x, FIRST_SPATIAL + a, w.before[a] - both, w.after[a] - both, NULL);
    }
    return x;
}

static struct value *add_bias(struct builder *b, struct value *image, struct value *bias)
{
    if (!bias || builder_failed(b))
        return image;
    const struct shape expected = SHAPE(image->shape.dims[CHANNEL_AXIS]);
    if (!shape_equal(&bias->shape, &expected))
        return builder_fail(b, GPUD_INVALID, "the bias has the shape %s; expected %s",
                            shape_label(&bias->shape).chars, shape_label(&expected).chars);
    return add(b, image, bias);
}

static struct value *lower_conv(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *filters = node_input(b, node, 1);
    struct conv_geometry geometry;
    struct value *image = read_geometry(b, node, x, filters, &geometry);
    image = ir_conv(b, image, to_image(b, filters), &geometry);
    return from_image(b, add_bias(b, image, node_optional(node, 2)), x->shape.rank);
}

/* ---- Quantized ---- */

/* An input less its zero point, which is one number or has one for each index of axis 0. */
static struct centered centered_input(struct builder *b, const struct node *node, size_t index,
                                      size_t zero_index)
{
    struct value *x = node_input(b, node, index), *zero = node_optional(node, zero_index);
    if (zero && require_rank(b, zero, "a zero point", 0, 1))
        zero = along_axis(b, zero, 0, x->shape.rank);
    return center(b, x, zero);
}

/* The int32 sums, as an image. */
static struct value *convolve_integers(struct builder *b, const struct node *node,
                                       const size_t inputs[4])
{
    struct centered x = centered_input(b, node, inputs[0], inputs[1]);
    struct centered filters = centered_input(b, node, inputs[2], inputs[3]);
    struct conv_geometry geometry;
    x.values = read_geometry(b, node, x.values, filters.values, &geometry);
    filters.values = to_image(b, filters.values);
    return ir_cast(b, integer_conv(b, x, filters, &geometry), GPUD_INT32);
}

static struct value *lower_conv_integer(struct builder *b, const struct node *node)
{
    return from_image(b, convolve_integers(b, node, (size_t[]){0, 2, 1, 3}),
                      node_input(b, node, 0)->shape.rank);
}

static struct value *lower_qlinear_conv(struct builder *b, const struct node *node)
{
    struct value *sums =
        add_bias(b, convolve_integers(b, node, (size_t[]){0, 2, 3, 5}), node_optional(node, 8));
    struct value *scale = divide(b, multiply(b, node_input(b, node, 1), node_input(b, node, 4)),
                                 node_input(b, node, 6));
    struct value *zero_point = node_input(b, node, 7);
    require_rank(b, scale, "a scale", 0, 1);
    require_rank(b, zero_point, "a zero point", 0, 1);
    struct value *image = quantize(b, multiply(b, ir_cast(b, sums, scale->dtype), scale),
                                   zero_point, zero_point->dtype);
    return from_image(b, image, node_input(b, node, 0)->shape.rank);
}

/* ---- Transposed ----
 *
 * Input i adds tap t to output i * stride + t. So the outputs of one phase, r = t mod stride, are
 * a plain convolution with every stride'th tap. One convolution computes all the phases as
 * channels, and they are then interleaved. No time goes on zeros between the inputs. */

/* Splits an axis of taps into [taps of a phase, backwards; phases]. */
static struct value *split_phases(struct builder *b, struct value *filters, int axis,
                                  const struct window *w, int a)
{
    const int64_t stride = w->strides[a];
    int64_t size = w->sizes[a];
    if (stride > 1 && w->dilations[a] > 1) {
        filters = unsqueeze(b, filters, axis + 1);
        filters = ir_pad(b, filters, axis + 1, 0, w->dilations[a] - 1, NULL);
        size = window_span(w, a);
        filters = ir_slice(b, merge_axes(b, filters, axis, axis + 2), axis, 0, size, 1);
    }
    const int64_t taps = ceil_div(size, stride);
    filters = ir_pad(b, filters, axis, 0, taps * stride - size, NULL);
    return ir_slice(b, split_axis(b, filters, axis, taps, stride), axis, taps - 1, taps, -1);
}

/* Every output that any input reaches, and perhaps some zeros after them. */
static struct value *spread_image(struct builder *b, struct value *image, struct value *filters,
                                  const struct window *w, int64_t groups)
{
    const int64_t per_group = filters->shape.dims[1];
    filters = split_axis(b, to_image(b, filters), 0, groups, filters->shape.dims[0] / groups);
    struct conv_geometry geometry = {.groups = groups};
    for (int a = 0; a < CONV_AXES; a++) {
        filters = split_phases(b, filters, 2 + 2 * a, w, a);
        geometry.strides[a] = 1;
        geometry.dilations[a] = w->strides[a] == 1 ? w->dilations[a] : 1;
        geometry.pads[a] = (filters->shape.dims[2 + 2 * a] - 1) * geometry.dilations[a];
    }
    /* To [group, three phases, filter; three taps; channel]. */
    filters = ir_permute(b, filters, (int[MAX_RANK]){0, 3, 5, 7, 8, 2, 4, 6, 1});
    image = ir_conv(b, image, merge_axes(b, filters, 0, 5), &geometry);

    const int64_t *dims = image->shape.dims, *strides = w->strides;
    image = ir_reshape(b, image,
                       SHAPE(dims[0], dims[1], dims[2], dims[3], groups, strides[0], strides[1],
                             strides[2], per_group));
    image = ir_permute(b, image, (int[MAX_RANK]){0, 1, 5, 2, 6, 3, 7, 4, 8});
    for (int axis = FIRST_SPATIAL; axis <= CHANNEL_AXIS; axis++)
        image = merge_axes(b, image, axis, axis + 2);
    return image;
}

/* The output's lengths. If they are given, they set the padding. */
static void transposed_lengths(struct builder *b, const struct node *node, struct window *w,
                               int64_t lengths[CONV_AXES])
{
    int64_t extra[CONV_AXES] = {0};
    window_read_list(b, node, w, "output_padding", 0, extra);
    size_t count;
    const int64_t *given = attr_ints(b, node, "output_shape", &count);
    if (count != 0 && count != (size_t)w->rank && count != (size_t)w->rank - 2)
        builder_fail(b, GPUD_INVALID, "attribute 'output_shape' has %zu values; expected %d", count,
                     w->rank - 2);

    for (int a = 0; a < CONV_AXES && !builder_failed(b); a++) {
        const int64_t full = (w->lengths[a] - 1) * w->strides[a] + window_span(w, a) + extra[a];
        const bool is_given = count > 0 && a >= CONV_AXES + 2 - w->rank;
        lengths[a] = full - w->before[a] - w->after[a];
        if (is_given)
            lengths[a] = given[count + (size_t)a - CONV_AXES];
        else if (w->auto_pad >= PAD_SAME_UPPER)
            lengths[a] = w->lengths[a] * w->strides[a];
        if (lengths[a] < 1 || lengths[a] > INT32_MAX)
            builder_fail(b, GPUD_INVALID, "an axis of the output would have the size %" PRId64,
                         lengths[a]);
        else if (is_given || w->auto_pad >= PAD_SAME_UPPER)
            window_share_padding(w, a, full - lengths[a]);
    }
}

static struct value *lower_conv_transpose(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *filters = node_input(b, node, 1);
    const int64_t groups = attr_int(b, node, "group", 1);
    struct window w;
    if (!window_read(b, node, x, filters, &w))
        return x;
    if (groups < 1 || x->shape.dims[1] != filters->shape.dims[0] || x->shape.dims[1] % groups != 0)
        return builder_fail(b, GPUD_INVALID, "the filters %s in %" PRId64 " groups do not fit %s",
                            shape_label(&filters->shape).chars, groups,
                            shape_label(&x->shape).chars);
    int64_t lengths[CONV_AXES] = {0};
    transposed_lengths(b, node, &w, lengths);

    struct value *image = spread_image(b, to_image(b, x), filters, &w, groups);
    for (int a = 0; a < CONV_AXES; a++) {
        const int axis = FIRST_SPATIAL + a;
        const int64_t missing = w.before[a] + lengths[a] - image->shape.dims[axis];
        image = ir_pad(b, image, axis, 0, max_i64(missing, 0), NULL);
        image = ir_slice(b, image, axis, w.before[a], lengths[a], 1);
    }
    return from_image(b, add_bias(b, image, node_optional(node, 2)), w.rank);
}

#define CONV_ATTRIBUTES WINDOW_ATTRIBUTES " group"
#define CONV(function) .lower = (function), .limits = "1 to 3 spatial axes"

const struct op_def convolution_ops[] = {
    {"Conv", .inputs = {2, 3}, .attributes = CONV_ATTRIBUTES, CONV(lower_conv)},
    {"ConvInteger", .inputs = {2, 4}, .attributes = CONV_ATTRIBUTES, CONV(lower_conv_integer)},
    {"ConvTranspose", .inputs = {2, 3},
     .attributes = CONV_ATTRIBUTES " output_padding output_shape", CONV(lower_conv_transpose)},
    {"QLinearConv", .inputs = {8, 9}, .attributes = CONV_ATTRIBUTES, CONV(lower_qlinear_conv)},
    {0},
};
