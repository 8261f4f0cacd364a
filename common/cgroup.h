/* cgroup.h: the limits that this process's control groups set, in version 1 or 2.
 *
 * Thread: any.
 */
#pragma once

#include <stdint.h>

/* The tightest of the process's group and those above it; UINT64_MAX where there is none. */
struct cgroup_limits {
    uint64_t memory_bytes;
    uint64_t cores; /* The quota of processor time, rounded up. */
};

/* `membership` is a file like /proc/self/cgroup, and `root` a folder like /sys/fs/cgroup. */
struct cgroup_limits cgroup_read_limits(const char *membership, const char *root);
