#include "common/dtype.h"

#include <math.h>
#include <string.h>

#include "common/macros.h"

static const struct dtype_info {
    const char *name;
    size_t bytes;
    enum dtype_kind kind;
} dtypes[] = {
    [GPUD_FLOAT16] = {"float16", 2, KIND_FLOAT},  [GPUD_BFLOAT16] = {"bfloat16", 2, KIND_FLOAT},
    [GPUD_FLOAT32] = {"float32", 4, KIND_FLOAT},  [GPUD_FLOAT64] = {"float64", 8, KIND_FLOAT},
    [GPUD_INT8] = {"int8", 1, KIND_SIGNED},       [GPUD_INT16] = {"int16", 2, KIND_SIGNED},
    [GPUD_INT32] = {"int32", 4, KIND_SIGNED},     [GPUD_INT64] = {"int64", 8, KIND_SIGNED},
    [GPUD_UINT8] = {"uint8", 1, KIND_UNSIGNED},   [GPUD_UINT16] = {"uint16", 2, KIND_UNSIGNED},
    [GPUD_UINT32] = {"uint32", 4, KIND_UNSIGNED}, [GPUD_UINT64] = {"uint64", 8, KIND_UNSIGNED},
    [GPUD_BOOL] = {"bool", 1, KIND_BOOL},
};

static const struct dtype_info *info(gpud_dtype dtype)
{
    return &dtypes[(size_t)dtype < ARRAY_LEN(dtypes) ? dtype : GPUD_NO_DTYPE];
}

enum dtype_kind dtype_kind(gpud_dtype dtype)
{
    return info(dtype)->kind;
}

const char *dtype_name(gpud_dtype dtype)
{
    return info(dtype)->name ? info(dtype)->name : "unknown";
}

size_t dtype_size(gpud_dtype dtype)
{
    return info(dtype)->bytes;
}

/* One element. Hosts are little-endian, so a narrow one is the start of `bits`. */
union element {
    uint64_t bits;
    uint32_t u32;
    uint16_t u16;
    float f32;
    double f64;
};

static union element load(gpud_dtype dtype, const void *array, size_t index)
{
    union element e = {0};
    memcpy(&e, (const char *)array + index * dtype_size(dtype), dtype_size(dtype));
    return e;
}

static void store(gpud_dtype dtype, void *array, size_t index, union element e)
{
    memcpy((char *)array + index * dtype_size(dtype), &e, dtype_size(dtype));
}

static int64_t truncate_float(double value)
{
    if (isnan(value))
        return 0;
    if (value >= 0x1p63)
        return INT64_MAX;
    return value <= -0x1p63 ? INT64_MIN : (int64_t)value;
}

static double float_value(gpud_dtype dtype, union element e)
{
    if (dtype_is_half(dtype))
        return dtype == GPUD_FLOAT16 ? float16_to_float(e.u16) : bfloat16_to_float(e.u16);
    return dtype == GPUD_FLOAT32 ? e.f32 : e.f64;
}

static union element float_element(gpud_dtype dtype, double value)
{
    if (dtype == GPUD_FLOAT16)
        return (union element){.u16 = float16_from_float((float)value)};
    if (dtype == GPUD_BFLOAT16)
        return (union element){.u16 = bfloat16_from_float((float)value)};
    return dtype == GPUD_FLOAT32 ? (union element){.f32 = (float)value}
                                 : (union element){.f64 = value};
}

int64_t element_get_int(gpud_dtype dtype, const void *array, size_t index)
{
    union element e = load(dtype, array, index);
    size_t unused_bits = 64 - 8 * dtype_size(dtype);
    switch (dtype_kind(dtype)) {
    case KIND_FLOAT:
        return truncate_float(float_value(dtype, e));
    case KIND_SIGNED:
        return (int64_t)(e.bits << unused_bits) >> unused_bits;
    case KIND_BOOL:
        return e.bits != 0;
    default:
        return (int64_t)e.bits;
    }
}

double element_get_float(gpud_dtype dtype, const void *array, size_t index)
{
    if (dtype_is_float(dtype))
        return float_value(dtype, load(dtype, array, index));
    int64_t value = element_get_int(dtype, array, index);
    return dtype == GPUD_UINT64 ? (double)(uint64_t)value : (double)value;
}

void element_set_int(gpud_dtype dtype, void *array, size_t index, int64_t value)
{
    union element e = {.bits = dtype == GPUD_BOOL ? value != 0 : (uint64_t)value};
    store(dtype, array, index, dtype_is_float(dtype) ? float_element(dtype, (double)value) : e);
}

void element_set_float(gpud_dtype dtype, void *array, size_t index, double value)
{
    union element e = {.bits = (uint64_t)truncate_float(value)};
    if (dtype_is_float(dtype))
        e = float_element(dtype, value);
    else if (dtype == GPUD_BOOL)
        e.bits = value != 0;
    else if (dtype == GPUD_UINT64 && value >= 0x1p63)
        e.bits = value >= 0x1p64 ? UINT64_MAX : (uint64_t)value;
    store(dtype, array, index, e);
}

void element_set_extreme(gpud_dtype dtype, void *element, bool greatest)
{
    if (dtype_is_float(dtype)) {
        element_set_float(dtype, element, 0, greatest ? INFINITY : -INFINITY);
    } else if (dtype_kind(dtype) == KIND_SIGNED) {
        int64_t top = INT64_MAX >> (64 - 8 * dtype_size(dtype));
        element_set_int(dtype, element, 0, greatest ? top : -top - 1);
    } else {
        element_set_int(dtype, element, 0, greatest ? -1 : 0);
    }
}
