#include "models/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/log.h"
#include "models/directory.h"
#include "models/disk.h"
#include "models/unloaded.h"

#define FORMAT "1\n"
#define RECORD "record.json"
#define MAX_STORE_PATH (PATH_MAX - NAME_MAX - 64)

/* With more folders than this, one that holds only a version number is given up. */
#define MAX_IDLE_FOLDERS 64

/* A version's file changes its suffix at each step of its life, so a file that the record does not
 * name tells whether a crash left it or the record is out of date. */
enum stage {
    STAGE_NEW, /* It is written, and the record may not name it yet. */
    STAGE_SAVED,
    STAGE_UNLOADED,   /* It is empty, and the record may still name it. */
    STAGE_UNRECORDED, /* It was saved after the record that is there now. */
    STAGE_SET_ASIDE,  /* Likewise, and the model has been unloaded since. */
    STAGE_COUNT,
};

static const char *const suffixes[STAGE_COUNT] = {".new", ".onnx", ".unloaded", ".onnx.unrecorded",
                                                  ".onnx.set-aside"};

static void model_path(const struct store *store, const char *name, const char *file,
                       char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s/versions/%s/%s", store->path, name, file);
}

static void stage_path(const struct store *store, const char *name, uint64_t version,
                       enum stage stage, char path[PATH_MAX])
{
    char file[48];
    snprintf(file, sizeof file, "%" PRIu64 "%s", version, suffixes[stage]);
    model_path(store, name, file, path);
}

void store_version_path(const struct store *store, const char *name, uint64_t version,
                        char path[PATH_MAX])
{
    stage_path(store, name, version, STAGE_SAVED, path);
}

static gpud_status move_version(const struct store *store, const char *name, uint64_t version,
                                enum stage from, enum stage to, gpud_error *err)
{
    char old_path[PATH_MAX], path[PATH_MAX];
    stage_path(store, name, version, from, old_path);
    stage_path(store, name, version, to, path);
    if (rename(old_path, path) != 0)
        return errno == ENOENT ? GPUD_NOT_FOUND : disk_error(err, "rename", old_path);
    model_path(store, name, "", path);
    return disk_sync_folder(path, err);
}

/* ---- Bringing the files in line with the record ---- */

/* STAGE_COUNT if it is not a version's file. */
static enum stage parse_file(const char *file, uint64_t *version)
{
    char *suffix;
    *version = strtoull(file, &suffix, 10);
    if (*file < '1' || *file > '9' || *version > MAX_VERSION)
        return STAGE_COUNT;
    enum stage stage = 0;
    while (stage < STAGE_COUNT && strcmp(suffix, suffixes[stage]) != 0)
        stage++;
    return stage;
}

static uint64_t newest_recorded(const struct record *record)
{
    uint64_t newest = record->saved_count ? record->saved[record->saved_count - 1].version : 0;
    for (size_t i = 0; i < record->numbering.file_count; i++)
        newest = max_size(newest, record->numbering.files[i].version);
    return newest;
}

static bool is_saved(const struct record *record, uint64_t version)
{
    for (size_t i = 0; i < record->saved_count; i++) {
        if (record->saved[i].version == version)
            return true;
    }
    return false;
}

static bool is_other(const void *number, uint64_t version)
{
    return version != *(const uint64_t *)number;
}

/* `written` is the record as the disk has it, and `out` as it should be understood. */
static void settle_file(const struct store *store, const char *name, const char *file,
                        const struct record *written, struct record *out)
{
    char path[PATH_MAX];
    model_path(store, name, file, path);
    uint64_t version;
    enum stage stage = parse_file(file, &version);
    bool is_superseded = version < newest_recorded(written);
    if (stage == STAGE_COUNT) {
        if (strcmp(file, UNFINISHED) == 0)
            unlink(path);
    } else if (is_saved(written, version)) {
        if (stage == STAGE_UNLOADED)
            record_filter(out, is_other, &version);
        else if (stage != STAGE_SAVED)
            move_version(store, name, version, stage, STAGE_SAVED, NULL);
    } else if (stage == STAGE_NEW || stage == STAGE_UNLOADED ||
               (stage == STAGE_SAVED && is_superseded)) {
        unlink(path);
    } else {
        if (stage == STAGE_SAVED &&
            move_version(store, name, version, stage, STAGE_UNRECORDED, NULL) == GPUD_OK)
            log_error("%s is set aside as %" PRIu64 "%s, because " RECORD " is missing or older",
                      path, version, suffixes[STAGE_UNRECORDED]);
        if (stage != STAGE_SET_ASIDE && !is_superseded)
            out->unrecorded_version = max_size(out->unrecorded_version, version);
        out->numbering.last_version = max_size(out->numbering.last_version, version);
    }
}

