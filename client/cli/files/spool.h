/* spool.h: tensors that lie in stores, and are written and read some rows at a time. A row is one
 * step along the first axis.
 *
 * Thread: one at a time. A zeroed struct is an empty list.
 */
#pragma once

#include "cli/files/store.h"
#include "cli/files/tensors.h"

struct spool {
    const char *name; /* May be NULL. */
    gpud_dtype dtype;
    struct shape shape;
    struct store store;
    size_t offset; /* Of the elements. */
    bool column_major, big_endian;
};

struct spools {
    size_t count;
    struct spool *items; /* Moves when one is added. */
    struct region memory;
};

struct rows {
    int64_t first, count;
};

/* The whole of a tensor, even one that has no axes. */
#define ALL_ROWS ((struct rows){0, -1})

/* Appends one that has only its name, which is copied. */
gpud_status spools_add(struct spools *list, const char *name, struct spool **added,
                       gpud_error *err);

/* Fills an empty list with these tensors, or else adds their rows to the spools of the same names.
 * Where int64 meets float64, all becomes float64. */
gpud_status spools_extend(struct spools *list, const gpud_tensor *tensors, size_t count,
                          gpud_error *err);

void spools_free(struct spools *list);

/* Appends the rows to `list` as a tensor, in row-major order and the host's byte order. */
gpud_status spool_read(const struct spool *spool, struct rows rows, struct tensors *list,
                       gpud_error *err);
