/* narrow.h: floats of under 16 bits and integers of under 8. Thread: any.
 *
 * The IR has no such types. A narrow tensor is held, computed and served as float32, int8 or
 * uint8, with only values that its own type has. read_narrow.c works out which tensors
 * are narrow. */
#pragma once

#include "ir/builder.h"

struct narrow_type {
    int number;       /* ONNX's. */
    const char *lack; /* For a refusal, such as "the type int4". */
    gpud_dtype dtype; /* That holds it. */
    int bits;
    double least, greatest;

    /* Of a float. */
    int fraction_bits, least_exponent; /* That of the least normal number. */
    enum {
        SPECIALS_NONE,
        SPECIALS_IEEE,          /* Infinities and NaNs. */
        SPECIALS_NAN_ALL_ONES,  /* The greatest magnitude stands for NaN. */
        SPECIALS_NAN_MINUS_ZERO /* The bits of -0 stand for NaN. */
    } specials;
};

/* NULL for any other element type. */
const struct narrow_type *narrow_find(int64_t number);

/* Widens `count` elements as a file packs them, into an array of `type->dtype`. */
void narrow_unpack(const struct narrow_type *type, const uint8_t *packed, size_t count, void *out);

/* As Cast. `rounding` is MAP_ROUND, MAP_CEIL or MAP_FLOOR, and only float8e8m0 heeds it. */
struct value *narrow_cast(struct builder *b, struct value *x, const struct narrow_type *type,
                          bool saturate, enum map_op rounding);
