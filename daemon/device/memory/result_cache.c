#include "device/memory/result_cache.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/clock.h"
#include "common/text.h"
#include "common/thread.h"

#define BYTES_PER_BUCKET 256
#define LONGEST_SEARCH 16

struct result_cache {
    size_t mapped_bytes, ring_bytes, bucket_count;
    uint64_t seed;
    uint64_t end; /* The position after the newest entry. */
    char *ring;
    uint64_t buckets[]; /* The position of the newest entry of each. */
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
    /* Each page is first touched by the device thread. */
    madvise(cache, bytes, MADV_HUGEPAGE);
    size_t bucket_count = bytes / BYTES_PER_BUCKET;
    size_t head_bytes = align_up(sizeof *cache + bucket_count * sizeof(uint64_t), CACHE_LINE);
    size_t ring_bytes = (bytes - head_bytes) / CACHE_LINE * CACHE_LINE;
    /* The log starts a whole ring in, so the position 0 counts as overwritten. */
    *cache = (struct result_cache){bytes,          ring_bytes,     bucket_count,
                                   clock_now_ns(), 2 * ring_bytes, (char *)cache + head_bytes};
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

static bool has_key(const struct result_entry *entry, const struct result_key *key)
{
    if (entry->hash != key->hash || entry->user != key->user ||
        !digest_equal(entry->plan, key->plan))
        return false;
    const char *kept = entry->bytes;
    for (size_t i = 0; i < key->part_count; kept += key->part_bytes[i++]) {
        if (key->part_bytes[i] > 0 && memcmp(kept, key->parts[i], key->part_bytes[i]) != 0)
            return false;
    }
    return true;
}

struct result_entry *result_cache_find(const struct result_cache *cache, struct result_key *key,
                                       uint64_t batch)
{
    key->hash = cache->seed ^ key->user ^ key->plan.low;
    for (size_t i = 0; i < key->part_count; i++)
        key->hash = XXH3_64bits_withSeed(key->parts[i], key->part_bytes[i], key->hash);
    struct result_entry *entry =
        result_cache_at(cache, cache->buckets[key->hash % cache->bucket_count]);
    for (int i = 0; entry && i < LONGEST_SEARCH; i++) {
        if ((entry->batch == 0 || entry->batch == batch) && has_key(entry, key))
            return entry;
        entry = result_cache_at(cache, entry->older);
    }
    return NULL;
}

struct result_entry *result_cache_add(struct result_cache *cache, const struct result_key *key,
                                      size_t value_bytes)
{
    size_t key_bytes = 0;
    for (size_t i = 0; i < key->part_count; i++)
        key_bytes += key->part_bytes[i];
    size_t bytes = align_up(sizeof(struct result_entry) + key_bytes + value_bytes, CACHE_LINE);
    if (bytes > cache->ring_bytes)
        return NULL;
    size_t left_bytes = cache->ring_bytes - cache->end % cache->ring_bytes;
    uint64_t position = cache->end + (bytes > left_bytes ? left_bytes : 0);
    cache->end = position + bytes;

    uint64_t *bucket = &cache->buckets[key->hash % cache->bucket_count];
    struct result_entry *entry = result_cache_at(cache, position);
    *entry = (struct result_entry){position,  .older = *bucket, key->hash,
                                   key->user, key->plan,        key_bytes};
    *bucket = position;
    char *next = entry->bytes;
    for (size_t i = 0; i < key->part_count; i++)
        next = mempcpy(next, key->parts[i], key->part_bytes[i]);
    return entry;
}
