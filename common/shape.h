/* shape.h: the sizes of a tensor's axes, with arithmetic that never wraps. */
#pragma once

#include <stdbool.h>

#include "common/error.h"
#include "common/text.h"

/* More than GPUD_MAX_RANK, because lowering splits axes. */
#define MAX_RANK 12

struct shape {
    int rank;
    int64_t dims[MAX_RANK];
};

/* SHAPE(3, n) is a matrix's shape. */
#define SHAPE(...) \
    ((struct shape){(int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), {__VA_ARGS__}})
#define SCALAR_SHAPE ((struct shape){0})

/* Checks a shape from outside: its rank, its signs, and that its sizes' product stays small
 * enough for plain arithmetic, even with the zeros left out. */
gpud_status shape_bytes(const struct shape *shape, size_t element_bytes, size_t *bytes,
                        gpud_error *err);

/* For a checked shape: the product of all its sizes, or of those of axes [from, to). */
int64_t shape_count(const struct shape *shape);
int64_t shape_span(const struct shape *shape, int from, int to);

bool shape_equal(const struct shape *a, const struct shape *b);

/* Such as "[3, 2, 6, 7]". A negative size reads "?". */
struct label shape_label(const struct shape *shape);
