/* seat.h: the client's side of lanes. A seat is a slot, with what this process keeps beside it.
 *
 * Thread: any. A seat is its taker's until it is released or abandoned. One that is abandoned is
 * still the daemon's, and the link's reader reclaims it when the answer comes.
 */
#pragma once

#include "base/error.h"
#include "base/thread.h"
#include "proto/lane.h"

struct link;

struct seat {
    alignas(CACHE_LINE) struct link *link;
    struct client_lane *lane;
    struct slot *slot;
    size_t index;
    struct scratch *kept, *borrowed; /* Either may be NULL. */

    /* Under the link's lock. */
    struct pending *watcher;
    bool abandoned;
};

struct client_lane {
    alignas(CACHE_LINE) _Atomic uint64_t taken; /* A bit for each seat. */
    struct lane *shared;
    struct seat *seats;
};

/* Opens another lane if every seat is taken. */
gpud_status seat_take(struct link *link, uint64_t deadline_ns, struct seat **out, gpud_error *err);

/* Accepts NULL. */
void seat_release(struct seat *seat);

/* Submits the filled slot and waits for its answer. On GPUD_TIMEOUT, the seat is abandoned and
 * `*seat` becomes NULL. */
gpud_status seat_call(struct seat **seat, uint64_t deadline_ns, gpud_error *err);

/* For the link. */

void seats_init(struct link *link);

/* These three need its lock. Adding does nothing if there is no memory. Reclaiming does nothing to
 * a seat that is not abandoned. Evacuating tells the callers on a dead link. */
void seats_add_lane(struct link *link, int memfd);
void seat_reclaim(struct seat *seat);
void seats_evacuate(struct link *link);

/* Frees the lanes of a dead link, for good. Returns false if one is still in use. */
bool seats_retire(struct link *link);
