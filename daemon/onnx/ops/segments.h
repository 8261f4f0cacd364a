/* segments.h: reductions over the consecutive parts into which a list of offsets cuts an axis. */
#pragma once

#include "onnx/node.h"

struct segments {
    int64_t count, total; /* Of the segments, and of the axis's elements. */

    /* If this is not 0, the segments cover the axis and all have this length. */
    int64_t length;

    /* Otherwise, vectors of int64. An element's number is 0 before the first segment, and
     * count + 1 after the last. */
    struct value *lengths, *numbers;
};

/* `offsets` has count + 1 integers, which mean what they do to Slice. The call fails if they
 * decrease. */
struct segments segments_create(struct builder *b, const struct node *node, struct value *offsets,
                                int64_t total);

/* x, with zeros where its first axis is in no segment. */
struct value *segments_mask(struct builder *b, const struct segments *s, struct value *x);

/* Both give a float tensor whose first axis runs through the segments. `op` is as in ir_reduce().
 */
struct value *segments_reduce(struct builder *b, const struct segments *s, enum map_op op,
                              struct value *x);
struct value *segments_mean(struct builder *b, const struct segments *s, struct value *x);
