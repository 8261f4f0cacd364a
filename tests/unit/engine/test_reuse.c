/* What the CUDA backend keeps: the cache on disk, and the cache in memory. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backend/cuda/cache.h"
#include "backend/cuda/shared_cache.h"
#include "tests/unit/unit.h"

#define ENTRY_BYTES (4 * KIB)
#define MOST_ENTRIES 16

struct disk {
    char path[32];
    DIR *folder;
    struct cache *cache;
};

static int open_disk(void **state)
{
    static struct disk disk;
    disk = (struct disk){"/tmp/gpud-cache-XXXXXX"};
    assert_non_null(mkdtemp(disk.path));
    disk.folder = opendir(disk.path);
    disk.cache = cache_open(disk.path, MOST_ENTRIES * ENTRY_BYTES);
    *state = &disk;
    return !disk.folder || !disk.cache;
}

/* The next file's name; or NULL, and then it starts again. */
static const char *next_file(struct disk *disk)
{
    for (const struct dirent *file; (file = readdir(disk->folder));) {
        if (file->d_name[0] != '.')
            return file->d_name;
    }
    rewinddir(disk->folder);
    return NULL;
}

static int close_disk(void **state)
{
    struct disk *disk = *state;
    for (const char *name; (name = next_file(disk));)
        unlinkat(dirfd(disk->folder), name, 0);
    closedir(disk->folder);
    free(disk->cache);
    return rmdir(disk->path);
}

/* Makes every file a minute older, and counts them. */
static size_t age_files(struct disk *disk)
{
    size_t count = 0;
    for (const char *name; (name = next_file(disk)); count++) {
        struct stat info;
        assert_int_equal(fstatat(dirfd(disk->folder), name, &info, 0), 0);
        info.st_mtim.tv_sec -= 60;
        const struct timespec times[] = {info.st_atim, info.st_mtim};
        assert_int_equal(utimensat(dirfd(disk->folder), name, times, 0), 0);
    }
    return count;
}

static void put(struct disk *disk, uint64_t number)
{
    cache_write(disk->cache, (struct digest){number}, &number, sizeof number);
}

static bool has(const struct disk *disk, uint64_t number)
{
    size_t bytes = 0;
    uint64_t *data = cache_read(disk->cache, (struct digest){number}, &bytes);
    bool found = data && bytes == sizeof number && *data == number;
    free(data);
    return found;
}

static void a_damaged_entry_is_missing(void **state)
{
    struct disk *disk = *state;
    assert_false(has(disk, 7));
    put(disk, 7);
    assert_true(has(disk, 7));
    for (const char *name; (name = next_file(disk));) {
        int fd = openat(dirfd(disk->folder), name, O_WRONLY);
        assert_int_equal(pwrite(fd, "x", 1, lseek(fd, -1, SEEK_END)), 1);
        close(fd);
    }
    size_t bytes;
    assert_null(cache_read(disk->cache, (struct digest){7}, &bytes));
}

static void the_cache_keeps_what_is_used_and_stays_under_its_limit(void **state)
{
    struct disk *disk = *state;
    close(openat(dirfd(disk->folder), "notes.txt", O_WRONLY | O_CREAT, 0600));
    for (uint64_t number = 0; number < 5 * MOST_ENTRIES; number++) {
        put(disk, number);
        assert_true(has(disk, 0) && has(disk, number));
        assert_in_range(age_files(disk) - 1, 1, MOST_ENTRIES);
    }
    assert_false(has(disk, 1));
    assert_true(has(disk, 5 * MOST_ENTRIES - 8));
    assert_int_equal(faccessat(dirfd(disk->folder), "notes.txt", F_OK, 0), 0);
}

static void mark_freed(struct shared_cache_item *item)
{
    item->free = NULL;
}

static void the_last_user_frees_an_item(void **state)
{
    struct shared_cache cache = EMPTY_SHARED_CACHE;
    struct shared_cache_item item = {{1}, 1, mark_freed};
    assert_null(shared_cache_take(&cache, item.key));
    shared_cache_offer(&cache, &item);
    assert_null(shared_cache_take(&cache, (struct digest){2}));
    assert_ptr_equal(shared_cache_take(&cache, item.key), &item);
    shared_cache_drop(&cache, &item);
    assert_non_null(item.free);
    shared_cache_drop(&cache, &item);
    assert_null(item.free);
    assert_null(cache.items);
}

static void a_twin_leaves_the_first_item_in_the_cache(void **state)
{
    struct shared_cache cache = EMPTY_SHARED_CACHE;
    struct shared_cache_item first = {{1}, 1, mark_freed}, twin = first;
    shared_cache_offer(&cache, &first);
    shared_cache_offer(&cache, &twin);
    shared_cache_drop(&cache, &twin);
    assert_null(twin.free);
    assert_ptr_equal(shared_cache_take(&cache, first.key), &first);
    shared_cache_drop(&cache, &first);
    shared_cache_drop(&cache, &first);
    assert_null(cache.items);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_damaged_entry_is_missing, open_disk, close_disk),
        cmocka_unit_test_setup_teardown(the_cache_keeps_what_is_used_and_stays_under_its_limit,
                                        open_disk, close_disk),
        cmocka_unit_test(the_last_user_frees_an_item),
        cmocka_unit_test(a_twin_leaves_the_first_item_in_the_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
