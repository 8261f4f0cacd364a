/* Matrix products. */
#include <math.h>

#include "onnx/einsum.h"
#include "onnx/formula.h"
#include "onnx/operators.h"

static struct value *gemm_operand(struct builder *b, const struct node *node, size_t index)
{
    struct value *x = node_input(b, node, index);
    require_rank(b, x, index == 0 ? "input A" : "input B", 2, 2);
    return attr_int(b, node, index == 0 ? "transA" : "transB", 0) ? ir_move_axis(b, x, 0, 1) : x;
}

static struct value *lower_gemm(struct builder *b, const struct node *node)
{
    struct value *left = gemm_operand(b, node, 0), *addend = node_optional(node, 2);
    struct value *product = ir_matmul(b, left, gemm_operand(b, node, 1));
    double alpha = attr_float(b, node, "alpha", 1), beta = attr_float(b, node, "beta", 1);
    if (!dtype_is_float(left->dtype) && (alpha != trunc(alpha) || beta != trunc(beta)))
        return builder_fail(b, GPUD_UNSUPPORTED, "integers need whole numbers as alpha and beta");

    product = scaled(b, product, alpha);
    if (!addend || beta == 0)
        return product;
    return add(b, product, ir_expand(b, scaled(b, addend, beta), product->shape));
}

static struct value *lower_matmul(struct builder *b, const struct node *node)
{
    return matmul(b, node_input(b, node, 0), node_input(b, node, 1));
}

static struct value *lower_einsum(struct builder *b, const struct node *node)
{
    attr_require(b, node, "equation");
    for (size_t i = 0; i < node->input_count; i++)
        node_input(b, node, i);
    if (builder_failed(b))
        return node_input(b, node, 0);
    return einsum(b, attr_string(b, node, "equation", ""), node->inputs, node->input_count);
}

/* Gaussian elimination. Each turn takes the row with the greatest element in its column as the
 * pivot, and clears that column in the rows that are left. */
static struct value *lower_det(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    const int columns = x->shape.rank - 1, rows = columns - 1;
    if (!require_rank(b, x, "the input", 2, MAX_RANK) ||
        x->shape.dims[rows] != x->shape.dims[columns])
        return builder_fail(b, GPUD_INVALID, "the matrices of %s are not square",
                            shape_label(&x->shape).chars);
    const unsigned both = axis_range(rows, columns + 1);
    struct value *wide = widened(b, x), *at = positions(b, x, rows), *zero = like(b, wide, 0);
    struct value *ones = ir_expand(b, like(b, wide, 1), ir_reduce(b, MAP_ADD, wide, both)->shape);
    struct value *turn = ir_loop_begin(b, x->shape.dims[rows]);
    struct value *now[] = {ir_carried(b, turn, wide), ir_carried(b, turn, ones)};
    struct value *step = ir_at_turn(b, turn, at, rows, false), *is_left = map2(b, MAP_LE, step, at);

    struct value *column = ir_gather(b, now[0], step, columns);
    struct value *best = arg_extreme(
        b, MAP_MAX, ir_where(b, is_left, map1(b, MAP_ABS, column), like(b, wide, -1)), rows, false);
    struct value *pivot = ir_gather(b, column, best, rows);
    struct value *source = ir_where(b, map2(b, MAP_EQ, at, best), step, at);
    struct value *factors = divide_unless_zero(b, ir_gather(b, column, source, rows), pivot);
    factors = ir_where(b, map2(b, MAP_LT, step, at), factors, zero);
    struct value *next[] = {
        subtract(b, ir_gather(b, now[0], source, rows),
                 multiply(b, factors, ir_gather(b, now[0], best, rows))),
        multiply(b, now[1],
                 ir_where(b, map2(b, MAP_EQ, best, step), pivot, map1(b, MAP_NEG, pivot))),
    };
    struct value *loop = ir_loop_end(b, turn, &(struct loop_body){2, 0, now, next});
    return ir_cast(b, squeeze(b, ir_loop_final(b, loop, 1), both), x->dtype);
}

const struct op_def matrix_ops[] = {
    {"Det", .inputs = {1, 1}, .lower = lower_det},
    {"Einsum", .inputs = {1, VARIADIC}, .attributes = "equation", .lower = lower_einsum},
    {"Gemm", .inputs = {2, 3}, .attributes = "alpha beta broadcast transA transB",
     .lower = lower_gemm},
    {"MatMul", .inputs = {2, 2}, .lower = lower_matmul},
    {0},
};
