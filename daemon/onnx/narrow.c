#include "onnx/narrow.h"

#include <limits.h>
#include <math.h>

#include "onnx/formula.h"

static const struct narrow_type types[] = {
    {17, "the type float8e4m3fn", GPUD_FLOAT32, 8, -448, 448, 3, -6, SPECIALS_NAN_ALL_ONES},
    {18, "the type float8e4m3fnuz", GPUD_FLOAT32, 8, -240, 240, 3, -7, SPECIALS_NAN_MINUS_ZERO},
    {19, "the type float8e5m2", GPUD_FLOAT32, 8, -57344, 57344, 2, -14, SPECIALS_IEEE},
    {20, "the type float8e5m2fnuz", GPUD_FLOAT32, 8, -57344, 57344, 2, -15,
     SPECIALS_NAN_MINUS_ZERO},
    {21, "the type uint4", GPUD_UINT8, 4, .least = 0, .greatest = 15},
    {22, "the type int4", GPUD_INT8, 4, .least = -8, .greatest = 7},
    {23, "the type float4e2m1", GPUD_FLOAT32, 4, -6, 6, 1, 0, SPECIALS_NONE},
    {24, "the type float8e8m0", GPUD_FLOAT32, 8, 0x1p-127, 0x1p127, 0, -127, SPECIALS_NAN_ALL_ONES},
    {25, "the type uint2", GPUD_UINT8, 2, .least = 0, .greatest = 3},
    {26, "the type int2", GPUD_INT8, 2, .least = -2, .greatest = 1},
};

const struct narrow_type *narrow_find(int64_t number)
{
    for (size_t i = 0; i < ARRAY_LEN(types); i++)
        if (types[i].number == number)
            return &types[i];
    return NULL;
}

/* float8e8m0 has no sign, no fraction and no zero. */
static bool is_power_of_two(const struct narrow_type *type)
{
    return type->least > 0;
}

static double decode_float(const struct narrow_type *type, unsigned code)
{
    if (is_power_of_two(type))
        return code == UINT8_MAX ? NAN : ldexp(1, (int)code + type->least_exponent);
    const unsigned sign = 1U << (type->bits - 1), one = 1U << type->fraction_bits;
    const unsigned exponent = code % sign / one, fraction = code % one;
    if (code == sign && type->specials == SPECIALS_NAN_MINUS_ZERO)
        return NAN;
    double size =
        ldexp(exponent ? one + fraction : fraction,
              (exponent ? (int)exponent - 1 : 0) + type->least_exponent - type->fraction_bits);
    if (size > type->greatest)
        size = type->specials == SPECIALS_IEEE && fraction == 0 ? INFINITY : NAN;
    return code & sign ? -size : size;
}

void narrow_unpack(const struct narrow_type *type, const uint8_t *packed, size_t count, void *out)
{
    const unsigned bits = (unsigned)type->bits, each = CHAR_BIT / bits, codes = 1U << bits;
    const unsigned sign = type->dtype == GPUD_INT8 ? codes / 2 : 0;
    const bool is_float = type->dtype == GPUD_FLOAT32;
    float floats[UINT8_MAX + 1] = {0};
    for (unsigned code = 0; is_float && code < codes; code++)
        floats[code] = (float)decode_float(type, code);
    for (size_t i = 0; i < count; i++) {
        const unsigned code = (unsigned)packed[i / each] >> (i % each * bits) & (codes - 1);
        if (is_float)
            ((float *)out)[i] = floats[code];
        else
            ((uint8_t *)out)[i] = (uint8_t)((code ^ sign) - sign);
    }
}

/* Keeps the low bits, and extends their sign. */
static struct value *cast_to_integer(struct builder *b, struct value *x,
                                     const struct narrow_type *type)
{
    if (dtype_is_float(x->dtype))
        x = map1(b, MAP_ROUND, x);
    x = ir_cast(b, x, GPUD_INT64);
    struct value *least = like(b, x, type->least);
    x = map2(b, MAP_AND, subtract(b, x, least), like(b, x, (1 << type->bits) - 1));
    return ir_cast(b, add(b, x, least), type->dtype);
}

/* The distance between the type's numbers around `size`, by a binary search for its exponent. */
static struct value *spacing(struct builder *b, struct value *size, const struct narrow_type *type)
{
    struct value *power = like(b, size, ldexp(1, type->least_exponent));
    const int exponents = ilogb(type->greatest) - type->least_exponent;
    for (int step = 1 << ilogb(exponents); step > 0; step /= 2) {
        struct value *larger = scaled(b, power, ldexp(1, step));
        power = ir_where(b, map2(b, MAP_LE, larger, size), larger, power);
    }
    return scaled(b, power, ldexp(1, -type->fraction_bits));
}

struct value *narrow_cast(struct builder *b, struct value *x, const struct narrow_type *type,
                          bool saturate, enum map_op rounding)
{
    if (type->dtype != GPUD_FLOAT32)
        return cast_to_integer(b, x, type);
    const bool is_power = is_power_of_two(type);
    x = is_power ? ir_cast(b, x, GPUD_FLOAT64) : as_float(b, x);
    struct value *size = map1(b, MAP_ABS, x), *unit = spacing(b, size, type);
    struct value *zero = like(b, x, 0), *nan = like(b, x, NAN);
    struct value *y =
        multiply(b, map1(b, is_power ? rounding : MAP_ROUND, divide(b, size, unit)), unit);

    struct value *greatest = like(b, x, type->greatest), *least = like(b, x, type->least);
    struct value *overflow = type->specials == SPECIALS_IEEE ? like(b, x, INFINITY) : nan;
    if (saturate || type->specials == SPECIALS_NONE)
        overflow = greatest;
    y = ir_where(b, map2(b, MAP_LT, greatest, y), overflow, y);

    if (is_power) {
        y = ir_where(b, map2(b, MAP_LT, size, least), saturate ? least : nan, y);
    } else {
        y = ir_where(b, map2(b, MAP_LT, x, zero), map1(b, MAP_NEG, y), y);
        if (type->specials == SPECIALS_NAN_MINUS_ZERO)
            y = ir_where(b, map2(b, MAP_EQ, y, zero), zero, y);
        else
            y = ir_where(b, map2(b, MAP_EQ, x, zero), x, y);
    }
    if (type->specials == SPECIALS_NONE)
        y = ir_where(b, map2(b, MAP_EQ, x, x), y, zero);
    return ir_cast(b, y, GPUD_FLOAT32);
}
