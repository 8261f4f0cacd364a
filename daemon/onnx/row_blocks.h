/* row_blocks.h: an axis that holds several blocks, each with an element for every row.
 *
 * A model may run one network on cat([x, y]) and cut the result in two, as siamese networks,
 * classifier-free guidance and the symmetries of a board do. Joining or slicing along the rows
 * would hide that they stay independent, so the blocks get an axis of their own meanwhile.
 */
#pragma once

#include "ir/builder.h"

/* As ir_concat(). The parts are overwritten. */
struct value *row_blocks_join(struct builder *b, struct value **parts, size_t count, int axis);

/* As ir_slice() with step 1. If the axis counts rows, `start` and `count` must too, or be 0. */
struct value *row_blocks_slice(struct builder *b, struct value *x, int axis, int64_t start,
                               int64_t count);

/* A dividend that gives the same quotient as x. PyTorch finds the size of a chunk as
 * (size + count - 1) / count, in which the sum is no multiple of the rows. */
struct value *row_blocks_dividend(struct builder *b, struct value *x, struct value *divisor);
