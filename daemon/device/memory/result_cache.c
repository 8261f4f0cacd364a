#include "device/memory/result_cache.h"

#include <sched.h>
#include <string.h>
#include <sys/mman.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/clock.h"
#include "common/text.h"
#include "common/thread.h"

#define BYTES_PER_BUCKET 256
#define LONGEST_SEARCH 16
#define MAX_PINS 1024

struct result_cache {
    size_t mapped_bytes, ring_bytes, bucket_count;
    uint64_t seed;
    char *ring;

    pthread_mutex_t lock;
    uint64_t end; /* The position after the newest entry. */
    size_t next_pin;
    _Atomic uint64_t pins[MAX_PINS]; /* 0 where it is free. */
    uint64_t pinned_from;            /* No pin has an older entry. */
    uint64_t buckets[];              /* The position of the newest entry of each. */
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
                                   .lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                                   .end = 2 * ring_bytes};
    *out = cache;
    return GPUD_OK;
}

void result_cache_free(struct result_cache *cache)
{
    if (!cache)
        return;
    total_bytes -= cache->mapped_bytes;
    pthread_mutex_destroy(&cache->lock);
    munmap(cache, cache->mapped_bytes);
}

size_t result_cache_pin_bytes(const struct result_cache *cache)
{
    return cache->ring_bytes / 4;
}

/* ---- Under the lock ---- */

static struct result_entry *entry_at(const struct result_cache *cache, uint64_t position)
{
    if (position + cache->ring_bytes < cache->end)
        return NULL;
    return (struct result_entry *)(cache->ring + position % cache->ring_bytes);
}

static bool take_word(struct result_cache *cache, struct result_pin *pin)
{
    for (size_t tries = 0; !pin->oldest && tries < MAX_PINS; tries++) {
        _Atomic uint64_t *word = &cache->pins[cache->next_pin++ % MAX_PINS];
        if (*word == 0) {
            atomic_store_explicit(word, UINT64_MAX, memory_order_relaxed);
            pin->oldest = word;
        }
    }
    return pin->oldest != NULL;
}

/* Returns the entry, or NULL if the cache has no word left for a new pin. */
static struct result_entry *add_to_pin(struct result_cache *cache, struct result_entry *entry,
                                       struct result_pin *pin)
{
    if (!entry || !take_word(cache, pin))
        return NULL;
    if (entry->position < *pin->oldest)
        atomic_store_explicit(pin->oldest, entry->position, memory_order_relaxed);
    cache->pinned_from = min_size(cache->pinned_from, entry->position);
    return entry;
}

static bool may_end_at(struct result_cache *cache, uint64_t end)
{
    if (end - cache->ring_bytes <= cache->pinned_from)
        return true;
    cache->pinned_from = UINT64_MAX;
    for (size_t i = 0; i < MAX_PINS; i++) {
        const uint64_t position = cache->pins[i];
        cache->pinned_from = position ? min_size(cache->pinned_from, position) : cache->pinned_from;
    }
    return end - cache->ring_bytes <= cache->pinned_from;
}

/* The newest entry that is likely to have the key. */
static struct result_entry *search(const struct result_cache *cache, const struct result_key *key,
                                   uint64_t hash)
{
    struct result_entry *entry = entry_at(cache, cache->buckets[hash % cache->bucket_count]);
    for (int i = 0; entry && i < LONGEST_SEARCH; i++, entry = entry_at(cache, entry->older)) {
        if (entry->hash == hash && entry->user == key->user && digest_equal(entry->plan, key->plan))
            return entry;
    }
    return NULL;
}

/* An entry that has yet to get its key. */
static struct result_entry *append(struct result_cache *cache, const struct result_key *key,
                                   uint64_t hash, size_t value_bytes)
{
    size_t key_bytes = 0;
    for (size_t i = 0; i < key->part_count; i++)
        key_bytes += key->part_bytes[i];
    size_t bytes = align_up(sizeof(struct result_entry) + key_bytes + value_bytes, CACHE_LINE);
    size_t left_bytes = cache->ring_bytes - cache->end % cache->ring_bytes;
    uint64_t position = cache->end + (bytes > left_bytes ? left_bytes : 0);
    if (bytes > cache->ring_bytes || !may_end_at(cache, position + bytes))
        return NULL;
    cache->end = position + bytes;

    uint64_t *bucket = &cache->buckets[hash % cache->bucket_count];
    struct result_entry *entry = entry_at(cache, position);
    *entry =
        (struct result_entry){position, .older = *bucket, hash, key->user, key->plan, key_bytes};
    *bucket = position;
    return entry;
}

/* ---- Outside it ---- */

static uint64_t hash_of(const struct result_cache *cache, const struct result_key *key)
{
    uint64_t hash = cache->seed ^ key->user ^ key->plan.low;
    for (size_t i = 0; i < key->part_count; i++)
        hash = XXH3_64bits_withSeed(key->parts[i], key->part_bytes[i], hash);
    return hash;
}

/* Equal rows that arrive together must find one entry, so this waits for a copy that is under way.
 */
static bool has_same_key(const struct result_entry *entry, const struct result_key *key)
{
    while (!entry->has_key)
        sched_yield();
    const char *kept = entry->bytes;
    for (size_t i = 0; i < key->part_count; kept += key->part_bytes[i++]) {
        if (key->part_bytes[i] > 0 && memcmp(kept, key->parts[i], key->part_bytes[i]) != 0)
            return false;
    }
    return true;
}

struct result_entry *result_cache_find(struct result_cache *cache, const struct result_key *key,
                                       struct result_pin *pin)
{
    const uint64_t hash = hash_of(cache, key);
    pthread_mutex_lock(&cache->lock);
    struct result_entry *entry = add_to_pin(cache, search(cache, key, hash), pin);
    pthread_mutex_unlock(&cache->lock);
    return entry && has_same_key(entry, key) ? entry : NULL;
}

struct result_entry *result_cache_find_or_add(struct result_cache *cache,
                                              const struct result_key *key, size_t value_bytes,
                                              struct result_pin *pin)
{
    const uint64_t hash = hash_of(cache, key);
    pthread_mutex_lock(&cache->lock);
    struct result_entry *entry = add_to_pin(cache, search(cache, key, hash), pin);
    if (entry) {
        pthread_mutex_unlock(&cache->lock);
        if (has_same_key(entry, key))
            return entry;
        pthread_mutex_lock(&cache->lock);
    }
    /* An entry that nobody could pin would never get its key. */
    entry = take_word(cache, pin) ? add_to_pin(cache, append(cache, key, hash, value_bytes), pin)
                                  : NULL;
    pthread_mutex_unlock(&cache->lock);
    if (!entry)
        return NULL;
    char *next = entry->bytes;
    for (size_t i = 0; i < key->part_count; i++)
        next = mempcpy(next, key->parts[i], key->part_bytes[i]);
    atomic_store_explicit(&entry->has_key, true, memory_order_release);
    return entry;
}

struct result_entry *result_cache_at(struct result_cache *cache, uint64_t position,
                                     struct result_pin *pin)
{
    pthread_mutex_lock(&cache->lock);
    struct result_entry *entry = add_to_pin(cache, entry_at(cache, position), pin);
    pthread_mutex_unlock(&cache->lock);
    return entry;
}

void result_pin_release(struct result_pin *pin)
{
    if (pin->oldest)
        atomic_store_explicit(pin->oldest, 0, memory_order_release);
    pin->oldest = NULL;
}
