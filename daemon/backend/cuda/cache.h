/* cache.h: keeps compiled kernels and tuning results on disk, up to a limit.
 *
 * Thread: any, and any process. The folder may be emptied at any time: an entry that is missing,
 * damaged or cannot be written is only made again. A NULL cache holds nothing.
 */
#pragma once

#include "common/digest.h"
#include "common/macros.h"

#define CACHE_LIMIT_BYTES GIB

struct cache;

/* NULL if `folder` is, or there is no memory. Pass the result to free(). */
struct cache *cache_open(const char *folder, size_t limit_bytes);

/* The entry's bytes, for the caller to free; or NULL. */
void *cache_read(const struct cache *cache, struct digest key, size_t *bytes);

bool cache_has(const struct cache *cache, struct digest key);

/* Now and then, it also removes the entries that were used longest ago. */
void cache_write(struct cache *cache, struct digest key, const void *data, size_t bytes);
