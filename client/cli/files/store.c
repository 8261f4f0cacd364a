#include "cli/files/store.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_MEMORY_BYTES (4 * MIB)

gpud_status store_system_error(gpud_error *err)
{
    gpud_status status = GPUD_INTERNAL;
    if (errno == ENOENT || errno == ENOTDIR)
        status = GPUD_NOT_FOUND;
    else if (errno == EACCES || errno == EPERM || errno == EROFS)
        status = GPUD_DENIED;
    else if (errno == EISDIR || errno == ENAMETOOLONG)
        status = GPUD_INVALID;
    return error_set(err, status, "%s", strerror(errno));
}

gpud_status store_make_temporary(char *path, int *descriptor, gpud_error *err)
{
    const char *folder = getenv("TMPDIR");
    folder = folder && *folder ? folder : "/tmp";
    snprintf(path, PATH_MAX, "%s/gpud-cli-XXXXXX", folder);
    *descriptor = mkostemp(path, O_CLOEXEC);
    if (*descriptor < 0)
        return error_set(err, GPUD_INTERNAL, "cannot make a file in %s (set TMPDIR): %s", folder,
                         strerror(errno));
    return GPUD_OK;
}

static bool write_all(int descriptor, const char *data, size_t bytes)
{
    for (ssize_t written; bytes > 0; data += written, bytes -= (size_t)written) {
        if ((written = write(descriptor, data, bytes)) < 0)
            return false;
    }
    return true;
}

gpud_status store_copy_to(const struct store *store, int descriptor, gpud_error *err)
{
    char block[64 * KIB];
    gpud_status status = GPUD_OK;
    for (size_t offset = 0; status == GPUD_OK && offset < store->bytes; offset += sizeof block) {
        size_t bytes = min_size(sizeof block, store->bytes - offset);
        status = store_read(store, offset, block, bytes, err);
        if (status == GPUD_OK && !write_all(descriptor, block, bytes))
            status = store_system_error(err);
    }
    return status;
}

static gpud_status move_to_disk(struct store *store, gpud_error *err)
{
    char path[PATH_MAX];
    struct store moved = {.bytes = store->bytes, .open = true, .on_disk = true};
    gpud_status status = store_make_temporary(path, &moved.descriptor, err);
    if (status != GPUD_OK)
        return status;
    unlink(path);
    status = store_copy_to(store, moved.descriptor, err);
    store_close(store);
    *store = moved;
    return status;
}

gpud_status store_write(struct store *store, size_t offset, const void *data, size_t bytes,
                        gpud_error *err)
{
    if (!store->open && (store->descriptor = memfd_create("store", MFD_CLOEXEC)) < 0)
        return store_system_error(err);
    store->open = true;
    if (!store->on_disk && offset + bytes > MAX_MEMORY_BYTES) {
        gpud_status status = move_to_disk(store, err);
        if (status != GPUD_OK)
            return status;
    }
    if (lseek(store->descriptor, (off_t)offset, SEEK_SET) < 0 ||
        !write_all(store->descriptor, data, bytes))
        return error_set(err, GPUD_INTERNAL, "cannot write a temporary file (set TMPDIR): %s",
                         strerror(errno));
    store->bytes = max_size(store->bytes, offset + bytes);
    return GPUD_OK;
}

gpud_status store_read(const struct store *store, size_t offset, void *data, size_t bytes,
                       gpud_error *err)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t got =
            pread(store->descriptor, (char *)data + done, bytes - done, (off_t)(offset + done));
        if (got < 0)
            return store_system_error(err);
        if (got == 0)
            return error_set(err, GPUD_INVALID, "the file became shorter while it was read");
        done += (size_t)got;
    }
    return GPUD_OK;
}

static gpud_status copy_from(int descriptor, struct store *store, gpud_error *err)
{
    char block[64 * KIB];
    gpud_status status = GPUD_OK;
    for (ssize_t got; status == GPUD_OK && (got = read(descriptor, block, sizeof block)) != 0;)
        status = got < 0 ? store_system_error(err)
                         : store_write(store, store->bytes, block, (size_t)got, err);
    return status;
}

gpud_status store_open(const char *path, struct store *store, gpud_error *err)
{
    *store = (struct store){0};
    if (strcmp(path, "-") == 0)
        return copy_from(STDIN_FILENO, store, err);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return store_system_error(err);
    struct stat file;
    if (fstat(descriptor, &file) == 0 && S_ISREG(file.st_mode) && file.st_size > 0) {
        *store = (struct store){descriptor, (size_t)file.st_size, .open = true, .on_disk = true};
        return GPUD_OK;
    }
    gpud_status status = copy_from(descriptor, store, err);
    close(descriptor);
    return status;
}

void store_close(struct store *store)
{
    if (store->open)
        close(store->descriptor);
    *store = (struct store){0};
}
