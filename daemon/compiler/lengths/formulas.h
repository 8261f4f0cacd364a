/* formulas.h: what is known of a lowering's counts while its template is written out. */
#pragma once

#include "compiler/lengths/layout.h"

#define MAX_STACKED_SIZES 16
#define MAX_EDGE_SIZES 32
#define MAX_JOINT_LIMITS 32
#define MAX_FITTED_ELEMENTS 64 /* Of a table. */

/* A size of what a loop stacks, which follows from a count within the loop. */
struct stacked_size {
    int size;
    struct value *value;  /* That of the last turn. */
    struct value *agrees; /* A bool scalar: did all turns have it? */
    const char *origin;
};

/* A call fails unless the sum of some counts, a bit for each, is at least this. A count in
 * a loop adds its least value. */
struct joint_limit {
    uint64_t counts;
    int64_t least_sum;
};

struct formulas {
    int count_sizes[MAX_COUNTS], count;
    int first_root; /* That of the first count. */
    int node_limit; /* Only the nodes before this one are looked into for sums. */

    /* A bit for each small value of a count at which the plan does not give the model's answer. */
    uint32_t wrong_at[MAX_COUNTS];

    struct joint_limit limits[MAX_JOINT_LIMITS];
    int limit_count;

    const struct written_size *written[MAX_SIZES]; /* A list for each size. */

    /* Set once a count's loop has ended: a bool scalar that says if no turn had such a value, and
     * the count's least value in any turn. */
    struct value *was_right[MAX_COUNTS], *least[MAX_COUNTS];

    struct stacked_size stacked[MAX_STACKED_SIZES];
    int stacked_count;

    int unfitted; /* The first size for which no formula was found, or NO_INDEX. */
};

/* NULL until it is written. */
static inline struct value *count_value(const struct masking *m, int count)
{
    return m->made[m->t->roots[m->formulas->first_root + count]].value;
}

/* A bool scalar: is the plan right for the count's value? */
struct value *count_is_served(struct masking *m, int count);

/* What a size, which is `at` in the probes, becomes at this value of a count. -1 if it does not
 * follow from that count alone. */
int64_t counts_predict(const struct size_template *t, const int64_t *count, const int64_t *at,
                       int64_t value);

/* A bit for each small value of a count at which a size is taken to follow a steep line up to a
 * limit. A curve may pass for one. */
uint32_t counts_find_steep_lines(const struct size_template *t, const int64_t *count);

/* A value of a count at which two formulas that both fit a size's probes disagree, or -1. `count`
 * has its value in each probe, and `ignored` a bit for each small value that is not to be given. */
int64_t counts_find_doubt(const struct size_template *t, const int64_t *count, uint32_t ignored);

/* written_sizes.c: keeps each value that the plan computes a size as. The formula may differ from
 * one use to the next, as more counts become known. */
void written_sizes_add(struct masking *m, int size, struct value *value);

/* What the plan makes of a size at the counts of an edge. It is `actual` unless some formula is
 * known to give another number. */
int64_t written_sizes_evaluate(const struct masking *m, int size, const struct counts *edge,
                               int64_t actual);

/* Fails the builder, for a size that no formula gives. */
struct value *counts_refuse(struct masking *m);
