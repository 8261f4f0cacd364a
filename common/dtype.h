/* dtype.h: element types, and single elements of any of them. */
#pragma once

#include <stdbool.h>

#include "common/half.h"
#include "gpud/gpud.h"

enum dtype_kind {
    KIND_NONE, /* Not a type that gpud knows. */
    KIND_FLOAT,
    KIND_SIGNED,
    KIND_UNSIGNED,
    KIND_BOOL,
};

/* These three accept any number. */
enum dtype_kind dtype_kind(gpud_dtype dtype);
const char *dtype_name(gpud_dtype dtype);
size_t dtype_size(gpud_dtype dtype);

static inline bool dtype_is_float(gpud_dtype dtype)
{
    return dtype_kind(dtype) == KIND_FLOAT;
}

static inline bool dtype_is_half(gpud_dtype dtype)
{
    return dtype == GPUD_FLOAT16 || dtype == GPUD_BFLOAT16;
}

/* Element `index` of an array, which need not be aligned. A float becomes an integer by
 * truncating and saturating to 64 bits, with NaN as 0; integers then wrap. */
double element_get_float(gpud_dtype dtype, const void *array, size_t index);
int64_t element_get_int(gpud_dtype dtype, const void *array, size_t index);
void element_set_float(gpud_dtype dtype, void *array, size_t index, double value);
void element_set_int(gpud_dtype dtype, void *array, size_t index, int64_t value);

/* Writes the least or the greatest value of a type; for a float, an infinity. */
void element_set_extreme(gpud_dtype dtype, void *element, bool greatest);
