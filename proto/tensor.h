/* tensor.h: how both ends check a tensor, and lay it out. Thread: any. */
#pragma once

#include "common/dtype.h"
#include "common/shape.h"

/* Are these a known type, a valid shape, and exactly their size? Copies the shape to `out`.
 * `dims` is read only if `rank` is valid. */
gpud_status tensor_check(gpud_dtype dtype, int64_t rank, const int64_t *dims, size_t bytes,
                         struct shape *out, gpud_error *err);

/* In shared memory, tensors follow one another at multiples of a cache line. */
static inline size_t tensor_padded(size_t bytes)
{
    return align_up(bytes, 64);
}
