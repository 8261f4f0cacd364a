/* peer.h: one client's connection, as the device thread knows it: its requests, its lanes, its
 * device tensors, and the regions of memory that it has offered.
 *
 * Ownership: the server makes a peer, then calls peer_leave() and later peer_release(). The pinner
 * frees it after that, when nothing of it is in use.
 */
#pragma once

#include "device/device.h"
#include "device/request.h"
#include "device/tensors.h"

struct peer_region {
    struct task unpin;
    struct peer *peer;
    struct span memory;
    uint32_t id;
    size_t holds; /* One while the peer has it, and one for each tensor of an open request. */
};

struct peer {
    struct device *device;
    int bell; /* The daemon's end, which no other process has; or -1. */
    atomic_size_t holds, cancellations;
    struct task leave, release, destroy;
    size_t lane_count; /* The pinner's. */
    struct client_stats stats;

    /* The device thread's. */
    struct party party;
    struct list requests;
    size_t open_requests;
    struct list lanes;
    struct peer_region **regions;
    size_t region_capacity;
    uint32_t regions_added;
    struct account account;
    struct list tensors; /* The oldest first. */
    void *tensor_tree;   /* By handle. */
    size_t mirror_bytes;
    bool left, released;
};

/* Thread: the loop. NULL if there is no memory. */
struct peer *peer_new(struct device *device);

/* Once, before the first lane. The caller sends `*client_end` to the client, and closes it. */
gpud_status peer_open_bell(struct peer *peer, int *client_end, gpud_error *err);

/* Cancels the requests that wait, frees its tensors, and takes no more from its lanes. */
void peer_leave(struct peer *peer);

/* Cancels the open requests that have this `id`, which is not 0. Each still finishes once: as
 * GPUD_CANCELLED, unless it was too late or there was no room to ask. */
void peer_cancel(struct peer *peer, uint64_t id);

/* The caller's last use of it. */
void peer_release(struct peer *peer);

/* Thread: the pinner. A region that is removed stays until the requests that use it have ended. */
gpud_status peer_add_region(struct peer *peer, int memfd, size_t bytes, uint32_t *id,
                            gpud_error *err);
gpud_status peer_remove_region(struct peer *peer, uint32_t id, gpud_error *err);

/* Thread: the pinner, as it frees the peer. */
void peer_free_regions(struct peer *peer);

/* Thread: the device thread. */
gpud_status peer_hold_region(struct peer *peer, uint32_t id, struct peer_region **out,
                             gpud_error *err);
void peer_drop_region(struct peer_region *region);

/* After a request has ended. */
void peer_settle(struct peer *peer);

/* Thread: any. Keeps the peer and its lanes from being freed. */
void peer_hold(struct peer *peer);
void peer_drop(struct peer *peer);
