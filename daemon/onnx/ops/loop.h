/* loop.h: a Loop node, and what its body does with the values that it carries. */
#pragma once

#include "onnx/graph.h"

/* The body's inputs before the carried ones, and Loop's own. */
enum {
    IN_TRIPS,
    IN_CONDITION,
    FIRST_CARRIED
};

struct loop_node {
    const struct node *node;
    const struct graph *body;
    size_t carried_count, stacked_count;
    struct value *const *initial;
    struct value *limit, *condition;  /* Scalars. */
    struct value **inputs, **outputs; /* Of the body, in its latest lowering. */
    struct value **results;           /* The carried values at the end, and the stacked ones. */

    /* If it is set, the carried values are these buffers (loop_buffers.h), and not the node's. */
    const struct loop_buffers *buffers;
};

/* Does the body pass this input on as it is? */
bool body_keeps(const struct graph *body, size_t input, size_t output);

/* The same for a loop's carried value. */
bool loop_keeps(const struct loop_node *l, size_t index);

/* Is a carried value an empty list to which each turn appends, and which it does not read? */
bool loop_collects(const struct loop_node *l, size_t index);

/* The Concat by which each turn appends to a carried tensor that it does not read, or NULL. */
const struct node *loop_appender(const struct loop_node *l, size_t index);

/* The ConcatFromSequence that alone uses a carried list after the loop, if it adds no axis; or
 * NULL. */
const struct node *loop_joiner(const struct loop_node *l, size_t index);

/* Sets the results, if each turn only reduces its own segment of some tensors. */
bool loop_lower_segments(struct builder *b, const struct loop_node *l);
