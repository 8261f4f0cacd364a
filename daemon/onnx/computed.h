/* computed.h: sizes that are computed from data, and so are not known while a graph is lowered.
 *
 * Each becomes a count (ir/counts.h) with an upper bound. Where the arithmetic proves none, the
 * bound is a guess, and a call that exceeds it gets a CHECK_BOUND fault.
 */
#pragma once

#include "onnx/node.h"

/* Does it depend on more than constants and the small inputs that may key a plan? NULL does not. */
bool is_computed(struct builder *b, struct value *v);

/* Element `index` of a short list, as a scalar that depends on no other element. */
struct value *element_of(struct builder *b, struct value *list, int64_t index);

/* Is x - y the same for all data? Both are integer scalars from element_of(). */
bool constant_difference(struct builder *b, struct value *x, struct value *y, int64_t *difference);

/* A bound for a size that follows from `v`, in proportion to the inputs that it is made of. */
int64_t guess_bound(struct builder *b, struct value *v);

/* Every turn of a loop pays for the bound, so the first guess there is closer. */
int64_t guess_bound_in_loop(struct builder *b, struct value *v);

/* x, in a call that fails with `message` unless the bool scalar `holds`, or the node is in a branch
 * that is not taken. */
struct value *checked(struct builder *b, const struct node *node, struct value *x,
                      struct value *holds, enum check kind, const char *message);

/* The same, where no value can carry the check. The model's outputs then do. */
void require_of_call(struct builder *b, const struct node *node, struct value *holds,
                     const char *message);

/* Where a slice of an axis of this size starts or ends, between `least` and `top`. */
struct value *computed_edge(struct builder *b, struct value *at, int64_t size, int64_t least,
                            int64_t top);

/* The first `count` elements of an axis. `count` is an integer scalar from 0 to its size. */
struct value *keep_first(struct builder *b, struct value *x, int axis, struct value *count);

/* The same for a number. After a count, it adds a slice even if that takes all, so that the graph
 * is alike whichever size the count has. */
struct value *slice_front(struct builder *b, struct value *x, int axis, int64_t count);

/* Two counts may be equal for a reason that only the model's author knew. Once there are counts,
 * this gives an axis the size `size`, in a call that fails with `message` unless it has it. */
struct value *with_size(struct builder *b, const struct node *node, struct value *x, int axis,
                        int64_t size, const char *message);

/* The size that stands for a computed scalar, or for 0 if that is negative. `limit` is a known
 * bound, or -1. */
int64_t computed_size(struct builder *b, const struct node *node, struct value *size,
                      int64_t limit);

/* The int64 positions of a bool vector's true elements, in order, and then of the rest. */
struct value *true_positions(struct builder *b, struct value *mask, struct value **count);

/* Cuts an axis into a part for each element of `sizes`, which may be computed. */
void split_computed(struct builder *b, const struct node *node, struct value *x, int axis,
                    struct value *sizes, struct value **parts);
