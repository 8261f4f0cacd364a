/* onnx.h: reads an ONNX file as a source for the compiler.
 *
 * Thread: any. A model does not change once it is loaded.
 */
#pragma once

#include "base/text.h"
#include "compiler/compiler.h"

struct onnx_model;

/* Reads the file and the external data beside it. A malformed graph is GPUD_INVALID. */
gpud_status onnx_load(const char *path, struct onnx_model **out, gpud_error *err);

/* GPUD_UNSUPPORTED if gpud lacks an operator or a type that the model uses. `err` names the first
 * few; `all`, unless NULL, gets a line for each. Only a model that passes may be compiled. */
gpud_status onnx_check(const struct onnx_model *model, struct text *all, gpud_error *err);

const struct source *onnx_source(const struct onnx_model *model);

struct onnx_summary {
    const char *producer; /* Such as "pytorch 2.9.1"; may be empty. */
    int64_t opset;
    size_t node_count, parameter_count, parameter_bytes;
};

struct onnx_summary onnx_summarize(const struct onnx_model *model);

/* Accepts NULL. */
void onnx_free(struct onnx_model *model);
