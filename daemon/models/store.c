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

#include "models/directory.h"

#define FORMAT "1\n"
#define RECORD "record.json"
#define UNFINISHED "unfinished"
#define MAX_STORE_PATH (PATH_MAX - NAME_MAX - 64)

static gpud_status disk_error(gpud_error *err, const char *action, const char *path)
{
    gpud_status status = errno == ENOSPC || errno == EDQUOT ? GPUD_NO_MEMORY : GPUD_INTERNAL;
    char reason[128];
    return error_set(err, status, "cannot %s %s: %s", action, path,
                     strerror_r(errno, reason, sizeof reason));
}

static void model_path(const struct store *store, const char *name, const char *file,
                       char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s/versions/%s/%s", store->path, name, file);
}

void store_version_path(const struct store *store, const char *name, uint64_t version,
                        char path[PATH_MAX])
{
    char file[32];
    snprintf(file, sizeof file, "%" PRIu64 ".onnx", version);
    model_path(store, name, file, path);
}

/* ---- Writing ---- */

static bool write_all(int fd, const char *data, size_t bytes)
{
    while (bytes > 0) {
        ssize_t written = write(fd, data, bytes);
        if (written < 0 && errno != EINTR)
            return false;
        data += max_i64(written, 0);
        bytes -= (size_t)max_i64(written, 0);
    }
    return true;
}

static gpud_status sync_and_close(int fd, bool succeeded, const char *path, gpud_error *err)
{
    gpud_status status = succeeded && fsync(fd) == 0 ? GPUD_OK : disk_error(err, "write", path);
    if (fd >= 0)
        close(fd);
    return status;
}

static gpud_status sync_folder(const char *folder, const char *rest, gpud_error *err)
{
    char path[PATH_MAX + sizeof "/.."];
    snprintf(path, sizeof path, "%s%s", folder, rest);
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return sync_and_close(fd, fd >= 0, path, err);
}

static gpud_status make_folder(const char *path, gpud_error *err)
{
    if (mkdir(path, 0700) == 0)
        return sync_folder(path, "/..", err);
    return errno == EEXIST ? GPUD_OK : disk_error(err, "make", path);
}

/* Makes the file's folder too. */
static gpud_status replace_file(const char *path, const void *data, size_t bytes, gpud_error *err)
{
    char folder[PATH_MAX], unfinished[PATH_MAX + sizeof "/" UNFINISHED];
    snprintf(folder, sizeof folder, "%.*s", (int)(strrchr(path, '/') - path), path);
    snprintf(unfinished, sizeof unfinished, "%s/" UNFINISHED, folder);
    gpud_status status = make_folder(folder, err);
    if (status != GPUD_OK)
        return status;
    int fd = open(unfinished, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    status = sync_and_close(fd, fd >= 0 && write_all(fd, data, bytes), path, err);
    if (status == GPUD_OK && rename(unfinished, path) != 0)
        status = disk_error(err, "write", path);
    if (status != GPUD_OK)
        unlink(unfinished);
    return status == GPUD_OK ? sync_folder(folder, "", err) : status;
}

gpud_status store_write_version(const struct store *store, const char *name, uint64_t version,
                                const void *data, size_t bytes, gpud_error *err)
{
    if (!store->path)
        return GPUD_OK;
    char path[PATH_MAX];
    store_version_path(store, name, version, path);
    return replace_file(path, data, bytes, err);
}

gpud_status store_write_record(const struct store *store, const char *name,
                               const struct record *record, gpud_error *err)
{
    if (!store->path)
        return GPUD_OK;
    json_t *json = record_to_json(record);
    char *text = json_dumps(json, JSON_INDENT(2));
    json_decref(json);
    if (!text)
        return error_no_memory(err);
    char path[PATH_MAX];
    model_path(store, name, RECORD, path);
    size_t length = strlen(text);
    text[length] = '\n';
    gpud_status status = replace_file(path, text, length + 1, err);
    free(text);
    return status;
}

/* ---- Reading ---- */

gpud_status store_read_record(const struct store *store, const char *name, struct record *out,
                              gpud_error *err)
{
    *out = (struct record){0};
    if (!store->path)
        return GPUD_OK;
    char path[PATH_MAX];
    model_path(store, name, RECORD, path);
    FILE *file = fopen(path, "re");
    if (!file)
        return errno == ENOENT ? GPUD_OK : disk_error(err, "read", path);
    json_error_t flaw;
    json_t *json = json_loadf(file, 0, &flaw);
    fclose(file);
    gpud_status status = json ? record_from_json(json, out, err)
                              : error_set(err, GPUD_INVALID, "line %d is not JSON", flaw.line);
    json_decref(json);
    if (status != GPUD_OK)
        error_prefix(err, "%s is damaged", path);
    return status;
}

static bool is_leftover(const struct record *record, const char *file)
{
    char *end;
    uint64_t version = strtoull(file, &end, 10);
    for (size_t i = 0; i < record->saved_count; i++) {
        if (record->saved[i].version == version)
            return false;
    }
    return strcmp(file, UNFINISHED) == 0 || (version > 0 && strcmp(end, ".onnx") == 0);
}

void store_sweep(const struct store *store, const char *name)
{
    struct record record;
    if (!store->path || store_read_record(store, name, &record, NULL) != GPUD_OK)
        return;
    char path[PATH_MAX];
    model_path(store, name, "", path);
    DIR *folder = opendir(path);
    if (!folder)
        return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (is_leftover(&record, entry->d_name))
            unlinkat(dirfd(folder), entry->d_name, 0);
    }
    closedir(folder);
}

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
        return errno == ENOENT ? replace_file(path, FORMAT, strlen(FORMAT), err)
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
    gpud_status status = make_folder(path, err);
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
    return status == GPUD_OK ? make_folder(versions, err) : status;
}

void store_close(struct store *store)
{
    if (store->path)
        close(store->lock);
    store->path = NULL;
}
