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
