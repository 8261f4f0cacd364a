/* update_files.c: loads a model's versions from the model directory, and orders them among those
 * that clients sent. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "common/log.h"
#include "models/update.h"

struct reading {
    struct update *update;
    struct listing listing; /* Of the files that should serve. */
    uint64_t highest_known_folder;
    struct restore_loss loss;
    bool numbering_changed;
};

static bool is_kept(const void *update, uint64_t version)
{
    return update_find(update, version) || version > update_find(update, 0)->served.version;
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
        record_filter(&record, is_kept, update);
    record.numbering = update->numbering;
    if (status == GPUD_OK)
        status = store_write_record(store, update->entry->name, &record, &err);
    if (status != GPUD_OK)
        log_error("model '%s' may have other version numbers after a restart: %s",
                  update->entry->name, err.message);
}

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
    r->numbering_changed |= !place || place->version != file.version ||
                            !digest_equal(place->fingerprint, file.fingerprint);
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

static bool has_folder(const struct listing *listing, uint64_t folder)
{
    for (size_t i = 0; i < listing->count; i++) {
        if (listing->files[i].folder == folder)
            return true;
    }
    return false;
}

static void forget_other_files(struct reading *r)
{
    struct update *update = r->update;
    for (size_t i = update->version_count; i-- > 0;) {
        const struct model_version *version = update->versions[i];
        if (!version->from_directory || has_folder(&r->listing, version->folder))
            continue;
        log_info("model '%s' version %" PRIu64 " is unloaded: its file has gone or is not wanted",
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

/* What is to become of one file. */
struct file_verdict {
    struct numbered_file file;
    bool loads;
    uint64_t last_displaced; /* Clients' versions from its own number to this one make way. */
};

static bool must_be_remade(const struct update *update, const struct numbered_file *known)
{
    const struct model_version *version = known ? update_find(update, known->version) : NULL;
    return version && version->from_directory &&
           !triton_model_is_current(version->triton, update->triton_config);
}

static bool has_room(const struct update *update, uint64_t number)
{
    size_t newer = 0;
    for (size_t i = 0; i < update->version_count; i++)
        newer +=
            !update->versions[i]->from_directory && update->versions[i]->served.version > number;
    return newer == 0 || newer < update_find(update, 0)->settings.keep_versions;
}

/* A numbered folder becomes that version. Any other file takes the next number if it is to be the
 * newest. */
static struct file_verdict judge(const struct reading *r, const struct model_file *file,
                                 const struct numbered_file *known, struct digest fingerprint)
{
    const struct update *update = r->update;
    const struct model_version *newest = update_find(update, 0);
    bool is_asked = update->change->kind == CHANGE_READ_DIRECTORY;
    bool is_same = known && digest_equal(known->fingerprint, fingerprint);
    bool is_later = !is_same && !r->loss.is_record_stale &&
                    (known || file->folder == 0 || file->folder > r->highest_known_folder);
    bool leads = is_top(r, file) && (is_later || is_asked);

    struct file_verdict verdict = {{file->folder, file->folder, fingerprint, file->stamp, true}};
    uint64_t number = file->folder;
    if (number > 0) {
        /* An older record may have given a folder a higher number, which tells what it
         * came after. */
        verdict.last_displaced = leads                      ? MAX_VERSION
                                 : known && is_top(r, file) ? known->version
                                                            : 0;
        verdict.last_displaced = max_size(verdict.last_displaced, number);
    } else {
        bool is_newest = is_same && known->version >= r->loss.version &&
                         (!newest || newest->served.version <= known->version);
        number = leads && !is_newest ? update->numbering.last_version + 1
                 : known             ? known->version
                                     : 1;
    }
    verdict.file.version = number;

    const struct model_version *version = update_find(update, number);
    bool is_wanted = version && version->from_directory && version->folder == file->folder
                         ? !is_same || must_be_remade(update, known)
                         : !is_same || !known->is_settled || is_asked;
    bool is_allowed = leads || (!r->loss.is_record_stale && has_room(update, number) &&
                                max_size(number, verdict.last_displaced) >= r->loss.version);
    verdict.loads = is_wanted && is_allowed;
    verdict.file.is_settled = verdict.loads || r->loss.version == 0;
    return verdict;
}

static gpud_status displace(struct update *update, const struct file_verdict *verdict,
                            gpud_error *err)
{
    uint64_t first = verdict->file.version, last = verdict->last_displaced;
    gpud_status status =
        store_unload(&update->registry->store, update->entry->name, first, last, err);
    for (size_t i = update->version_count; status == GPUD_OK && i-- > 0;) {
        uint64_t number = update->versions[i]->served.version;
        if (update->versions[i]->from_directory || number < first || number > last)
            continue;
        log_warning("model '%s' version %" PRIu64 ", which a client sent, makes way for the "
                    "folder %" PRIu64,
                    update->entry->name, number, first);
        update_remove(update, i);
    }
    return status;
}

/* An ensemble has no file of its own, so `*out` stays NULL. */
static gpud_status load_file(const struct triton_config *config, const struct model_file *file,
                             struct onnx_model **out, struct digest *fingerprint, gpud_error *err)
{
    if (config && config->ensemble) {
        *fingerprint = config->digest;
        return GPUD_OK;
    }
    char path[PATH_MAX];
    model_file_path(file, config ? config->file_name : NULL, path);
    gpud_status status = onnx_load(path, out, err);
    if (status != GPUD_OK)
        return status;
    *fingerprint = onnx_summarize(*out).fingerprint;
    if (model_file_is_unchanged(file))
        return GPUD_OK;
    onnx_free(*out);
    return error_set(err, GPUD_BUSY, "%s changed while it was being read", path);
}

/* Once the top file is good, the versions whose files have gone are dropped. */
static gpud_status read_file(struct reading *r, const struct model_file *file, gpud_error *err)
{
    struct update *update = r->update;
    const struct numbered_file *known = find_numbered(&update->numbering, file->folder);
    if (known && known->is_settled && update->change->kind == CHANGE_NOTICE &&
        digest_equal(known->stamp, file->stamp) && !must_be_remade(update, known)) {
        if (is_top(r, file))
            forget_other_files(r);
        return GPUD_OK;
    }
    struct onnx_model *onnx = NULL;
    struct digest fingerprint;
    gpud_status status = load_file(update->triton_config, file, &onnx, &fingerprint, err);
    if (status != GPUD_OK)
        return status;

    struct file_verdict verdict = judge(r, file, known, fingerprint);
    struct model_version *version = NULL;
    if (verdict.loads)
        status = update_make_version(update, onnx, verdict.file.version,
                                     &(struct model_settings){0}, &version, err);
    else
        onnx_free(onnx);
    if (status == GPUD_OK && verdict.last_displaced && (version || r->loss.version == 0))
        status = displace(update, &verdict, err);
    if (status != GPUD_OK) {
        version_free(version);
        return status;
    }
    if (is_top(r, file))
        forget_other_files(r);
    if (version) {
        version->from_directory = true;
        version->folder = file->folder;
        update_insert(update, version);
    }
    note_file(r, verdict.file);
    return GPUD_OK;
}

/* Lists the model's files, and reads its config.pbtxt. */
static gpud_status list_files(struct reading *r, gpud_error *err)
{
    struct update *update = r->update;
    const char *folder = update->registry->config->models;
    gpud_status status =
        folder ? directory_find(folder, update->entry->name, &r->listing, err) : GPUD_OK;
    struct triton_config *config = NULL;
    if (status == GPUD_OK)
        status = triton_config_read(&r->listing, &config, err);
    if (status == GPUD_OK) {
        triton_config_drop(update->triton_config);
        update->triton_config = config;
    }
    return status;
}

/* `keep-versions` in the model's section beats its version policy. */
static gpud_status select_files(struct reading *r, gpud_error *err)
{
    const struct update *update = r->update;
    const struct triton_config *config = update->triton_config;
    const struct model_settings *own =
        config_find_model(update->registry->config, update->entry->name);
    if (config && !config->ensemble && r->listing.count > 0 && r->listing.files[0].folder == 0) {
        char path[PATH_MAX];
        model_file_path(r->listing.files, config->file_name, path);
        if (access(path, F_OK) != 0 && errno == ENOENT) {
            r->listing.count = 0;
            return error_set(err, GPUD_INVALID, "%s has no numbered folder", config->folder);
        }
    }
    if (config && !(own && own->keep_versions))
        return triton_config_select(config, &r->listing, err);
    listing_keep_last(&r->listing, update_settings(update).keep_versions);
    return GPUD_OK;
}

/* Only the top file's failure is the model's. While it fails, nothing is dropped. */
static gpud_status read_directory(struct reading *r, gpud_error *err)
{
    struct numbering *numbering = &r->update->numbering;
    struct listing *listing = &r->listing;
    if (listing->count == 0 && r->update->change->kind == CHANGE_READ_DIRECTORY)
        return error_set(err, GPUD_NOT_FOUND, "the model directory has no file of this name");
    for (size_t i = 0; i < numbering->file_count; i++)
        r->highest_known_folder = max_size(r->highest_known_folder, numbering->files[i].folder);
    /* A client's version must not take the number of any folder. */
    for (size_t i = 0; i < listing->count; i++)
        numbering->last_version = max_size(numbering->last_version, listing->files[i].folder);

    gpud_status status = select_files(r, err);
    if (listing->count == 0)
        forget_other_files(r);
    if (listing->count == 0 || status != GPUD_OK)
        return status;
    status = read_file(r, &listing->files[listing->count - 1], err);
    for (size_t i = listing->count - 1; i-- > 0;) {
        gpud_error failure;
        if (read_file(r, &listing->files[i], &failure) != GPUD_OK)
            log_error("%s is not loaded: %s", listing->files[i].path, failure.message);
    }
    return status;
}

gpud_status update_from_files(struct update *update)
{
    struct reading r = {update};
    gpud_error err;
    bool is_listed = list_files(&r, &err) == GPUD_OK;
    /* Saved versions would mean something else without their config.pbtxt. */
    bool restores = !update->is_restored && (is_listed || r.listing.count == 0);
    gpud_status status = restores ? update_restore(update, &r.loss) : GPUD_OK;
    if ((!is_listed || read_directory(&r, &err) != GPUD_OK) && status == GPUD_OK) {
        *update->err = err;
        status = err.status;
    }
    if (restores && !update->is_restored && update->version_count > 0) {
        log_error("model '%s' has lost an older version: %s", update->entry->name,
                  update->err->message);
        update->is_restored = true;
        status = GPUD_OK;
    }
    if (r.numbering_changed && (!r.loss.is_record_stale || update->is_restored))
        save_numbering(update);
    region_free(&r.listing.memory);
    return status;
}
