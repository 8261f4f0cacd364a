/* pool.h: device memory, cut from slabs that are taken from the backend as they are needed.
 *
 * Plans and clients' tensors never share a slab, so tensors cannot break up the room of plans.
 *
 * Thread: device thread only; there is no lock. The bookkeeping is all in host memory.
 */
#pragma once

#include <pthread.h>

#include "backend/backend.h"
#include "common/list.h"
#include "device/stats.h"

/* Less under a small limit. A block of over half a slab that needs a new one gets one of its own
 * size, which is never split. */
#define SLAB_BYTES (32 * MIB)

struct pool_block {
    void *memory; /* Aligned to ARENA_ALIGNMENT. */
    size_t bytes;

    /* The pool's own. */
    struct heap *heap;
    struct pool_block *before, *after; /* Neighbours in the slab. */
    struct list in_class;              /* While it is free. */
    struct list in_empty;              /* While it is a whole free slab. */
    bool unsplit, stale;
};

struct pool_range {
    uintptr_t start;
    size_t bytes;
};

struct heap {
    size_t reserved_bytes, empty_bytes;
    struct list classes[64]; /* Free blocks, by the logarithm of their size. */
};

struct pool {
    struct backend *backend;
    struct stats *stats; /* Holds the pool's sizes and its limit. */
    pthread_t owner;
    size_t slab_bytes, reserve_bytes;
    uint64_t frees;
    struct list empty_slabs;
    struct heap plans, tensors;
};

/* Tensors leave `reserve_bytes` of the limit free, for plans that have yet to be made. */
void pool_init(struct pool *pool, struct backend *backend, struct stats *stats, size_t limit_bytes,
               size_t reserve_bytes);

/* For a plan. */
gpud_status pool_alloc(struct pool *pool, size_t bytes, struct pool_block **out, gpud_error *err);

/* Could a tensor fit, if there were no others? */
gpud_status pool_check_tensor(const struct pool *pool, size_t bytes, gpud_error *err);

/* GPUD_BUSY, with nothing in `err`, if it may fit once other tensors are freed. */
gpud_status pool_alloc_tensor(struct pool *pool, size_t bytes, struct pool_block **out,
                              gpud_error *err);

struct pool_range pool_slab_of(const struct pool_block *block);

/* Never calls the backend. Accepts NULL. */
void pool_free(struct pool *pool, struct pool_block *block);

/* Giving a slab back may wait for the device. Trimming gives back every empty one; ageing, those
 * that have stayed empty since the last ageing. */
void pool_trim(struct pool *pool);
void pool_age(struct pool *pool);
