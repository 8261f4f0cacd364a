/* record.h: what a restart must know about one model, and its form as JSON. docs/versions.md
 * describes that form, which later releases must go on reading.
 *
 * Thread: any. The structs own nothing.
 */
#pragma once

#include <jansson.h>

#include "common/digest.h"
#include "config/model_settings.h"

/* Far more than a daemon will count to, and far from overflowing. */
#define MAX_VERSION (INT64_MAX / 2)

/* A file of the model directory that has been given a number. */
struct numbered_file {
    uint64_t folder, version;
    struct digest fingerprint;

    /* Only while the daemon runs. */
    struct digest stamp;
    bool is_settled; /* It was loaded or passed over, and need not be again. */
};

struct numbering {
    uint64_t last_version;     /* The highest that was given out. */
    uint64_t reserved_version; /* The highest that is reserved on disk. */
    size_t file_count;
    struct numbered_file files[MAX_KEPT_VERSIONS];
};

/* A version that a client sent, and that the state directory holds. */
struct saved_version {
    uint64_t version;
    struct digest fingerprint;
    struct model_settings settings;
};

struct record {
    struct numbering numbering;
    size_t saved_count;
    struct saved_version saved[MAX_KEPT_VERSIONS]; /* Oldest first. */

    /* The highest version that has a file and is newer than the record, or 0. It is not written. */
    uint64_t unrecorded_version;
};

/* NULL if there is no memory. */
json_t *record_to_json(const struct record *record);

/* Every number that was reserved counts as given out. */
gpud_status record_from_json(json_t *json, struct record *out, gpud_error *err);

/* Removes from the record the saved versions that `keeps` does not want. */
void record_filter(struct record *record, bool (*keeps)(const void *context, uint64_t version),
                   const void *context);
