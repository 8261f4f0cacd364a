/* update_clients.c: carries out a client's load, push or unload, and records it on disk. */
#include <stdlib.h>

#include "models/update.h"

/* Numbers for versions that are not persisted are reserved on disk this many at a time. */
#define RESERVED_VERSIONS 1000

static bool is_from(const void *first, uint64_t version)
{
    return version >= *(const uint64_t *)first;
}

/* Writes the version's file, and has the record name it and the others that stay with it. */
static gpud_status save(const struct update *update, const struct model_version *version,
                        struct record *record)
{
    const struct model_change *change = update->change;
    uint64_t number = version->served.version;
    void *written = NULL;
    size_t bytes = change->onnx_bytes;
    gpud_status status = change->kind != CHANGE_LOAD
                             ? onnx_write(version->onnx, &written, &bytes, update->err)
                             : GPUD_OK;
    if (status != GPUD_OK)
        return status;
    const void *data = written ? written : change->onnx;

    size_t others = min_size(update->version_count, version->settings.keep_versions - 1);
    uint64_t oldest =
        others ? update->versions[update->version_count - others]->served.version : number;
    record_filter(record, is_from, &oldest);
    struct saved_version *saved =
        &record->saved[min_size(record->saved_count, MAX_KEPT_VERSIONS - 1)];
    record->saved_count = (size_t)(saved - record->saved) + 1;
    *saved = (struct saved_version){number, .settings = version->chosen};
    digest_add(&saved->fingerprint, data, bytes);
    status = store_write_version(&update->registry->store, update->entry->name, number, data, bytes,
                                 update->err);
    free(written);
    return status;
}

/* Puts the version, or at least its number, on disk. */
static gpud_status record_version(struct update *update, struct model_version *version)
{
    const struct store *store = &update->registry->store;
    const char *name = update->entry->name;
    uint64_t number = version->served.version;
    bool persists = update->change->persists && store->path;
    version->served.is_ephemeral = !persists;
    if (!store->path || (!persists && number <= update->numbering.reserved_version))
        return GPUD_OK;

    struct record record;
    gpud_status status = store_read_record(store, name, &record, update->err);
    record.numbering = update->numbering;
    record.numbering.reserved_version = max_size(record.numbering.reserved_version,
                                                 number + (persists ? 0 : RESERVED_VERSIONS - 1));
    if (status == GPUD_OK && persists)
        status = save(update, version, &record);
    if (status == GPUD_OK) {
        /* Even a write that fails may reach the disk, so the number is spent. */
        update->numbering.last_version = number;
        status = store_write_record(store, name, &record, update->err);
    }
    if (status == GPUD_OK)
        update->numbering.reserved_version = record.numbering.reserved_version;
    return status;
}

gpud_status update_load(struct update *update)
{
    const struct model_change *change = update->change;
    const struct model_version *newest = update_find(update, 0);
    struct model_settings chosen = {0};
    struct onnx_model *onnx = NULL;
    gpud_status status;
    if (change->kind == CHANGE_PUSH && !newest->onnx)
        return error_set(update->err, GPUD_UNSUPPORTED, "an ensemble has no weights of its own");
    if (change->kind == CHANGE_PUSH) {
        chosen = newest->chosen;
        status = onnx_replace_weights(newest->onnx, change->weights, change->weight_count, &onnx,
                                      update->err);
    } else if (change->kind == CHANGE_SNAPSHOT) {
        onnx = onnx_share(change->original);
        status = GPUD_OK;
    } else {
        status = onnx_read(change->onnx, change->onnx_bytes, &onnx, update->err);
    }
    if (status != GPUD_OK)
        return status;

    model_settings_apply(&chosen, change->settings);
    struct model_version *version;
    status = update_make_version(update, onnx, update->numbering.last_version + 1, &chosen,
                                 &version, update->err);
    if (status != GPUD_OK)
        return status;
    status = record_version(update, version);
    if (status == GPUD_OK)
        update_insert(update, version);
    else
        version_free(version);
    update->is_restored |= status == GPUD_OK;
    return status;
}

gpud_status update_unload(struct update *update)
{
    const struct store *store = &update->registry->store;
    uint64_t number = update->change->version;
    uint64_t first = number ? number : 1, last = number ? number : MAX_VERSION;
    gpud_status status = store_unload(store, update->entry->name, first, last, update->err);
    if (status != GPUD_OK)
        return status;
    for (size_t i = update->version_count; i-- > 0;) {
        if (number == 0 || update->versions[i]->served.version == number)
            update_remove(update, i);
    }
    return GPUD_OK;
}
