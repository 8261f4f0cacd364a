/* operators.h: every operator that gpud can lower, by family. Thread: any. */
#pragma once

#include "onnx/node.h"

#define ONNX_DOMAIN "ai.onnx"
#define ML_DOMAIN "ai.onnx.ml"
#define MICROSOFT_DOMAIN "com.microsoft"
#define NEWEST_OPSET 28
#define NEWEST_ML_OPSET 5

/* X(name, domain, title). The file ops/name.c defines the table name_ops. */
#define OP_FAMILIES(X)                                                  \
    X(elementwise, ONNX_DOMAIN, "Elementwise")                          \
    X(activation, ONNX_DOMAIN, "Activations")                           \
    X(reduce, ONNX_DOMAIN, "Reductions")                                \
    X(matrix, ONNX_DOMAIN, "Matrix products")                           \
    X(convolution, ONNX_DOMAIN, "Convolutions")                         \
    X(pooling, ONNX_DOMAIN, "Pooling")                                  \
    X(normalization, ONNX_DOMAIN, "Normalization")                      \
    X(recurrent, ONNX_DOMAIN, "Recurrent layers")                       \
    X(attention, ONNX_DOMAIN, "Attention")                              \
    X(resize, ONNX_DOMAIN, "Resizing")                                  \
    X(grid, ONNX_DOMAIN, "Sampling grids")                              \
    X(regions, ONNX_DOMAIN, "Regions and patches")                      \
    X(bits, ONNX_DOMAIN, "Bits")                                        \
    X(loss, ONNX_DOMAIN, "Losses")                                      \
    X(fourier, ONNX_DOMAIN, "Fourier transforms")                       \
    X(shape, ONNX_DOMAIN, "Shapes")                                     \
    X(slice, ONNX_DOMAIN, "Slicing and padding")                        \
    X(index, ONNX_DOMAIN, "Indexing")                                   \
    X(constant, ONNX_DOMAIN, "Constants")                               \
    X(random, ONNX_DOMAIN, "Sampling")                                  \
    X(control, ONNX_DOMAIN, "Control")                                  \
    X(loop, ONNX_DOMAIN, "Loops")                                       \
    X(selection, ONNX_DOMAIN, "Shapes from data")                       \
    X(sequence, ONNX_DOMAIN, "Sequences and optional values")           \
    X(quantize, ONNX_DOMAIN, "Quantization")                            \
    X(trees, ML_DOMAIN, "Tree ensembles")                               \
    X(tabular, ML_DOMAIN, "Linear models and features")                 \
    X(svm, ML_DOMAIN, "Support vector machines")                        \
    X(fused, MICROSOFT_DOMAIN, "`com.microsoft`, fused")                \
    X(fused_attention, MICROSOFT_DOMAIN, "`com.microsoft`, attention")  \
    X(grouped_attention, MICROSOFT_DOMAIN, "`com.microsoft`, decoders") \
    X(qlinear, MICROSOFT_DOMAIN, "`com.microsoft`, quantized")

#define X(name, domain, title) extern const struct op_def name##_ops[];
OP_FAMILIES(X)
#undef X

/* NULL if gpud lacks it. */
const struct op_def *operators_find(const char *domain, const char *name);

/* Writes a Markdown table of them all. */
void operators_describe(struct text *out);
