/* store.h: bytes of any size, in a file. A new store is in memory while it is small, and then moves
 * to a nameless file in $TMPDIR.
 *
 * Thread: one at a time. A zeroed struct is an empty store.
 */
#pragma once

#include <stdbool.h>

#include "common/error.h"

struct store {
    int descriptor;
    size_t bytes;
    bool open, on_disk;
};

/* For reading. "-" is standard input. What cannot be read twice, such as a pipe, is copied. */
gpud_status store_open(const char *path, struct store *store, gpud_error *err);

gpud_status store_read(const struct store *store, size_t offset, void *data, size_t bytes,
                       gpud_error *err);

/* `offset` is at most the store's size, which grows as needed. */
gpud_status store_write(struct store *store, size_t offset, const void *data, size_t bytes,
                        gpud_error *err);

gpud_status store_copy_to(const struct store *store, int descriptor, gpud_error *err);

void store_close(struct store *store);

/* The error that errno names. */
gpud_status store_system_error(gpud_error *err);

/* Makes an empty file in $TMPDIR, for the caller to remove. `path` holds PATH_MAX characters. */
gpud_status store_make_temporary(char *path, int *descriptor, gpud_error *err);
