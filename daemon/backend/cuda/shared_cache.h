/* shared_cache.h: lets executables share what is slow to make and names no memory: loaded kernels
 * and autotuning choices. So a model with new weights has only its graphs to capture.
 *
 * Thread: any loader.
 * Ownership: an item counts its users, and the last one frees it.
 */
#pragma once

#include <pthread.h>

#include "common/digest.h"

/* Its maker embeds it, and is its first user. */
struct shared_cache_item {
    struct digest key; /* First, so that a pointer to a key can be searched for. */
    size_t users;
    void (*free)(struct shared_cache_item *self);
};

struct shared_cache {
    pthread_mutex_t lock;
    pthread_cond_t released;
    void *items, *reserved; /* Trees, by key. */
};

#define EMPTY_SHARED_CACHE \
    ((struct shared_cache){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER})

/* Waits while another thread has reserved the key, so that an item is made once. `*key` must last
 * until it is released. */
void shared_cache_reserve(struct shared_cache *cache, const struct digest *key);
void shared_cache_release(struct shared_cache *cache, const struct digest *key);

/* Counts one more user of the item, or returns NULL if there is none. */
struct shared_cache_item *shared_cache_take(struct shared_cache *cache, struct digest key);

/* Lets others take an item that is complete. If its key is there already, or there is no memory,
 * it stays its maker's alone. */
void shared_cache_offer(struct shared_cache *cache, struct shared_cache_item *item);

/* Also for an item that was never offered. */
void shared_cache_drop(struct shared_cache *cache, struct shared_cache_item *item);
