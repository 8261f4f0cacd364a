#include "backend/cuda/shared_cache.h"

#include <search.h>

/* With no memory to note the key, the item may only be made twice. */
void shared_cache_reserve(struct shared_cache *cache, const struct digest *key)
{
    pthread_mutex_lock(&cache->lock);
    while (tfind(key, &cache->reserved, digest_compare))
        pthread_cond_wait(&cache->released, &cache->lock);
    tsearch(key, &cache->reserved, digest_compare);
    pthread_mutex_unlock(&cache->lock);
}

void shared_cache_release(struct shared_cache *cache, const struct digest *key)
{
    pthread_mutex_lock(&cache->lock);
    tdelete(key, &cache->reserved, digest_compare);
    pthread_cond_broadcast(&cache->released);
    pthread_mutex_unlock(&cache->lock);
}

struct shared_cache_item *shared_cache_take(struct shared_cache *cache, struct digest key)
{
    pthread_mutex_lock(&cache->lock);
    struct shared_cache_item *const *found = tfind(&key, &cache->items, digest_compare);
    struct shared_cache_item *item = found ? *found : NULL;
    if (item)
        item->users++;
    pthread_mutex_unlock(&cache->lock);
    return item;
}

void shared_cache_offer(struct shared_cache *cache, struct shared_cache_item *item)
{
    pthread_mutex_lock(&cache->lock);
    tsearch(item, &cache->items, digest_compare);
    pthread_mutex_unlock(&cache->lock);
}

void shared_cache_drop(struct shared_cache *cache, struct shared_cache_item *item)
{
    pthread_mutex_lock(&cache->lock);
    bool was_last = --item->users == 0;
    struct shared_cache_item *const *found = tfind(item, &cache->items, digest_compare);
    if (was_last && found && *found == item)
        tdelete(item, &cache->items, digest_compare);
    pthread_mutex_unlock(&cache->lock);
    if (was_last)
        item->free(item);
}
