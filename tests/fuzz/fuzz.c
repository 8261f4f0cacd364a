#include "fuzz.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char folder[] = "/tmp/gpud-fuzz-XXXXXX", path[PATH_MAX];

/* A large allocation fails, as on a small host, and is no finding by itself.
 * NOLINTBEGIN(bugprone-reserved-identifier) */
GPUD_API const char *__asan_default_options(void);

const char *__asan_default_options(void)
{
    return "allocator_may_return_null=1:max_allocation_size_mb=64:quarantine_size_mb=32";
}
/* NOLINTEND(bugprone-reserved-identifier) */

void fuzz_fail(const char *what, const char *file, int line)
{
    fprintf(stderr, "%s:%d: ERROR: expected %s\n", file, line, what);
    abort();
}

static void remove_folder(void)
{
    unlink(path);
    rmdir(folder);
}

const char *fuzz_folder(void)
{
    return folder;
}

const char *fuzz_file(const char *name, const void *data, size_t bytes)
{
    if (!path[0])
        REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
    else
        unlink(path);
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "wb");
    REQUIRE(file && fwrite(data, 1, bytes, file) == bytes && fclose(file) == 0);
    return path;
}
