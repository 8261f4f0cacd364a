/* client.h: one client's connection, as the device thread knows it: its requests, its lanes, its
 * device tensors, and the regions of memory that it has offered.
 *
 * Ownership: the server makes a client, then calls device_client_leave() and later
 * device_client_release(). The pinner frees it after that, when nothing of it is in use.
 */
#pragma once

#include "device/clients/tensors.h"
#include "device/device.h"
#include "device/scheduling/request.h"

struct client_region {
    struct task unpin;
    struct device_client *client;
    struct span memory;
    uint32_t id;
    size_t holds; /* One while the client has it, and one for each tensor of an open request. */
};

struct device_client {
    struct device *device;
    uint64_t user; /* Whose cached results it sees. Set before its first request; by default, nobody
                      else's. */
    int bell;      /* The daemon's end, which no other process has; or -1. */
    atomic_size_t holds, cancellations;
    struct task leave, release, destroy;
    size_t lane_count; /* The pinner's. */
    struct client_stats stats;

    /* The device thread's. */
    struct scheduler_client share;
    struct list requests;
    size_t open_requests;
    uint64_t compiled_ns; /* When it last had a turn at the compilers. */
    struct list lanes;
    struct client_region **regions;
    size_t region_capacity;
    uint32_t regions_added;
    struct account account;
    struct list tensors; /* The oldest first. */
    void *tensor_tree;   /* By handle. */
    size_t bounce_bytes;
    bool left, released;
};

/* Thread: the loop. NULL if there is no memory. */
struct device_client *device_client_new(struct device *device);

/* Once, before the first lane. The caller sends `*client_end` to the client, and closes it. */
gpud_status device_client_open_bell(struct device_client *client, int *client_end, gpud_error *err);

/* Cancels the requests that wait, frees its tensors, and takes no more from its lanes. */
void device_client_leave(struct device_client *client);

/* Cancels the open requests that have this `id`, which is not 0. Each still finishes once: as
 * GPUD_CANCELLED, unless it was too late or there was no room to ask. */
void device_client_cancel(struct device_client *client, uint64_t id);

/* The caller's last use of it. */
void device_client_release(struct device_client *client);

/* Thread: the pinner. A region that is removed stays until the requests that use it have ended. */
gpud_status device_client_add_region(struct device_client *client, int memfd, size_t bytes,
                                     uint32_t *id, gpud_error *err);
gpud_status device_client_remove_region(struct device_client *client, uint32_t id, gpud_error *err);

/* Thread: the pinner, as it frees the client. */
void device_client_free_regions(struct device_client *client);

/* Thread: the device thread. */
gpud_status device_client_hold_region(struct device_client *client, uint32_t id,
                                      struct client_region **out, gpud_error *err);
void device_client_drop_region(struct client_region *region);

/* After a request has ended. */
void device_client_settle(struct device_client *client);

/* Thread: any. Keeps the client and its lanes from being freed. */
void device_client_hold(struct device_client *client);
void device_client_drop(struct device_client *client);
