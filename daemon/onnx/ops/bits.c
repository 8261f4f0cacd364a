/* BitCast. No primitive reinterprets bits, so a float is taken apart and put together by exact
 * multiplications with powers of two, in float64. Every NaN becomes the quiet one. */
#include <math.h>

#include "onnx/formula.h"
#include "onnx/operators.h"

struct format {
    int fraction_bits, exponent_bits;
};

static struct format format_of(gpud_dtype dtype)
{
    switch (dtype) {
    case GPUD_FLOAT16:
        return (struct format){10, 5};
    case GPUD_BFLOAT16:
        return (struct format){7, 8};
    case GPUD_FLOAT32:
        return (struct format){23, 8};
    default:
        return (struct format){52, 11};
    }
}

static struct value *word(struct builder *b, uint64_t number)
{
    return ir_int(b, GPUD_INT64, (int64_t)number);
}

/* The bits as an int64. */
static struct value *bits_of(struct builder *b, struct value *given)
{
    const struct format f = format_of(given->dtype);
    const uint64_t top = (UINT64_C(1) << f.exponent_bits) - 1, infinity = top << f.fraction_bits;
    struct value *x = ir_cast(b, given, GPUD_FLOAT64), *size = map1(b, MAP_ABS, x);

    /* The size is brought into [1, 2), or below if it is subnormal. The exponent is the field
     * less 1. */
    struct value *exponent = word(b, top / 2 - 1);
    for (int step = 1 << (f.exponent_bits - 2); step > 0; step /= 2) {
        struct value *is_large = map2(b, MAP_LE, like(b, x, ldexp(1, step)), size);
        struct value *is_small =
            map2(b, MAP_AND, map2(b, MAP_LT, size, like(b, x, ldexp(2, -step))),
                 map2(b, MAP_LE, word(b, (uint64_t)step), exponent));
        size = multiply(b, size,
                        ir_where(b, is_large, like(b, x, ldexp(1, -step)),
                                 ir_where(b, is_small, like(b, x, ldexp(1, step)), like(b, x, 1))));
        struct value *move =
            subtract(b, ir_cast(b, is_large, GPUD_INT64), ir_cast(b, is_small, GPUD_INT64));
        exponent = add(b, exponent, scaled(b, move, step));
    }
    struct value *bits = add(b, map2(b, MAP_SHL, exponent, word(b, (uint64_t)f.fraction_bits)),
                             ir_cast(b, scaled(b, size, ldexp(1, f.fraction_bits)), GPUD_INT64));
    bits = ir_where(b, map2(b, MAP_EQ, size, like(b, x, INFINITY)), word(b, infinity), bits);
    bits = ir_where(b, map2(b, MAP_EQ, x, x), bits,
                    word(b, infinity | UINT64_C(1) << (f.fraction_bits - 1)));

    struct value *is_negative =
        map2(b, MAP_LT, add(b, x, divide(b, like(b, x, 1), x)), like(b, x, 0));
    struct value *sign = word(b, UINT64_C(1) << (f.exponent_bits + f.fraction_bits));
    return ir_where(b, is_negative, map2(b, MAP_OR, bits, sign), bits);
}

static struct value *field(struct builder *b, struct value *bits, int from, int count)
{
    return map2(b, MAP_AND, map2(b, MAP_SHR, bits, word(b, (uint64_t)from)),
                word(b, (UINT64_C(1) << count) - 1));
}

static struct value *float_of(struct builder *b, struct value *bits, gpud_dtype dtype)
{
    const struct format f = format_of(dtype);
    const uint64_t top = (UINT64_C(1) << f.exponent_bits) - 1;
    struct value *fraction = field(b, bits, 0, f.fraction_bits), *zero = word(b, 0);
    struct value *exponent = field(b, bits, f.fraction_bits, f.exponent_bits);
    struct value *x = scaled(b, ir_cast(b, fraction, GPUD_FLOAT64), ldexp(1, -f.fraction_bits));
    x = add(b, x, ir_cast(b, map2(b, MAP_LT, zero, exponent), GPUD_FLOAT64));

    struct value *power = subtract(b, map2(b, MAP_MAX, exponent, word(b, 1)), word(b, top / 2));
    struct value *shrinks = map2(b, MAP_LT, power, zero);
    for (int bit = 0; bit < f.exponent_bits - 1; bit++) {
        struct value *factor =
            ir_where(b, shrinks, like(b, x, ldexp(1, -(1 << bit))), like(b, x, ldexp(1, 1 << bit)));
        struct value *is_set = ir_cast(b, field(b, map1(b, MAP_ABS, power), bit, 1), GPUD_BOOL);
        x = multiply(b, x, ir_where(b, is_set, factor, like(b, x, 1)));
    }
    struct value *special =
        ir_where(b, map2(b, MAP_EQ, fraction, zero), like(b, x, INFINITY), like(b, x, NAN));
    x = ir_where(b, map2(b, MAP_EQ, exponent, word(b, top)), special, x);
    struct value *sign = field(b, bits, f.exponent_bits + f.fraction_bits, 1);
    return ir_cast(b, ir_where(b, ir_cast(b, sign, GPUD_BOOL), map1(b, MAP_NEG, x), x), dtype);
}

static struct value *lower_bit_cast(struct builder *b, const struct node *node)
{
    struct value *x = node->inputs[0];
    attr_require(b, node, "to");
    const gpud_dtype to = attr_dtype(b, node, "to", x->dtype);
    if (dtype_size(to) != dtype_size(x->dtype))
        return builder_fail(b, GPUD_INVALID, "%s and %s differ in width", dtype_name(x->dtype),
                            dtype_name(to));
    if (to == x->dtype)
        return x;
    x = dtype_is_float(x->dtype) ? bits_of(b, x) : x;
    return dtype_is_float(to) ? float_of(b, ir_cast(b, x, GPUD_INT64), to) : ir_cast(b, x, to);
}

const struct op_def bits_ops[] = {
    {"BitCast", .inputs = {1, 1}, .attributes = "to", .lower = lower_bit_cast,
     .limits = "a NaN loses its sign and payload"},
    {0},
};
