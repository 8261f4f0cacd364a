/* products.c: matrix products and convolutions.
 *
 * PRIM_MATMUL is always [batches, m, k] times [batches, k, n], on floats.
 */
#include <inttypes.h>

#include "ir/graph.h"

static struct value *add_product(struct builder *b, enum prim prim, struct value *left,
                                 struct value *right, gpud_dtype dtype, struct shape shape,
                                 struct attributes attr)
{
    if (value_count(left) == 0 || value_count(right) == 0)
        return ir_expand(b, ir_int(b, dtype, 0), shape);
    return graph_add(b,
                     &(struct value){.prim = prim,
                                     .dtype = dtype,
                                     .shape = shape,
                                     .attr = attr,
                                     .operand_count = PRODUCT_OPERANDS,
                                     .operands = (struct value *[PRODUCT_OPERANDS]){left, right}});
}

static struct value *batched_product(struct builder *b, struct value *x, struct value *y,
                                     gpud_dtype dtype, int64_t batches, int64_t m, int64_t k,
                                     int64_t n)
{
    if (!dtype_is_float(x->dtype)) {
        struct value *terms = map2(b, MAP_MUL, ir_reshape(b, x, SHAPE(batches, m, k, 1)),
                                   ir_reshape(b, y, SHAPE(batches, 1, k, n)));
        return ir_reduce(b, MAP_ADD, terms, 1U << 2);
    }
    return add_product(b, PRIM_MATMUL, ir_reshape(b, x, SHAPE(batches, m, k)),
                       ir_reshape(b, y, SHAPE(batches, k, n)), dtype, SHAPE(batches, m, n),
                       (struct attributes){0});
}

static struct shape leading_axes(struct shape shape)
{
    shape.rank -= 2;
    return shape;
}

static struct shape with_matrix(struct shape leading, int64_t rows, int64_t columns)
{
    leading.dims[leading.rank++] = rows;
    leading.dims[leading.rank++] = columns;
    return leading;
}

static struct value *transposed(struct builder *b, struct value *x)
{
    return ir_move_axis(b, x, x->shape.rank - 1, x->shape.rank - 2);
}

static bool holds_positions(const struct value *x)
{
    while (value_only_moves(x))
        x = x->operands[0];
    return value_is_map(x, MAP_CAST) && x->dtype == GPUD_FLOAT32 && value_is_index(x->operands[0]);
}

static struct value *multiply(struct builder *b, struct value *x, struct value *y, bool wide)
{
    if (!graph_can_add(b, (struct value *[]){x, y}, 2))
        return graph_failure(b);
    if (x->dtype != y->dtype || x->shape.rank < 2 || y->shape.rank < 2 ||
        x->shape.dims[x->shape.rank - 1] != y->shape.dims[y->shape.rank - 2])
        return builder_fail(b, GPUD_INVALID, "cannot multiply %s %s by %s %s", dtype_name(x->dtype),
                            shape_label(&x->shape).chars, dtype_name(y->dtype),
                            shape_label(&y->shape).chars);
    int64_t m = x->shape.dims[x->shape.rank - 2], k = x->shape.dims[x->shape.rank - 1];
    int64_t n = y->shape.dims[y->shape.rank - 1];
    struct shape x_leading = leading_axes(x->shape), y_leading = leading_axes(y->shape);
    struct shape leading = ir_broadcast(b, x_leading, y_leading);

    /* Checks the result's size, so that the products below cannot overflow. */
    ir_expand(b, ir_int(b, x->dtype, 0), with_matrix(leading, m, n));
    if (builder_failed(b))
        return graph_failure(b);
    /* A rotary embedding's angles are such an outer product, and need all of float32's digits. */
    if (k == 1 && (holds_positions(x) || holds_positions(y)))
        return map2(b, MAP_MUL, x, y);
    gpud_dtype dtype = wide && dtype_is_half(x->dtype) ? GPUD_FLOAT32 : x->dtype;
    int64_t batches = shape_count(&leading);
    bool one_x = shape_count(&x_leading) == 1, one_y = shape_count(&y_leading) == 1;