static gpud_status settle_files(const struct store *store, const char *name, struct record *record,
                                gpud_error *err)
{
    char path[PATH_MAX];
    model_path(store, name, "", path);
    DIR *folder = opendir(path);
    if (!folder)
        return errno == ENOENT ? GPUD_OK : disk_error(err, "read", path);
    const struct record written = *record;
    for (const struct dirent *entry; (entry = readdir(folder));)
        settle_file(store, name, entry->d_name, &written, record);
    closedir(folder);
    return GPUD_OK;
}

/* ---- Reading and writing ---- */

gpud_status store_read_record(const struct store *store, const char *name, struct record *out,
                              gpud_error *err)
{
    *out = (struct record){0};
    if (!store->path)
        return GPUD_OK;
    char path[PATH_MAX];
    model_path(store, name, RECORD, path);
    json_t *json;
    gpud_status status = disk_read_json(path, &json, err);
    if (json && (status = record_from_json(json, out, err)) != GPUD_OK)
        error_prefix(err, "%s is damaged", path);
    json_decref(json);
    out->numbering.last_version =
        max_size(out->numbering.last_version, unloaded_last_version(store->unloaded, name));
    return status == GPUD_OK ? settle_files(store, name, out, err) : status;
}

gpud_status store_write_record(const struct store *store, const char *name,
                               const struct record *record, gpud_error *err)
{
    if (!store->path)
        return GPUD_OK;
    char path[PATH_MAX];
    model_path(store, name, RECORD, path);
    json_t *json = record_to_json(record);
    gpud_status status = disk_write_json(path, json, err);
    json_decref(json);

    /* Reading settles the files, by whichever record is there now. */
    struct record on_disk;
    store_read_record(store, name, &on_disk, NULL);
    return status;
}

gpud_status store_set_record_aside(const struct store *store, const char *name, gpud_error *err)
{
    char path[PATH_MAX], aside[PATH_MAX];
    model_path(store, name, RECORD, path);
    model_path(store, name, RECORD ".damaged", aside);
    if (rename(path, aside) != 0)
        return disk_error(err, "rename", path);
    log_warning("%s is set aside as " RECORD ".damaged", path);
    return GPUD_OK;
}

gpud_status store_write_version(const struct store *store, const char *name, uint64_t version,
                                const void *data, size_t bytes, gpud_error *err)
{
    if (!store->path)
        return GPUD_OK;
    char path[PATH_MAX];
    stage_path(store, name, version, STAGE_NEW, path);
    return disk_replace_file(path, data, bytes, err);
}

/* ---- Unloading ---- */

static gpud_status mark_unloaded(const struct store *store, const char *name, uint64_t version,
                                 gpud_error *err)
{
    char path[PATH_MAX];
    stage_path(store, name, version, STAGE_UNLOADED, path);
    gpud_status status = move_version(store, name, version, STAGE_SAVED, STAGE_UNLOADED, err);
    if (status == GPUD_NOT_FOUND)
        return disk_replace_file(path, "", 0, err);
    /* Emptying a file that a backup has a hard link to would empty the backup, and free nothing. */
    struct stat info;
    if (status == GPUD_OK && lstat(path, &info) == 0 && S_ISREG(info.st_mode) &&
        info.st_nlink == 1 && truncate(path, 0) != 0)
        log_warning("cannot empty %s", path);
    return status;
}

