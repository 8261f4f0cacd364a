#include "backend/cuda/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/log.h"
#include "common/region.h"

#define KEY_DIGITS 32
#define DRAFT_SUFFIX ".XXXXXX"

/* Even a small file takes this much of a disk. */
#define BLOCK_BYTES (4 * KIB)

/* The folder is measured at the first write, and again after each such part of the limit. */
#define PRUNINGS_PER_LIMIT 8

struct cache {
    size_t limit_bytes;
    atomic_size_t unpruned_bytes;
    char folder[];
};

/* An entry is this, then the data. */
struct entry_header {
    struct digest check; /* Of the key and the data. */
    uint64_t bytes;
};

struct cache *cache_open(const char *folder, size_t limit_bytes)
{
    size_t folder_bytes = folder ? strlen(folder) + 1 : 0;
    struct cache *cache = folder ? malloc(sizeof *cache + folder_bytes) : NULL;
    if (!cache)
        return NULL;
    cache->limit_bytes = limit_bytes;
    atomic_init(&cache->unpruned_bytes, limit_bytes);
    memcpy(cache->folder, folder, folder_bytes);
    return cache;
}

static bool entry_path(char *path, const struct cache *cache, struct digest key, const char *suffix)
{
    return cache && snprintf(path, PATH_MAX, "%s/%016" PRIx64 "%016" PRIx64 "%s", cache->folder,
                             key.high, key.low, suffix) < PATH_MAX;
}

void *cache_read(const struct cache *cache, struct digest key, size_t *bytes)
{
    char path[PATH_MAX];
    FILE *file = entry_path(path, cache, key, "") ? fopen(path, "rbe") : NULL;
    if (!file)
        return NULL;
    struct entry_header header = {0};
    void *data = NULL;
    if (fread(&header, sizeof header, 1, file) == 1 && header.bytes > 0 && header.bytes < GIB)
        data = malloc(header.bytes);
    bool whole = data && fread(data, header.bytes, 1, file) == 1;
    futimens(fileno(file), NULL);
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

bool cache_has(const struct cache *cache, struct digest key)
{
    size_t bytes;
    void *data = cache_read(cache, key, &bytes);
    const bool found = data != NULL;
    free(data);
    return found;
}

struct entry {
    struct timespec used;
    size_t bytes;
    char name[KEY_DIGITS + sizeof DRAFT_SUFFIX];
};

/* The folder may hold files that are not ours. */
static bool is_entry_or_draft(const char *name)
{
    const char *rest = name + strspn(name, "0123456789abcdef");
    return rest - name == KEY_DIGITS &&
           (!*rest || (*rest == '.' && strlen(rest) == strlen(DRAFT_SUFFIX)));
}

static int newest_first(const void *first, const void *second)
{
    const struct timespec *a = &((const struct entry *)first)->used;
    const struct timespec *b = &((const struct entry *)second)->used;
    if (a->tv_sec != b->tv_sec)
        return a->tv_sec > b->tv_sec ? -1 : 1;
    return (a->tv_nsec < b->tv_nsec) - (a->tv_nsec > b->tv_nsec);
}

static void prune(const char *path, size_t kept_bytes)
{
    DIR *folder = opendir(path);
    if (!folder)
        return;
    struct region memory = {0};
    struct entry *entries = NULL;
    size_t count = 0;
    for (const struct dirent *file; (file = readdir(folder));) {
        struct stat info;
        if (!is_entry_or_draft(file->d_name) || fstatat(dirfd(folder), file->d_name, &info, 0) != 0)
            continue;
        entries = region_grow(&memory, entries, count, sizeof *entries);
        if (!entries)
            break;
        entries[count] = (struct entry){info.st_mtim, align_up((size_t)info.st_size, BLOCK_BYTES)};
        memcpy(entries[count++].name, file->d_name, strlen(file->d_name));
    }
    if (entries)
        qsort(entries, count, sizeof *entries, newest_first);
    for (size_t i = 0, bytes = 0; entries && i < count; i++) {
        bytes += entries[i].bytes;
        if (bytes > kept_bytes)
            unlinkat(dirfd(folder), entries[i].name, 0);
    }
    region_free(&memory);
    closedir(folder);
}

static void make_parents(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

void cache_write(struct cache *cache, struct digest key, const void *data, size_t bytes)
{
    char path[PATH_MAX], draft[PATH_MAX];
    if (!entry_path(path, cache, key, "") || !entry_path(draft, cache, key, DRAFT_SUFFIX))
        return;
    struct entry_header header = {key, bytes};
    digest_add(&header.check, data, bytes);

    make_parents(draft);
    int fd = mkostemp(draft, O_CLOEXEC);
    bool written = fd >= 0 && write(fd, &header, sizeof header) == sizeof header &&
                   write(fd, data, bytes) == (ssize_t)bytes && rename(draft, path) == 0;
    if (!written)
        log_debug("cannot write to the cache in %s: %s", cache->folder, strerror(errno));
    if (fd >= 0 && !written)
        unlink(draft);
    if (fd >= 0)
        close(fd);

    size_t part_bytes = cache->limit_bytes / PRUNINGS_PER_LIMIT;
    cache->unpruned_bytes += align_up(sizeof header + bytes, BLOCK_BYTES);
    if (cache->unpruned_bytes >= part_bytes) {
        cache->unpruned_bytes = 0;
        prune(cache->folder, cache->limit_bytes - part_bytes);
    }
}
