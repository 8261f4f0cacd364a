#include "common/region.h"

#include <stdalign.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"

#define MIN_BLOCK_BYTES (8 * KIB)
#define MAX_BLOCK_BYTES (256 * KIB)
#define FIRST_CAPACITY 4

struct region_block {
    struct region_block *next;
    size_t used_bytes, bytes;
    alignas(max_align_t) char memory[];
};

static struct region_block *add_block(struct region *r, size_t bytes)
{
    size_t usual = min_size(max_size(r->used_bytes, MIN_BLOCK_BYTES), MAX_BLOCK_BYTES);
    bool alone = bytes > usual / 4;
    size_t capacity = alone ? bytes : usual;
    struct region_block *block = calloc(1, sizeof *block + capacity);
    if (!block)
        return NULL;
    block->bytes = capacity;

    /* A large allocation goes behind the block that is being filled. */
    struct region_block **link = alone && r->blocks ? &r->blocks->next : &r->blocks;
    block->next = *link;
    *link = block;
    return block;
}

void *region_alloc(struct region *r, size_t count, size_t element_bytes)
{
    size_t bytes;
    if (__builtin_mul_overflow(count, element_bytes, &bytes) || bytes > PTRDIFF_MAX / 2)
        return NULL;
    bytes = align_up(max_size(bytes, 1), alignof(max_align_t));
    if (r->limit_bytes && r->used_bytes + bytes > r->limit_bytes)
        return NULL;

    struct region_block *block = r->blocks;
    if (!block || block->bytes - block->used_bytes < bytes)
        block = add_block(r, bytes);
    if (!block)
        return NULL;
    void *memory = block->memory + block->used_bytes;
    block->used_bytes += bytes;
    r->used_bytes += bytes;
    return memory;
}

void *region_copy(struct region *r, const void *data, size_t bytes)
{
    void *copy = region_alloc(r, bytes, 1);
    if (copy && bytes)
        memcpy(copy, data, bytes);
    return copy;
}

char *region_strdup(struct region *r, const char *text)
{
    return region_copy(r, text, strlen(text) + 1);
}

void *region_grow(struct region *r, void *array, size_t count, size_t element_bytes)
{
    bool full = !array || (count >= FIRST_CAPACITY && (count & (count - 1)) == 0);
    if (!full)
        return array;
    void *larger = region_alloc(r, max_size(2 * count, FIRST_CAPACITY), element_bytes);
    if (larger && array)
        memcpy(larger, array, count * element_bytes);
    return larger;
}

void region_free(struct region *r)
{
    while (r->blocks) {
        struct region_block *next = r->blocks->next;
        free(r->blocks);
        r->blocks = next;
    }
    r->used_bytes = 0;
}
