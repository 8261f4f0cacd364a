/* update_files.c: loads a model's versions from the model directory and the state directory. */
#include <inttypes.h>
#include <string.h>

#include "common/log.h"
#include "models/update.h"

struct reading {
    struct update *update;
    struct listing listing;

    /* A saved version that could not be restored. Older ones must not answer in its place. */
    uint64_t lost_version;
    bool numbering_changed;
};

/* ---- The state directory ---- */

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

static gpud_status restore(struct reading *r)
{
    struct update *update = r->update;
    const struct store *store = &update->registry->store;
    struct record record;
    gpud_status status = store_read_record(store, update->entry->name, &record, update->err);
    if (status != GPUD_OK) {
        r->lost_version = update->numbering.last_version;
        return status;
    }
    store_sweep(store, update->entry->name);
    for (size_t i = record.saved_count; i-- > 0;) {
        const struct saved_version *saved = &record.saved[i];
        if (!update_has_room(update, saved->version) ||
            restore_version(update, saved, update->err) == GPUD_OK)
            continue;
        if (i + 1 == record.saved_count) {
            r->lost_version = saved->version;
            return update->err->status;
        }
        log_error("model '%s' has lost an older version: %s", update->entry->name,
                  update->err->message);
    }
    update->is_restored = true;
    return GPUD_OK;
}

static bool is_listed(const void *update, uint64_t version)
{
    return update_find(update, version) != NULL;
}

/* The files serve even if their numbers cannot be written down. */
static void save_numbering(struct update *update)
{
    const struct store *store = &update->registry->store;
    struct record record;
    gpud_error err;
    gpud_status status = store_read_record(store, update->entry->name, &record, &err);
    const struct model_version *newest = update_find(update, 0);
    if (newest && newest->from_directory && !newest->is_live)
        record_filter(&record, is_listed, update);
    record.numbering = update->numbering;
    if (status == GPUD_OK)
        status = store_write_record(store, update->entry->name, &record, &err);
    if (status == GPUD_OK)
        store_sweep(store, update->entry->name);
    else
        log_error("model '%s' may have other version numbers after a restart: %s",
                  update->entry->name, err.message);
}

/* ---- The model directory ---- */

static struct numbered_file *find_numbered(struct numbering *numbering, uint64_t folder)
{
    for (size_t i = 0; i < numbering->file_count; i++) {
        if (numbering->files[i].folder == folder)
            return &numbering->files[i];
    }
    return NULL;
}

/* If there is no room, it takes the place of the oldest. */
static void note_file(struct reading *r, struct numbered_file file)
{
    struct numbering *numbering = &r->update->numbering;
    struct numbered_file *place = find_numbered(numbering, file.folder);
    r->numbering_changed |= !place || place->version != file.version;
    if (!place && numbering->file_count < ARRAY_LEN(numbering->files))
        place = &numbering->files[numbering->file_count++];
    if (!place) {
        place = numbering->files;
        for (size_t i = 1; i < numbering->file_count; i++)
            place = numbering->files[i].version < place->version ? &numbering->files[i] : place;
    }
    *place = file;
}

static bool is_top(const struct reading *r, const struct model_file *file)
{
    return file == &r->listing.files[r->listing.count - 1];
}

/* Must the top file become the newest version, even if it has been one before? So it must when a
 * client asks, and when the folder above it has gone and leaves it nothing to fall back on. */
static bool must_lead(const struct reading *r, const struct model_file *file,
                      const struct numbered_file *known)
{
    const struct model_version *newest = update_find(r->update, 0);
    if (!is_top(r, file) || !newest || newest->served.version <= known->version)
        return false;
    return r->update->change->kind == CHANGE_READ_DIRECTORY ||
           (newest->from_directory && newest->folder > file->folder &&
            !update_find(r->update, known->version));
}

/* The number under which a file with this content should be loaded, or 0 if it should not. */
static uint64_t choose_number(const struct reading *r, const struct model_file *file,
                              const struct numbered_file *known, struct digest fingerprint)
{
    const struct update *update = r->update;
    uint64_t next = update->numbering.last_version + 1;
    if (!known || !digest_equal(known->fingerprint, fingerprint)) {
        if (file->folder >= next)
            return file->folder;
        return is_top(r, file) ? next : 0;
    }
    if (must_lead(r, file, known))
        return next;
    bool is_wanted = !known->is_settled || update->change->kind == CHANGE_READ_DIRECTORY;
    bool is_allowed = known->version >= r->lost_version && update_has_room(update, known->version);
    return is_wanted && is_allowed && !update_find(update, known->version) ? known->version : 0;
}

