/* onnx_files.h: reads a model's file, and external data from the model's folder alone.
 *
 * Thread: one at a time. Everything is copied, so the files may change afterwards.
 *
 * The model's folder is the one that its path names and, if the path is a link, the one that it
 * leads to. That admits a Hugging Face cache, where the model and its data are links to
 * one folder. */
#pragma once

#include "common/digest.h"
#include "common/error.h"
#include "common/name_table.h"
#include "common/region.h"

#define MAX_MODEL_BYTES (2 * GIB) /* Protobuf's own limit. */

struct files {
    char *folders[2];    /* Real paths, with no slash at the end. */
    struct names seen;   /* The data files that were opened. */
    struct region ids;   /* The names in `seen`. */
    uint64_t file_bytes; /* Their total size. */
    uint64_t read_bytes;
    bool wants_digest;
    struct digest digest; /* Of all that was read, the model's file included. */
};

/* `files` starts as zeros, but for `wants_digest`. The caller frees `*data`, even on failure. */
gpud_status files_read_model(struct files *files, const char *path, uint8_t **data, size_t *bytes,
                             gpud_error *err);

/* Reads part of the file that the model calls `location` into memory from `region`. */
gpud_status files_read_data(struct files *files, const char *location, uint64_t offset,
                            size_t bytes, struct region *region, void **out, gpud_error *err);

/* Is it relative, and without a part that is ".."? */
bool path_stays_below(const char *location);

void files_free(struct files *files);
