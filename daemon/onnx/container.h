/* container.h: sequences and optional values, which exist only while a graph is lowered.
 *
 * A container travels through slots as its handle, a value that is in no graph. Only operators with
 * `takes_containers` are given one. Ownership: the builder's.
 */
#pragma once

#include "ir/builder.h"

enum container_kind {
    CONTAINER_SEQUENCE,
    CONTAINER_NOTHING, /* An empty optional value. A full one is just what it holds. */
};

struct container {
    struct value handle; /* It has no element type. */
    enum container_kind kind;
    struct value *stack; /* NULL, or a tensor whose first axis runs through the items. */
    size_t count;
    struct value *items[];
};

/* The caller fills in the items. NULL on failure. */
struct container *container_create(struct builder *b, enum container_kind kind, size_t count);

/* Accepts the NULL of a failure. */
struct value *container_handle(struct builder *b, struct container *container);

/* NULL for a tensor, and for NULL. */
const struct container *as_container(const struct value *v);

/* Returns v, or fails if it is a container. */
struct value *require_tensor(struct builder *b, struct value *v);

/* A tensor whose first axis runs through the items. NULL, with no error, if `list` is NULL, has no
 * items to take a shape from, or has items of different shapes. */
struct value *container_stack(struct builder *b, const struct container *list);

/* The handle of a sequence of the slices along a tensor's first axis. */
struct value *container_unstack(struct builder *b, struct value *stack);