gpud_status store_unload(const struct store *store, const char *name, uint64_t first, uint64_t last,
                         gpud_error *err)
{
    struct record record;
    gpud_status status = store_read_record(store, name, &record, err);
    bool has_changed = false;
    /* Oldest first, so that a crash leaves no older version to answer. */
    for (size_t i = 0; status == GPUD_OK && i < record.saved_count; i++) {
        uint64_t version = record.saved[i].version;
        if (version >= first && version <= last) {
            status = mark_unloaded(store, name, version, err);
            has_changed = true;
        }
    }
    while (status == GPUD_OK && record.unrecorded_version >= first && last == MAX_VERSION) {
        uint64_t version = record.unrecorded_version;
        status = move_version(store, name, version, STAGE_UNRECORDED, STAGE_SET_ASIDE, err);
        if (status == GPUD_NOT_FOUND)
            status = error_set(err, GPUD_INTERNAL, "cannot set version %" PRIu64 " aside", version);
        if (status == GPUD_OK)
            status = store_read_record(store, name, &record, err);
    }
    /* The marks are enough if the disk is still too full for this. */
    if (status == GPUD_OK && has_changed &&
        store_read_record(store, name, &record, NULL) == GPUD_OK)
        store_write_record(store, name, &record, NULL);
    return status;
}

/* Counts no further than `limit`. */
static size_t count_files(const char *path, size_t limit)
{
    DIR *folder = opendir(path);
    size_t count = 0;
    for (const struct dirent *entry; folder && count < limit && (entry = readdir(folder));)
        count += strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
    if (folder)
        closedir(folder);
    return count;
}

void store_tidy(const struct store *store, const char *name)
{
    if (!store->path)
        return;
    char all[PATH_MAX], folder[PATH_MAX], path[PATH_MAX];
    model_path(store, "", "", all);
    model_path(store, name, "", folder);
    model_path(store, name, RECORD, path);
    struct record record;
    if (count_files(all, MAX_IDLE_FOLDERS + 1) > MAX_IDLE_FOLDERS && count_files(folder, 2) == 1 &&
        store_read_record(store, name, &record, NULL) == GPUD_OK && newest_recorded(&record) == 0 &&
        record.numbering.last_version > 0 &&
        unloaded_add(store->unloaded, name, record.numbering.last_version, NULL) == GPUD_OK) {
        unlink(path);
        rmdir(folder);
    }
}

/* ---- Listing ---- */

gpud_status store_list(const struct store *store,
                       gpud_status (*visit)(void *context, const char *name, gpud_error *err),
                       void *context, gpud_error *err)
{
    if (!store->path)
        return GPUD_OK;
    char path[PATH_MAX];
    model_path(store, "", "", path);
    DIR *folder = opendir(path);
    if (!folder)
        return disk_error(err, "read", path);
    gpud_status status = GPUD_OK;
    for (const struct dirent *entry; status == GPUD_OK && (entry = readdir(folder));) {
        if (model_name_check(entry->d_name, NULL) == GPUD_OK)
            status = visit(context, entry->d_name, err);
    }
    closedir(folder);
    return status;
}

/* ---- Opening ---- */

static gpud_status check_format(const struct store *store, gpud_error *err)
{
    char path[PATH_MAX], format[16] = "";
    snprintf(path, sizeof path, "%s/format", store->path);
    FILE *file = fopen(path, "re");
    if (!file)
        return errno == ENOENT ? disk_replace_file(path, FORMAT, strlen(FORMAT), err)
                               : disk_error(err, "read", path);
    bool is_ours = fgets(format, sizeof format, file) && strcmp(format, FORMAT) == 0;
    fclose(file);
    if (is_ours)
        return GPUD_OK;
    return error_set(err, GPUD_UNSUPPORTED, "%s says '%.*s', and gpud %s reads only format 1", path,
                     (int)strcspn(format, "\n"), format, GPUD_VERSION);
}

gpud_status store_open(struct store *store, const char *path, gpud_error *err)
{
    if (strlen(path) > MAX_STORE_PATH)
        return error_set(err, GPUD_INVALID, "the state directory's path is too long");
    gpud_status status = disk_make_folder(path, err);
    if (status != GPUD_OK)
        return status;
    int lock = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (lock < 0)
        return disk_error(err, "open the state directory", path);
    *store = (struct store){path, lock};
    /* Some network file systems cannot lock a folder, which is no reason not to serve. */
    if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return error_set(err, GPUD_BUSY, "another gpud is using the state directory %s", path);

    char versions[PATH_MAX];
    snprintf(versions, sizeof versions, "%s/versions", path);
    status = check_format(store, err);
    if (status == GPUD_OK)
        status = disk_make_folder(versions, err);
    return status == GPUD_OK ? unloaded_open(path, &store->unloaded, err) : status;
}

void store_close(struct store *store)
{
    if (store->path)
        close(store->lock);
    unloaded_close(store->unloaded);
    *store = (struct store){0};
}
