#include "common/shape.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define MAX_ELEMENTS (INT64_C(1) << 56)

gpud_status shape_bytes(const struct shape *shape, size_t element_bytes, size_t *bytes,
                        gpud_error *err)
{
    if (shape->rank < 0 || shape->rank > MAX_RANK)
        return error_set(err, GPUD_INVALID, "rank %d is outside 0 to %d", shape->rank, MAX_RANK);

    int64_t product = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t size = shape->dims[axis];
        if (size < 0)
            return error_set(err, GPUD_INVALID, "axis %d has the negative size %" PRId64, axis,
                             size);
        if (__builtin_mul_overflow(product, max_i64(size, 1), &product) || product > MAX_ELEMENTS)
            return error_set(err, GPUD_INVALID, "shape %s is too large", shape_label(shape).chars);
    }
    *bytes = (size_t)shape_count(shape) * element_bytes;
    return GPUD_OK;
}

int64_t shape_span(const struct shape *shape, int from, int to)
{
    int64_t product = 1;
    for (int axis = from; axis < to; axis++)
        product *= shape->dims[axis];
    return product;
}

int64_t shape_count(const struct shape *shape)
{
    return shape_span(shape, 0, shape->rank);
}

bool shape_equal(const struct shape *a, const struct shape *b)
{
    return a->rank == b->rank && memcmp(a->dims, b->dims, (size_t)a->rank * sizeof(int64_t)) == 0;
}

struct label shape_label(const struct shape *shape)
{
    struct label label = {"["};
    size_t length = 1;
    for (int axis = 0; axis < shape->rank && length + 28 < sizeof label.chars; axis++) {
        char size[24] = "?";
        if (shape->dims[axis] >= 0)
            snprintf(size, sizeof size, "%" PRId64, shape->dims[axis]);
        length += (size_t)sprintf(label.chars + length, "%s%s", axis ? ", " : "", size);
    }
    label.chars[length] = ']';
    return label;
}
