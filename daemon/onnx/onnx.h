/* onnx.h: reads an ONNX file as a source for the compiler.
 *
 * Thread: any. A model does not change once it is loaded.
 */
#pragma once

#include "common/text.h"
#include "compiler/compiler.h"

struct onnx_model;

/* Reads the file and the external data beside it. A malformed graph is GPUD_INVALID. */
gpud_status onnx_load(const char *path, struct onnx_model **out, gpud_error *err);

/* The same for a file's bytes, which are not kept. There can be no external data. */
gpud_status onnx_read(const void *data, size_t bytes, struct onnx_model **out, gpud_error *err);

/* `data` is not NULL, is as long as the shape says, and may be unaligned. */
struct named_tensor {
    const char *name;
    gpud_dtype dtype;
    struct shape shape;
    const void *data;
};

/* Makes a model that has copies of these as its main graph's initializers. Each must match one in
 * name, type and shape, and only those that are not floats may be left out. */
gpud_status onnx_replace_weights(const struct onnx_model *model, const struct named_tensor *weights,
                                 size_t count, struct onnx_model **out, gpud_error *err);

/* Gives the model as a file that holds its initializers. The caller frees `*data`. */
gpud_status onnx_write(const struct onnx_model *model, void **data, size_t *bytes, gpud_error *err);

/* GPUD_UNSUPPORTED if gpud lacks an operator or a type that the model uses. `err` names the first
 * few; `all`, unless NULL, gets a line for each. Only a model that passes may be compiled. */
gpud_status onnx_check(const struct onnx_model *model, struct text *all, gpud_error *err);

/* One thing that gpud cannot do. */
struct lack {
    const char *line; /* The whole refusal, which names the node or the port. */
    const char *op;   /* The node's operator, or NULL. */
    const char *what; /* Such as "the attribute 'mode'". */
    const char *remedy;
};

/* NULL past the last. It belongs to the model. */
const struct lack *onnx_lack(const struct onnx_model *model, size_t index);

const struct source *onnx_source(const struct onnx_model *model);

struct onnx_summary {
    const char *producer;  /* Such as "pytorch 2.9.1"; may be empty. */
    const char *structure; /* The metadata under "gpud.structure"; may be empty. */
    int64_t opset;
    size_t node_count, parameter_count, parameter_bytes;
    struct digest fingerprint; /* Of all that onnx_load() read. */
};

struct onnx_summary onnx_summarize(const struct onnx_model *model);

/* Gives the model another owner, who frees it too. */
struct onnx_model *onnx_share(struct onnx_model *model);

/* Accepts NULL. */
void onnx_free(struct onnx_model *model);
