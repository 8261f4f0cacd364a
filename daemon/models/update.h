/* update.h: the slow part of a change. It works on a copy of a model's list of versions, which the
 * loop then puts in force, whether or not the change succeeded.
 *
 * Thread: one that may block. The entry's live versions stay as they are meanwhile.
 */
#pragma once

#include "models/registry.h"

struct update {
    const struct registry *registry;
    struct model_entry *entry;
    struct model_change *change;
    gpud_error *err;

    size_t version_count;
    struct model_version *versions[MAX_KEPT_VERSIONS + 1]; /* Oldest first. */
    struct model_version *spare_weights;                   /* Or NULL. */
    bool has_numbering, is_restored;
    struct numbering numbering;
    struct triton_config *triton_config; /* Held; or NULL. */

    struct task task;
};

/* ---- update.c ---- */

/* Makes the change, and leaves the outcome in its `error`. */
void update_run(struct update *update);

/* The configuration's settings for the model, and the defaults. */
struct model_settings update_settings(const struct update *update);

/* Takes `onnx`, even on failure, and gives a version that is ready to serve. With NULL, it is the
 * ensemble that the config.pbtxt describes. */
gpud_status update_make_version(struct update *update, struct onnx_model *onnx, uint64_t number,
                                const struct model_settings *chosen, struct model_version **out,
                                gpud_error *err);

/* NULL if the list does not have it. Number 0 is the newest. */
struct model_version *update_find(const struct update *update, uint64_t number);

/* Would a version with this number stay in the list? */
bool update_has_room(const struct update *update, uint64_t number);

/* Adds to the list, in place of a version with the same number, and drops the oldest versions that
 * the newest one's settings do not keep. */
void update_insert(struct update *update, struct model_version *version);
void update_remove(struct update *update, size_t index);

void version_free_source(struct model_version *version);

/* Frees a version that nothing holds. Accepts NULL. */
void version_free(struct model_version *version);

/* ---- update_clients.c ---- */

/* For CHANGE_LOAD, CHANGE_PUSH and CHANGE_SNAPSHOT; and for CHANGE_UNLOAD. */
gpud_status update_load(struct update *update);
gpud_status update_unload(struct update *update);

/* ---- update_restore.c ---- */

struct restore_loss {
    uint64_t version;     /* It could not be restored, and older ones must not answer for it. */
    bool is_record_stale; /* Then a file that the record does not know may be an old one too. */
};

/* Loads the saved versions. `loss` starts as zeros. */
gpud_status update_restore(struct update *update, struct restore_loss *loss);

/* ---- update_files.c ---- */

/* Brings the list in line with the model directory and, the first time, the state directory. */
gpud_status update_from_files(struct update *update);
