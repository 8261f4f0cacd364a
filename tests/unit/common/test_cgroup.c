#include <ftw.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/cgroup.h"
#include "tests/unit/unit.h"

#define NONE UINT64_MAX

/* `entry` is "PATH=TEXT". */
static void write_file(const char *root, const char *entry)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%.*s", root, (int)strcspn(entry, "="), entry);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    assert_true(fprintf(file, "%s\n", strchr(entry, '=') + 1) > 0);
    assert_int_equal(fclose(file), 0);
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk)
{
    return remove(path);
}

static void the_tightest_limit_counts(void **state)
{
    static const struct {
        const char *name, *files[5];
        struct cgroup_limits limits;
    } cases[] = {
        {"no groups", {NULL}, {NONE, NONE}},
        {"no limits", {"self=0::/a", "a/memory.max=max", "a/cpu.max=max 100000"}, {NONE, NONE}},
        {"a container", {"self=0::/", "memory.max=4096", "cpu.max=250000 100000"}, {4096, 3}},
        {"a slice above",
         {"self=0::/a/b", "a/b/memory.max=9000", "a/memory.high=5000", "c/memory.max=1"},
         {5000, NONE}},
        {"version 1",
         {"self=4:memory:/a\n2:cpu,cpuacct:/hidden", "memory/a/memory.limit_in_bytes=700",
          "cpu,cpuacct/cpu.cfs_quota_us=50000", "cpu,cpuacct/cpu.cfs_period_us=100000"},
         {700, 1}},
        {"version 1 without a quota",
         {"self=1:cpu:/", "cpu/cpu.cfs_quota_us=-1", "cpu/cpu.cfs_period_us=100000"},
         {NONE, NONE}},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        char root[] = "/tmp/gpud-cgroup-XXXXXX", membership[PATH_MAX];
        assert_non_null(mkdtemp(root));
        for (const char *const *file = cases[i].files; *file; file++)
            write_file(root, *file);
        (void)snprintf(membership, sizeof membership, "%s/self", root);
        const struct cgroup_limits got = cgroup_read_limits(membership, root);
        nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
        if (memcmp(&got, &cases[i].limits, sizeof got) != 0)
            fail_msg("%s: %" PRIu64 " bytes, %" PRIu64 " cores", cases[i].name, got.memory_bytes,
                     got.cores);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_tightest_limit_counts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
