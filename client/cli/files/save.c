#include "cli/files/save.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define TEMPORARY_NAME ".gpud-cli-XXXXXX"

/* For what cannot be replaced by renaming. In a regular file, the room is reserved first. */
static gpud_status write_in_place(const struct store *store, const char *path, gpud_error *err)
{
    int descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return store_system_error(err);
    struct stat file;
    bool is_regular = fstat(descriptor, &file) == 0 && S_ISREG(file.st_mode);
    gpud_status status = GPUD_OK;
    if (is_regular && fallocate(descriptor, FALLOC_FL_KEEP_SIZE, 0, (off_t)store->bytes) != 0 &&
        (errno == ENOSPC || errno == EDQUOT || errno == EFBIG))
        status = store_system_error(err);
    if (status == GPUD_OK)
        status = store_copy_to(store, descriptor, err);
    if (status == GPUD_OK && is_regular && ftruncate(descriptor, (off_t)store->bytes) != 0)
        status = store_system_error(err);
    return close(descriptor) != 0 && status == GPUD_OK ? store_system_error(err) : status;
}

/* Where the owner may not be kept, or the file system has no permissions, saving goes on. */
static void copy_permissions(int descriptor, const struct stat *earlier)
{
    mode_t mask = umask(0);
    umask(mask);
    mode_t mode = earlier ? earlier->st_mode & 0777 : 0666 & ~mask;
    if (earlier && fchown(descriptor, earlier->st_uid, earlier->st_gid) != 0 &&
        fchown(descriptor, (uid_t)-1, earlier->st_gid) != 0)
        mode &= (mode_t)~S_IRWXG | ~mask;
    fchmod(descriptor, mode);
}

/* `earlier` describes the file at `path`, and is NULL if there is none. */
static gpud_status replace(const struct store *store, const char *path, const struct stat *earlier,
                           gpud_error *err)
{
    char temporary[PATH_MAX + sizeof TEMPORARY_NAME];
    const char *slash = strrchr(path, '/');
    snprintf(temporary, sizeof temporary, "%.*s" TEMPORARY_NAME,
             slash ? (int)(slash + 1 - path) : 0, path);
    int descriptor = mkostemp(temporary, O_CLOEXEC);
    if (descriptor < 0)
        return earlier && errno == EACCES ? write_in_place(store, path, err)
                                          : store_system_error(err);
    copy_permissions(descriptor, earlier);
    gpud_status status = store_copy_to(store, descriptor, err);
    if (status == GPUD_OK && fsync(descriptor) != 0)
        status = store_system_error(err);
    if (close(descriptor) != 0 && status == GPUD_OK)
        status = store_system_error(err);
    if (status == GPUD_OK && rename(temporary, path) == 0)
        return GPUD_OK;

    /* The file is mounted on its own, as in a container, or is another user's in /tmp. */
    bool is_fixed = status == GPUD_OK && (errno == EBUSY || errno == EPERM);
    if (status == GPUD_OK)
        status = store_system_error(err);
    unlink(temporary);
    return is_fixed ? write_in_place(store, path, err) : status;
}

/* Ctrl-C waits, so that it leaves no temporary file behind. */
static gpud_status replace_uninterrupted(const struct store *store, const char *path,
                                         const struct stat *earlier, gpud_error *err)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    gpud_status status = replace(store, path, earlier, err);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return status;
}

static bool names_a_descriptor(const char *path)
{
    static const char *const starts[] = {"/dev/std", "/dev/fd/", "/proc/"};
    for (size_t i = 0; i < ARRAY_LEN(starts); i++) {
        if (strncmp(path, starts[i], strlen(starts[i])) == 0)
            return true;
    }
    return false;
}

gpud_status save_store(const struct store *store, const char *path, gpud_error *err)
{
    if (strcmp(path, "-") == 0)
        return store_copy_to(store, STDOUT_FILENO, err);
    struct stat earlier;
    if (lstat(path, &earlier) != 0)
        return errno == ENOENT ? replace_uninterrupted(store, path, NULL, err)
                               : store_system_error(err);
    char real[PATH_MAX];
    if (names_a_descriptor(path) || !realpath(path, real) || stat(real, &earlier) != 0 ||
        !S_ISREG(earlier.st_mode))
        return write_in_place(store, path, err);
    if (access(real, W_OK) != 0)
        return store_system_error(err);
    return replace_uninterrupted(store, real, &earlier, err);
}
