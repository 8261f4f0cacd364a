#include "common/cgroup.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"

/* Reads up to two numbers. One that is missing, negative or "max" is 0. */
static void read_numbers(const char *folder, const char *name, uint64_t numbers[2])
{
    char path[PATH_MAX + NAME_MAX], line[64] = "", *next = line;
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (file && !fgets(line, sizeof line, file))
        line[0] = '\0';
    if (file)
        (void)fclose(file);
    for (int i = 0; i < 2; i++)
        numbers[i] = (uint64_t)max_i64(strtoll(next, &next, 10), 0);
}

static void tighten(uint64_t *limit, uint64_t amount, uint64_t unit)
{
    if (amount > 0 && unit > 0)
        *limit = min_size(*limit, amount / unit + (amount % unit != 0));
}

static void read_group(const char *folder, struct cgroup_limits *limits)
{
    static const char *const memory_files[] = {"memory.max", "memory.high",
                                               "memory.limit_in_bytes"};
    uint64_t numbers[2], period[2];
    for (size_t i = 0; i < ARRAY_LEN(memory_files); i++) {
        read_numbers(folder, memory_files[i], numbers);
        tighten(&limits->memory_bytes, numbers[0], 1);
    }
    read_numbers(folder, "cpu.max", numbers);
    tighten(&limits->cores, numbers[0], numbers[1]);
    read_numbers(folder, "cpu.cfs_quota_us", numbers);
    read_numbers(folder, "cpu.cfs_period_us", period);
    tighten(&limits->cores, numbers[0], period[0]);
}

/* In a container, the group's own folder may be missing, and its files at the top instead. */
static void read_groups(const char *root, const char *controllers, const char *group,
                        struct cgroup_limits *limits)
{
    char folder[PATH_MAX];
    const size_t top = strlen(root) + 1 + strlen(controllers);
    if ((size_t)snprintf(folder, sizeof folder, "%s/%s%s/", root, controllers, group) >=
        sizeof folder)
        return;
    for (char *slash; (slash = strrchr(folder + top, '/'));) {
        *slash = '\0';
        read_group(folder, limits);
    }
}

struct cgroup_limits cgroup_read_limits(const char *membership, const char *root)
{
    struct cgroup_limits limits = {UINT64_MAX, UINT64_MAX};
    FILE *file = fopen(membership, "re");
    if (!file)
        return limits;
    /* Each line is "ID:CONTROLLERS:GROUP", with no controllers in version 2. */
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (group && (!*controllers || strstr(controllers, "memory") || strstr(controllers, "cpu")))
            read_groups(root, controllers, group, &limits);
    }
    (void)fclose(file);
    return limits;
}
