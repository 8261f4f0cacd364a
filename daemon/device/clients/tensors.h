/* tensors.h: the device memory that clients hold, and their orders about it.
 *
 * Thread: the device thread, unless a function says otherwise.
 * Ownership: a tensor is its client's. Once freed, it has no handle, but keeps its memory until the
 * last request or copy lets go of it.
 */
#pragma once

#include "device/memory/alloc_queue.h"
#include "device/memory/copy.h"

/* For each connection. */
#define MAX_TENSORS 262144
#define MAX_WAITING_ALLOCATIONS 4096

/* Handles are consecutive, so this many tensors that were made together do not displace
 * each other. */
#define RECENT_TENSORS 4096

#define DEFAULT_ORDER_TIMEOUT_US (UINT64_C(60) * 1000 * 1000)

struct device_client;
struct tensor;

/* A tensor from tensor_alloc_at_once() is *blank*: it stands for zeros, but has whatever bytes the
 * pool gave it. Most are then written whole by a call, and are never zeroed. Any other use waits
 * until the tensor is no longer blank. */
struct blank_waiter {
    struct list in_tensor;
    void (*ready)(struct blank_waiter *self, const gpud_error *outcome); /* Never at once. */
};

enum order_kind {
    ORDER_ALLOC,
    ORDER_FREE,
    ORDER_FORGET, /* Frees or dismisses what the ORDER_ALLOC whose id is `handle` asked for. */
    ORDER_UPLOAD,
    ORDER_DOWNLOAD,
};

/* Its origin embeds it, fills it on any thread, and keeps it and `host` until finish(). */
struct order {
    enum order_kind kind;
    void (*finish)(struct order *self); /* On the device thread, with the outcome in `error`. */
    struct device_client *client;
    uint64_t id;
    uint64_t handle; /* An allocation gets it. */
    uint64_t offset, bytes;
    uint64_t timeout_us; /* 0: the default. */
    bool no_wait;

    /* A copy's other side: a place in one of the client's regions or, if that is 0, `host`. */
    uint32_t region;
    uint64_t region_offset;
    char *host;

    /* The device thread's own. */
    struct task task;
    struct tensor *tensor;
    struct client_region *held_region;
    struct copy copy;
    struct blank_waiter waiter;

    gpud_error error;
};

/* Thread: any. */
void order_submit(struct order *order);

/* ORDER_ALLOC and ORDER_FREE, for a caller on the device thread. Allocating is GPUD_BUSY if it
 * would have to wait. `id` is for ORDER_FORGET. */
gpud_status tensor_alloc_at_once(struct device_client *client, uint64_t id, uint64_t bytes,
                                 uint64_t *handle, gpud_error *err);
gpud_status tensor_free(struct device_client *client, uint64_t handle, gpud_error *err);

/* Finds `bytes` at `offset` in one of the client's tensors, and keeps them until tensor_drop(). */
gpud_status tensor_hold(struct device_client *client, uint64_t handle, uint64_t offset,
                        uint64_t bytes, struct tensor **out, char **memory, gpud_error *err);

/* Accepts NULL. */
void tensor_drop(struct tensor *tensor);

/* These four are for a tensor that is held. One that is blank may be filled by one write of all
 * its bytes, unless something else is using it. */
bool tensor_is_blank(const struct tensor *tensor);
bool tensor_may_be_filled(const struct tensor *tensor, size_t bytes);
void tensor_begin_filling(struct tensor *tensor);
void tensor_end_filling(struct tensor *tensor, bool succeeded);

/* For a blank tensor, which the waiter holds until it is ready. */
gpud_status tensor_await_zeros(struct tensor *tensor, struct blank_waiter *waiter, gpud_error *err);

/* For a client that has left. */
void tensors_free_all(struct device_client *client);
