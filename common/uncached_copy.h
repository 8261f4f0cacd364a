/* uncached_copy.h: a copy that goes to memory without passing through the writer's caches.
 *
 * A GPU reads lines that a core has just written several times slower than it reads memory.
 */
#pragma once

#include <stddef.h>

/* Shorter copies are not worth it. */
#define LEAST_UNCACHED_BYTES 8192

/* Like memcpy(), which it is for short copies and on processors other than x86. */
void uncached_copy(void *to, const void *from, size_t bytes);

/* Writes many short runs, one after another, in that way. Set `to` and `used`, and flush at the
 * end. */
struct uncached_writer {
    char *to;
    size_t used;
    char waiting[2 * LEAST_UNCACHED_BYTES];
};

/* Without `from`, the bytes are all `fill`. */
void uncached_write(struct uncached_writer *writer, const void *from, int fill, size_t bytes);
void uncached_flush(struct uncached_writer *writer);
