/* value.h: a tensor in a graph of primitives, and the primitive that makes it.
 *
 * Every value is dense and row-major. Values belong to their builder and never change, except
 * that folding may fill in `data`.
 */
#pragma once

#include "common/digest.h"
#include "common/dtype.h"
#include "common/shape.h"
#include "ir/ops.h"

/* builder.h says what each one means. */
enum prim {
    PRIM_INPUT,
    PRIM_CONSTANT,
    PRIM_IOTA,
    PRIM_RANDOM,
    PRIM_MAP,
    PRIM_REDUCE,
    PRIM_GATHER,
    /* These six only move elements, and cost nothing inside a kernel. */
    PRIM_RESHAPE,
    PRIM_PERMUTE,
    PRIM_EXPAND,
    PRIM_SLICE,
    PRIM_WINDOW,
    PRIM_PAD,
    /* These write their result to memory, but for a concatenation of views of one value. */
    PRIM_CONCAT,
    PRIM_SCATTER,
    PRIM_SORT,
    PRIM_SCAN,
    PRIM_MATMUL,
    PRIM_CONV,
    /* The parts of a loop. */
    PRIM_TURN,    /* Its operand is the turn of the loop around it, or NULL. */
    PRIM_CARRIED, /* Of the turn and the initial value. */
    PRIM_AT_TURN, /* Of the turn and a sequence. */
    PRIM_LOOP,
    PRIM_RESULT, /* Of the loop. */
};

/* The operands of PRIM_LOOP. Each carried value is followed by its next, and the stacked values
 * come last. */
enum {
    LOOP_TURN,
    LOOP_ACTIVE, /* May be NULL. */
    LOOP_FIRST_CARRIED,
};

/* The operands of PRIM_MATMUL and PRIM_CONV. The compiler adds the last two, which may be NULL. */
enum {
    PRODUCT_LEFT,
    PRODUCT_RIGHT,
    PRODUCT_BIAS,
    PRODUCT_ADDEND,
    PRODUCT_OPERANDS,
};

/* What the compiler has found a PRIM_MATMUL to do in an attention. */
enum product_role {
    PRODUCT_ALONE,
    PRODUCT_SCORES,
    PRODUCT_MIXES,
};

/* Fields that a primitive does not use are zero. */
struct attributes {
    enum map_op op; /* MAP, REDUCE, SCATTER; and the activation of MATMUL and CONV. */
    int axis;       /* GATHER, SCATTER, SLICE, WINDOW, PAD, CONCAT, AT_TURN, RESULT. */
    union {
        struct conv_geometry conv; /* CONV */
        int64_t index; /* INPUT: its position. RANDOM: which draw it is. LOOP: how many values it
                          carries. */
        int64_t axes;  /* REDUCE: a bit for each. */
        int64_t role;  /* MATMUL: an enum product_role. */
        int64_t descending;     /* SORT */
        int8_t order[MAX_RANK]; /* PERMUTE */
        struct {
            int64_t start, step, dilation; /* SLICE, WINDOW, AT_TURN. RESULT: the loop's operand,
                                              and 0 unless it is stacked. */
        };
        struct {
            int64_t before; /* PAD */
            uint64_t fill;  /* One element. */
        };
        struct {
            int64_t serial, trips; /* TURN, CARRIED */
        };
    };
};

struct value {
    enum prim prim;
    gpud_dtype dtype;
    struct shape shape;
    struct attributes attr;
    int operand_count;
    struct value **operands;

    const void *data; /* The elements, if they are known. Aligned for their type. */
    bool varies;      /* It depends on an input or a random draw. */
    bool is_weight;   /* It depends on a weight. */
    bool counts_rows; /* Some of its elements are multiples of the symbolic row count. */

    struct value *turn; /* Of the innermost loop in which it changes, or NULL. */

    const void *offered; /* Of a small input: the call's elements, which folding may take. */

    /* May be NULL. Where the model remembers a weight's greatest magnitude for all its compiles.
     * That is negative until one of them has found it. */
    _Atomic float *magnitude;

    size_t id;            /* Operands have lower ids. */
    struct digest digest; /* Equal for equal computations, in all plans of one model. */
    const char *origin;   /* The node that it came from, for messages. */

    /* For the pass that is walking the graph. */
    size_t visit, position;
};

static inline struct shape shape_with_size(struct shape shape, int axis, int64_t size)
{
    shape.dims[axis] = size;
    return shape;
}

static inline int64_t value_count(const struct value *v)
{
    return shape_count(&v->shape);
}

static inline size_t value_bytes(const struct value *v)
{
    return (size_t)value_count(v) * dtype_size(v->dtype);
}

static inline bool value_is_index(const struct value *v)
{
    return v->dtype == GPUD_INT64 || v->dtype == GPUD_INT32;
}

static inline bool value_only_moves(const struct value *v)
{
    return v->prim >= PRIM_RESHAPE && v->prim <= PRIM_PAD;
}

/* Does it have its operand's elements, each once? */
static inline bool value_rearranges(const struct value *v)
{
    return v->prim == PRIM_RESHAPE || v->prim == PRIM_PERMUTE;
}

static inline bool value_keeps_every_element(const struct value *v)
{
    return value_rearranges(v) || v->prim == PRIM_EXPAND;
}

/* Exporters write a few movements in a row. A bound on looking past them keeps compiling linear. */
#define MAX_MOVEMENTS_IN_A_ROW 16

/* The value whose elements v rearranges or repeats, or the first on the way that has been folded.
 * It may be v itself. */
static inline struct value *value_elements(const struct value *v)
{
    for (int i = 0; i < MAX_MOVEMENTS_IN_A_ROW && !v->data && value_keeps_every_element(v); i++)
        v = v->operands[0];
    return (struct value *)v;
}

/* The one number that the value broadcasts, or `otherwise`. */
static inline double value_number(const struct value *v, double otherwise)
{
    v = value_elements(v);
    return v->data && value_count(v) == 1 ? element_get_float(v->dtype, v->data, 0) : otherwise;
}

/* What the value is a view of, or the first on the way that has been folded. */
static inline const struct value *value_viewed(const struct value *v)
{
    while (!v->data && value_only_moves(v))
        v = v->operands[0];
    return v;
}

static inline bool value_is_product(const struct value *v)
{
    return v->prim == PRIM_MATMUL || v->prim == PRIM_CONV;
}

static inline bool value_is_map(const struct value *v, enum map_op op)
{
    return v->prim == PRIM_MAP && v->attr.op == op;
}

static inline int loop_first_stacked(const struct value *loop)
{
    return LOOP_FIRST_CARRIED + 2 * (int)loop->attr.index;
}

/* Is it a half type cast to float32? That loses nothing and costs nothing. */
static inline bool value_is_widened(const struct value *v)
{
    return value_is_map(v, MAP_CAST) && v->dtype == GPUD_FLOAT32 &&
           dtype_is_half(v->operands[0]->dtype);
}
