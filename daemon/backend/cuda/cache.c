#include "backend/cuda/cache.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"

/* An entry is this, then the data. */
struct entry_header {
    struct digest check; /* Of the key and the data. */
    uint64_t bytes;
};

static bool entry_path(char *path, const char *folder, struct digest key, const char *suffix)
{
    return folder && snprintf(path, PATH_MAX, "%s/%016" PRIx64 "%016" PRIx64 "%s", folder, key.high,
                              key.low, suffix) < PATH_MAX;
}

void *cache_read(const char *folder, struct digest key, size_t *bytes)
{
    char path[PATH_MAX];
    FILE *file = entry_path(path, folder, key, "") ? fopen(path, "rbe") : NULL;
    if (!file)
        return NULL;
    struct entry_header header = {0};
    void *data = NULL;
    if (fread(&header, sizeof header, 1, file) == 1 && header.bytes > 0 && header.bytes < GIB)
        data = malloc(header.bytes);
    bool whole = data && fread(data, header.bytes, 1, file) == 1;
    fclose(file);
    if (whole)
        digest_add(&key, data, header.bytes);
    if (!whole || !digest_equal(key, header.check)) {
        free(data);
        return NULL;
    }
    *bytes = header.bytes;
    return data;
}

static void make_parents(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

void cache_write(const char *folder, struct digest key, const void *data, size_t bytes)
{
    char path[PATH_MAX], draft[PATH_MAX];
    if (!entry_path(path, folder, key, "") || !entry_path(draft, folder, key, ".XXXXXX"))
        return;
    struct entry_header header = {key, bytes};
    digest_add(&header.check, data, bytes);

    make_parents(draft);
    int fd = mkstemp(draft);
    bool written = fd >= 0 && write(fd, &header, sizeof header) == sizeof header &&
                   write(fd, data, bytes) == (ssize_t)bytes && rename(draft, path) == 0;
    if (!written)
        log_debug("cannot write to the cache in %s: %s", folder, strerror(errno));
    if (fd >= 0 && !written)
        unlink(draft);
    if (fd >= 0)
        close(fd);
}
