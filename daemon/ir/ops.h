/* ops.h: the operations on single elements that maps, reductions and scatters apply.
 *
 * Every backend gives them the same meaning, for every input:
 * - float16 and bfloat16 compute as float32, and are rounded only by a cast or a store.
 * - Integers wrap. Dividing by zero gives 0, and so does shifting by the width or more.
 * - MAX, MIN and RELU pass a NaN on.
 * - Casts are those of element_set_float() and element_set_int() in dtype.h.
 */
#pragma once

#include "gpud/gpud.h"

enum map_class {
    ON_ANY,     /* Every type. On bool, the result is then tested against zero. */
    ON_NUMBERS, /* Floats and integers. */
    ON_FLOATS,
    ON_BITS,  /* Integers bit by bit, and bool. */
    COMPARES, /* Every type; the result is bool. */
};

/* X(NAME, name, operands, class) */
#define MAP_OPS(X)                                                                          \
    X(CAST, cast, 1, ON_ANY)                                                                \
    X(NEG, neg, 1, ON_NUMBERS)                                                              \
    X(ABS, abs, 1, ON_NUMBERS)                                                              \
    X(RELU, relu, 1, ON_NUMBERS)                                                            \
    X(NOT, not, 1, ON_BITS)                                                                 \
    X(FLOOR, floor, 1, ON_FLOATS)                                                           \
    X(CEIL, ceil, 1, ON_FLOATS)                                                             \
    X(ROUND, round, 1, ON_FLOATS) /* Ties to even. */                                       \
    X(SQRT, sqrt, 1, ON_FLOATS)                                                             \
    X(EXP, exp, 1, ON_FLOATS)                                                               \
    X(EXPM1, expm1, 1, ON_FLOATS)                                                           \
    X(LOG, log, 1, ON_FLOATS)                                                               \
    X(LOG1P, log1p, 1, ON_FLOATS)                                                           \
    X(SIGMOID, sigmoid, 1, ON_FLOATS)                                                       \
    X(ERF, erf, 1, ON_FLOATS)                                                               \
    X(SIN, sin, 1, ON_FLOATS)                                                               \
    X(COS, cos, 1, ON_FLOATS)                                                               \
    X(TAN, tan, 1, ON_FLOATS)                                                               \
    X(ASIN, asin, 1, ON_FLOATS)                                                             \
    X(ACOS, acos, 1, ON_FLOATS)                                                             \
    X(ATAN, atan, 1, ON_FLOATS)                                                             \
    X(SINH, sinh, 1, ON_FLOATS)                                                             \
    X(COSH, cosh, 1, ON_FLOATS)                                                             \
    X(TANH, tanh, 1, ON_FLOATS)                                                             \
    X(ASINH, asinh, 1, ON_FLOATS)                                                           \
    X(ACOSH, acosh, 1, ON_FLOATS)                                                           \
    X(ATANH, atanh, 1, ON_FLOATS)                                                           \
    X(ADD, add, 2, ON_NUMBERS)                                                              \
    X(SUB, sub, 2, ON_NUMBERS)                                                              \
    X(MUL, mul, 2, ON_NUMBERS)                                                              \
    X(DIV, div, 2, ON_NUMBERS) /* Integers truncate. */                                     \
    X(REM, rem, 2, ON_NUMBERS) /* Has the sign of the dividend, as in C. */                 \
    X(POW, pow, 2, ON_NUMBERS) /* An integer's negative power truncates; that of 0 is 0. */ \
    X(MAX, max, 2, ON_ANY)                                                                  \
    X(MIN, min, 2, ON_ANY)                                                                  \
    X(AND, and, 2, ON_BITS)                                                                 \
    X(OR, or, 2, ON_BITS)                                                                   \
    X(XOR, xor, 2, ON_BITS)                                                                 \
    X(SHL, shl, 2, ON_BITS)                                                                 \
    X(SHR, shr, 2, ON_BITS) /* Shifts zeros in. */                                          \
    X(EQ, eq, 2, COMPARES)                                                                  \
    X(LT, lt, 2, COMPARES)                                                                  \
    X(LE, le, 2, COMPARES)                                                                  \
    X(WHERE, where, 3, ON_ANY) /* (bool, if true, if false) */

enum map_op {
    MAP_NONE,
#define X(NAME, name, operands, class) MAP_##NAME,
    MAP_OPS(X)
#undef X
    MAP_OP_COUNT,
};

struct map_info {
    const char *name;
    int operands;
    enum map_class applies;
};

extern const struct map_info map_ops[MAP_OP_COUNT];

/* The element that MAP_ADD, MAP_MUL, MAP_MAX or MAP_MIN leaves others unchanged with. */
uint64_t map_identity(enum map_op op, gpud_dtype dtype);

/* Convolutions have this many spatial axes; those with fewer get leading axes of size 1. */
#define CONV_AXES 3

struct conv_geometry {
    int64_t groups;
    int64_t strides[CONV_AXES], dilations[CONV_AXES];
    int64_t pads[CONV_AXES];       /* Zeros on both sides. */
    int64_t more_after[CONV_AXES]; /* Further zeros after the image or, if negative, fewer. */
};
