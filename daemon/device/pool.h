/* pool.h: device memory, cut from slabs that are taken from the backend as they are needed.
 *
 * Thread: device thread only; there is no lock. The bookkeeping is all in host memory.
 */
#pragma once

#include <pthread.h>

#include "backend/backend.h"
#include "base/list.h"
#include "device/stats.h"

#define SLAB_BYTES (32 * MIB) /* Unless a block needs more, or the limit leaves less. */

struct pool_block {
    void *memory; /* Aligned to ARENA_ALIGNMENT. */
    size_t bytes;

    /* The pool's own. */
    struct pool_block *before, *after; /* Neighbours in the slab. */
    struct list in_class;              /* While it is free. */
};

struct pool {
    struct backend *backend;
    struct stats *stats; /* Holds the pool's sizes and its limit. */
    pthread_t owner;
    size_t empty_slabs;
    struct list classes[64]; /* Free blocks, by the logarithm of their size. */
};

void pool_init(struct pool *pool, struct backend *backend, struct stats *stats, size_t limit_bytes);

gpud_status pool_alloc(struct pool *pool, size_t bytes, struct pool_block **out, gpud_error *err);

/* Never calls the backend. Accepts NULL. */
void pool_free(struct pool *pool, struct pool_block *block);

/* Gives empty slabs back, which may wait for the device. */
void pool_trim(struct pool *pool);
