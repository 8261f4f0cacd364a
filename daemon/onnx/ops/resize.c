/* resize.c: Resize and Upsample, one axis at a time, from tables of indices and weights.
 *
 * The tables are formulas, so that a length may come from data. Otherwise they are folded. */
#include <inttypes.h>
#include <math.h>

#include "compiler/fold.h"
#include "ir/counts.h"
#include "onnx/computed.h"
#include "onnx/formula.h"
#include "onnx/operators.h"

#define MAX_TABLE (1 << 24)

/* With more taps than this, a reduction replaces the sum of gathers. */
#define MAX_UNROLLED_TAPS 4

enum mode {
    NEAREST,
    LINEAR,
    CUBIC
};

#define MAPPINGS                                                                   \
    "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric " \
    "tf_half_pixel_for_nn tf_crop_and_resize"
enum mapping {
    HALF_PIXEL,
    SYMMETRIC,
    PYTORCH,
    CORNERS,
    ASYMMETRIC,
    TF_HALF_PIXEL,
    CROP
};

#define ROUNDINGS "round_prefer_floor round_prefer_ceil floor ceil"
enum rounding {
    HALF_DOWN,
    HALF_UP,
    DOWN,
    UP,
    BEFORE_OPSET_11
};

/* Coordinates are float32, because which pixel is nearest must come out as in ONNX Runtime and
 * PyTorch. */
struct axis {
    int64_t from, to;
    float scale, start, end;
    bool is_stretched; /* The scale is to / from. */
    bool may_change;   /* Its lengths may come from data, and be equal only by chance. */

    /* Scalars that replace `start` and `end` if a crop comes from data, or NULL. */
    struct value *computed_start, *computed_end;
};

struct resize {
    enum mode mode;
    enum mapping mapping;
    enum rounding rounding;
    bool antialias, excludes_outside;
    double cubic_a;
    struct axis axes[MAX_RANK];
};

/* A table as a constant, unless a size or a crop may still change when the model runs. */
static struct value *settled(struct builder *b, struct value *table)
{
    void *data = builder_counts(b)->count == 0 && !table->varies && !builder_failed(b)
                     ? builder_alloc(b, value_bytes(table), 1)
                     : NULL;
    if (!data)
        return table;
    fold_into(b, table, data);
    return ir_constant(b, table->dtype, table->shape, data);
}

static struct value *row_of(struct builder *b, struct value *table, int64_t row)
{
    const int64_t length = table->shape.dims[1];
    if (!table->data || builder_failed(b))
        return squeeze(b, ir_slice(b, table, 0, row, 1, 1), 1);
    const size_t skipped = (size_t)(row * length) * dtype_size(table->dtype);
    return ir_constant(b, table->dtype, SHAPE(length), (const char *)table->data + skipped);
}

static struct value *plus(struct builder *b, struct value *x, double number)
{
    return add(b, x, like(b, x, number));
}

static struct value *length_of(struct builder *b, int64_t length)
{
    return ir_float(b, GPUD_FLOAT32, (double)length);
}

static struct value *scale_of(struct builder *b, const struct axis *a)
{
    if (a->is_stretched)
        return divide(b, length_of(b, a->to), length_of(b, a->from));
    return ir_float(b, GPUD_FLOAT32, a->scale);
}

