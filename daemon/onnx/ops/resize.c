/* resize.c: Resize and Upsample, one axis at a time, from tables of indices and weights. */
#include <inttypes.h>
#include <math.h>

#include "compiler/fold.h"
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
};

struct resize {
    enum mode mode;
    enum mapping mapping;
    enum rounding rounding;
    bool antialias, excludes_outside;
    double cubic_a;
    struct axis axes[MAX_RANK];
};

/* Where output `i` lies in the input. */
static float source(const struct resize *r, const struct axis *a, int64_t i)
{
    const float x = (float)i, from = (float)a->from, to = (float)a->to;
    const float centred = (x + 0.5F) / a->scale - 0.5F;
    switch (r->mapping) {
    case SYMMETRIC:
        return from / 2 * (1 - to / (a->scale * from)) + centred;
    case PYTORCH:
        return a->to > 1 ? centred : 0;
    case CORNERS:
        return a->to > 1 ? x * (from - 1) / (to - 1) : 0;
    case ASYMMETRIC:
        return x / a->scale;
    case TF_HALF_PIXEL:
        return (x + 0.5F) / a->scale;
    case CROP:
        return a->to > 1 ? a->start * (from - 1) + x * (a->end - a->start) * (from - 1) / (to - 1)
                         : (a->start + a->end) * (from - 1) / 2;
    default:
        return centred;
    }
}

/* The nearest index in range; also for a NaN. */
static int32_t inside(const struct axis *a, double index)
{
    return (int32_t)fmin(fmax(index, 0), (double)(a->from - 1));
}

static double round_source(enum rounding rounding, const struct axis *a, double x)
{
    if (rounding == HALF_DOWN || rounding == HALF_UP)
        return rounding == HALF_DOWN ? ceil(x - 0.5) : floor(x + 0.5);
    return rounding == UP || (rounding == BEFORE_OPSET_11 && a->scale < 1) ? ceil(x) : floor(x);
}

static struct value *resize_nearest(struct builder *b, const struct resize *r, struct value *x,
                                    int axis)
{
    const struct axis *a = &r->axes[axis];
    int32_t *indices = builder_alloc(b, (size_t)a->to, sizeof *indices);
    if (!indices)
        return x;
    const int64_t times = a->to / a->from;
    bool repeats = times > 0 && a->to % a->from == 0;
    for (int64_t i = 0; i < a->to; i++) {
        indices[i] = inside(a, round_source(r->rounding, a, source(r, a, i)));
        repeats = repeats && indices[i] == i / times;
    }
    if (repeats)
        return repeat_each(b, x, axis, times);
    return take(b, x, ir_constant(b, GPUD_INT32, SHAPE(a->to), indices), axis);
}

static double filter(const struct resize *r, double distance)
{
    const double d = fabs(distance), a = r->cubic_a;
    if (r->mode == LINEAR)
        return fmax(1 - d, 0);
    if (d <= 1)
        return ((a + 2) * d - (a + 3)) * d * d + 1;
    return d < 2 ? a * (((d - 5) * d + 8) * d - 4) : 0;
}

/* Fills the taps of output `i` in tables that are [taps, outputs]. */
static void fill_taps(const struct resize *r, const struct axis *a, int64_t i, int64_t reach,
                      int32_t *indices, double *weights)
{
    const double x = source(r, a, i), shrink = r->antialias ? fmin(a->scale, 1) : 1;
    double sum = 0;
    for (int64_t tap = 0; tap < 2 * reach; tap++) {
        const double at = floor(x) + (double)(tap + 1 - reach);
        const int32_t index = inside(a, at);
        const double weight = r->excludes_outside && index != at ? 0 : filter(r, (at - x) * shrink);
        indices[tap * a->to + i] = index;
        weights[tap * a->to + i] = weight;
        sum += weight;
    }
    for (int64_t tap = 0; tap < 2 * reach && sum != 0; tap++)
        weights[tap * a->to + i] /= sum;
}

static struct value *weigh(struct builder *b, struct value *x, int axis, struct shape shape,
                           const int32_t *indices, const double *weights)
{
    x = take(b, x, ir_constant(b, GPUD_INT32, shape, indices), axis);
    struct value *factors = ir_cast(b, ir_constant(b, GPUD_FLOAT64, shape, weights), x->dtype);
    return multiply(b, x, along_axis(b, factors, axis, x->shape.rank));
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
    const int64_t taps = 2 * (int64_t)reach;
    int32_t *indices = builder_alloc(b, (size_t)(taps * a->to), sizeof *indices);
    double *weights = builder_alloc(b, (size_t)(taps * a->to), sizeof *weights);
    if (!indices || !weights)
        return x;
    for (int64_t i = 0; i < a->to; i++)
        fill_taps(r, a, i, taps / 2, indices, weights);

    if (taps > MAX_UNROLLED_TAPS) {
        x = weigh(b, x, axis, SHAPE(taps, a->to), indices, weights);
        return squeeze(b, ir_reduce(b, MAP_ADD, x, 1U << axis), 1U << axis);
    }
    struct value *sum = weigh(b, x, axis, SHAPE(a->to), indices, weights);
    for (int64_t first = a->to; first < taps * a->to; first += a->to)
        sum = add(b, sum, weigh(b, x, axis, SHAPE(a->to), indices + first, weights + first));
    return sum;
}

static bool changes(const struct resize *r, const struct axis *a)
{
    return a->to != a->from || a->scale != 1 ||
           (r->mapping == CROP && (a->start != 0 || a->end != 1));
}

/* Puts `fill` where a crop's outputs lie outside the input. */
static struct value *extrapolate(struct builder *b, const struct resize *r, struct value *x,
                                 int axis, double fill)
{
    const struct axis *a = &r->axes[axis];
    uint8_t *outside = builder_alloc(b, (size_t)a->to, 1);
    if (!outside)
        return x;
    for (int64_t i = 0; i < a->to; i++)
        outside[i] = source(r, a, i) < 0 || source(r, a, i) > (float)(a->from - 1);
    struct value *mask = ir_constant(b, GPUD_BOOL, SHAPE(a->to), outside);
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

static void set_sizes(struct builder *b, const struct node *node, const struct chosen *c,
                      struct value *input)
{
    enum {
        STRETCH,
        NOT_LARGER,
        NOT_SMALLER
    };
    const int policy =
        attr_choice(b, node, "keep_aspect_ratio_policy", "stretch not_larger not_smaller");
    int64_t sizes[MAX_RANK];
    if (!check_count(b, "sizes", fold_sizes(b, input, sizes, MAX_RANK), c->count))
        return;
    float common = NAN;
    for (int i = 0; i < c->count; i++) {
        struct axis *a = c->axes[i];
        const float scale = sizes[i] == a->from ? 1 : (float)sizes[i] / (float)a->from;
        if (policy == STRETCH)
            *a = (struct axis){a->from, sizes[i], scale, a->start, a->end};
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
    const float *region = r.mapping == CROP && given(node, 1)
                              ? fold_floats(b, given(node, 1), "values in roi", 2 * c.count)
                              : NULL;
    for (int i = 0; region && i < c.count; i++) {
        c.axes[i]->start = region[i];
        c.axes[i]->end = region[c.count + i];
    }
    if (given(node, 3)) {
        set_sizes(b, node, &c, given(node, 3));
    } else {
        set_scales(b, &c, fold_floats(b, given(node, 2), "scales", c.count));
        if (r.mapping == CORNERS && node->opset >= 19 && given(node, 2) && given(node, 2)->varies)
            refuse_unclear_corners(b, &c);
    }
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
