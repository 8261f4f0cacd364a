/* grid.c: sampling an image at coordinates that are data, and making such coordinates. */
#include "compiler/fold.h"
#include "onnx/formula.h"
#include "onnx/operators.h"

#define MAX_GRID_AXES 3

enum mode {
    LINEAR,
    NEAREST,
    CUBIC
};
enum padding {
    ZEROS,
    BORDER,
    REFLECTION
};

struct sampler {
    enum mode mode;
    enum padding padding;
    bool aligned;
};

/* Each is [batch, 1, points, ...], with a last axis for the taps along each axis of the image. */
struct taps {
    struct value *index, *weight, *inside;
};

static struct value *plus(struct builder *b, struct value *x, double number)
{
    return add(b, x, like(b, x, number));
}

static struct value *cubic_weight(struct builder *b, struct value *d)
{
    const double a = -0.75;
    struct value *near =
        plus(b, multiply(b, plus(b, scaled(b, d, a + 2), -(a + 3)), multiply(b, d, d)), 1);
    struct value *far = plus(b, multiply(b, plus(b, multiply(b, plus(b, d, -5), d), 8), d), -4);
    return ir_where(b, map2(b, MAP_LE, d, like(b, d, 1)), near, scaled(b, far, a));
}

/* Mirrors whole coordinates at the centres, if aligned, or else the edges of the outer pixels. */
static struct value *reflect(struct builder *b, struct value *at, int64_t length, bool aligned)
{
    const double edge = aligned ? 0 : 0.5, width = (double)max_i64(length - aligned, 1);
    at = map2(b, MAP_REM, map1(b, MAP_ABS, plus(b, at, edge)), like(b, at, 2 * width));
    return subtract(b, like(b, at, width - edge), map1(b, MAP_ABS, plus(b, at, -width)));
}

/* `x` runs from -1 to 1 across the image, and has size 1 on `axis`, which gets the taps. */
static struct taps axis_taps(struct builder *b, const struct sampler *s, struct value *x,
                             int64_t length, int axis)
{
    x = scaled(b, plus(b, x, 1), (double)(length - s->aligned) / 2);
    x = s->aligned ? x : plus(b, x, -0.5);
    /* Three pixels out, every tap lies outside. An infinity would make the weights NaN. */
    if (s->padding != REFLECTION)
        x = clamp(b, x, like(b, x, -3), like(b, x, (double)length + 2));
    struct value *at = map1(b, MAP_ROUND, x), *weight = like(b, x, 1);
    if (s->mode != NEAREST) {
        struct value *steps = ir_cast(b, ir_iota(b, s->mode == CUBIC ? 4 : 2), x->dtype);
        steps = along_axis(b, plus(b, steps, s->mode == CUBIC ? -1 : 0), axis, x->shape.rank);
        at = map1(b, MAP_FLOOR, x);
        struct value *distance = map1(b, MAP_ABS, subtract(b, subtract(b, x, at), steps));
        weight = s->mode == CUBIC ? cubic_weight(b, distance) : subtract(b, weight, distance);
        at = add(b, at, steps);
    }
    if (s->padding == REFLECTION)
        at = reflect(b, at, length, s->aligned);
    at = ir_cast(b, at, GPUD_INT64);
    struct value *index = clamp(b, at, like(b, at, 0), ir_int(b, GPUD_INT64, length - 1));
    return (struct taps){index, weight, map2(b, MAP_EQ, index, at)};
}

static struct value *lower_grid_sample(struct builder *b, const struct node *node)
{
    const struct sampler s = {
        .mode = attr_choice(b, node, "mode", "linear nearest cubic bilinear nearest bicubic") % 3,
        .padding = attr_choice(b, node, "padding_mode", "zeros border reflection"),
        .aligned = attr_int(b, node, "align_corners", 0) != 0,
    };
    struct value *x = node_input(b, node, 0), *grid = node_input(b, node, 1);
    const int rank = x->shape.rank, axes = rank - 2;
    if (!require_rank(b, x, "the input", 3, 2 + MAX_GRID_AXES) ||
        !require_rank(b, grid, "the grid", rank, rank))
        return x;
    if (grid->shape.dims[0] != x->shape.dims[0] || grid->shape.dims[rank - 1] != axes)
        return builder_fail(b, GPUD_INVALID, "the grid %s does not fit the input %s",
                            shape_label(&grid->shape).chars, shape_label(&x->shape).chars);
    struct shape shape = x->shape;
    for (int a = 0; a < axes; a++)
        shape.dims[2 + a] = grid->shape.dims[1 + a];