/* Where each output lies in the input. */
static struct value *sources(struct builder *b, const struct resize *r, const struct axis *a)
{
    struct value *x = ir_cast(b, ir_iota(b, a->to), GPUD_FLOAT32), *scale = scale_of(b, a);
    struct value *from = length_of(b, a->from), *to = length_of(b, a->to);
    struct value *last = plus(b, from, -1), *steps = plus(b, to, -1), *zero = like(b, x, 0);
    struct value *is_long = map2(b, MAP_LT, zero, steps);
    struct value *shifted = divide(b, plus(b, x, 0.5), scale), *centred = plus(b, shifted, -0.5);
    switch (r->mapping) {
    case SYMMETRIC: {
        struct value *lost = subtract(b, like(b, x, 1), divide(b, to, multiply(b, scale, from)));
        return add(b, multiply(b, scaled(b, from, 0.5), lost), centred);
    }
    case PYTORCH:
        return ir_where(b, is_long, centred, zero);
    case CORNERS:
        return ir_where(b, is_long, divide(b, multiply(b, x, last), steps), zero);
    case ASYMMETRIC:
        return divide(b, x, scale);
    case TF_HALF_PIXEL:
        return shifted;
    case CROP: {
        struct value *start = a->computed_start ? a->computed_start : like(b, x, a->start),
                     *end = a->computed_end ? a->computed_end : like(b, x, a->end);
        x = divide(b, multiply(b, multiply(b, x, subtract(b, end, start)), last), steps);
        return ir_where(b, is_long, add(b, multiply(b, last, start), x),
                        multiply(b, last, scaled(b, add(b, start, end), 0.5)));
    }
    default:
        return centred;
    }
}

/* The nearest indices in range; also for a NaN. */
static struct value *inside(struct builder *b, const struct axis *a, struct value *at)
{
    struct value *last = ir_cast(b, plus(b, length_of(b, a->from), -1), at->dtype);
    return ir_cast(b, clamp(b, at, like(b, at, 0), last), GPUD_INT32);
}

static struct value *round_sources(struct builder *b, enum rounding rounding, const struct axis *a,
                                   struct value *x)
{
    if (rounding == HALF_DOWN || rounding == HALF_UP)
        x = plus(b, ir_cast(b, x, GPUD_FLOAT64), rounding == HALF_DOWN ? -0.5 : 0.5);
    const bool is_up =
        rounding == HALF_DOWN || rounding == UP || (rounding == BEFORE_OPSET_11 && a->scale < 1);
    return map1(b, is_up ? MAP_CEIL : MAP_FLOOR, x);
}

static struct value *resize_nearest(struct builder *b, const struct resize *r, struct value *x,
                                    int axis)
{
    const struct axis *a = &r->axes[axis];
    struct value *table =
        settled(b, inside(b, a, round_sources(b, r->rounding, a, sources(b, r, a))));
    const int32_t *indices = builder_failed(b) ? NULL : table->data;
    const int64_t times = a->to / a->from;
    bool repeats = indices && times > 0 && a->to % a->from == 0;
    for (int64_t i = 0; repeats && i < a->to; i++)
        repeats = indices[i] == i / times;
    return repeats ? repeat_each(b, x, axis, times) : take(b, x, table, axis);
}

static struct value *filter(struct builder *b, const struct resize *r, struct value *distance)
{
    struct value *d = map1(b, MAP_ABS, distance), *one = like(b, d, 1);
    if (r->mode == LINEAR)
        return map1(b, MAP_RELU, subtract(b, one, d));
    const double a = r->cubic_a;
    struct value *near = multiply(b, multiply(b, plus(b, scaled(b, d, a + 2), -(a + 3)), d), d);
    struct value *far = multiply(b, plus(b, multiply(b, plus(b, d, -5), d), 8), d);
    far = ir_where(b, map2(b, MAP_LT, d, like(b, d, 2)), scaled(b, plus(b, far, -4), a),
                   like(b, d, 0));
    return ir_where(b, map2(b, MAP_LE, d, one), add(b, near, one), far);
}

/* Both are [taps, outputs], or one row of that. */
struct taps {
    struct value *indices, *weights;
};

static struct taps make_taps(struct builder *b, const struct resize *r, const struct axis *a,
                             int64_t reach)
{
    struct value *x = ir_cast(b, sources(b, r, a), GPUD_FLOAT64);
    struct value *offsets = plus(b, ir_cast(b, ir_iota(b, 2 * reach), x->dtype), 1 - (double)reach);
    struct value *at = add(b, map1(b, MAP_FLOOR, x), unsqueeze(b, offsets, 1));
    struct value *indices = inside(b, a, at), *distance = subtract(b, at, x);
    if (r->antialias)
        distance = multiply(b, distance,
                            clamp(b, ir_cast(b, scale_of(b, a), x->dtype), NULL, like(b, x, 1)));
    struct value *weights = filter(b, r, distance);
    if (r->excludes_outside)
        weights =
            ir_where(b, map2(b, MAP_EQ, ir_cast(b, indices, x->dtype), at), weights, like(b, x, 0));
    weights = divide_unless_zero(b, weights, ir_reduce(b, MAP_ADD, weights, 1));
    return (struct taps){settled(b, indices), settled(b, weights)};
}

