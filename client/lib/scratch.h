/* scratch.h: regions of shared memory, and those that hold what does not fit in a slot.
 *
 * A seat keeps a small scratch region to itself. Large ones go back to the link after each call.
 *
 * Thread: any; a seat's is its taker's.
 */
#pragma once

#include "base/list.h"
#include "seat.h"

struct scratch {
    struct list in_link;
    char *memory;
    size_t bytes;
    uint32_t region;
};

/* Gives the seat a scratch of at least `bytes`, until it is released. */
gpud_status scratch_reserve(struct seat *seat, size_t bytes, uint64_t deadline_ns,
                            struct scratch **out, gpud_error *err);

/* For one of the seat's that the daemon may yet read or write, and that must not be used again. */
void scratch_discard(struct seat *seat, struct scratch *scratch);

/* With the link's lock: moves the scratch that the seat borrowed to the link's spares. */
void scratch_set_aside(struct seat *seat);

/* Only in this process. Accepts NULL. */
void scratch_free(struct scratch *scratch);

/* Has the daemon map and pin a memfd, which stays the caller's. */
gpud_status region_add(struct link *link, int memfd, size_t bytes, uint64_t deadline_ns,
                       uint32_t *region, gpud_error *err);

/* If this fails, the region goes when the link does. */
void region_remove(struct link *link, uint32_t region, uint64_t deadline_ns);
