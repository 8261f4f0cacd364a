/* rewrite.h: the passes that replace a graph with a better one, and the loop that they share.
 *
 * Each replaces the outputs in place, and leaves errors in the builder.
 */
#pragma once

#include "backend/backend.h"
#include "ir/graph.h"

struct outputs {
    struct value **values;
    size_t count;
};

/* Gives what replaces `old`, whose operands have been replaced by `operands`. It must not walk. */
typedef struct value *rewrite_rule(void *context, struct builder *b, const struct value *old,
                                   struct value **operands);

/* Applies a rule to the outputs' walk, operands first. A known value has NULL for `operands`. */
void rewrite(struct builder *b, const struct walk *walk, struct outputs outputs, rewrite_rule *rule,
             void *context);

/* Likewise, with a walk of its own. */
void rewrite_all(struct builder *b, struct outputs outputs, rewrite_rule *rule, void *context);

/* A walk, and a zeroed note for each of its values, by position. NULL on failure. */
void *rewrite_prepare(struct builder *b, struct outputs outputs, struct walk *walk,
                      size_t note_bytes);

/* Where a value has its rows: element i along `axis` belongs to row i / inner % rows. */
struct row_axis {
    int axis;      /* -1 if it has no rows. */
    int64_t inner; /* 0 if any will do, because the value is the same all along the axis. */
};

/* batch.c: fails unless the rows are independent. Then makes the graph that of one row, and known
 * values into constants. Tells where each output has its rows. */
void separate_rows(struct builder *b, struct outputs outputs, struct row_axis *places);

/* patches.c: gives strided convolutions over few channels more channels and no stride. */
void deepen_convolutions(struct builder *b, struct outputs outputs, const struct target *target);

/* groups.c: makes grouped convolutions of batched products by weights, and joins narrow groups. */
void group_products(struct builder *b, struct outputs outputs, const struct target *target);

/* layout.c: moves permutes and reshapes after the work that ignores them, where they cancel. */
void sink_movements(struct builder *b, struct outputs outputs, const struct target *target);

/* scalars.c: the map `old` over operands of any one shape, which may be replaced. */
struct value *simplified_map(struct builder *b, const struct value *old, struct value **operands);

/* The one number that the value broadcasts, or NaN. */
double broadcast_number(const struct value *v);

/* The matmul `old`. An attention's scale goes to its scores, so that queries and keys are read
 * where they lie. */
struct value *sink_scales(struct builder *b, const struct value *old, struct value **operands);

/* heads.c: the first transposes the products of attentions, with permutes that layout.c cancels.
 * The second marks and pads them. */
void orient_heads(struct builder *b, struct outputs outputs, const struct target *target);
void ready_heads(struct builder *b, struct outputs outputs, const struct target *target);

/* epilogue.c: folds scales, biases, residuals and ReLU into the products before them. */
void fuse_epilogues(struct builder *b, struct outputs outputs, const struct target *target);

/* borders.c: makes the zeros before a convolution, and the slices after it, its own padding. */
void absorb_borders(struct builder *b, struct outputs outputs, const struct target *target);

/* siblings.c: merges the products that share their left operand, but for the sides of a gate. */
void merge_siblings(struct builder *b, struct outputs outputs, const struct target *target);

/* precision.c: narrows the products' operands. */
void narrow_products(struct builder *b, struct outputs outputs, const struct target *target);

/* padding.c: pads their widths, and through columns.c, the work between them. */
void pad_products(struct builder *b, struct outputs outputs, const struct target *target);

/* gathers.c: joins gathers along neighbouring axes. */
void join_gathers(struct builder *b, struct outputs outputs, const struct target *target);

/* repeats.c: moves products before the gathers, and the broadcasts, that repeat their rows. */
void commute_broadcasts(struct builder *b, struct outputs outputs, const struct target *target);
void commute_gathers(struct builder *b, struct outputs outputs, const struct target *target);

/* reductions.c: splits long reductions, and through lines.c, long scans and TopK. */
void split_reductions(struct builder *b, struct outputs outputs, const struct target *target);

/* `old`, of x, as a reduction of what x is a permutation of; or NULL. */
struct value *reduce_in_source_layout(struct builder *b, const struct value *old, struct value *x);

/* lines.c: the running sums of x; and `slice` of x, if that is the start of a long sort,
 * or NULL. */
struct value *scan_in_stages(struct builder *b, struct value *x);
struct value *top_in_stages(struct builder *b, const struct value *slice, struct value *x);

#define FLOAT16_MAX 65504.0F
#define FLOAT16_FINE \
    0x1p-13F /* Weights whose greatest is less than this lose bits as subnormals. */

struct range {
    /* A constant beyond float16's range, such as a mask's 1e8, may have made it too large to
     * narrow. */
    bool wide;
    /* If it is wide, that comes from a mask's fill. Models remove those before a product, so one
     * may narrow it, and a call in which a fill remains runs again. */
    bool masked;
    /* It has bits that rounding would lose: it comes from the caller's numbers, a loop's state or a
     * large offset, by way of no narrowed product. */
    bool precise;
    bool large; /* It is a constant that would be such an offset. */
    bool tiny;  /* It is a weight too small for float16, or a product by one. */
};

/* range.c: by position, and all false unless the precision has 16 bits. NULL on failure. */
struct range *find_ranges(struct builder *b, const struct walk *walk, const struct target *target);
