/* cache.h: keeps compiled kernels and tuning results on disk.
 *
 * Thread: any, and any process. The folder may be NULL, or be emptied at any time: an entry that is
 * missing, damaged or cannot be written is only made again.
 */
#pragma once

#include "base/digest.h"

/* The entry's bytes, for the caller to free; or NULL. */
void *cache_read(const char *folder, struct digest key, size_t *bytes);
void cache_write(const char *folder, struct digest key, const void *data, size_t bytes);
