/* directory.h: finds the models in a folder, as NAME.onnx, NAME/model.onnx or
 * NAME/VERSION/model.onnx. Names that start with a dot are passed over, and links are followed.
 *
 * Thread: any that may block.
 */
#pragma once

#include "base/error.h"
#include "base/region.h"

struct model_file {
    const char *name; /* Valid UTF-8. */
    const char *path;
    uint64_t version; /* 1, unless its folder says otherwise. */
};

/* Gives the newest version of each model, in the order of their names, all allocated in `memory`.
 * What it passes over that looks like a mistake, it logs. */
gpud_status directory_scan(const char *folder, struct region *memory, struct model_file **files,
                           size_t *count, gpud_error *err);
