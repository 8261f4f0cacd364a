/* npz.h: NumPy's zip archive of named arrays. */
#pragma once

#include "cli/files/tensors.h"

bool npz_recognize(const char *bytes, size_t size);

/* Appends every array to `list`, under its name. */
gpud_status npz_parse(const char *bytes, size_t size, struct tensors *list, gpud_error *err);

/* `*bytes` is a whole uncompressed archive of named tensors, to be passed to free(). */
gpud_status npz_format(const gpud_tensor *tensors, size_t count, char **bytes, size_t *size,
                       gpud_error *err);
