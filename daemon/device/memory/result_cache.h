/* result_cache.h: the answers that one version of a model has lately given, found by their inputs.
 *
 * Entries are appended to a ring of host memory, where new ones overwrite the oldest. An entry is
 * named by its position in the endless log that the ring holds the end of, so nothing is ever
 * unlinked, and nothing is allocated after result_cache_new().
 *
 * Thread: any makes and frees one. In between, it is the device thread's.
 */
#pragma once

#include "common/digest.h"
#include "common/error.h"

struct result_cache;

/* A row's inputs, each of which is compared whole. */
struct result_key {
    uint64_t user;
    struct digest plan;
    size_t part_count;
    const char *const *parts;
    const size_t *part_bytes;
    uint64_t hash; /* Set by result_cache_find(). */
};

struct result_entry {
    uint64_t position;
    uint64_t batch; /* The one that is computing it, or 0 once it has its value. */
    int64_t unit;   /* In that batch. */

    /* The cache's own. */
    uint64_t older, hash, user;
    struct digest plan;
    size_t key_bytes;
    char bytes[];
};

/* All caches together may have half of the host's memory. */
gpud_status result_cache_new(size_t bytes, struct result_cache **out, gpud_error *err);

/* Accepts NULL. */
void result_cache_free(struct result_cache *cache);

/* The newest entry for the key that has its value, or that `batch` is computing; or NULL. */
struct result_entry *result_cache_find(const struct result_cache *cache, struct result_key *key,
                                       uint64_t batch);

/* After a search for the key: adds an entry with room for a value. NULL if it is too large. Any
 * other entry may be overwritten. */
struct result_entry *result_cache_add(struct result_cache *cache, const struct result_key *key,
                                      size_t value_bytes);

/* NULL if it has been overwritten, or for the position 0. */
struct result_entry *result_cache_at(const struct result_cache *cache, uint64_t position);

static inline char *result_entry_value(struct result_entry *entry)
{
    return entry->bytes + entry->key_bytes;
}
