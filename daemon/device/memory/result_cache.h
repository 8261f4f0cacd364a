/* result_cache.h: the answers that one version of a model has lately given, found by their inputs.
 *
 * Entries are appended to a ring of host memory, where new ones overwrite the oldest. An entry is
 * named by its position in the endless log that the ring holds the end of, so nothing is ever
 * unlinked, and nothing is allocated after result_cache_new().
 *
 * Thread: any. Keys are hashed, compared and copied outside the cache's lock, under a pin.
 */
#pragma once

#include <stdatomic.h>

#include "common/digest.h"
#include "common/error.h"

struct result_cache;

/* A row's inputs, each of which is compared whole. If they change meanwhile, an entry may become
 * impossible to find, so its value must be computed from its own copy or from bytes that cannot. */
struct result_key {
    uint64_t user;
    struct digest plan;
    size_t part_count;
    const char *const *parts;
    const size_t *part_bytes;
};

struct result_entry {
    uint64_t position;
    atomic_bool has_value; /* Only the device thread writes a value, once, and then sets this. */

    /* The device thread's: the latest batch to compute it, or 0, and its unit there. */
    uint64_t batch;
    int64_t unit;

    /* The cache's own. */
    atomic_bool has_key;
    uint64_t older, hash, user;
    struct digest plan;
    size_t key_bytes;
    char bytes[];
};

/* Keeps entries from being overwritten, for a short time: a ring that reaches one takes no more.
 * A zeroed struct keeps none. */
struct result_pin {
    _Atomic uint64_t *oldest; /* A word of the cache's, with the position of its oldest entry. */
};

/* All caches together may have half of the host's memory. */
gpud_status result_cache_new(size_t bytes, struct result_cache **out, gpud_error *err);

/* Accepts NULL. */
void result_cache_free(struct result_cache *cache);

/* The most that one pin should keep, so that others can still add. */
size_t result_cache_pin_bytes(const struct result_cache *cache);

/* Each of these adds the entry that it returns to `pin`, and returns NULL if there are too many
 * pins. */

/* NULL if there is none. */
struct result_entry *result_cache_find(struct result_cache *cache, const struct result_key *key,
                                       struct result_pin *pin);

/* Adds one with room for a value if there is none. NULL if that does not fit. */
struct result_entry *result_cache_find_or_add(struct result_cache *cache,
                                              const struct result_key *key, size_t value_bytes,
                                              struct result_pin *pin);

/* NULL if it has been overwritten, or for the position 0. */
struct result_entry *result_cache_at(struct result_cache *cache, uint64_t position,
                                     struct result_pin *pin);

/* It takes no lock. */
void result_pin_release(struct result_pin *pin);

static inline char *result_entry_value(struct result_entry *entry)
{
    return entry->bytes + entry->key_bytes;
}
