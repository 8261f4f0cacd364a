/* tensors.h: a list of tensors that owns their names and data.
 *
 * Thread: one at a time. A zeroed struct is an empty list.
 */
#pragma once

#include "common/dtype.h"
#include "common/region.h"
#include "common/shape.h"

struct tensors {
    size_t count;
    gpud_tensor *items; /* Moves when a tensor is added. */
    struct region memory;
};

/* Appends a tensor of zeros. `name` is copied, and may be NULL. */
gpud_status tensors_add(struct tensors *list, const char *name, gpud_dtype dtype,
                        const struct shape *shape, gpud_tensor **added, gpud_error *err);

/* NULL if no tensor has that name. */
const gpud_tensor *tensors_find(const struct tensors *list, const char *name);

void tensors_free(struct tensors *list);

struct shape tensor_shape(const gpud_tensor *tensor);
size_t tensor_count(const gpud_tensor *tensor);

/* For element_label(): as many digits as it takes to read the same value back. */
#define ALL_DIGITS 0

/* An element as text. A float has `digits` significant digits at most. */
struct label element_label(const gpud_tensor *tensor, size_t index, int digits);
