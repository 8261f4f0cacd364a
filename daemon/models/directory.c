#include "models/directory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/log.h"
#include "common/text.h"

#define SUFFIX ".onnx"
#define MAX_VERSION_DIGITS 18

struct scan {
    const char *folder;
    bool warns;
    struct listing *out;
    gpud_error *err;
};

#define warn(scan, ...) ((scan)->warns ? log_warning(__VA_ARGS__) : (void)0)

static bool join(char path[PATH_MAX], const char *folder, const char *name, const char *rest)
{
    return snprintf(path, PATH_MAX, "%s/%s%s", folder, name, rest) < PATH_MAX;
}

/* ---- Stamps ---- */

/* A sum, so that the order of the files does not matter. */
static void add_stamp(struct digest *stamp, int folder, const char *path)
{
    struct stat info;
    if (fstatat(folder, path, &info, 0) != 0 || S_ISDIR(info.st_mode))
        return;
    const int64_t facts[] = {(int64_t)info.st_ino, info.st_size,        info.st_mtim.tv_sec,
                             info.st_mtim.tv_nsec, info.st_ctim.tv_sec, info.st_ctim.tv_nsec};
    struct digest part = {0};
    digest_add(&part, facts, sizeof facts);
    stamp->low += part.low;
    stamp->high += part.high;
}

/* With a depth of 1, also the files of its subfolders. */
static void add_folder_stamp(struct digest *stamp, int parent, const char *path, int depth)
{
    int fd = openat(parent, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *folder = fd >= 0 ? fdopendir(fd) : NULL;
    if (!folder) {
        if (fd >= 0)
            close(fd);
        return;
    }
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (entry->d_name[0] == '.')
            continue;
        add_stamp(stamp, fd, entry->d_name);
        if (depth > 0 && entry->d_type != DT_REG)
            add_folder_stamp(stamp, fd, entry->d_name, depth - 1);
    }
    closedir(folder);
}

/* External data is any file in a model's own folder, or has one of the names that exporters use. */
static struct digest stamp_of(const struct model_file *file)
{
    static const char *const data_suffixes[] = {SUFFIX ".data", SUFFIX "_data", ".data"};
    struct digest stamp = {file->folder};
    char path[PATH_MAX + sizeof SUFFIX "_data"];
    add_stamp(&stamp, AT_FDCWD, file->path);
    if (!file->has_own_folder) {
        int stem = (int)(strlen(file->path) - strlen(SUFFIX));
        for (size_t i = 0; i < ARRAY_LEN(data_suffixes); i++) {
            snprintf(path, sizeof path, "%.*s%s", stem, file->path, data_suffixes[i]);
            add_stamp(&stamp, AT_FDCWD, path);
        }
        return stamp;
    }
    /* The model may be a subfolder, which a config.pbtxt can give any name. */
    add_folder_stamp(&stamp, AT_FDCWD, file->path, file->config_folder && file->folder);
    if (join(path, file->path, "model" SUFFIX, ""))
        add_folder_stamp(&stamp, AT_FDCWD, path, 0);
    static const char *const config_folders[] = {"", INITIAL_STATES};
    for (size_t i = 0; file->config_folder && i < ARRAY_LEN(config_folders); i++) {
        if (join(path, file->config_folder, config_folders[i], ""))
            add_folder_stamp(&stamp, AT_FDCWD, path, 0);
    }
    return stamp;
}

struct digest listing_stamp(const struct listing *listing)
{
    struct digest stamp = {0};
    for (size_t i = 0; i < listing->count; i++)
        digest_add(&stamp, &listing->files[i].stamp, sizeof stamp);
    return stamp;
}

bool model_file_is_unchanged(const struct model_file *file)
{
    return digest_equal(file->stamp, stamp_of(file));
}

/* ---- Names ---- */

gpud_status model_name_check(const char *name, gpud_error *err)
{
    if (!text_is_utf8(name))
        return error_set(err, GPUD_INVALID, "a model's name must be UTF-8");
    if (name[0] && name[0] != '.' && !strchr(name, '/') && strlen(name) <= NAME_MAX)
        return GPUD_OK;
    return error_set(
        err, GPUD_INVALID,
        "a model's name has 1 to %d bytes, no '/' and no '.' at its start; got '%.64s'", NAME_MAX,
        name);
}

/* ---- Listing ---- */

/* A broken link counts, so that loading it says what is wrong. */
static bool exists(const char *path)
{
    struct stat info;
    return lstat(path, &info) == 0;
}

