/* kernel.h: a fused expression of maps, gathers and reductions, with one or more stores.
 *
 * A kernel runs once for each unit of a batch. Its iteration space is numbered from 0, and forms
 * rows of `row_length` consecutive iterations. Each instruction gives a value at
 * every iteration. */
#pragma once

#include <stdbool.h>

#include "common/dtype.h"
#include "ir/ops.h"

#define MAX_LOOP_DIMS 12
#define MAX_GUARDS 4
#define MAX_STORES 6

/* offset + the sum of strides[d] * the coordinate in loop dimension d. */
struct affine {
    int64_t offset;
    int64_t strides[MAX_LOOP_DIMS];
};

/* Holds where 0 <= at < limit. */
struct guard {
    struct affine at;
    int64_t limit;
};

/* Turns an iteration into an element's index. The iterations form a loop nest with these `sizes`,
 * outermost first. Where a guard does not hold, the index may be out of range, and memory must not
 * be touched. */
struct access {
    int loop_dims; /* At least 1. */
    int64_t sizes[MAX_LOOP_DIMS];
    struct affine at;
    int guard_count;
    struct guard guards[MAX_GUARDS];
};

enum instruction_kind {
    OP_LITERAL, /* The element in `literal`. */
    OP_INDEX,   /* The access's index, as int64. */
    OP_GUARD,   /* Whether all the access's guards hold, as bool. */
    OP_LOAD,    /* buffer[index]; zero where a guard fails. A bool loads as 0 or 1. */
    OP_GATHER,  /* buffer[index + operand 0 * gather.stride], likewise. See `gather`. */
    OP_RANDOM,  /* Uniform float32 in (0, 1): a function of seed, draw, unit and index. */
    OP_MAP,     /* `op` of the operands. */
    OP_REDUCE,  /* Operand 0 combined by `op` over the iteration's row. */
    OP_STORE,   /* buffer[index] = operand 0, which has the buffer's type. It has no guards. */
};

struct instruction {
    enum instruction_kind kind;
    gpud_dtype dtype; /* Of the result. */
    enum map_op op;
    int operands[3]; /* Earlier instructions. */
    int buffer;
    const struct access *access;
    bool per_row; /* The value, and a store's index, are the same all along a row. */
    union {
        uint64_t literal;
        int64_t draw;
        /* An operand in [-size, 0) has `size` added. One outside [-size, size) loads zero and,
         * if the guards hold, sets the unit's fault to `fault`. */
        struct {
            int64_t size, stride;
            uint32_t fault;
        } gather;
    };
    /* A load's or a store's index moves this far with each turn of the innermost loop step. */
    int64_t turn_stride;
};

struct kernel {
    int64_t iterations; /* From 1 to INT32_MAX. */
    int64_t row_length; /* 1 if nothing is reduced. */
    int instruction_count;
    const struct instruction *instructions; /* The stores come last. */
};

static inline int instruction_operand_count(const struct instruction *in)
{
    if (in->kind == OP_MAP)
        return map_ops[in->op].operands;
    return in->kind == OP_GATHER || in->kind == OP_REDUCE || in->kind == OP_STORE;
}

static inline bool instruction_reads(const struct instruction *in)
{
    return in->kind == OP_LOAD || in->kind == OP_GATHER;
}

/* Does it visit the elements from 0 on, in order? */
static inline bool access_is_identity(const struct access *a)
{
    return a->loop_dims == 1 && a->guard_count == 0 && a->at.offset == 0 &&
           (a->at.strides[0] == 1 || a->sizes[0] == 1);
}

/* The number of the first store, which is also the count of the other instructions. */
static inline int kernel_first_store(const struct kernel *kernel)
{
    int first = kernel->instruction_count;
    while (first > 0 && kernel->instructions[first - 1].kind == OP_STORE)
        first--;
    return first;
}
