/* scratch.h: regions of shared memory, including the scratch regions for data that does not fit in
 * a slot.
 *
 * A slot keeps a small scratch region to itself. Large ones go back to the link after each call.
 *
 * Thread: any. A slot's scratch region belongs to the thread that has taken the slot.
 */
#pragma once

#include "common/list.h"
#include "lib/transport/client_slot.h"

struct scratch {
    struct list in_link;
    char *memory;
    size_t bytes;
    uint32_t region;
};

/* Gives the client slot a scratch of at least `bytes`, until it is released. */
gpud_status scratch_reserve(struct client_slot *client_slot, size_t bytes, uint64_t deadline_ns,
                            struct scratch **out, gpud_error *err);

/* Gives up a scratch region that the daemon may still read or write, so that it is never used
 * again. */
void scratch_discard(struct client_slot *client_slot, struct scratch *scratch);

/* With the link's lock: moves the scratch that the client slot borrowed to the link's spares. */
void scratch_set_aside(struct client_slot *client_slot);

/* Only in this process. Accepts NULL. */
void scratch_free(struct scratch *scratch);

/* Has the daemon map and pin a memfd, which stays the caller's. */
gpud_status region_add(struct link *link, int memfd, size_t bytes, uint64_t deadline_ns,
                       uint32_t *region, gpud_error *err);

/* If this fails, the region goes when the link does. */
void region_remove(struct link *link, uint32_t region, uint64_t deadline_ns);
