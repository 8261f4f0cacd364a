/* uncached_copy.h: a copy that goes to memory without passing through the writer's caches.
 *
 * A GPU reads lines that a core has just written several times slower than it reads memory.
 */
#pragma once

#include <stddef.h>

/* Like memcpy(), which it is on processors other than x86. */
void uncached_copy(void *to, const void *from, size_t bytes);