static struct value *weigh(struct builder *b, struct value *x, int axis, struct taps taps)
{
    x = take(b, x, taps.indices, axis);
    return multiply(b, x, along_axis(b, ir_cast(b, taps.weights, x->dtype), axis, x->shape.rank));
}

static struct value *interpolate(struct builder *b, const struct resize *r, struct value *x,
                                 int axis)
{
    const struct axis *a = &r->axes[axis];
    const double radius = r->mode == CUBIC ? 2 : 1;
    const double reach = ceil(r->antialias ? radius / fmin(a->scale, 1) : radius);
    if (2 * reach * (double)a->to > MAX_TABLE)
        return builder_fail(b, GPUD_UNSUPPORTED, "axis %d needs more than %d weights", axis,
                            MAX_TABLE);
    const struct taps all = make_taps(b, r, a, (int64_t)reach);
    if (2 * reach > MAX_UNROLLED_TAPS)
        return squeeze(b, ir_reduce(b, MAP_ADD, weigh(b, x, axis, all), 1U << axis), 1U << axis);
    struct value *sum = NULL;
    for (int64_t tap = 0; tap < 2 * (int64_t)reach; tap++) {
        const struct taps one = {row_of(b, all.indices, tap), row_of(b, all.weights, tap)};
        sum = sum ? add(b, sum, weigh(b, x, axis, one)) : weigh(b, x, axis, one);
    }
    return sum;
}

static bool changes(const struct resize *r, const struct axis *a)
{
    return a->may_change || a->computed_start || a->computed_end || a->to != a->from ||
           a->scale != 1 || (r->mapping == CROP && (a->start != 0 || a->end != 1));
}

/* Puts `fill` where a crop's outputs lie outside the input. */
static struct value *extrapolate(struct builder *b, const struct resize *r, struct value *x,
                                 int axis, double fill)
{
    const struct axis *a = &r->axes[axis];
    struct value *at = sources(b, r, a);
    struct value *mask = settled(b, map2(b, MAP_OR, map2(b, MAP_LT, at, like(b, at, 0)),
                                         map2(b, MAP_LT, plus(b, length_of(b, a->from), -1), at)));
    return ir_where(b, along_axis(b, mask, axis, x->shape.rank), like(b, x, fill), x);
}

static struct value *apply(struct builder *b, const struct node *node, const struct resize *r,
                           struct value *x)
{
    const int rank = x->shape.rank;
    struct shape shape = x->shape;
    for (int axis = 0; axis < rank; axis++) {
        const struct axis *a = &r->axes[axis];
        shape.dims[axis] = a->to;
        if (changes(r, a) && builder_require_fixed(b, a->from) && builder_require_fixed(b, a->to) &&
            (a->to < 0 || a->to > MAX_TABLE || a->from > MAX_TABLE || (a->from == 0 && a->to > 0)))
            builder_fail(b, GPUD_INVALID, "cannot resize axis %d from %" PRId64 " to %" PRId64,
                         axis, a->from, a->to);
    }
    struct value *y = filled(b, x->dtype, shape, 0);
    if (builder_failed(b) || value_count(y) == 0)
        return y;

    const bool rounds = r->mode != NEAREST && !dtype_is_float(x->dtype);
    y = r->mode == NEAREST ? x : widened(b, rounds ? ir_cast(b, x, GPUD_FLOAT64) : x);
    for (int axis = MAX_RANK - 1; axis >= 0 && !builder_failed(b); axis--)
        if (axis < rank && changes(r, &r->axes[axis]))
            y = r->mode == NEAREST ? resize_nearest(b, r, y, axis) : interpolate(b, r, y, axis);
    for (int axis = 0; axis < rank && r->mapping == CROP; axis++)
        if (changes(r, &r->axes[axis]))
            y = extrapolate(b, r, y, axis, attr_float(b, node, "extrapolation_value", 0));
    return rounds ? quantize(b, y, NULL, x->dtype) : ir_cast(b, y, x->dtype);
}

