/* loop_buffers.h: lets a loop of the IR carry values whose shapes change from turn to turn.
 *
 * Each such value lies at the start of a buffer of a fixed shape, and the sizes of its changing
 * axes are carried too. Within the body they are counts (ir/counts.h). A list is carried as the
 * stack of its items. A few trial turns suggest which axes change, and which of them change
 * together and so can share a count. Every turn checks that, and that the buffers are large enough.
 *
 * Errors are left in the builder, which owns the memory.
 */
#pragma once

#include "onnx/ops/loop.h"

/* Does the number of turns follow from what a network computes, or from a size from data? Then
 * unrolling would at best give a plan for one call. Leaves no error. */
bool loop_ends_by_data(struct builder *b, const struct loop_node *l);

/* Makes `buffered` a loop that carries the buffers of `l`, which must outlive it. False on
 * failure. */
bool loop_buffers_begin(struct builder *b, const struct loop_node *l, struct loop_node *buffered);

/* Lowers the body, from the inputs of `buffered` to its outputs. */
void loop_buffers_call(struct builder *b, const struct loop_node *buffered, struct value *taken);

/* Sets the results of `l` from those of `buffered`. */
void loop_buffers_end(struct builder *b, const struct loop_node *buffered);
