/* graph.h: a model's nodes, with names resolved and functions expanded, ready to be lowered.
 *
 * Thread: any, once it is read. Ownership: all of it belongs to the model.
 */
#pragma once

#include "onnx/node.h"

/* A named tensor. Numbers are unique in a model, its nested graphs included. Where an input or an
 * output is left out, there is NULL in place of a slot. */
struct slot {
    size_t number;
    const struct tensor *initializer; /* Or NULL. */
    const struct narrow_type *narrow; /* Or NULL. */

    /* The rest is for reading the file. */
    struct graph *owner;
    struct graph_node *producer; /* NULL for an input or an initializer. */
    bool is_used, is_string;
    const char *lacks; /* Why gpud cannot hold this initializer; or NULL. */
};

struct graph_node {
    struct node node;   /* With no values. */
    const char *origin; /* Such as "node 'fc1' (Gemm)". */
    struct slot **inputs, **outputs;
    size_t capture_count;
    struct slot **captures; /* What its nested graphs read from the graph that it is in. */
    int lazy_depth;         /* 0 unless it is lowered only when it is read; see masked_updates.h. */

    /* For sorting. */
    enum {
        UNSEEN,
        OPEN,
        SORTED
    } state;
    size_t next_need;
    struct graph_node *needed_by;
};

struct graph {
    size_t input_count, output_count, node_count;
    struct slot **inputs; /* NULL for one that has an initializer. */
    struct slot **outputs;
    struct graph_node **nodes;

    /* While it is read: the captures of the node at hand. */
    size_t capture_count;
    struct slot **captures;
};

/* The node that makes the slot if its operator is one of `names`, or NULL. Accepts NULL. */
static inline const struct graph_node *slot_made_by(const struct slot *slot, const char *names)
{
    const struct graph_node *n = slot ? slot->producer : NULL;
    return n && n->node.op && node_is(&n->node, names) ? n : NULL;
}

static inline bool slot_is_lazy(const struct slot *slot)
{
    return slot && slot->producer && slot->producer->lazy_depth > 0;
}

/* Puts each node after those that it needs, and drops what no output needs. Fails on a cycle. */
gpud_status graph_sort(struct graph *graph, gpud_error *err);

/* How many inputs, captures and outputs of the graph are this slot. */
size_t graph_use_count(const struct graph *graph, const struct slot *slot);

/* The slots of the graph's inputs and captures are set. `taken`
 * is as in struct node. Sets all the outputs, even on failure. */
void graph_lower(struct builder *b, const struct graph *graph, struct model_lowering *lowering,
                 struct value *taken, struct value **outputs);

/* While its graph is being lowered. This lowers a lazy node. */
struct value *graph_slot_value(struct builder *b, const struct slot *slot,
                               struct model_lowering *lowering, struct value *taken);

/* As graph_lower(), for a nested graph, with a value for each of its inputs. */
void graph_call(struct builder *b, const struct graph *graph, struct model_lowering *lowering,
                struct value *taken, struct value *const *inputs, struct value **outputs);

/* The attribute "body", which must have this many inputs and outputs. NULL on failure. */
const struct graph *graph_body(struct builder *b, const struct node *node, size_t inputs,
                               size_t outputs);

/* A weight or a constant, as the tensor says. */
struct value *graph_lower_tensor(struct builder *b, const struct tensor *tensor);