    grid = unsqueeze(b, merge_axes(b, widened(b, grid), 1, rank - 1), 1);
    struct taps all = {ir_int(b, GPUD_INT64, 0), like(b, grid, 1), ir_int(b, GPUD_BOOL, 1)};
    for (int a = 0; a < axes && builder_require_fixed(b, x->shape.dims[2 + a]); a++) {
        const int64_t length = x->shape.dims[2 + a];
        struct value *coordinate =
            along_axis(b, ir_slice(b, grid, 3, axes - 1 - a, 1, 1), 0, 3 + axes);
        const struct taps own = axis_taps(b, &s, coordinate, length, 3 + a);
        all.index = add(b, multiply(b, all.index, ir_int(b, GPUD_INT64, length)), own.index);
        all.weight = multiply(b, all.weight, own.weight);
        all.inside = map2(b, MAP_AND, all.inside, own.inside);
    }

    struct value *y = along_axis(b, merge_axes(b, x, 2, rank), 0, 3 + axes);
    y = ir_gather(b, y, all.index, 2);
    if (s.padding == ZEROS)
        y = ir_where(b, all.inside, y, like(b, y, 0));
    if (s.mode != NEAREST) {
        y = ir_cast(b, y, x->dtype == GPUD_FLOAT64 ? x->dtype : grid->dtype);
        y = multiply(b, y, ir_cast(b, all.weight, y->dtype));
        y = ir_reduce(b, MAP_ADD, y, axis_range(3, 3 + axes));
    }
    return ir_reshape(b, ir_cast(b, y, x->dtype), shape);
}

static struct value *lower_affine_grid(struct builder *b, const struct node *node)
{
    struct value *given = node_input(b, node, 0), *theta = widened(b, given);
    const bool aligned = attr_int(b, node, "align_corners", 0) != 0;
    struct shape size;
    size.rank = fold_sizes(b, node_input(b, node, 1), size.dims, MAX_RANK);
    const int axes = size.rank - 2;
    if (axes < 2 || axes > MAX_GRID_AXES ||
        !shape_equal(&theta->shape, &SHAPE(size.dims[0], axes, axes + 1)))
        return builder_fail(b, GPUD_INVALID, "theta, %s, does not fit the size %s",
                            shape_label(&theta->shape).chars, shape_label(&size).chars);

    for (int a = 0; a < axes; a++)
        theta = unsqueeze(b, theta, 1);
    const int last = axes + 2;
    struct value *sum = ir_slice(b, theta, last, axes, 1, 1);
    for (int a = 0; a < axes && builder_require_fixed(b, size.dims[2 + a]); a++) {
        const double length = (double)size.dims[2 + a];
        struct value *at = ir_cast(b, ir_iota(b, size.dims[2 + a]), theta->dtype);
        at = aligned ? scaled(b, at, length > 1 ? 2 / (length - 1) : 0)
                     : scaled(b, plus(b, at, 0.5), 2 / length);
        sum = add(b, sum,
                  multiply(b, ir_slice(b, theta, last, axes - 1 - a, 1, 1),
                           along_axis(b, plus(b, at, -1), 1 + a, last + 1)));
    }
    return ir_cast(b, squeeze(b, sum, 1U << last), given->dtype);
}

const struct op_def grid_ops[] = {
    {"AffineGrid", .inputs = {2, 2}, .attributes = "align_corners", .lower = lower_affine_grid},
    {"GridSample", .inputs = {2, 2}, .attributes = "align_corners mode padding_mode",
     .lower = lower_grid_sample, .limits = "1 to 3 spatial axes"},
    {0},
};
