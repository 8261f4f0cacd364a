/* agreement.h: operands whose sizes are equal for a reason that only the model's author knew.
 *
 * In x + dense[mask], the mask may select as many rows as x has. A count (ir/counts.h) is lowered
 * at other sizes, so such a node fails at first. The compiler then has it give its operands the
 * size of one of them, the *leader*, and each call checks that they had it.
 */
#pragma once

#include "onnx/node.h"

/* For a node that has failed: tells the counts if its operands differ in a size that must agree. */
void agreement_report(struct builder *b, const struct node *node);

/* Replaces the node's inputs, if it is deferred for that. */
void agreement_enforce(struct builder *b, const struct node *node);

/* Expand and Reshape must agree with a shape, and call the functions below if this is true. */
bool agreement_is_needed(struct builder *b);

/* x, with the sizes that let it broadcast against `shape`. */
struct value *agreement_broadcast(struct builder *b, const struct node *node, struct value *x,
                                  struct shape shape);

/* x in the new shape, as in x[mask].view(rows, -1, width). `free_axis` is -1, or the axis whose
 * size is to be found; that is then 1 in `shape`, and no other is 0. */
struct value *agreement_reshape(struct builder *b, const struct node *node, struct value *x,
                                struct shape shape, int free_axis);
