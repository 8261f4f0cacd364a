/* alloc_queue.h: clients' requests for device memory, which wait until the pool has room.
 *
 * Requests are granted in the order of their arrival. One that is over its client's quota holds up
 * only that client's later requests. One that has waited PATIENCE_NS with nothing freed lets those
 * that fit overtake it, since they may be from the callers that hold the memory that it waits for.
 *
 * Thread: device thread only. Time arrives as an argument, so tests never sleep.
 * Ownership: the caller owns every struct here.
 */
#pragma once

#include "common/clock.h"
#include "device/memory/pool.h"

#define PATIENCE_NS (250 * NS_PER_MS)

/* What one client holds. A zeroed struct holds nothing. */
struct account {
    size_t held_bytes;

    /* The queue's own. */
    uint64_t freed_ns;
    uint64_t skipped_round, stopped_round;
};

struct alloc_request {
    struct account *account;
    size_t bytes;
    uint64_t deadline_ns; /* 0: it is GPUD_BUSY if it would have to wait. */

    /* Called once, when it leaves the queue: with NULL if it has its block. It must not call the
     * queue. */
    void (*ended)(struct alloc_request *self, const gpud_error *err);
    struct pool_block *block;

    /* The queue's own. */
    struct list in_queue;
    uint64_t joined_ns;
    bool passed_in_queue, passed_in_account;
};

struct alloc_queue {
    struct pool *pool;
    size_t quota_bytes;
    uint64_t wake_ns; /* When alloc_queue_serve() next has work, unless memory is freed first. */

    /* May be NULL. Asked when a request does not fit: true if plans are giving way for it. It must
     * not call the queue. */
    bool (*make_room)(struct alloc_queue *self, size_t bytes);

    /* The queue's own. */
    struct list requests;
    uint64_t freed_ns, expiry_ns;
    uint64_t round, seen_frees;
};

void alloc_queue_init(struct alloc_queue *queue, struct pool *pool, size_t quota_bytes);

/* Set the first four fields. It may end at once. */
void alloc_queue_join(struct alloc_queue *queue, struct alloc_request *request, uint64_t now_ns);

/* Ends a request that waits, or all of them. */
void alloc_queue_dismiss(struct alloc_queue *queue, struct alloc_request *request,
                         const gpud_error *err);
void alloc_queue_dismiss_all(struct alloc_queue *queue, const gpud_error *err);

/* Frees the block of a request that was met. */
void alloc_queue_return(struct alloc_queue *queue, struct alloc_request *request, uint64_t now_ns);

/* Ends the requests that are late or now fit. Cheap when nothing has changed. */
void alloc_queue_serve(struct alloc_queue *queue, uint64_t now_ns);
