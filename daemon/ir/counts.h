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
#include "ir/checks.h"

#define MAX_COUNTS 64

/* Lowering drops much of the work on an axis of size 1, so probes keep to larger sizes. */
#define LEAST_PROBED_SIZE 2

/* So that a size is still over 1 after a stride or a slice, in the probes that must not fail. */
#define LEAST_BOUND 8

/* For a model whose strides make 1 of several small sizes. */
#define LEAST_COARSE_SIZE 16

#define PROBE_OF_LEAST_SIZES 1
#define PROBE_OF_MIXED_SIZES 4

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

/* From this probe on, the even and the odd counts take turns to grow by 1 from the least size. */
#define FIRST_STEPPED_PROBE 32768

#define SIZE_AT_BOUND (-1)

#define MAX_DEFERRALS 32
#define DEFERRED_BRANCH (1U << MAX_RANK)
#define DEFERRED_UNFITTED (2U << MAX_RANK) /* No formula gives the size of its result. */

/* A *deferred* node takes a size or a branch that follows from a count as if it came from data,
 * where it would otherwise fold it. */
struct deferrals {
    struct deferral {
        const char *origin;
        unsigned axes;         /* Of its result, whose sizes are deferred; and the flags above. */
        unsigned varying_axes; /* Of a branch's result. They are deferred as a last resort. */

        /* For each axis from the last, 0 or 1 more than the input whose size the others
         * must have. */
        uint8_t leaders[MAX_RANK];
    } nodes[MAX_DEFERRALS];
    size_t count;
    bool is_coarse; /* Probes then start from LEAST_COARSE_SIZE, and all below it are edges. */

    /* The counts of deferred nodes are made of other sizes, and those may be equal by chance in
     * one probe. With this, such a node never shares a count. */
    bool keeps_apart;
};

/* Sizes that a node arrived at, and the branches that had been decided by then. */
struct shape_note {
    const char *origin;
    struct shape shape;
    struct digest branches, trends;
    bool runs_both_branches;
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
    const struct counts *at_bound;     /* At an edge, those of probe 0. Otherwise NULL. */
    const int64_t *given_sizes;        /* NULL, or for each of those a size or SIZE_AT_BOUND. */

    size_t count;
    struct value *values[MAX_COUNTS]; /* int64 scalars. */
    int64_t sizes[MAX_COUNTS];
    const struct value *turns[MAX_COUNTS]; /* Of the loop that each belongs to, or NULL. */
    const char *origins[MAX_COUNTS];
    struct digest branches; /* Of every condition that folding has decided. */

    /* Of what must be alike in all probes, if those decisions are to hold at the sizes between
     * them: the side on which an equality fails, and what a remainder is taken of. */
    struct digest trends;
    struct deferral
        misfit; /* Of the first node whose inputs failed to agree, if it has an origin. */
    struct shape_note *notes;
    size_t note_count, note_room;

    /* They are here so that restoring this struct drops those of a lowering that was only tried. */
    struct checks checks;
};

struct counts *builder_counts(struct builder *b);

/* The open loop, if the value may change with its turns; or NULL. It may do so through the size of
 * an earlier count, which is a constant here. */
const struct value *counts_loop_of(struct builder *b, const struct value *v);

/* Later counts get the sizes of this probe, and none is forced or given. */
void counts_choose_probe(struct builder *b, int probe);

/* The number that a count of one lowering has in another, or -1. An edge may lack some counts, so
 * they are matched by their nodes, and then in order. */
int counts_find_twin(const struct counts *own, size_t count, const struct counts *other);

/* Once there are counts, notes sizes of the node at hand, for the compiler to compare. */
void counts_note(struct builder *b, struct shape shape);

/* Notes that the node at hand runs both of its branches. Where a count is 0, data can turn into a
 * constant, so it then asks whether it did so at the bound. */
void counts_note_both_branches(struct builder *b);
bool counts_ran_both_branches(struct builder *b);

/* Once there are counts, adds to the trends. */
void counts_note_trend(struct builder *b, int64_t number);

/* Notes that the node at hand has failed, and could be deferred with this leader. */
void counts_note_misfit(struct builder *b, int from_end, uint8_t leader);

/* How the node at hand is deferred, or NULL; and the axes for which it is. */
const struct deferral *counts_deferral(struct builder *b);
unsigned counts_deferred_axes(struct builder *b);