/* ---- Reading the node ---- */

/* The axes that scales, sizes and the region list their values for. */
struct chosen {
    int count;
    struct axis *axes[MAX_RANK];
};

static struct chosen choose_axes(struct builder *b, const struct node *node, struct resize *r,
                                 const struct shape *shape)
{
    int64_t list[MAX_RANK];
    struct chosen c = {node_ints(b, node, "axes", node->input_count, list, MAX_RANK)};
    normal_axes(b, list, c.count, shape->rank);
    for (int i = 0; i < c.count; i++)
        c.axes[i] = &r->axes[normal_axis(b, list[i], shape->rank)];
    const bool all = c.count == 0;
    for (int axis = 0; axis < shape->rank; axis++) {
        r->axes[axis] = (struct axis){shape->dims[axis], shape->dims[axis], 1, 0, 1};
        if (all)
            c.axes[c.count++] = &r->axes[axis];
    }
    return c;
}

/* An input that is left out may also be written as an empty tensor. */
static struct value *given(const struct node *node, size_t index)
{
    struct value *v = node_optional(node, index);
    return v && value_count(v) > 0 ? v : NULL;
}

static bool check_count(struct builder *b, const char *what, int64_t count, int expected)
{
    if (count != expected)
        builder_fail(b, GPUD_INVALID, "it has %" PRId64 " %s; expected %d", count, what, expected);
    return !builder_failed(b);
}

static const float *fold_floats(struct builder *b, struct value *v, const char *what, int count)
{
    return check_count(b, what, v ? value_count(v) : 0, count)
               ? fold_data(b, ir_cast(b, v, GPUD_FLOAT32))
               : NULL;
}

static void set_scale(struct builder *b, struct axis *a, float scale, float rounding)
{
    const float length = scale * (float)a->from + rounding;
    if (scale == 1)
        return;
    if (builder_require_fixed(b, a->from) && !(scale > 0 && length <= MAX_TABLE))
        builder_fail(b, GPUD_INVALID, "cannot scale a length of %" PRId64 " by %g", a->from, scale);
    if (!builder_failed(b))
        *a = (struct axis){a->from, (int64_t)length, scale, a->start, a->end};
}

static void set_scales(struct builder *b, const struct chosen *c, const float *scales)
{
    for (int i = 0; scales && i < c->count; i++)
        set_scale(b, c->axes[i], scales[i], 0);
}

static void set_sizes(struct builder *b, const struct node *node, const struct chosen *c)
{
    enum {
        STRETCH,
        NOT_LARGER,
        NOT_SMALLER
    };
    const int policy =
        attr_choice(b, node, "keep_aspect_ratio_policy", "stretch not_larger not_smaller");
    const struct shape list = node_sizes(b, node, 3);
    const int64_t *sizes = list.dims;
    if (!check_count(b, "sizes", list.rank, c->count))
        return;
    const bool has_counts = builder_counts(b)->count > 0;
    const int spatial = node->inputs[0]->shape.rank - 2;
    float common = NAN;
    for (int i = 0; i < c->count; i++) {
        struct axis *a = c->axes[i];
        const float scale = sizes[i] == a->from ? 1 : (float)sizes[i] / (float)a->from;
        if (policy == STRETCH)
            *a = (struct axis){a->from,
                               sizes[i],
                               scale,
                               a->start,
                               a->end,
                               true,
                               has_counts && i >= c->count - spatial};
        else if (builder_require_fixed(b, a->from) && builder_require_fixed(b, sizes[i]))
            common = policy == NOT_LARGER ? fminf(common, scale) : fmaxf(common, scale);
    }
    for (int i = 0; policy != STRETCH && i < c->count; i++)
        set_scale(b, c->axes[i], common, 0.5F);
}

