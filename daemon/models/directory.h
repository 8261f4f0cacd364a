/* directory.h: finds the models in a folder, as NAME.onnx, NAME/model.onnx or
 * NAME/VERSION/model.onnx. Names that start with a dot are passed over, and links are followed.
 *
 * Thread: any that may block.
 */
#pragma once

#include "common/digest.h"
#include "common/error.h"
#include "common/region.h"

struct model_file {
    const char *name; /* Valid UTF-8. */
    const char *path;
    bool has_own_folder;
    uint64_t folder;     /* Its VERSION, or 0. */
    struct digest stamp; /* Changes when the file, or the data beside it, is written or replaced. */
};

/* Start from zeros, and free `memory`. */
struct listing {
    struct model_file *files; /* By name, and then by folder. */
    size_t count;
    struct region memory;
};

/* With `warns`, it logs what it passes over that looks like a mistake. */
gpud_status directory_scan(const char *folder, bool warns, struct listing *out, gpud_error *err);

/* Lists only the files of one name. */
gpud_status directory_find(const char *folder, const char *name, struct listing *out,
                           gpud_error *err);

/* Does the file still have the stamp that it was listed with? */
bool model_file_is_unchanged(const struct model_file *file);

/* A name is UTF-8, and could be a file's that is not hidden. */
gpud_status model_name_check(const char *name, gpud_error *err);
