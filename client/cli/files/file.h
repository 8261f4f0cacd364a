/* file.h: reads tensors from a file in any format that we know, and writes them. */
#pragma once

#include "cli/files/tensors.h"

struct tensor_file {
    struct tensors tensors;    /* Named, or one with no name. */
    bool table;                /* CSV, whose rows and columns say little about the shape. */
    const char **column_names; /* From a table's header, or NULL. */
};

/* The content decides the format; "-" is standard input. Free `file->tensors` even after a
 * failure, whose message starts with the path. */
gpud_status file_read(const char *path, struct tensor_file *file, gpud_error *err);

/* Writes an .npy if the path ends so and there is one tensor, and otherwise an .npz. "-" is
 * standard output. */
gpud_status file_write(const char *path, const gpud_tensor *tensors, size_t count, gpud_error *err);

/* The path, or "standard input". */
const char *file_title(const char *path);
