/* quantized.h: exact products of 8-bit integers, and what the quantized operators share.
 *
 * An 8-bit integer less its zero point is exact in float16, and a sum of products of those is exact
 * in float32 below 2^24. So an integer product is a few float products, over chunks
 * that short. */
#pragma once

#include "onnx/formula.h"
#include "onnx/node.h"

/* Integers less their zero point, as float16. */
struct centered {
    struct value *values;
    int64_t limit; /* None is further from zero. */
};

/* `zero` broadcasts to x, and may be NULL. */
struct centered center(struct builder *b, struct value *x, struct value *zero);

/* As matmul(). The sums are exact: float32 if one chunk was enough, and otherwise int32. */
struct value *integer_matmul(struct builder *b, struct centered x, struct centered y);

/* As ir_conv(), with sums like those of integer_matmul(). */
struct value *integer_conv(struct builder *b, struct centered x, struct centered filters,
                           const struct conv_geometry *geometry);

/* A scale or a zero point of a product's left or right operand, shaped to broadcast. These pass
 * NULL on. */
struct value *by_row(struct builder *b, struct value *given);
struct value *by_column(struct builder *b, struct value *given);

/* (x - zero) * scale, in float32. `zero` may be NULL. */
struct value *dequantize(struct builder *b, struct value *x, struct value *scale,
                         struct value *zero);

struct quantized {
    struct value *values, *scale, *zero;
};

/* As DynamicQuantizeLinear. */
struct quantized quantize_dynamically(struct builder *b, struct value *x);

/* x times w, plus a bias that may be NULL, in the type of the scales. */
struct value *quantized_linear(struct builder *b, struct quantized x, struct quantized w,
                               struct value *bias);

/* Gives x's shape to a parameter that has an element for each `block` positions of an axis. */
struct value *spread_blocks(struct builder *b, struct value *given, const struct value *x, int axis,
                            int64_t block);
