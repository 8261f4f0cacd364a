/* peer_regions.c: the table of the memory that a client has offered. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "device/peer.h"
#include "device/pinned.h"
#include "proto/lane.h"

/* An id is a place in the table plus MAX_REGIONS times a generation: a stale one names nothing. */
#define GENERATIONS (REGION_ROOM / MAX_REGIONS - 1)

static void free_region(struct task *task)
{
    struct peer_region *region = CONTAINER_OF(task, struct peer_region, unpin);
    pinned_disown(region->peer, region->memory);
    free(region);
}

void peer_free_regions(struct peer *peer)
{
    for (size_t i = 0; i < peer->region_capacity; i++) {
        if (peer->regions[i])
            free_region(&peer->regions[i]->unpin);
    }
    free(peer->regions);
}

gpud_status peer_hold_region(struct peer *peer, uint32_t id, struct peer_region **out,
                             gpud_error *err)
{
    size_t place = id % MAX_REGIONS;
    struct peer_region *region = place < peer->region_capacity ? peer->regions[place] : NULL;
    if (!region || region->id != id)
        return error_set(err, GPUD_INVALID, "this client has no region %" PRIu32, id);
    region->holds++;
    *out = region;
    return GPUD_OK;
}

void peer_drop_region(struct peer_region *region)
{
    if (--region->holds == 0)
        device_post_to_pinner(region->peer->device, &region->unpin);
}

/* A change to a peer's table, which the pinner has the device thread make. */
struct region_change {
    struct peer *peer;
    struct peer_region *region;
    uint32_t id;
    gpud_status status;
    gpud_error *err;
};

static gpud_status find_free_place(struct peer *peer, size_t *place, gpud_error *err)
{
    for (*place = 0; *place < peer->region_capacity; ++*place) {
        if (!peer->regions[*place])
            return GPUD_OK;
    }
    if (peer->region_capacity == MAX_REGIONS)
        return error_set(err, GPUD_NO_MEMORY, "this client has %d regions, which is the limit",
                         MAX_REGIONS);
    size_t capacity = max_size(2 * peer->region_capacity, 16);
    struct peer_region **regions = realloc(peer->regions, capacity * sizeof *regions);
    if (!regions)
        return error_no_memory(err);
    memset(regions + *place, 0, (capacity - *place) * sizeof *regions);
    peer->regions = regions;
    peer->region_capacity = capacity;
    return GPUD_OK;
}

static void enter_region(void *argument)
{
    struct region_change *change = argument;
    struct peer *peer = change->peer;
    size_t place;
    change->status = find_free_place(peer, &place, change->err);
    if (change->status != GPUD_OK)
        return;
    uint32_t generation = 1 + peer->regions_added++ % GENERATIONS;
    change->id = change->region->id = generation * MAX_REGIONS + (uint32_t)place;
    peer->regions[place] = change->region;
}

gpud_status peer_add_region(struct peer *peer, int memfd, size_t bytes, uint32_t *id,
                            gpud_error *err)
{
    struct peer_region *region = malloc(sizeof *region);
    if (!region)
        return error_no_memory(err);
    *region = (struct peer_region){.unpin.run = free_region, .peer = peer, .holds = 1};
    struct region_change change = {peer, region, .err = err};
    change.status = pinned_adopt(peer, memfd, bytes, &region->memory, err);
    if (change.status == GPUD_OK)
        device_call(peer->device, enter_region, &change);
    if (change.status != GPUD_OK)
        free_region(&region->unpin);
    *id = change.id;
    return change.status;
}

static void strike_region(void *argument)
{
    struct region_change *change = argument;
    struct peer_region *region;
    if (peer_hold_region(change->peer, change->id, &region, NULL) != GPUD_OK) {
        change->status = error_set(change->err, GPUD_NOT_FOUND,
                                   "this client has no region %" PRIu32, change->id);
        return;
    }
    change->peer->regions[change->id % MAX_REGIONS] = NULL;
    region->holds--;
    peer_drop_region(region);
}

gpud_status peer_remove_region(struct peer *peer, uint32_t id, gpud_error *err)
{
    struct region_change change = {peer, .id = id, .err = err};
    device_call(peer->device, strike_region, &change);
    return change.status;
}
