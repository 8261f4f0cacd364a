#include "server/oip/datatype.h"

#include <string.h>

static const char *const names[] = {
    [GPUD_BOOL] = "BOOL",     [GPUD_UINT8] = "UINT8",   [GPUD_UINT16] = "UINT16",
    [GPUD_UINT32] = "UINT32", [GPUD_UINT64] = "UINT64", [GPUD_INT8] = "INT8",
    [GPUD_INT16] = "INT16",   [GPUD_INT32] = "INT32",   [GPUD_INT64] = "INT64",
    [GPUD_FLOAT16] = "FP16",  [GPUD_BFLOAT16] = "BF16", [GPUD_FLOAT32] = "FP32",
    [GPUD_FLOAT64] = "FP64",
};

const char *datatype_name(gpud_dtype dtype)
{
    return (size_t)dtype < ARRAY_LEN(names) && names[dtype] ? names[dtype] : "INVALID";
}

gpud_status datatype_parse(const char *name, gpud_dtype *dtype, gpud_error *err)
{
    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        if (names[i] && strcmp(name, names[i]) == 0) {
            *dtype = (gpud_dtype)i;
            return GPUD_OK;
        }
    }
    return error_set(err, GPUD_INVALID,
                     "expected a datatype such as FP32, INT64, BOOL or BYTES, got '%.32s'", name);
}