static gpud_status read_file(struct reading *r, const struct model_file *file, gpud_error *err)
{
    struct update *update = r->update;
    struct numbered_file *known = find_numbered(&update->numbering, file->folder);
    if (known && known->is_settled && update->change->kind == CHANGE_NOTICE &&
        digest_equal(known->stamp, file->stamp) && !must_lead(r, file, known))
        return GPUD_OK;

    struct onnx_model *onnx = NULL;
    gpud_status status = onnx_load(file->path, &onnx, err);
    if (status != GPUD_OK)
        return status;
    if (!model_file_is_unchanged(file)) {
        onnx_free(onnx);
        return error_set(err, GPUD_BUSY, "%s changed while it was being read", file->path);
    }
    struct digest fingerprint = onnx_summarize(onnx).fingerprint;
    uint64_t number = choose_number(r, file, known, fingerprint);
    if (number == 0) {
        onnx_free(onnx);
        if (known && r->lost_version == 0) {
            known->stamp = file->stamp;
            known->is_settled = true;
        }
        return GPUD_OK;
    }

    struct model_version *version;
    status = update_make_version(update, onnx, number, &(struct model_settings){0}, &version, err);
    if (status != GPUD_OK)
        return status;
    version->from_directory = true;
    version->folder = file->folder;
    update_insert(update, version);
    note_file(r, (struct numbered_file){file->folder, number, fingerprint, file->stamp, true});
    return GPUD_OK;
}

static bool has_folder(const struct listing *listing, uint64_t folder)
{
    for (size_t i = 0; i < listing->count; i++) {
        if (listing->files[i].folder == folder)
            return true;
    }
    return false;
}

static void forget_removed_files(struct reading *r)
{
    struct update *update = r->update;
    for (size_t i = update->version_count; i-- > 0;) {
        const struct model_version *version = update->versions[i];
        if (!version->from_directory || has_folder(&r->listing, version->folder))
            continue;
        log_info("model '%s' version %" PRIu64 " is unloaded, because its file has gone",
                 update->entry->name, version->served.version);
        update_remove(update, i);
    }
    struct numbering *numbering = &update->numbering;
    for (size_t i = numbering->file_count; i-- > 0;) {
        if (has_folder(&r->listing, numbering->files[i].folder))
            continue;
        numbering->files[i] = numbering->files[--numbering->file_count];
        r->numbering_changed = true;
    }
}

/* Only the top file's failure is the model's. While it fails, nothing is dropped. */
static gpud_status read_directory(struct reading *r, gpud_error *err)
{
    struct update *update = r->update;
    const char *folder = update->registry->config->models, *name = update->entry->name;
    gpud_status status = folder ? directory_find(folder, name, &r->listing, err) : GPUD_OK;
    if (status != GPUD_OK)
        return status;
    size_t count = r->listing.count;
    if (count == 0 && update->change->kind == CHANGE_READ_DIRECTORY)
        return error_set(err, GPUD_NOT_FOUND, "the model directory has no file of this name");
    for (size_t i = count - min_size(count, update_settings(update).keep_versions); i < count;
         i++) {
        status = read_file(r, &r->listing.files[i], err);
        if (status != GPUD_OK && i + 1 < count)
            log_error("%s is not loaded: %s", r->listing.files[i].path, err->message);
    }
    if (status == GPUD_OK)
        forget_removed_files(r);
    return status;
}

gpud_status update_from_files(struct update *update)
{
    struct reading r = {update};
    gpud_status status = update->is_restored ? GPUD_OK : restore(&r);
    gpud_error err;
    if (read_directory(&r, &err) != GPUD_OK && status == GPUD_OK) {
        *update->err = err;
        status = err.status;
    }
    if (!update->is_restored && update->version_count > 0) {
        log_error("model '%s' has lost an older version: %s", update->entry->name,
                  update->err->message);
        update->is_restored = true;
        status = GPUD_OK;
    }
    if (r.numbering_changed)
        save_numbering(update);
    region_free(&r.listing.memory);
    return status;
}
