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

const struct op_def matrix_ops[] = {
    {"Einsum", .inputs = {1, VARIADIC}, .attributes = "equation", .lower = lower_einsum},
    {"Gemm", .inputs = {2, 3}, .attributes = "alpha beta broadcast transA transB",
     .lower = lower_gemm},
    {"MatMul", .inputs = {2, 2}, .lower = lower_matmul},
    {0},
};
