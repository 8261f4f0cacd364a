#include "common/onnx_files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/pages.h"
#include "common/text.h"
#include "common/thread.h"

/* Tied weights may share their bytes, but a small file must not fill the memory. */
#define MAX_READS_PER_BYTE 4

/* Opening a FIFO must not wait for a writer. */
#define READ_FLAGS (O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)

static gpud_status system_error(gpud_error *err, gpud_status status, const char *path)
{
    if (errno == ENOMEM)
        return error_no_memory(err);
    char reason[128];
    return error_set(err, status, "cannot read '%s': %s", path,
                     strerror_r(errno, reason, sizeof reason));
}

static gpud_status stat_regular(int fd, const char *path, struct stat *info, gpud_error *err)
{
    if (fstat(fd, info) != 0)
        return system_error(err, GPUD_INVALID, path);
    if (!S_ISREG(info->st_mode))
        return error_set(err, GPUD_INVALID, "'%s' is not a regular file", path);
    return GPUD_OK;
}

static gpud_status read_range(int fd, const char *path, uint64_t offset, size_t bytes, void *out,
                              gpud_error *err)
{
    pages_prefault(out, bytes);
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(fd, (char *)out + done, bytes - done, (off_t)(offset + done));
        if (got == 0)
            return error_set(err, GPUD_INVALID, "'%s' shrank while it was being read", path);
        if (got < 0 && errno != EINTR)
            return system_error(err, GPUD_INVALID, path);
        done += got > 0 ? (size_t)got : 0;
    }
    return GPUD_OK;
}

static gpud_status find_folders(struct files *files, const char *path, gpud_error *err)
{
    const char *slash = strrchr(path, '/');
    char named[PATH_MAX];
    snprintf(named, sizeof named, "%.*s.", slash ? (int)(slash - path + 1) : 0, path);
    files->folders[0] = realpath(named, NULL);
    files->folders[1] = files->folders[0] ? realpath(path, NULL) : NULL;
    if (!files->folders[1])
        return system_error(err, GPUD_INVALID, path);
    *strrchr(files->folders[1], '/') = '\0';
    return GPUD_OK;
}

static gpud_status read_whole(int fd, const char *path, uint8_t **data, size_t *bytes,
                              gpud_error *err)
{
    struct stat info;
    gpud_status status = stat_regular(fd, path, &info, err);
    if (status != GPUD_OK)
        return status;
    *bytes = (size_t)info.st_size;
    if (*bytes > MAX_MODEL_BYTES)
        return error_set(err, GPUD_INVALID,
                         "the file has %s; above 2 GiB, ONNX keeps weights as external data",
                         bytes_label(*bytes).chars);
    *data = malloc(max_size(*bytes, 1));
    return *data ? read_range(fd, path, 0, *bytes, *data, err) : error_no_memory(err);
}

gpud_status files_read_model(struct files *files, const char *path, uint8_t **data, size_t *bytes,
                             gpud_error *err)
{
    int fd = open(path, READ_FLAGS);
    if (fd < 0)
        return system_error(err, errno == ENOENT ? GPUD_NOT_FOUND : GPUD_INVALID, path);
    gpud_status status = read_whole(fd, path, data, bytes, err);
    close(fd);
    if (status != GPUD_OK)
        return status;
    if (files->wants_digest)
        digest_add(&files->digest, *data, *bytes);
    return find_folders(files, path, err);
}

bool path_stays_below(const char *location)
{
    for (const char *part = location; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && strncmp(part, "..", 2) == 0)
            return false;
        part += length;
    }
    return location[0] != '/';
}

static bool is_inside(const char *folder, const char *path)
{
    size_t length = strlen(folder);
    return strncmp(folder, path, length) == 0 && path[length] == '/';
}

