/* store.h: the state directory. What a function here writes is on the disk when it returns, and a
 * crash in the middle leaves what was there before.
 *
 * Thread: any that may block, one at a time for each model.
 */
#pragma once

#include <limits.h>

#include "models/record.h"

/* A zeroed struct is no directory: it reads as empty, and forgets what is written. */
struct store {
    const char *path; /* Borrowed. */
    int lock;
    struct unloaded_names *unloaded;
};

/* Makes the directory if need be, checks its format, and locks other daemons out. */
gpud_status store_open(struct store *store, const char *path, gpud_error *err);
void store_close(struct store *store);

/* Calls `visit` with the name of each model, until it fails. */
gpud_status store_list(const struct store *store,
                       gpud_status (*visit)(void *context, const char *name, gpud_error *err),
                       void *context, gpud_error *err);

/* A model that has no record gets an empty one. Both remove the files that a crash left or that
 * the record has dropped, and set aside those that are newer than the record. */
gpud_status store_read_record(const struct store *store, const char *name, struct record *out,
                              gpud_error *err);
gpud_status store_write_record(const struct store *store, const char *name,
                               const struct record *record, gpud_error *err);

/* For a record whose reading gave GPUD_INVALID. It then counts as missing. */
gpud_status store_set_record_aside(const struct store *store, const char *name, gpud_error *err);

/* A version's file counts only once a record names it. */
gpud_status store_write_version(const struct store *store, const char *name, uint64_t version,
                                const void *data, size_t bytes, gpud_error *err);
void store_version_path(const struct store *store, const char *name, uint64_t version,
                        char path[PATH_MAX]);

/* Removes the saved versions from `first` to `last`, and needs no free space. With MAX_VERSION as
 * the last, files that are newer than the record stop counting too, though they are kept. */
gpud_status store_unload(const struct store *store, const char *name, uint64_t first, uint64_t last,
                         gpud_error *err);

/* Keeps the folders of models that have nothing saved from piling up. Their numbers are kept. */
void store_tidy(const struct store *store, const char *name);
