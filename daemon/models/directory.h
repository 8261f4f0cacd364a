/* directory.h: finds the models in a folder, as NAME.onnx, NAME/model.onnx or
 * NAME/VERSION/model.onnx. Names that start with a dot are passed over, and links are followed.
 * Beside a config.pbtxt, every numbered folder counts, since that file says what should be in it.
 *
 * Thread: any that may block.
 */
#pragma once

#include <limits.h>

#include "common/digest.h"
#include "common/error.h"
#include "common/region.h"

#define TRITON_CONFIG "config.pbtxt"
#define INITIAL_STATES "initial_state/"

struct model_file {
    const char *name; /* Valid UTF-8. */
    const char *path; /* Of NAME.onnx, or of its own folder. */
    bool has_own_folder;
    uint64_t folder;           /* Its VERSION, or 0. */
    const char *config_folder; /* NAME/ if it has a config.pbtxt; or NULL. */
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

/* Leaves the `count` highest. */
void listing_keep_last(struct listing *listing, size_t count);

/* Changes when any of its files' stamps does. */
struct digest listing_stamp(const struct listing *listing);

/* The ONNX file. In its own folder, that is `file_name` or by default model.onnx, which may itself
 * be a folder that holds a model.onnx. */
void model_file_path(const struct model_file *file, const char *file_name, char path[PATH_MAX]);

/* Does the file still have the stamp that it was listed with? */
bool model_file_is_unchanged(const struct model_file *file);

/* A name is UTF-8, and could be a file's that is not hidden. */
gpud_status model_name_check(const char *name, gpud_error *err);
