/* reader.h: what the parts of onnx_load() share while they turn messages into a model.
 *
 * Thread: the one that loads. A malformed file is an error. What is valid but unsupported is only
 * noted, so that onnx_check() can list all of it.
 */
#pragma once

#include <stdatomic.h>

#include "common/onnx_files.h"
#include "onnx.pb-c.h"
#include "onnx/decoder.h"
#include "onnx/graph.h"
#include "onnx/onnx.h"

struct initializer {
    const char *name;
    const struct tensor *tensor; /* NULL unless it has the type that the file says. */
};

struct onnx_model {
    struct source source;
    atomic_size_t other_owners;
    struct onnx_summary summary;
    struct graph graph;
    size_t slot_count;

    size_t initializer_count; /* Of the main graph, in the file's order. */
    struct initializer *initializers;
    ProtobufCBinaryData skeleton; /* The file without their values. */
    size_t content_bytes;         /* Of the file and its external data. */

    size_t string_count; /* Of those that it can compute. */
    const char **strings;

    size_t lack_count;
    struct lack *lacks;

    /* These hold everything above. */
    struct region region;
    struct decoder decoder;
};

struct onnx_reader {
    struct onnx_model *model;
    struct files files;
    struct names functions;  /* Each Pb__Function, under its domain, name and overload. */
    struct names strings;    /* The set of the model's. */
    size_t expansion_bytes;  /* How much more of their bodies may be expanded. */
    int depth;               /* Of nested graphs and calls. */
    struct region temporary; /* Lasts until the model is read. */
    gpud_error *err;
    bool named_node; /* The error says which node it is about. */
};

/* NULL if out of memory. */
const char *reader_format(struct region *region, const char *pattern, ...) PRINTF_LIKE(2, 3);

/* Notes that `subject` has `what`, which gpud lacks. `op` is NULL unless it is a node. */
gpud_status reader_note_lack(struct onnx_reader *r, const char *subject, const char *op,
                             const char *what);

/* Their outputs have the type of their data, whatever it is. */
#define MOVING_OPERATORS                                                                   \
    "ArrayFeatureExtractor Compress Concat Expand Flatten Gather GatherElements GatherND " \
    "Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze Where"

/* Visits the nodes in order, each before its nested graphs, and the outputs of those graphs. Does
 * nothing if gpud lacks a part of the model already. */
struct follower {
    gpud_status (*node)(struct onnx_reader *r, struct graph_node *n);
    gpud_status (*nested_output)(struct onnx_reader *r, const struct slot *slot,
                                 const char *origin);
};
gpud_status reader_follow(struct onnx_reader *r, struct follower follower);

/* ---- onnx.c ---- */

/* Gives the reader an empty model, with the budgets of a file this size. */
gpud_status reader_begin(struct onnx_reader *r, size_t file_bytes);

/* Reads the message unless `status` is a failure, and frees it and the reader in any case. */
gpud_status reader_end(struct onnx_reader *r, gpud_status status, Pb__Model *proto,
                       struct onnx_model **out);

/* ---- initializers.c ---- */

/* Fills in the model's skeleton, after its graph. */
gpud_status read_skeleton(struct onnx_reader *r, const Pb__Model *proto);

/* ---- read_graph.c ---- */

/* Fills in the model's graph. */
gpud_status read_main_graph(struct onnx_reader *r, const Pb__Model *proto);

/* ---- read_tensor.c ---- */

/* NULL if gpud has the element type; otherwise such as "the type complex64". */
const char *reader_lacks_dtype(int64_t number);

/* For a type that gpud has. A float initializer is a weight, and so is any large tensor. */
gpud_status read_tensor(struct onnx_reader *r, const Pb__Tensor *proto, bool is_initializer,
                        const struct tensor **out);

/* ---- read_attribute.c ---- */

enum attribute_type reader_attribute_type(const Pb__Attribute *proto);

/* What gpud lacks to hold the attribute's value, or NULL. */
const char *reader_lacks_attribute(const char *name, const Pb__Attribute *proto);

/* Each gets a terminator. NULL if out of memory. */
const char **reader_copy_strings(struct region *region, const ProtobufCBinaryData *strings,
                                 size_t count);

/* For an attribute that gpud can hold, other than a graph. Leaves the name alone. */
gpud_status read_attribute(struct onnx_reader *r, const Pb__Attribute *proto,
                           struct attribute *out);

/* ---- read_ports.c ---- */

/* Fills in the model's signature, after its graph. */
gpud_status read_ports(struct onnx_reader *r, const Pb__Graph *proto);

/* ---- read_narrow.c ---- */

/* Marks the slots and nodes that have narrow types, after the ports. */
gpud_status read_narrow_types(struct onnx_reader *r);

/* ---- strings.c ---- */

/* Adds a string, which the model owns, to those that it can compute. */
gpud_status reader_note_string(struct onnx_reader *r, const char *text);

/* Checks what is done with strings and fills in the signature's table, after the ports. */
gpud_status read_strings(struct onnx_reader *r);
