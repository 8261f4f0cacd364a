/* npz.h: NumPy's zip archive of named arrays. */
#pragma once

#include "cli/files/spool.h"

bool npz_recognize(const char *bytes, size_t size);

/* Appends every array to `list`, under its name. */
gpud_status npz_read(const struct store *file, struct spools *list, gpud_error *err);

/* Makes an uncompressed archive of named spools from spools_extend(). */
gpud_status npz_write(const struct spools *list, struct store *file, gpud_error *err);
