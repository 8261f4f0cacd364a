#include "device/memory/result_cache.h"

#include <stdatomic.h>
#include <sys/mman.h>

#include "common/clock.h"
#include "common/splitmix.h"
#include "common/text.h"
#include "common/thread.h"

#define BYTES_PER_BUCKET 256
#define LONGEST_SEARCH 16

struct result_cache {
    size_t mapped_bytes, ring_bytes, bucket_count;
    uint64_t seed;
    char *ring;
    uint64_t end; /* The position after the newest entry. */
    struct list pins;
    uint64_t pinned_from; /* No pin has an older entry. */
    uint64_t buckets[];   /* The position of the newest entry of each. */
};

static atomic_size_t total_bytes;

gpud_status result_cache_new(size_t bytes, struct result_cache **out, gpud_error *err)
{
    size_t limit_bytes = host_memory_bytes() / 2,
           others_bytes = atomic_fetch_add(&total_bytes, bytes);
    struct result_cache *cache = MAP_FAILED;
    if (others_bytes + bytes <= limit_bytes)
        cache = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (cache == MAP_FAILED) {
        total_bytes -= bytes;
        return error_set(err, GPUD_NO_MEMORY,
                         "cannot fit a result cache of %s: others have %s, and the limit is %s",
                         bytes_label(bytes).chars, bytes_label(others_bytes).chars,
                         bytes_label(limit_bytes).chars);
    }
    /* The device thread may be the first to touch a page. */
    madvise(cache, bytes, MADV_HUGEPAGE);
    size_t bucket_count = bytes / BYTES_PER_BUCKET;
    size_t head_bytes = align_up(sizeof *cache + bucket_count * sizeof(uint64_t), CACHE_LINE);
    size_t ring_bytes = (bytes - head_bytes) / CACHE_LINE * CACHE_LINE;
    /* The log starts a whole ring in, so the position 0 counts as overwritten. */
    *cache = (struct result_cache){bytes,
                                   ring_bytes,
                                   bucket_count,
                                   clock_now_ns(),
                                   (char *)cache + head_bytes,
                                   .end = 2 * ring_bytes};
    list_init(&cache->pins);
    *out = cache;
    return GPUD_OK;
}

void result_cache_free(struct result_cache *cache)
{
    if (!cache)
        return;
    total_bytes -= cache->mapped_bytes;
    munmap(cache, cache->mapped_bytes);
}

struct result_entry *result_cache_at(const struct result_cache *cache, uint64_t position)
{
    if (position + cache->ring_bytes < cache->end)
        return NULL;
    return (struct result_entry *)(cache->ring + position % cache->ring_bytes);
}

/* A client chooses its rows' hashes, and the seed keeps it from choosing their buckets. */
static size_t bucket_of(const struct result_cache *cache, const struct result_key *key)
{
    return splitmix(splitmix(cache->seed ^ key->user ^ key->plan.low) ^ key->row_hash) %
           cache->bucket_count;
}

struct result_entry *result_cache_find(const struct result_cache *cache,
                                       const struct result_key *key, uint64_t batch)
{
    struct result_entry *entry = result_cache_at(cache, cache->buckets[bucket_of(cache, key)]);
    for (int i = 0; entry && i < LONGEST_SEARCH; i++) {
        if (entry->key.row_hash == key->row_hash && entry->key.user == key->user &&
            digest_equal(entry->key.plan, key->plan) &&
            (entry->is_complete || entry->batch == batch))
            return entry;
        entry = result_cache_at(cache, entry->older);
    }
    return NULL;
}

static bool may_end_at(struct result_cache *cache, uint64_t end)
{
    if (end - cache->ring_bytes <= cache->pinned_from)
        return true;
    cache->pinned_from = UINT64_MAX;
    LIST_EACH (link, &cache->pins)
        cache->pinned_from =
            min_size(cache->pinned_from, CONTAINER_OF(link, struct result_pin, in_cache)->oldest);
    return end - cache->ring_bytes <= cache->pinned_from;
}

struct result_entry *result_cache_add(struct result_cache *cache, const struct result_key *key,
                                      size_t bytes)
{
    bytes = align_up(sizeof(struct result_entry) + bytes, CACHE_LINE);
    size_t left_bytes = cache->ring_bytes - cache->end % cache->ring_bytes;
    uint64_t position = cache->end + (bytes > left_bytes ? left_bytes : 0);
    if (bytes > cache->ring_bytes || !may_end_at(cache, position + bytes))
        return NULL;
    cache->end = position + bytes;

    uint64_t *bucket = &cache->buckets[bucket_of(cache, key)];
    struct result_entry *entry = result_cache_at(cache, position);
    *entry = (struct result_entry){position, .older = *bucket, .key = *key};
    *bucket = position;
    return entry;
}

void result_cache_pin(struct result_cache *cache, const struct result_entry *entry,
                      struct result_pin *pin)
{
    if (!pin->oldest)
        list_append(&cache->pins, &pin->in_cache);
    if (!pin->oldest || entry->position < pin->oldest)
        pin->oldest = entry->position;
    cache->pinned_from = min_size(cache->pinned_from, entry->position);
}

void result_pin_release(struct result_pin *pin)
{
    if (pin->oldest)
        list_remove(&pin->in_cache);
    pin->oldest = 0;
}
