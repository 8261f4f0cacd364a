/* operators.h: every operator that gpud can lower, by family. Thread: any. */
#pragma once

#include "onnx/node.h"

#define ONNX_DOMAIN "ai.onnx"
#define ML_DOMAIN "ai.onnx.ml"

/* X(name, domain, title). The file ops/name.c defines the table name_ops. */
#define OP_FAMILIES(X) X(elementwise, ONNX_DOMAIN, "Elementwise")

#define X(name, domain, title) extern const struct op_def name##_ops[];
OP_FAMILIES(X)
#undef X

/* NULL if gpud lacks it. */
const struct op_def *operators_find(const char *domain, const char *name);

/* Writes a Markdown table of them all. */
void operators_describe(struct text *out);
