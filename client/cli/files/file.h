/* file.h: reads tensors from a file in any format that we know, and writes them. */
#pragma once

#include "cli/files/csv.h"
#include "cli/files/spool.h"

struct spooled_file {
    struct spools spools; /* Named, or one with no name. */
    bool is_table;        /* CSV, whose rows and columns say little about the shape. */
    struct table table;
};

/* Checks the whole file, in bounded memory. The content decides the format, but for text whose name
 * ends in .csv or .json; "-" is standard input. Close `file` even after a failure, whose
 * message starts with the path. */
gpud_status file_open(const char *path, const struct table_options *options,
                      struct spooled_file *file, gpud_error *err);
void file_close(struct spooled_file *file);

/* Appends these rows of each of its tensors to `list`. */
gpud_status file_take(const struct spooled_file *file, struct rows rows, struct tensors *list,
                      gpud_error *err);

bool file_is_named_csv(const char *path);
bool file_is_named_numpy(const char *path);

/* Refuses a path whose ending promises what file_save() cannot write for that many tensors. */
gpud_status file_check_name(const char *path, size_t count, gpud_error *err);

/* Writes an .npy if the path ends so, and otherwise an .npz. "-" is standard output. The spools are
 * from spools_extend(). */
gpud_status file_save(const char *path, const struct spools *spools, gpud_error *err);

/* The same, for whole tensors in memory. Free `list` even after a failure. */
gpud_status file_read(const char *path, struct tensors *list, gpud_error *err);
gpud_status file_write(const char *path, const gpud_tensor *tensors, size_t count, gpud_error *err);

/* The path, or "standard input". */
const char *file_title(const char *path);
