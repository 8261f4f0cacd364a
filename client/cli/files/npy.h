/* npy.h: NumPy's format for one array, versions 1 to 3. */
#pragma once

#include "cli/files/tensors.h"

bool npy_recognize(const char *bytes, size_t size);

/* Appends the array to `list`, in row-major order and the host's byte order. */
gpud_status npy_parse(const char *bytes, size_t size, const char *name, struct tensors *list,
                      gpud_error *err);

/* `*bytes` is a whole file, to be passed to free(). NumPy has no bfloat16, so that type is written
 * as float32. */
gpud_status npy_format(const gpud_tensor *tensor, char **bytes, size_t *size, gpud_error *err);
