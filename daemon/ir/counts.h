/* counts.h: axes whose size depends on data, as the result of NonZero does.
 *
 * A lowering computes its result at an upper bound, with the elements that count first, and calls
 * ir_trim(). Everything after that is lowered as for any other shape, `Shape` included. The
 * compiler lowers the model several times, with other sizes for the trimmed axes, to learn which
 * sizes follow from each count, and masks the rest of the graph (compiler/lengths/lengths.h).
 * An output with such an axis has `padded_axes`, and its true shape comes back with the batch.
 */
#pragma once

#include "ir/builder.h"

#define MAX_COUNTS 64

/* The first `count` elements of an axis. `count` is an integer of one element, from 0 to the
 * axis's size, that is computed outside any loop. Axes that are trimmed by one count get one size.
 * The elements beyond the count may hold anything, and no index among them causes a fault.
 * A model that trims is batched by whole requests. */
struct value *ir_trim(struct builder *b, struct value *x, int axis, struct value *count);

/* What a builder knows of its counts. */
struct counts {
    /* The compiler sets these first. Probe 0 gives each axis its bound, and later probes give
     * other sizes. If `forced` is not 0, count `forced - 1` gets the size `forced_size`. */
    int probe;
    size_t forced;
    int64_t forced_size;
    int growth; /* The target's. */

    size_t count;
    struct value *values[MAX_COUNTS]; /* int64 scalars. */
    int64_t sizes[MAX_COUNTS];
    const char *origins[MAX_COUNTS];
    struct digest branches; /* Of every condition that folding has decided. */
};

struct counts *builder_counts(struct builder *b);