static bool is_folder(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

void model_file_path(const struct model_file *file, const char *file_name, char path[PATH_MAX])
{
    file_name = file_name ? file_name : "model" SUFFIX;
    if (!file->has_own_folder)
        snprintf(path, PATH_MAX, "%s", file->path);
    else if (join(path, file->path, file_name, "") && is_folder(path))
        join(path, file->path, file_name, "/model" SUFFIX);
}

void listing_keep_last(struct listing *listing, size_t count)
{
    if (listing->count > count) {
        listing->files += listing->count - count;
        listing->count = count;
    }
}

/* 0 if the name is not a number. */
static uint64_t parse_version(const char *name)
{
    size_t digits = strspn(name, "0123456789");
    return digits <= MAX_VERSION_DIGITS && !name[digits] ? strtoull(name, NULL, 10) : 0;
}

static gpud_status add(struct scan *scan, struct model_file file)
{
    struct listing *out = scan->out;
    gpud_error flaw;
    if (model_name_check(file.name, &flaw) != GPUD_OK) {
        warn(scan, "%s is not loaded: %s", file.path, flaw.message);
        return GPUD_OK;
    }
    file.stamp = stamp_of(&file);
    file.name = region_strdup(&out->memory, file.name);
    file.path = region_strdup(&out->memory, file.path);
    if (file.config_folder &&
        !(file.config_folder = region_strdup(&out->memory, file.config_folder)))
        return error_no_memory(scan->err);
    out->files = region_grow(&out->memory, out->files, out->count, sizeof file);
    if (!file.name || !file.path || !out->files)
        return error_no_memory(scan->err);
    out->files[out->count++] = file;
    return GPUD_OK;
}

static gpud_status scan_folder(struct scan *scan, DIR *versions, const char *folder,
                               const char *name)
{
    char path[PATH_MAX];
    bool found = false;
    gpud_status status = GPUD_OK;
    const char *config = join(path, folder, TRITON_CONFIG, "") && exists(path) ? folder : NULL;
    for (const struct dirent *entry; status == GPUD_OK && (entry = readdir(versions));) {
        uint64_t version = parse_version(entry->d_name);
        if (!version || !join(path, folder, entry->d_name, "/model" SUFFIX))
            continue;
        bool has_model = exists(path);
        *strrchr(path, '/') = '\0';
        /* Triton passes over a number that starts with a zero. */
        if (config ? entry->d_name[0] != '0' && is_folder(path) : has_model) {
            found = true;
            status = add(scan, (struct model_file){name, path, true, version, config});
        }
    }
    if (found)
        return status;
    if (config || (join(path, folder, "model", SUFFIX) && exists(path)))
        return add(scan, (struct model_file){name, folder, true, 0, config});
    warn(scan, "%s holds neither model.onnx nor VERSION/model.onnx, with a version from 1", folder);
    return GPUD_OK;
}

static gpud_status scan_entry(struct scan *scan, const char *name)
{
    char path[PATH_MAX], stem[PATH_MAX];
    if (name[0] == '.' || !join(path, scan->folder, name, ""))
        return GPUD_OK;
    DIR *versions = opendir(path);
    if (versions) {
        gpud_status status = scan_folder(scan, versions, path, name);
        closedir(versions);
        return status;
    }
    int cause = errno;
    /* A model that cannot be looked at for now must not seem to have been removed. */
    if (cause == EMFILE || cause == ENFILE || cause == ENOMEM || cause == EIO || cause == ESTALE)
        return error_set(scan->err, GPUD_BUSY, "cannot read %s: %s", path, strerror(cause));
    const char *suffix = strrchr(name, '.');
    if (suffix && strcmp(suffix, SUFFIX) == 0 && exists(path)) {
        snprintf(stem, sizeof stem, "%.*s", (int)(suffix - name), name);
        return add(scan, (struct model_file){stem, path});
    }
    if (cause != ENOTDIR)
        warn(scan, "cannot read %s: %s", path, strerror(cause));
    return GPUD_OK;
}

static int compare_files(const void *first, const void *second)
{
    const struct model_file *a = first, *b = second;
    int order = strcmp(a->name, b->name);
    if (order == 0 && a->folder != b->folder)
        order = a->folder < b->folder ? -1 : 1;
    if (order == 0 && a->has_own_folder != b->has_own_folder)
        order = a->has_own_folder ? -1 : 1;
    return order ? order : strcmp(b->path, a->path);
}

/* NAME.onnx and NAME/ can both exist, and so can 1/ and 01/. The later in order stays. */
static void sort_and_drop_twins(const struct scan *scan)
{
    struct listing *out = scan->out;
    if (out->count == 0)
        return;
    qsort(out->files, out->count, sizeof *out->files, compare_files);
    size_t kept = 0;
    for (const struct model_file *file = out->files; file < out->files + out->count; file++) {
        const struct model_file *next = file + 1;
        if (next < out->files + out->count && strcmp(file->name, next->name) == 0 &&
            (file->folder == 0 || file->folder == next->folder))
            warn(scan, "%s is not loaded: %s has the same name", file->path, next->path);
        else
            out->files[kept++] = *file;
    }
    out->count = kept;
}

static gpud_status open_directory(const char *folder, DIR **out, gpud_error *err)
{
    *out = opendir(folder);
    if (*out)
        return GPUD_OK;
    return error_set(err, GPUD_INVALID, "cannot read the model directory %s: %s", folder,
                     strerror(errno));
}

gpud_status directory_scan(const char *folder, bool warns, struct listing *out, gpud_error *err)
{
    DIR *entries;
    gpud_status status = open_directory(folder, &entries, err);
    if (status != GPUD_OK)
        return status;
    struct scan scan = {folder, warns, out, err};
    for (const struct dirent *entry; status == GPUD_OK && (entry = readdir(entries));)
        status = scan_entry(&scan, entry->d_name);
    closedir(entries);
    if (status == GPUD_OK)
        sort_and_drop_twins(&scan);
    return status;
}

gpud_status directory_find(const char *folder, const char *name, struct listing *out,
                           gpud_error *err)
{
    DIR *entries;
    gpud_status status = open_directory(folder, &entries, err);
    if (status != GPUD_OK)
        return status;
    closedir(entries);
    char file[NAME_MAX + sizeof SUFFIX];
    snprintf(file, sizeof file, "%s" SUFFIX, name);
    struct scan scan = {folder, false, out, err};
    status = scan_entry(&scan, name);
    if (status == GPUD_OK)
        status = scan_entry(&scan, file);
    if (status != GPUD_OK)
        return status;

    /* Either may be another model: a file whose stem is the name, or a folder called NAME.onnx. */
    size_t kept = 0;
    for (size_t i = 0; i < out->count; i++) {
        if (strcmp(out->files[i].name, name) == 0)
            out->files[kept++] = out->files[i];
    }
    out->count = kept;
    sort_and_drop_twins(&scan);
    return GPUD_OK;
}