    /* Weights that share their other operand stand side by side. */
    if (one_x && !one_y && x->varies && !y->varies) {
        struct value *beside = ir_move_axis(b, ir_reshape(b, y, SHAPE(batches, k, n)), 0, 1);
        struct value *all = batched_product(b, x, beside, dtype, 1, m, k, batches * n);
        return ir_reshape(b, ir_move_axis(b, ir_reshape(b, all, SHAPE(m, batches, n)), 1, 0),
                          with_matrix(leading, m, n));
    }
    /* A matrix that serves all batches goes on the right, where they merge into its rows. */
    if (one_x && (!one_y || (!x->varies && y->varies))) {
        struct value *flipped =
            batched_product(b, transposed(b, y), transposed(b, x), dtype, 1, batches * n, k, m);
        return transposed(b, ir_reshape(b, flipped, with_matrix(leading, n, m)));
    }
    struct value *product = one_y ? batched_product(b, x, y, dtype, 1, batches * m, k, n)
                                  : batched_product(b, ir_expand(b, x, with_matrix(leading, m, k)),
                                                    ir_expand(b, y, with_matrix(leading, k, n)),
                                                    dtype, batches, m, k, n);
    return ir_reshape(b, product, with_matrix(leading, m, n));
}

struct value *ir_matmul(struct builder *b, struct value *x, struct value *y)
{
    return multiply(b, x, y, false);
}

struct value *ir_matmul_wide(struct builder *b, struct value *x, struct value *y)
{
    return multiply(b, x, y, true);
}

struct value *ir_conv(struct builder *b, struct value *x, struct value *filters,
                      const struct conv_geometry *geometry)
{
    if (!graph_can_add(b, (struct value *[]){x, filters}, 2))
        return graph_failure(b);
    const int last = CONV_AXES + 1;
    int64_t groups = geometry->groups;
    if (x->dtype != filters->dtype || !dtype_is_float(x->dtype) || x->shape.rank != last + 1 ||
        filters->shape.rank != last + 1 || groups < 1 || x->shape.dims[last] % groups != 0 ||
        x->shape.dims[last] / groups != filters->shape.dims[last] ||
        filters->shape.dims[0] % groups != 0)
        return builder_fail(b, GPUD_INVALID,
                            "cannot convolve %s %s with %s filters %s in %" PRId64
                            " groups (channels last)",
                            dtype_name(x->dtype), shape_label(&x->shape).chars,
                            dtype_name(filters->dtype), shape_label(&filters->shape).chars, groups);

    struct shape shape = x->shape;
    shape.dims[last] = filters->shape.dims[0];
    for (int i = 0; i < CONV_AXES; i++) {
        int64_t stride = geometry->strides[i], dilation = geometry->dilations[i];
        int64_t pad = geometry->pads[i], size = filters->shape.dims[i + 1];
        if (min_i64(stride, min_i64(dilation, size)) < 1 || pad < 0 ||
            max_i64(max_i64(stride, dilation), max_i64(pad, size)) > INT32_MAX / 4)
            return builder_fail(b, GPUD_INVALID, "a stride, dilation, pad or size is out of range");
        int64_t length = x->shape.dims[i + 1] + 2 * pad + geometry->more_after[i],
                reach = (size - 1) * dilation + 1;
        if (reach > length)
            return builder_fail(b, GPUD_INVALID,
                                "a filter that spans %" PRId64
                                " does not fit a padded length of %" PRId64,
                                reach, length);
        shape.dims[i + 1] = (length - reach) / stride + 1;
    }
    return add_product(b, PRIM_CONV, x, filters, x->dtype, shape,
                       (struct attributes){.conv = *geometry});
}
