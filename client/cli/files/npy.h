/* npy.h: NumPy's format for one array, versions 1 to 3. */
#pragma once

#include "cli/files/spool.h"

bool npy_recognize(const char *bytes, size_t size);

/* The spool's store holds a whole file. This fills in the rest. */
gpud_status npy_read_header(struct spool *spool, gpud_error *err);

/* `spool` is from spools_extend(), and `file` is empty. NumPy has no bfloat16, so that type is
 * written as float32. */
gpud_status npy_write(const struct spool *spool, struct store *file, gpud_error *err);
