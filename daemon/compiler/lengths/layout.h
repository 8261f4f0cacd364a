/* layout.h: where a padded value has its true elements, and the values that tell them apart.
 *
 * Errors are left in the builder.
 */
#pragma once

#include "compiler/lengths/template.h"

#define MAX_FACTORS 6
#define ALL_AXES (~0U)

/* An axis is the row-major product of its factors, each of which is a size, padded at its end. So
 * an axis of one factor has its true elements first. More factors come from merging axes. */
struct axis_layout {
    int count, factors[MAX_FACTORS];
    bool is_uniform; /* The value is the same all along it, so that any layout is right. */
};

/* How far a softmax along padded axes has come. Masking its scores is enough for all of it. */
enum softmax_stage {
    SOFTMAX_NONE,
    SOFTMAX_GREATEST, /* The greatest of `source`, which was masked as `masked`. */
    SOFTMAX_SHIFTED,  /* `masked` has -inf in the padding, which only the powers take. */
    SOFTMAX_POWERS,   /* The padding is 0, unless all the true elements of its line are NaN. */
    SOFTMAX_SUM,      /* The sum of the powers `source`. */
    SOFTMAX_WEIGHTS,  /* The padding is as for the powers. */
};

/* What is known of all the elements in a value's padding. Each implies those before it. */
enum padding_content {
    PADDING_UNKNOWN,
    PADDING_FINITE, /* Unless a weight is not, which then spoils the true elements too. */
    PADDING_ZERO,
};

struct padded {
    struct value *value; /* At the capacity. */
    struct axis_layout axes[MAX_RANK];
    enum padding_content padding;
    struct {
        enum softmax_stage stage;
        unsigned axes;
        struct value *source, *masked;
    } softmax;
};

/* Writes a template out at its capacity. */
struct masking {
    struct builder *b;
    struct size_template *t;
    bool zeroes_padding; /* The target's. */
    struct padded *made; /* For each node. */
    bool *is_zeroed;     /* Likewise: its padding is zeroed as soon as it is made. */
    struct value *hidden[HIDDEN_INPUTS];

    /* Set if the sizes follow from counts, and so may be 0. Otherwise they are hidden inputs. */
    struct formulas *formulas;
};

static inline int64_t capacity(const struct masking *m, int size)
{
    return m->t->sizes[size].at[0];
}

static inline bool varies(const struct masking *m, int size)
{
    return m->t->sizes[size].varies;
}

static inline struct axis_layout plain_axis(int size)
{
    return (struct axis_layout){1, {size}};
}

static inline bool is_padded(const struct masking *m, const struct axis_layout *axis)
{
    return axis->count > 1 || varies(m, axis->factors[0]);
}

static inline bool map_keeps_finite(const struct value *v)
{
    return dtype_is_float(v->dtype) &&
           (value_is_map(v, MAP_ADD) || value_is_map(v, MAP_MUL) || value_is_map(v, MAP_CAST));
}

/* sources.c. The first gives `is_zeroed`, or NULL on failure. */
bool *choose_zeroed_sources(struct masking *m);
bool conv_needs_zeros(const struct masking *m, const struct template_node *conv);

/* A size at run time, as an int64 scalar. */
struct value *size_value(struct masking *m, int size);

/* counts.c: these compute a size, or an element of a table, from the counts. */
struct value *counts_size(struct masking *m, int size);
struct value *counts_table(struct masking *m, int node);

/* count_loops.c: adds to the operands of a loop the carried values that take its own counts out of
 * it. `is_live` is false in the turns that do not count, or is NULL. Returns the loop. */
struct value *counts_end_loop(struct masking *m, const struct template_node *node,
                              const struct padded *operands, struct value *is_live);

/* A vector as an axis of `rank` axes, the others of size 1. */
struct value *along(struct builder *b, struct value *vector, int axis, int rank);

/* x[.., indices, ..], with the indices clamped to the axis. */
struct value *take_clamped(struct builder *b, struct value *x, struct value *indices, int axis);

/* A bool that broadcasts to x, and is false in the padding of these axes. NULL if there is none. */
struct value *layout_mask(struct masking *m, const struct padded *x, unsigned axes);

/* x, with the element `fill` in the padding of these axes. */
struct value *layout_fill(struct masking *m, const struct padded *x, unsigned axes, uint64_t fill);

/* x, with zeros in the padding of those of these axes along which it is not uniform. */
struct value *layout_zero_varying(struct masking *m, const struct padded *x, unsigned axes);

/* Zeroes all of x's padding, unless more use can be made of what it holds. */
void layout_zero(struct masking *m, struct padded *x);

/* Moves an axis's true elements to its start. */
void layout_compact(struct masking *m, struct padded *x, int axis);

/* Gives axis `axis` of all the values one layout, and returns it. */
struct axis_layout layout_agree(struct masking *m, struct padded *values, int count, int axis);

struct padded layout_reshape(struct masking *m, const struct padded *x,
                             const struct template_node *node);

/* mask.c: replaces the results of the lowering at the capacity, and adds its hidden inputs. */
void mask_lowering(struct masking *m, struct lowering *lowering);

/* Adds a port after the model's own. */
void add_hidden_port(struct masking *m, struct lowering *lowering, bool is_output,
                     const struct value *v);
