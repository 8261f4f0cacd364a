/* client_slot.h: the client's side of lanes. A `struct client_slot` is a slot in shared memory,
 * together with this process's private state for it.
 *
 * Thread: any. A slot belongs to the thread that took it, until it is released or abandoned. The
 * daemon may still write to an abandoned slot, so the link's reader reclaims it only when the
 * answer comes.
 */
#pragma once

#include "common/error.h"
#include "common/thread.h"
#include "proto/lane.h"

struct link;

struct client_slot {
    alignas(CACHE_LINE) struct link *link;
    struct client_lane *lane;
    struct slot *shared;
    size_t index;
    struct scratch *kept, *borrowed; /* Either may be NULL. */

    /* Under the link's lock. */
    struct pending *watcher;
    bool abandoned;
};

struct client_lane {
    alignas(CACHE_LINE) _Atomic uint64_t taken; /* A bit for each client slot. */
    struct lane *shared;
    struct client_slot *client_slots;
};

/* Opens another lane if every client slot is taken. */
gpud_status client_slot_take(struct link *link, uint64_t deadline_ns, struct client_slot **out,
                             gpud_error *err);

/* Accepts NULL. */
void client_slot_release(struct client_slot *client_slot);

/* Submits the filled slot and waits for its answer. On GPUD_TIMEOUT, the slot is abandoned and
 * `*client_slot` becomes NULL. */
gpud_status client_slot_call(struct client_slot **client_slot, uint64_t deadline_ns,
                             gpud_error *err);

/* The same for a slot that was submitted as SLOT_SPINNING. */
gpud_status client_slot_await(struct client_slot **client_slot, uint64_t deadline_ns,
                              gpud_error *err);

/* For the link. */

void client_slots_init(struct link *link);

/* These three need the link's lock. Adding does nothing if there is no memory, and reclaiming does
 * nothing to a slot that is not abandoned. Evacuating wakes the callers that wait on a dead
 * link. */
void client_slots_add_lane(struct link *link, int memfd);
void client_slot_reclaim(struct client_slot *client_slot);
void client_slots_evacuate(struct link *link);

/* Frees the lanes of a dead link, for good. Returns false if one is still in use. */
bool client_slots_retire(struct link *link);
