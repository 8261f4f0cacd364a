/* result_cache.h: the answers that one version of a model has lately given, found by their inputs.
 *
 * Entries are appended to a ring of host memory, where new ones overwrite the oldest. An entry is
 * named by its position in the endless log that the ring holds the end of, so nothing is ever
 * unlinked, and nothing is allocated after result_cache_new().
 *
 * Thread: any makes and frees it, and the device thread uses it. Helpers may copy and compare the
 * bytes of a pinned entry.
 */
#pragma once

#include "common/digest.h"
#include "common/error.h"
#include "common/list.h"

struct result_cache;

/* It only finds an entry. Whoever uses that must first compare the row's inputs whole. */
struct result_key {
    uint64_t user;
    struct digest plan;
    uint64_t row_hash;
};

struct result_entry {
    uint64_t position;

    /* The batch that computes it, and where the row is in that batch and in its piece's request. */
    uint64_t batch;
    int64_t request_unit;
    int32_t unit;
    uint16_t piece;

    bool is_complete; /* Its bytes are written, and will not change. */

    /* The cache's own. */
    uint64_t older;
    struct result_key key;
    char bytes[]; /* The row's inputs, and then its outputs. */
};

/* Keeps entries from being overwritten, for a short time: a ring that reaches one takes no more.
 * A zeroed struct keeps none. */
struct result_pin {
    struct list in_cache;
    uint64_t oldest; /* A position. */
};

/* All caches together may have half of the host's memory. */
gpud_status result_cache_new(size_t bytes, struct result_cache **out, gpud_error *err);

/* Accepts NULL. */
void result_cache_free(struct result_cache *cache);

/* The newest entry with this key that is complete or that `batch` computes, or NULL. No batch has
 * the number 0. */
struct result_entry *result_cache_find(const struct result_cache *cache,
                                       const struct result_key *key, uint64_t batch);

/* An entry that is not complete, with room for `bytes`. NULL if that does not fit. */
struct result_entry *result_cache_add(struct result_cache *cache, const struct result_key *key,
                                      size_t bytes);

/* NULL if it has been overwritten, or for the position 0. */
struct result_entry *result_cache_at(const struct result_cache *cache, uint64_t position);

/* All the entries of one pin must be of one cache. */
void result_cache_pin(struct result_cache *cache, const struct result_entry *entry,
                      struct result_pin *pin);
void result_pin_release(struct result_pin *pin);
