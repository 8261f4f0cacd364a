/* template.h: the graph that several lowerings of a model have in common.
 *
 * Every number that can vary is a *size*, named by an index. Numbers that are equal in all the
 * probes are one size. Probe 0 is at the capacity.
 */
#pragma once

#include "compiler/lengths/lengths.h"
#include "ir/graph.h"

#define MAX_PROBES 32
#define MAX_SIZES 4096
#define NO_INDEX (-1)

struct size {
    int64_t at[MAX_PROBES];
    bool varies;
    bool is_extent; /* Of an axis, so a call's must not exceed the capacity. */
    bool is_noted;  /* A node's shape shows it, so its formula can be checked at the edges. */
    int slot;       /* Its place in the hidden input of integers, or NO_INDEX. */
};

/* product = outer * inner. Binding solves it for the product or the outer size, or checks it. */
struct equation {
    int product, outer, inner;
};

enum node_kind {
    NODE_FIXED,    /* It depends on no input and no size. Its operands are left out. */
    NODE_TABLE,    /* A constant that differs between sizes. */
    NODE_PRIMITIVE /* Any other. */
};

struct template_node {
    enum node_kind kind;
    enum prim prim;
    struct digest digest; /* The value's if it is fixed, and otherwise its node_digest(). */
    int axis;
    bool may_vanish; /* It changes nothing if its sizes are its operand's. */
    int rank, dims[MAX_RANK];
    int amount; /* The size that is a slice's start, a pad's `before` or a loop's trips. */
    int operand_count;
    int *operands;  /* Earlier nodes, or NO_INDEX. */
    int64_t offset; /* Of a table, in the hidden input for its type. */

    /* Only while the lowerings last: the primitive, as a probe that has it; and all of a table. */
    const struct value *sample, **tables;
};

enum hidden_input {
    HIDDEN_INTEGERS, /* int64: the tables of integers and bools, and then the sizes. */
    HIDDEN_FLOATS,   /* float64 tables. */
    HIDDEN_INPUTS,
};

struct size_template {
    struct region memory;
    int probe_count, size_count, equation_count, node_count, root_count;
    struct size *sizes;
    struct equation *equations;
    struct template_node *nodes;
    int *roots; /* The outputs, and then the counts. */
    int64_t hidden_counts[HIDDEN_INPUTS];
    int free_slot;
    struct signature signature; /* The model's, with the hidden ports after its own. */
};

/* Fails with GPUD_UNSUPPORTED, naming the node, where the graphs differ by more than sizes. */
gpud_status template_match(const struct lowering *probes, int count, struct size_template **out,
                           gpud_error *err);

/* The size that has these values in the probes, or NO_INDEX if memory ran out. */
int template_size(struct size_template *t, const int64_t *at);

/* Covers a value's primitive, type, rank and attributes, but none of its sizes. */
struct digest node_digest(const struct value *v);

/* The number that `amount` names; 0 if the primitive has none. */
int64_t node_amount(const struct value *v);

/* Lowering leaves out such a primitive at the sizes where it would change nothing. */
static inline bool prim_may_vanish(enum prim prim)
{
    return prim == PRIM_PAD || prim == PRIM_SLICE || prim == PRIM_RESHAPE;
}

/* Is `v` the node's primitive, rather than the operand of one that was left out? */
static inline bool node_is_present(const struct template_node *node, const struct value *v)
{
    return !prim_may_vanish(node->prim) ||
           (!v->data && v->prim == node->prim && v->attr.axis == node->axis);
}

static inline enum hidden_input hidden_input_for(gpud_dtype dtype)
{
    return dtype_is_float(dtype) ? HIDDEN_FLOATS : HIDDEN_INTEGERS;
}
