#include "proto/tensor.h"

#include <inttypes.h>

gpud_status tensor_check(gpud_dtype dtype, int64_t rank, const int64_t *dims, size_t bytes,
                         struct shape *out, gpud_error *err)
{
    size_t element_bytes = dtype_size(dtype);
    if (element_bytes == 0)
        return error_set(err, GPUD_INVALID, "expected a type such as GPUD_FLOAT32, got %d",
                         (int)dtype);
    if (rank < 0 || rank > GPUD_MAX_RANK)
        return error_set(err, GPUD_INVALID, "expected a rank from 0 to %d, got %" PRId64,
                         GPUD_MAX_RANK, rank);
    out->rank = (int)rank;
    for (int axis = 0; axis < out->rank; axis++)
        out->dims[axis] = dims[axis];

    size_t expected;
    gpud_status status = shape_bytes(out, element_bytes, &expected, err);
    if (status == GPUD_OK && bytes != expected)
        return error_set(err, GPUD_INVALID, "expected %zu bytes for %s %s, got %zu", expected,
                         dtype_name(dtype), shape_label(out).chars, bytes);
    return status;
}
