/* Combines runs of registers. */
#include <math.h>

#include "backend/cpu/registers.h"

/* Independent partial results, which the compiler keeps in vector registers. */
#define PARTS 16

#define ADD(a, b) ((a) + (b))
#define MUL(a, b) ((a) * (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER_OR_NAN(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define LESSER_OR_NAN(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))

/* NOLINTBEGIN(bugprone-macro-parentheses,misc-redundant-expression) */
#define DEFINE_REDUCE(name, ELEMENT, PART, TOTAL, COMBINE, identity)                               \
    VECTORISED static void name(const void *registers, int64_t rows, int64_t length, void *totals) \
    {                                                                                              \
        for (int64_t r = 0; r < rows; r++) {                                                       \
            const ELEMENT *x = (const ELEMENT *)registers + r * length;                            \
            PART parts[PARTS];                                                                     \
            for (int p = 0; p < PARTS; p++)                                                        \
                parts[p] = identity;                                                               \
            int64_t i = 0;                                                                         \
            for (; i + PARTS <= length; i += PARTS)                                                \
                _Pragma("GCC unroll 1") for (int p = 0; p < PARTS; p++) parts[p] =                 \
                    COMBINE(parts[p], x[i + p]);                                                   \
            for (int half = PARTS / 2; i > 0 && half > 0; half /= 2)                               \
                for (int p = 0; p < half; p++)                                                     \
                    parts[p] = COMBINE(parts[p], parts[p + half]);                                 \
            PART total = parts[0];                                                                 \
            for (; i < length; i++)                                                                \
                total = COMBINE(total, x[i]);                                                      \
            ((TOTAL *)totals)[r] = total;                                                          \
        }                                                                                          \
    }

DEFINE_REDUCE(add_float, float, double, double, ADD, 0)
DEFINE_REDUCE(mul_float, float, double, double, MUL, 1)
DEFINE_REDUCE(max_float, float, float, double, GREATER_OR_NAN, -INFINITY)
DEFINE_REDUCE(min_float, float, float, double, LESSER_OR_NAN, INFINITY)
DEFINE_REDUCE(add_double, double, double, double, ADD, 0)
DEFINE_REDUCE(mul_double, double, double, double, MUL, 1)
DEFINE_REDUCE(max_double, double, double, double, GREATER_OR_NAN, -INFINITY)
DEFINE_REDUCE(min_double, double, double, double, LESSER_OR_NAN, INFINITY)
DEFINE_REDUCE(add_integer, uint64_t, uint64_t, uint64_t, ADD, 0)
DEFINE_REDUCE(mul_integer, uint64_t, uint64_t, uint64_t, MUL, 1)
DEFINE_REDUCE(max_signed, int64_t, int64_t, int64_t, GREATER, INT64_MIN)
DEFINE_REDUCE(min_signed, int64_t, int64_t, int64_t, LESSER, INT64_MAX)
DEFINE_REDUCE(max_unsigned, uint64_t, uint64_t, uint64_t, GREATER, 0)
DEFINE_REDUCE(min_unsigned, uint64_t, uint64_t, uint64_t, LESSER, UINT64_MAX)
/* NOLINTEND(bugprone-macro-parentheses,misc-redundant-expression) */

typedef void reducer(const void *registers, int64_t rows, int64_t length, void *totals);

static const struct reducers {
    reducer *of_float, *of_double, *of_signed, *of_unsigned;
} reducers[MAP_OP_COUNT] = {
    [MAP_ADD] = {add_float, add_double, add_integer, add_integer},
    [MAP_MUL] = {mul_float, mul_double, mul_integer, mul_integer},
    [MAP_MAX] = {max_float, max_double, max_signed, max_unsigned},
    [MAP_MIN] = {min_float, min_double, min_signed, min_unsigned},
};

void registers_reduce(enum map_op op, gpud_dtype dtype, const void *registers, int64_t rows,
                      int64_t length, void *totals)
{
    const struct reducers *r = &reducers[op];
    if (dtype_is_float(dtype)) {
        (dtype == GPUD_FLOAT64 ? r->of_double : r->of_float)(registers, rows, length, totals);
    } else {
        (dtype == GPUD_UINT64 ? r->of_unsigned : r->of_signed)(registers, rows, length, totals);
        registers_wrap(dtype, totals, rows);
    }
}
