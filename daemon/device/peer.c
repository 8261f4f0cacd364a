#include "device/peer.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "device/lanes.h"
#include "device/pinned.h"
#include "device/state.h"
#include "proto/lane.h"

/* An id is a place in the table plus MAX_REGIONS times a generation, so a stale one names nothing.
 */
#define GENERATIONS (REGION_ROOM / MAX_REGIONS - 1)

static void free_region(struct task *task)
{
    struct peer_region *region = CONTAINER_OF(task, struct peer_region, unpin);
    pinned_disown(region->peer, region->memory);
    free(region);
}

static void destroy(struct task *task)
{
    struct peer *peer = CONTAINER_OF(task, struct peer, destroy);
    for (size_t i = 0; i < peer->region_capacity; i++) {
        if (peer->regions[i])
            free_region(&peer->regions[i]->unpin);
    }
    lanes_free(peer);
    party_free(&peer->party);
    if (peer->bell >= 0)
        close(peer->bell);
    free(peer->regions);
    free(peer);
}

void peer_hold(struct peer *peer)
{
    peer->holds++;
}

void peer_drop(struct peer *peer)
{
    if (--peer->holds == 0)
        device_post_to_pinner(peer->device, &peer->destroy);
}

void peer_settle(struct peer *peer)
{
    if (peer->released && peer->open_requests == 0)
        peer_drop(peer);
}

static void leave(struct task *task)
{
    static const gpud_error gone = {GPUD_CANCELLED, "the client has gone"};
    struct peer *peer = CONTAINER_OF(task, struct peer, leave);
    peer->left = true;
    if (peer->bell >= 0)
        epoll_ctl(peer->device->epoll, EPOLL_CTL_DEL, peer->bell, NULL);
    lanes_stop_polling(peer);
    LIST_EACH (link, &peer->requests)
        request_fail(CONTAINER_OF(link, struct request, in_peer), &gone);
    tensors_free_all(peer);
}

static void release(struct task *task)
{
    struct peer *peer = CONTAINER_OF(task, struct peer, release);
    peer->released = true;
    peer_settle(peer);
}

struct peer *peer_new(struct device *device)
{
    struct peer *peer = malloc(sizeof *peer);
    if (!peer)
        return NULL;
    *peer = (struct peer){.device = device,
                          .bell = -1,
                          .holds = 1,
                          .leave.run = leave,
                          .release.run = release,
                          .destroy.run = destroy};
    list_init(&peer->requests);
    list_init(&peer->lanes);
    list_init(&peer->tensors);
    return peer;
}

void peer_leave(struct peer *peer)
{
    device_post(peer->device, &peer->leave);
}

/* Of one peer, on their way to the device thread. */
#define MAX_CANCELLATIONS 4096

struct cancellation {
    struct task task;
    struct peer *peer;
    uint64_t id;
};

static void cancel(struct task *task)
{
    struct cancellation *cancellation = CONTAINER_OF(task, struct cancellation, task);
    LIST_EACH (link, &cancellation->peer->requests) {
        struct request *request = CONTAINER_OF(link, struct request, in_peer);
        if (request->id == cancellation->id)
            request_fail(request, &request_cancelled);
    }
    cancellation->peer->cancellations--;
    free(cancellation);
}

void peer_cancel(struct peer *peer, uint64_t id)
{
    bool may_ask = id != 0 && peer->cancellations < MAX_CANCELLATIONS;
    struct cancellation *cancellation = may_ask ? malloc(sizeof *cancellation) : NULL;
    if (!cancellation)
        return;
    peer->cancellations++;
    *cancellation = (struct cancellation){{.run = cancel}, peer, id};
    device_post(peer->device, &cancellation->task);
}

void peer_release(struct peer *peer)
{
    device_post(peer->device, &peer->release);
}

gpud_status peer_open_bell(struct peer *peer, int *client_end, gpud_error *err)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return error_set(err, GPUD_BUSY, "the daemon cannot open a socket: %s", strerror(errno));
    /* By edge, so that a bell whose other end is closed wakes the device thread only once. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.fd = ends[0]};
    if (epoll_ctl(peer->device->epoll, EPOLL_CTL_ADD, ends[0], &event) != 0) {
        error_format(err, GPUD_BUSY, "the daemon cannot watch a socket: %s", strerror(errno));
        close(ends[0]);
        close(ends[1]);
        return GPUD_BUSY;
    }
    peer->bell = ends[0];
    *client_end = ends[1];
    return GPUD_OK;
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
