/* Operators that read a shape, or give the same elements another one. */
#include <inttypes.h>

#include "onnx/agreement.h"
#include "onnx/formula.h"
#include "onnx/operators.h"

static int clamped_axis(int64_t axis, int rank)
{
    return (int)min_i64(max_i64(axis < 0 ? axis + rank : axis, 0), rank);
}

static struct value *lower_shape(struct builder *b, const struct node *node)
{
    const struct shape *shape = &node_input(b, node, 0)->shape;
    int start = clamped_axis(attr_int(b, node, "start", 0), shape->rank);
    int end = clamped_axis(attr_int(b, node, "end", shape->rank), shape->rank);
    return ir_sizes(b, shape->dims + start, end > start ? end - start : 0);
}

static struct value *lower_size(struct builder *b, const struct node *node)
{
    int64_t count = value_count(node_input(b, node, 0));
    return ir_reshape(b, ir_sizes(b, &count, 1), SCALAR_SHAPE);
}

static struct value *lower_reshape(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    const struct shape asked = node_sizes(b, node, 1);
    struct shape shape = asked;
    bool zero_copies = !attr_int(b, node, "allowzero", 0);
    int free_axis = -1;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (shape.dims[axis] == 0 && zero_copies) {
            shape.dims[axis] = axis < x->shape.rank ? x->shape.dims[axis] : -1;
        } else if (shape.dims[axis] == -1 && free_axis < 0) {
            free_axis = axis;
            shape.dims[axis] = 1;
        }
    }
    size_t known;
    const bool is_valid =
        shape_bytes(&shape, 1, &known, NULL) == GPUD_OK && (free_axis < 0 || known > 0);
    if (is_valid && agreement_is_needed(b))
        return agreement_reshape(b, node, x, shape, free_axis);
    if (!is_valid || (free_axis >= 0 && value_count(x) % (int64_t)known != 0))
        return builder_fail(b, GPUD_INVALID, "cannot reshape %s to %s",
                            shape_label(&x->shape).chars, shape_label(&asked).chars);
    if (free_axis >= 0)
        shape.dims[free_axis] = value_count(x) / (int64_t)known;
    return ir_reshape(b, x, shape);
}

static struct value *lower_flatten(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    int rank = x->shape.rank;
    int axis = attr_int(b, node, "axis", 1) == rank ? rank : attr_axis(b, node, "axis", 1, rank);
    return ir_reshape(b, x,
                      SHAPE(shape_span(&x->shape, 0, axis), shape_span(&x->shape, axis, rank)));
}

static struct value *lower_squeeze(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    int64_t list[MAX_RANK];
    int count = node_ints(b, node, "axes", 1, list, MAX_RANK);
    unsigned axes = normal_axes(b, list, count, x->shape.rank);
    for (int axis = 0; count == 0 && axis < x->shape.rank; axis++)
        if (builder_require_fixed(b, x->shape.dims[axis]) && x->shape.dims[axis] == 1)
            axes |= 1U << axis;
    return squeeze(b, x, axes);
}

static struct value *lower_unsqueeze(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    if (!node_optional(node, 1))
        attr_require(b, node, "axes");
    int64_t list[MAX_RANK];
    int count = node_ints(b, node, "axes", 1, list, MAX_RANK);
    unsigned axes = normal_axes(b, list, count, x->shape.rank + count);
    for (int axis = 0; axes >> axis; axis++)
        x = axes >> axis & 1 ? unsqueeze(b, x, axis) : x;
    return x;
}

static struct value *lower_transpose(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    int rank = x->shape.rank, order[MAX_RANK] = {0};
    size_t count;
    const int64_t *perm = attr_ints(b, node, "perm", &count);
    if (count && count != (size_t)rank)
        return builder_fail(b, GPUD_INVALID, "attribute 'perm' has %zu axes; the input has %d",
                            count, rank);
    for (int i = 0; i < rank; i++)
        order[i] = count ? normal_axis(b, perm[i], rank) : rank - 1 - i;
    return ir_permute(b, x, order);
}

static struct value *lower_expand(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    const struct shape shape = node_sizes(b, node, 1);
    if (agreement_is_needed(b))
        x = agreement_broadcast(b, node, x, shape);
    return ir_expand(b, x, ir_broadcast(b, x->shape, shape));
}

static struct value *lower_tile(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    struct shape repeats = node_sizes(b, node, 1);
    if (repeats.rank != x->shape.rank)
        return builder_fail(b, GPUD_INVALID, "there are %d repeats for the shape %s", repeats.rank,
                            shape_label(&x->shape).chars);
    for (int axis = 0; axis < repeats.rank; axis++)
        x = merge_axes(b, repeat_axis(b, x, axis, repeats.dims[axis]), axis, axis + 2);
    return x;
}

/* The side of a block; 1 on failure. */
static int64_t block_size(struct builder *b, const struct node *node)
{
    int64_t size = attr_int(b, node, "blocksize", 0);
    if (size < 1 || size > INT16_MAX)
        builder_fail(b, GPUD_INVALID, "attribute 'blocksize' is %" PRId64, size);
    return require_rank(b, node_input(b, node, 0), "the input", 4, 4) ? size : 1;
}

static struct value *lower_depth_to_space(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    int64_t side = block_size(b, node), area = side * side, channels = x->shape.dims[1] / area;
    if (attr_choice(b, node, "mode", "DCR CRD") == 0)
        x = ir_move_axis(b, split_axis(b, x, 1, area, channels), 1, 2);
    else
        x = split_axis(b, x, 1, channels, area);
    x = ir_permute(b, split_axis(b, x, 2, side, side), (int[]){0, 1, 4, 2, 5, 3});
    return merge_axes(b, merge_axes(b, x, 4, 6), 2, 4);
}

static struct value *lower_space_to_depth(struct builder *b, const struct node *node)
{
    static const int orders[2][6] = {{0, 3, 5, 1, 2, 4}, {0, 1, 3, 5, 2, 4}};
    struct value *x = node_input(b, node, 0);
    int64_t side = block_size(b, node), height = x->shape.dims[2], width = x->shape.dims[3];
    x = split_axis(b, split_axis(b, x, 3, width / side, side), 2, height / side, side);
    return merge_axes(b, ir_permute(b, x, orders[attr_choice(b, node, "mode", "DCR CRD")]), 1, 4);
}

const struct op_def shape_ops[] = {
    {"DepthToSpace", .inputs = {1, 1}, .attributes = "blocksize mode",
     .lower = lower_depth_to_space},
    {"Expand", .inputs = {2, 2}, .lower = lower_expand},
    {"Flatten", .inputs = {1, 1}, .attributes = "axis", .lower = lower_flatten},
    {"Reshape", .inputs = {2, 2}, .attributes = "allowzero", .lower = lower_reshape},
    {"Shape", .inputs = {1, 1}, .attributes = "start end", .lower = lower_shape},
    {"Size", .inputs = {1, 1}, .lower = lower_size},
    {"SpaceToDepth", .inputs = {1, 1}, .attributes = "blocksize mode",
     .lower = lower_space_to_depth},
    {"Squeeze", .inputs = {1, 2}, .attributes = "axes", .lower = lower_squeeze},
    {"Tile", .inputs = {2, 2}, .lower = lower_tile},
    {"Transpose", .inputs = {1, 1}, .attributes = "perm", .lower = lower_transpose},
    {"Unsqueeze", .inputs = {1, 2}, .attributes = "axes", .lower = lower_unsqueeze},
    {0},
};
