/* update_restore.c: loads a model's versions from the state directory. */
#include <inttypes.h>

#include "common/log.h"
#include "models/update.h"

static gpud_status restore_version(struct update *update, const struct saved_version *saved,
                                   gpud_error *err)
{
    char path[PATH_MAX];
    store_version_path(&update->registry->store, update->entry->name, saved->version, path);
    struct onnx_model *onnx = NULL;
    struct model_version *version = NULL;
    gpud_status status = onnx_load(path, &onnx, err);
    if (status == GPUD_OK && !digest_equal(onnx_summarize(onnx).fingerprint, saved->fingerprint)) {
        onnx_free(onnx);
        status = error_set(err, GPUD_INVALID, "it does not hold what was written to it");
    }
    if (status == GPUD_OK)
        status = update_make_version(update, onnx, saved->version, &saved->settings, &version, err);
    if (status == GPUD_OK)
        update_insert(update, version);
    else
        error_prefix(err, "%s", path);
    return status;
}

gpud_status update_restore(struct update *update, struct restore_loss *loss)
{
    const struct store *store = &update->registry->store;
    struct record record;
    gpud_status status = store_read_record(store, update->entry->name, &record, update->err);
    if (status != GPUD_OK) {
        loss->version = update->numbering.last_version;
        return status;
    }
    /* The record may have been restored since the numbers were read. */
    if (store->path) {
        uint64_t last = max_size(update->numbering.last_version, record.numbering.last_version);
        update->numbering = record.numbering;
        update->numbering.last_version = last;
    }
    if (record.unrecorded_version > 0) {
        loss->version = record.unrecorded_version;
        loss->is_record_stale = true;
        return error_set(update->err, GPUD_INVALID,
                         "version %" PRIu64 " was saved, but record.json is missing or older. "
                         "Restore that, or load the model again, as from "
                         "%s/versions/%s/%" PRIu64 ".onnx.unrecorded",
                         loss->version, store->path, update->entry->name, loss->version);
    }
    for (size_t i = record.saved_count; i-- > 0;) {
        const struct saved_version *saved = &record.saved[i];
        if (!update_has_room(update, saved->version) ||
            restore_version(update, saved, update->err) == GPUD_OK)
            continue;
        if (i + 1 == record.saved_count) {
            loss->version = saved->version;
            return update->err->status;
        }
        log_error("model '%s' has lost an older version: %s", update->entry->name,
                  update->err->message);
    }
    update->is_restored = true;
    return GPUD_OK;
}
