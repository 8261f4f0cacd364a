/* The operations of ir/ops.h, as one loop for each operation and kind of element. */
#include <math.h>

#include "backend/cpu/registers.h"

#ifdef HAVE_LIBMVEC
/* math.h declares the vector forms only under -ffast-math, which would also lose NaN. */
#define HAS_VECTOR_FORM __attribute__((simd("notinbranch")))
HAS_VECTOR_FORM float expf(float), expm1f(float), logf(float), log1pf(float), tanhf(float),
    erff(float), sinf(float), cosf(float);
#endif

/* X(operation, result for the operands x and y). F() names a function's form for the type. */
#define FLOAT_OPS(X, F)                \
    X(NEG, -x)                         \
    X(ABS, F(fabs)(x))                 \
    X(RELU, x < 0 ? 0 : x)             \
    X(FLOOR, F(floor)(x))              \
    X(CEIL, F(ceil)(x))                \
    X(ROUND, F(rint)(x))               \
    X(SQRT, F(sqrt)(x))                \
    X(EXP, F(exp)(x))                  \
    X(EXPM1, F(expm1)(x))              \
    X(LOG, F(log)(x))                  \
    X(LOG1P, F(log1p)(x))              \
    X(SIGMOID, 1 / (1 + F(exp)(-x)))   \
    X(ERF, F(erf)(x))                  \
    X(SIN, F(sin)(x))                  \
    X(COS, F(cos)(x))                  \
    X(TAN, F(tan)(x))                  \
    X(ASIN, F(asin)(x))                \
    X(ACOS, F(acos)(x))                \
    X(ATAN, F(atan)(x))                \
    X(SINH, F(sinh)(x))                \
    X(COSH, F(cosh)(x))                \
    X(TANH, F(tanh)(x))                \
    X(ASINH, F(asinh)(x))              \
    X(ACOSH, F(acosh)(x))              \
    X(ATANH, F(atanh)(x))              \
    X(ADD, x + y)                      \
    X(SUB, x - y)                      \
    X(MUL, (x) * (y))                  \
    X(DIV, x / y)                      \
    X(REM, F(fmod)(x, y))              \
    X(POW, F(pow)(x, y))               \
    X(MAX, (x > y) | (x != x) ? x : y) \
    X(MIN, (x < y) | (x != x) ? x : y)

/* On unsigned registers, where overflow wraps. `bits` is the type's width. */
#define UNSIGNED_OPS(X)                     \
    X(NEG, -x)                              \
    X(ABS, x)                               \
    X(RELU, x)                              \
    X(NOT, dtype == GPUD_BOOL ? x ^ 1 : ~x) \
    X(ADD, x + y)                           \
    X(SUB, x - y)                           \
    X(MUL, (x) * (y))                       \
    X(DIV, y == 0 ? 0 : x / y)              \
    X(REM, y == 0 ? 0 : x % y)              \
    X(POW, power(x, y))                     \
    X(MAX, x > y ? x : y)                   \
    X(MIN, x < y ? x : y)                   \
    X(AND, (x) & (y))                       \
    X(OR, x | y)                            \
    X(XOR, x ^ y)                           \
    X(SHL, y < bits ? x << y : 0)           \
    X(SHR, y < bits ? (x & (UINT64_MAX >> (64 - bits))) >> y : 0)

/* Those in which the sign matters. */
#define SIGNED_OPS(X)                                  \
    X(ABS, x < 0 ? negate(x) : x)                      \
    X(RELU, x < 0 ? 0 : x)                             \
    X(DIV, y == 0 ? 0 : (y == -1 ? negate(x) : x / y)) \
    X(REM, y == 0 || y == -1 ? 0 : x % y)              \
    X(POW, signed_power(x, y))                         \
    X(MAX, x > y ? x : y)                              \
    X(MIN, x < y ? x : y)

static uint64_t power(uint64_t base, uint64_t exponent)
{
    uint64_t result = 1;
    for (; exponent > 0; exponent >>= 1, base *= base)
        if (exponent & 1)
            result *= base;
    return result;
}

static int64_t signed_power(int64_t base, int64_t exponent)
{
    if (exponent < 0 && base != 1 && base != -1)
        return 0;
    return (int64_t)power((uint64_t)base, (uint64_t)exponent);
}

static int64_t negate(int64_t x)
{
    return (int64_t)(0 - (uint64_t)x);
}

/* NOLINTBEGIN(bugprone-macro-parentheses,readability-function-cognitive-complexity,
 * misc-redundant-expression) */

/* Each function below names its kind of element `element`, and returns false for what it lacks. */
#define LOOP(RESULT_TYPE, RESULT)                       \
    for (int64_t i = 0; i < count; i++) {               \
        const element x = ((const element *)first)[i];  \
        const element y = ((const element *)second)[i]; \
        (void)y;                                        \
        ((RESULT_TYPE *)out)[i] = (RESULT);             \
    }

#define CASE(NAME, RESULT)    \
    case MAP_##NAME:          \
        LOOP(element, RESULT) \
        return true;

#define DEFINE_MAP(name, ELEMENT, CASES)                                                   \
    VECTORISED static bool name(enum map_op op, gpud_dtype dtype, const void *const in[3], \
                                int64_t count, void *out)                                  \
    {                                                                                      \
        typedef ELEMENT element;                                                           \
        const void *first = in[0], *second = in[map_ops[op].operands - 1];                 \
        const uint64_t bits = 8 * dtype_size(dtype);                                       \
        (void)bits;                                                                        \
        switch (op) {                                                                      \
            CASES                                                                          \
        case MAP_EQ:                                                                       \
            LOOP(int64_t, x == y)                                                          \
            return true;                                                                   \
        case MAP_LT:                                                                       \
            LOOP(int64_t, x < y)                                                           \
            return true;                                                                   \
        case MAP_LE:                                                                       \
            LOOP(int64_t, x <= y)                                                          \
            return true;                                                                   \
        case MAP_WHERE: {                                                                  \
            const int64_t *condition = in[0];                                              \
            first = in[1];                                                                 \
            LOOP(element, condition[i] ? x : y)                                            \
            return true;                                                                   \
        }                                                                                  \
        default:                                                                           \
            return false;                                                                  \
        }                                                                                  \
    }

#define FOR_FLOAT(function) function##f
#define FOR_DOUBLE(function) function

DEFINE_MAP(map_float, float, FLOAT_OPS(CASE, FOR_FLOAT))
DEFINE_MAP(map_double, double, FLOAT_OPS(CASE, FOR_DOUBLE))
DEFINE_MAP(map_unsigned, uint64_t, UNSIGNED_OPS(CASE))
DEFINE_MAP(map_signed, int64_t, SIGNED_OPS(CASE))

/* NOLINTEND(bugprone-macro-parentheses,readability-function-cognitive-complexity,
 * misc-redundant-expression) */

void registers_map(enum map_op op, gpud_dtype dtype, const void *const operands[3], int64_t count,
                   void *out)
{
    if (register_is_float32(dtype)) {
        map_float(op, dtype, operands, count, out);
    } else if (dtype == GPUD_FLOAT64) {
        map_double(op, dtype, operands, count, out);
    } else {
        if (dtype_kind(dtype) != KIND_SIGNED || !map_signed(op, dtype, operands, count, out))
            map_unsigned(op, dtype, operands, count, out);
        if (map_ops[op].applies != COMPARES)
            registers_wrap(dtype, out, count);
    }
}