/* Upsample, and Resize in opset 10. */
static struct value *lower_upsample(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    struct resize r = {
        .mode = attr_choice(b, node, "mode", "nearest linear bilinear") ? LINEAR : NEAREST,
        .mapping = ASYMMETRIC,
        .rounding = BEFORE_OPSET_11,
    };
    const struct chosen c = choose_axes(b, node, &r, &x->shape);
    const float image[] = {1, 1, (float)attr_float(b, node, "height_scale", 1),
                           (float)attr_float(b, node, "width_scale", 1)};
    size_t count = ARRAY_LEN(image);
    const float *scales =
        attr_find(node, "width_scale") ? image : attr_floats(b, node, "scales", &count);
    if (!scales)
        set_scales(b, &c, fold_floats(b, given(node, 1), "scales", c.count));
    else if (check_count(b, "scales", (int64_t)count, c.count))
        set_scales(b, &c, scales);
    return apply(b, node, &r, x);
}

/* From opset 19, ONNX aligns the corners of the unrounded output, and runtimes those of the
 * rounded one. Scales that an exporter computed mean the latter; a caller's could mean either. */
static void refuse_unclear_corners(struct builder *b, const struct chosen *c)
{
    for (int i = 0; i < c->count; i++) {
        const struct axis *a = c->axes[i];
        if (fabsf(a->scale * (float)a->from - (float)a->to) > 1e-3F)
            builder_fail(b, GPUD_UNSUPPORTED,
                         "align_corners is ambiguous where a scale, %g, times a length, %" PRId64
                         ", is not whole; give sizes instead",
                         a->scale, a->from);
    }
}

/* Sets `*edge` to an element of the region, or returns that element if it comes from data. */
static struct value *read_edge(struct builder *b, struct value *region, int index, float *edge)
{
    struct value *element = ir_cast(b, element_of(b, region, index), GPUD_FLOAT32);
    if (is_computed(b, element))
        return element;
    const float *number = fold_data(b, element);
    if (number)
        *edge = *number;
    return NULL;
}

static void set_region(struct builder *b, const struct chosen *c, struct value *region)
{
    check_count(b, "values in roi", value_count(region), 2 * c->count);
    for (int i = 0; i < c->count && !builder_failed(b); i++) {
        struct axis *a = c->axes[i];
        a->computed_start = read_edge(b, region, i, &a->start);
        a->computed_end = read_edge(b, region, c->count + i, &a->end);
    }
}

static struct value *lower_resize(struct builder *b, const struct node *node)
{
    if (node->opset < 11)
        return lower_upsample(b, node);
    struct value *x = node_input(b, node, 0);
    struct resize r = {
        .mode = attr_choice(b, node, "mode", "nearest linear cubic"),
        .mapping = attr_choice(b, node, "coordinate_transformation_mode", MAPPINGS),
        .rounding = attr_choice(b, node, "nearest_mode", ROUNDINGS),
        .antialias = attr_int(b, node, "antialias", 0) != 0,
        .excludes_outside = attr_int(b, node, "exclude_outside", 0) != 0,
        .cubic_a = attr_float(b, node, "cubic_coeff_a", -0.75),
    };
    const struct chosen c = choose_axes(b, node, &r, &x->shape);
    if (given(node, 3)) {
        set_sizes(b, node, &c);
    } else {
        set_scales(b, &c, fold_floats(b, given(node, 2), "scales", c.count));
        if (r.mapping == CORNERS && node->opset >= 19 && given(node, 2) && given(node, 2)->varies)
            refuse_unclear_corners(b, &c);
    }
    if (r.mapping == CROP && given(node, 1))
        set_region(b, &c, given(node, 1));
    return apply(b, node, &r, x);
}

const struct op_def resize_ops[] = {
    {"Resize", .inputs = {1, 4},
     .attributes = "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside "
                   "extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
     .lower = lower_resize,
     .limits =
         "From opset 19, scales that a call sends with align_corners must give whole lengths"},
    {"Upsample", .inputs = {1, 2}, .attributes = "height_scale mode scales width_scale",
     .lower = lower_upsample},
    {0},
};
