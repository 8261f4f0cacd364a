/* kernel.h: a fused expression of maps, gathers and reductions, with one store.
 *
 * A kernel runs once for each unit of a batch. Within a unit it visits `iterations` iterations,
 * numbered from 0, which form rows of `row_length` consecutive iterations. Each instruction gives a
 * value at every iteration.
 */
#pragma once

#include <stdbool.h>

#include "common/dtype.h"
#include "ir/ops.h"

#define MAX_LOOP_DIMS 12
#define MAX_GUARDS 4

/* offset + sum of strides[d] * coordinate d. */
struct affine {
    int64_t offset;
    int64_t strides[MAX_LOOP_DIMS];
};

/* Holds where 0 <= at < limit. */
struct guard {
    struct affine at;
    int64_t limit;
};

/* Turns an iteration into an element's index. The iteration's number is written in mixed radix,
 * with `sizes` as the radices, most significant first; their product is `iterations`. Where a guard
 * does not hold, the index may be out of range, and memory must not be touched. */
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
};

struct instruction {
    enum instruction_kind kind;
    gpud_dtype dtype; /* Of the result. */
    enum map_op op;
    int operands[3]; /* Earlier instructions. */
    int buffer;
    const struct access *access;
    bool per_row; /* The value is the same all along a row. */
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
};

struct kernel {
    int64_t iterations; /* From 1 to INT32_MAX. */
    int64_t row_length; /* 1 if nothing is reduced. */
    int instruction_count;
    const struct instruction *instructions;

    /* The last instruction, which has the buffer's type, is stored here. There are no guards. If
     * `store_per_row`, all iterations of a row have the same index and value. */
    int buffer;
    const struct access *store;
    bool store_per_row;
};
