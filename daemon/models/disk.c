#include "models/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

gpud_status disk_error(gpud_error *err, const char *action, const char *path)
{
    gpud_status status = errno == ENOSPC || errno == EDQUOT ? GPUD_NO_MEMORY : GPUD_INTERNAL;
    char reason[128];
    return error_set(err, status, "cannot %s %s: %s", action, path,
                     strerror_r(errno, reason, sizeof reason));
}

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

gpud_status disk_sync_folder(const char *path, gpud_error *err)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return sync_and_close(fd, fd >= 0, path, err);
}

gpud_status disk_make_folder(const char *path, gpud_error *err)
{
    char parent[PATH_MAX + sizeof "/.."];
    snprintf(parent, sizeof parent, "%s/..", path);
    if (mkdir(path, 0700) == 0)
        return disk_sync_folder(parent, err);
    return errno == EEXIST ? GPUD_OK : disk_error(err, "make", path);
}

gpud_status disk_replace_file(const char *path, const void *data, size_t bytes, gpud_error *err)
{
    char folder[PATH_MAX], unfinished[PATH_MAX + sizeof "/" UNFINISHED];
    snprintf(folder, sizeof folder, "%.*s", (int)(strrchr(path, '/') - path), path);
    snprintf(unfinished, sizeof unfinished, "%s/" UNFINISHED, folder);
    gpud_status status = disk_make_folder(folder, err);
    if (status != GPUD_OK)
        return status;
    int fd = open(unfinished, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    status = sync_and_close(fd, fd >= 0 && write_all(fd, data, bytes), path, err);
    if (status == GPUD_OK && rename(unfinished, path) != 0)
        status = disk_error(err, "write", path);
    if (status != GPUD_OK)
        unlink(unfinished);
    return status == GPUD_OK ? disk_sync_folder(folder, err) : status;
}

gpud_status disk_write_json(const char *path, const json_t *json, gpud_error *err)
{
    char *text = json_dumps(json, JSON_INDENT(2));
    if (!text)
        return error_no_memory(err);
    size_t length = strlen(text);
    text[length] = '\n';
    gpud_status status = disk_replace_file(path, text, length + 1, err);
    free(text);
    return status;
}

gpud_status disk_read_json(const char *path, json_t **out, gpud_error *err)
{
    *out = NULL;
    FILE *file = fopen(path, "re");
    if (!file)
        return errno == ENOENT ? GPUD_OK : disk_error(err, "read", path);
    json_error_t flaw;
    *out = json_loadf(file, 0, &flaw);
    fclose(file);
    if (!*out)
        return error_set(err, GPUD_INVALID, "%s is damaged: line %d is not JSON", path, flaw.line);
    return GPUD_OK;
}