static gpud_status resolve(const struct files *files, const char *location, char real[PATH_MAX],
                           gpud_error *err)
{
    bool found = false, allowed = path_stays_below(location);
    for (size_t i = 0; allowed && !found && i < ARRAY_LEN(files->folders); i++) {
        char path[PATH_MAX];
        if (snprintf(path, sizeof path, "%s/%s", files->folders[i], location) >= PATH_MAX)
            return error_set(err, GPUD_INVALID, "the external data's path is too long");
        found = realpath(path, real) != NULL;
    }
    if (allowed && !found)
        return system_error(err, GPUD_INVALID, location);
    if (!allowed || !(is_inside(files->folders[0], real) || is_inside(files->folders[1], real)))
        return error_set(err, GPUD_INVALID, "external data '%s' is outside the model's folder",
                         location);
    return GPUD_OK;
}

/* Opens a real path, which it overwrites. It fails if a link has appeared there since. */
static int open_without_links(char *path)
{
    int fd = open("/", O_PATH | O_CLOEXEC);
    for (char *rest = path + 1; fd >= 0 && rest;) {
        const char *part = strsep(&rest, "/");
        int flags = rest ? O_PATH | O_DIRECTORY | O_CLOEXEC : READ_FLAGS;
        int next = openat(fd, part, flags | O_NOFOLLOW);
        int cause = errno;
        close(fd);
        errno = cause;
        fd = next;
    }
    return fd;
}

static gpud_status charge(struct files *files, const struct stat *info, size_t bytes,
                          gpud_error *err)
{
    char id[48];
    snprintf(id, sizeof id, "%jx:%jx", (uintmax_t)info->st_dev, (uintmax_t)info->st_ino);
    if (!names_find(&files->seen, id)) {
        char *copy = region_strdup(&files->ids, id);
        if (!copy || !names_set(&files->seen, copy, copy))
            return error_no_memory(err);
        files->file_bytes += (uint64_t)info->st_size;
    }
    files->read_bytes += bytes;
    if (files->read_bytes / MAX_READS_PER_BYTE > files->file_bytes)
        return error_set(err, GPUD_INVALID, "tensors take %s from external files that hold %s",
                         bytes_label(files->read_bytes).chars,
                         bytes_label(files->file_bytes).chars);

    size_t host_bytes = host_memory_bytes();
    if (files->read_bytes > host_bytes / 2)
        return error_set(err, GPUD_NO_MEMORY, "external data needs %s, over half of the host's %s",
                         bytes_label(files->read_bytes).chars, bytes_label(host_bytes).chars);
    return GPUD_OK;
}

gpud_status files_read_data(struct files *files, const char *location, uint64_t offset,
                            size_t bytes, struct region *region, void **out, gpud_error *err)
{
    if (!files->folders[0])
        return error_set(err, GPUD_INVALID,
                         "its data is in another file, '%.200s', which did not come with the model",
                         location);
    char real[PATH_MAX];
    gpud_status status = resolve(files, location, real, err);
    if (status != GPUD_OK)
        return status;
    int fd = open_without_links(real);
    if (fd < 0)
        return system_error(err, GPUD_INVALID, location);

    struct stat info = {0};
    status = stat_regular(fd, location, &info, err);
    uint64_t size = (uint64_t)info.st_size;
    if (status == GPUD_OK && (offset > size || bytes > size - offset))
        status = error_set(err, GPUD_INVALID,
                           "'%s' has %" PRIu64 " bytes; expected %zu at offset %" PRIu64, location,
                           size, bytes, offset);
    if (status == GPUD_OK)
        status = charge(files, &info, bytes, err);
    if (status == GPUD_OK) {
        *out = region_alloc(region, bytes, 1);
        status = *out ? read_range(fd, location, offset, bytes, *out, err) : error_no_memory(err);
    }
    if (status == GPUD_OK && files->wants_digest)
        digest_add(&files->digest, *out, bytes);
    close(fd);
    return status;
}

void files_free(struct files *files)
{
    free(files->folders[0]);
    free(files->folders[1]);
    names_free(&files->seen);
    region_free(&files->ids);
}
