#include "models/directory.h"

#include <dirent.h>
#include <errno.h>
#include <jansson.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/log.h"

#define SUFFIX ".onnx"
#define MAX_VERSION_DIGITS 18

struct scan {
    struct region *memory;
    struct model_file *files;
    size_t count;
};

static bool join(char path[PATH_MAX], const char *folder, const char *name, const char *rest)
{
    return snprintf(path, PATH_MAX, "%s/%s%s", folder, name, rest) < PATH_MAX;
}

/* A broken link counts, so that loading it says what is wrong. */
static bool exists(const char *path)
{
    struct stat info;
    return lstat(path, &info) == 0;
}

/* 0 if the name is not a number. */
static uint64_t parse_version(const char *name)
{
    size_t digits = strspn(name, "0123456789");
    return digits <= MAX_VERSION_DIGITS && !name[digits] ? strtoull(name, NULL, 10) : 0;
}

/* Returns the version of the file that it puts in `path`, or 0 if the folder has none. */
static uint64_t find_newest(DIR *listing, const char *folder, char path[PATH_MAX])
{
    uint64_t newest = 0;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        uint64_t version = parse_version(entry->d_name);
        char candidate[PATH_MAX];
        if (version > newest && join(candidate, folder, entry->d_name, "/model" SUFFIX) &&
            exists(candidate)) {
            newest = version;
            memcpy(path, candidate, PATH_MAX);
        }
    }
    if (newest)
        return newest;
    return join(path, folder, "model", SUFFIX) && exists(path);
}

static bool is_utf8(const char *text)
{
    json_t *string = json_string(text);
    bool valid = string != NULL;
    json_decref(string);
    return valid;
}

static gpud_status add(struct scan *scan, const char *name, const char *path, uint64_t version,
                       gpud_error *err)
{
    if (!is_utf8(name)) {
        log_warning("%s is not loaded: a model's name must be UTF-8", path);
        return GPUD_OK;
    }
    struct model_file file = {region_strdup(scan->memory, name), region_strdup(scan->memory, path),
                              version};
    scan->files = region_grow(scan->memory, scan->files, scan->count, sizeof file);
    if (!file.name || !file.path || !scan->files)
        return error_no_memory(err);
    scan->files[scan->count++] = file;
    return GPUD_OK;
}

static gpud_status scan_entry(struct scan *scan, const char *folder, const char *name,
                              gpud_error *err)
{
    char path[PATH_MAX], file[PATH_MAX];
    if (name[0] == '.' || !join(path, folder, name, ""))
        return GPUD_OK;
    DIR *listing = opendir(path);
    if (listing) {
        uint64_t version = find_newest(listing, path, file);
        closedir(listing);
        if (version)
            return add(scan, name, file, version, err);
        log_warning("%s holds neither model.onnx nor VERSION/model.onnx, with a version from 1",
                    path);
        return GPUD_OK;
    }
    int cause = errno;
    const char *suffix = strrchr(name, '.');
    if (suffix && strcmp(suffix, SUFFIX) == 0) {
        snprintf(file, sizeof file, "%.*s", (int)(suffix - name), name);
        return add(scan, file, path, 1, err);
    }
    if (cause != ENOTDIR)
        log_warning("cannot read %s: %s", path, strerror(cause));
    return GPUD_OK;
}

static int compare_files(const void *first, const void *second)
{
    const struct model_file *a = first, *b = second;
    int order = strcmp(a->name, b->name);
    if (order == 0 && a->version != b->version)
        order = a->version > b->version ? -1 : 1;
    return order ? order : strcmp(a->path, b->path);
}

/* NAME.onnx and NAME/ can both exist. */
static void sort_and_drop_twins(struct scan *scan)
{
    if (scan->count == 0)
        return;
    qsort(scan->files, scan->count, sizeof *scan->files, compare_files);
    size_t kept = 1;
    for (size_t i = 1; i < scan->count; i++) {
        const struct model_file *last = &scan->files[kept - 1];
        if (strcmp(last->name, scan->files[i].name) == 0)
            log_warning("%s is not loaded: %s has the same name", scan->files[i].path, last->path);
        else
            scan->files[kept++] = scan->files[i];
    }
    scan->count = kept;
}

gpud_status directory_scan(const char *folder, struct region *memory, struct model_file **files,
                           size_t *count, gpud_error *err)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return error_set(err, GPUD_INVALID, "cannot read the model directory %s: %s", folder,
                         strerror(errno));
    struct scan scan = {memory};
    gpud_status status = GPUD_OK;
    for (const struct dirent *entry; status == GPUD_OK && (entry = readdir(listing));)
        status = scan_entry(&scan, folder, entry->d_name, err);
    closedir(listing);
    if (status != GPUD_OK)
        return status;
    sort_and_drop_twins(&scan);
    *files = scan.files;
    *count = scan.count;
    return GPUD_OK;
}
