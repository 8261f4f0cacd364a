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

/* Lowering drops much of the work on an axis of size 1, so probes keep to larger sizes. */
#define LEAST_PROBED_SIZE 2

/* The probe that gives each count one less than its bound. A model must lower there. */
#define PROBE_BELOW_BOUND 2

/* The first `count` elements of an axis. `count` is an integer of one element, from 0 to the
 * axis's size, and may change with the turns of a loop that is in no other. Axes that are trimmed
 * by one count get one size. The elements beyond the count may hold anything, and no index among
 * them causes a fault. A model that trims is batched by whole requests. */
struct value *ir_trim(struct builder *b, struct value *x, int axis, struct value *count);

/* Probe FIRST_CODED_PROBE + i gives the least size to the counts whose numbers, from 1, have bit i,
 * and their bounds to the rest. */
#define FIRST_CODED_PROBE 65536

#define MAX_DEFERRALS 32
#define DEFERRED_BRANCH (1U << MAX_RANK)

/* A *deferred* node takes a size or a branch that follows from a count as if it came from data,
 * where it would otherwise fold it. */
struct deferrals {
    struct deferral {
        const char *origin;
        unsigned axes;         /* Of its result, whose sizes are deferred; and DEFERRED_BRANCH. */
        unsigned varying_axes; /* Of a branch's result. They are deferred as a last resort. */
    } nodes[MAX_DEFERRALS];
    size_t count;
};

/* Sizes that a node arrived at, and the branches that had been decided by then. */
struct shape_note {
    const char *origin;
    struct shape shape;
    struct digest branches;
};

/* What a builder knows of its counts. */
struct counts {
    /* The compiler sets these first. Probe 0 gives each axis its bound, and later probes give
     * other sizes. If `forced` is not 0, count `forced - 1` gets the size `forced_size`. */
    int probe;
    size_t forced;
    int64_t forced_size;
    int growth;                        /* The target's. */
    const struct deferrals *deferrals; /* Or NULL. */

    size_t count;
    struct value *values[MAX_COUNTS]; /* int64 scalars. */
    int64_t sizes[MAX_COUNTS];
    const struct value *turns[MAX_COUNTS]; /* Of the loop that each belongs to, or NULL. */
    const char *origins[MAX_COUNTS];
    struct digest branches; /* Of every condition that folding has decided. */
    struct shape_note *notes;
    size_t note_count, note_room;
};

struct counts *builder_counts(struct builder *b);

/* Once there are counts, notes sizes of the node at hand, for the compiler to compare. */
void counts_note(struct builder *b, struct shape shape);

/* The axes for which the node at hand is deferred. */
unsigned counts_deferred_axes(struct builder *b);
