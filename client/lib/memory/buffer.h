/* buffer.h: a client's buffers, found by address.
 *
 * Thread: any. Finding takes no lock: it reads again if the table changed meanwhile.
 */
#pragma once

#include <stdatomic.h>

#include "lib/transport/link.h"

#define MAX_BUFFERS 4096

struct buffer_entry {
    atomic_uintptr_t start, end;
    _Atomic(struct buffer *) buffer;
};

/* A zeroed struct is empty. */
struct buffer_table {
    atomic_uint changes; /* Odd while the table is being changed, under the client's lock. */
    atomic_size_t count;
    struct buffer_entry entries[MAX_BUFFERS]; /* In the order of their addresses. */
};

/* Where the daemon finds a tensor. */
struct placement {
    bool shared; /* False for ordinary memory. */
    uint32_t region;
    size_t offset;
};

/* Offers the tensor's buffer to the daemon if the link is new to it. */
gpud_status buffers_locate(struct buffer_table *table, struct link *link, const void *data,
                           size_t bytes, uint64_t deadline_ns, struct placement *out,
                           gpud_error *err);

/* In a forked child: turns them into ordinary memory, so that it does not write its parent's. */
void buffers_make_private(struct buffer_table *table);

void buffers_free(struct buffer_table *table);
