/* region.h: many small allocations that are freed together.
 *
 * Thread: one at a time. A zeroed struct is an empty region with no limit.
 */
#pragma once

#include <stddef.h>

struct region {
    struct region_block *blocks;
    size_t used_bytes;
    size_t limit_bytes; /* 0: none. */
};

/* `count` zeroed elements, aligned for any type. NULL if they overflow or do not fit. */
void *region_alloc(struct region *r, size_t count, size_t element_bytes);
void *region_copy(struct region *r, const void *data, size_t bytes);
char *region_strdup(struct region *r, const char *text);

/* Returns an array that starts with the `count` elements of `array` and has room for one more.
 * `array` is NULL or came from this function, and `count` has risen by one at a time. */
void *region_grow(struct region *r, void *array, size_t count, size_t element_bytes);

void region_free(struct region *r);
