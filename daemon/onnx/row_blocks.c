#include "onnx/row_blocks.h"

#include "compiler/fold.h"
#include "onnx/formula.h"

struct value *row_blocks_join(struct builder *b, struct value **parts, size_t count, int axis)
{
    int64_t block = 0;
    for (size_t i = 0; i < count; i++)
        block = gcd(block, axis < parts[i]->shape.rank ? parts[i]->shape.dims[axis] : 1);
    if (count == 1 || block == 0 || !builder_counts_rows(b, block))
        return ir_concat(b, parts, count, axis);
    for (size_t i = 0; i < count; i++)
        parts[i] = split_axis(b, parts[i], axis, parts[i]->shape.dims[axis] / block, block);
    return merge_axes(b, ir_concat(b, parts, count, axis), axis, axis + 2);
}

struct value *row_blocks_slice(struct builder *b, struct value *x, int axis, int64_t start,
                               int64_t count)
{
    const int64_t size = x->shape.dims[axis];
    if (!builder_counts_rows(b, size) || start < 0 || count < 0) {
        builder_require_fixed(b, count);
        return ir_slice(b, x, axis, start, count, 1);
    }
    const int64_t block = gcd(size, gcd(start, count));
    if (!builder_counts_rows(b, block))
        builder_require_fixed(b, size);
    x = ir_slice(b, split_axis(b, x, axis, size / block, block), axis, start / block, count / block,
                 1);
    return merge_axes(b, x, axis, axis + 2);
}

struct value *row_blocks_dividend(struct builder *b, struct value *x, struct value *divisor)
{
    if (!builder_is_symbolic(b) || x->dtype != GPUD_INT64 || x->varies || x->is_weight ||
        !value_is_map(x, MAP_ADD) || !is_literal(x->operands[1]) || !is_literal(divisor))
        return x;
    const int64_t added = element_get_int(x->dtype, x->operands[1]->data, 0),
                  parts = element_get_int(divisor->dtype, divisor->data, 0);
    int64_t size = 0;
    if (added <= 0 || added >= parts || fold_sizes(b, x->operands[0], &size, 1) != 1)
        return x;
    const bool divides = size > 0 && builder_counts_rows(b, size) && size % parts == 0;
    return divides ? x->operands[0] : x;
}
