#include "device/pool.h"

#include <assert.h>
#include <stdlib.h>

void pool_init(struct pool *pool, struct backend *backend, struct stats *stats, size_t limit_bytes)
{
    *pool = (struct pool){.backend = backend, .stats = stats, .owner = pthread_self()};
    stats->pool_limit_bytes = limit_bytes;
    for (size_t i = 0; i < ARRAY_LEN(pool->classes); i++)
        list_init(&pool->classes[i]);
}

static size_t class_of(size_t bytes)
{
    return (size_t)(63 - __builtin_clzll(bytes));
}

static bool is_free(const struct pool_block *block)
{
    return block && !list_is_empty(&block->in_class);
}

static bool is_whole_slab(const struct pool_block *block)
{
    return !block->before && !block->after;
}

static void mark_free(struct pool *pool, struct pool_block *block)
{
    list_append(&pool->classes[class_of(block->bytes)], &block->in_class);
    pool->empty_slabs += is_whole_slab(block);
}

static void mark_used(struct pool *pool, struct pool_block *block)
{
    list_remove(&block->in_class);
    pool->empty_slabs -= is_whole_slab(block);
}

static struct pool_block *take_free_block(struct pool *pool, size_t bytes)
{
    for (size_t i = class_of(bytes); i < ARRAY_LEN(pool->classes); i++) {
        LIST_EACH (link, &pool->classes[i]) {
            struct pool_block *block = CONTAINER_OF(link, struct pool_block, in_class);
            if (block->bytes >= bytes) {
                mark_used(pool, block);
                return block;
            }
        }
    }
    return NULL;
}

static size_t unreserved_bytes(const struct pool *pool)
{
    size_t bytes = pool->stats->pool_limit_bytes - pool->stats->pool_reserved_bytes;
    return bytes - bytes % ARENA_ALIGNMENT;
}

static gpud_status refuse(const struct pool *pool, size_t bytes, gpud_error *err)
{
    const struct stats *stats = pool->stats;
    return error_set(err, GPUD_NO_MEMORY,
                     "cannot fit %s of device memory: %s is in use, and the limit is %s",
                     bytes_label(bytes).chars, bytes_label(stats->pool_used_bytes).chars,
                     bytes_label(stats->pool_limit_bytes).chars);
}

static gpud_status allocate_slab(struct pool *pool, struct pool_block *slab, size_t bytes,
                                 gpud_error *err)
{
    slab->bytes = bytes;
    pool->stats->device_allocations++;
    return pool->backend->ops->allocate(pool->backend, bytes, &slab->memory, err);
}

static gpud_status add_slab(struct pool *pool, size_t bytes, struct pool_block **out,
                            gpud_error *err)
{
    if (bytes > unreserved_bytes(pool))
        pool_trim(pool);
    if (bytes > unreserved_bytes(pool))
        return refuse(pool, bytes, err);
    struct pool_block *slab = calloc(1, sizeof *slab);
    if (!slab)
        return error_no_memory(err);
    list_init(&slab->in_class);

    size_t roomy_bytes = max_size(bytes, min_size(SLAB_BYTES, unreserved_bytes(pool)));
    gpud_status status = allocate_slab(pool, slab, roomy_bytes, err);
    if (status == GPUD_NO_MEMORY && (roomy_bytes > bytes || pool->empty_slabs > 0)) {
        /* Another process may have most of the card. */
        pool_trim(pool);
        status = allocate_slab(pool, slab, bytes, err);
    }
    if (status != GPUD_OK) {
        free(slab);
        return status;
    }
    pool->stats->pool_reserved_bytes += slab->bytes;
    *out = slab;
    return GPUD_OK;
}

/* Without memory to note the rest in, the block just stays larger. */
static void free_the_rest(struct pool *pool, struct pool_block *block, size_t bytes)
{
    struct pool_block *rest = block->bytes > bytes ? malloc(sizeof *rest) : NULL;
    if (!rest)
        return;
    *rest = (struct pool_block){(char *)block->memory + bytes, block->bytes - bytes, block,
                                block->after};
    if (rest->after)
        rest->after->before = rest;
    block->after = rest;
    block->bytes = bytes;
    mark_free(pool, rest);
}

gpud_status pool_alloc(struct pool *pool, size_t bytes, struct pool_block **out, gpud_error *err)
{
    assert(pthread_equal(pool->owner, pthread_self()));
    if (bytes > min_size(pool->stats->pool_limit_bytes, SIZE_MAX / 2))
        return refuse(pool, bytes, err);
    bytes = align_up(max_size(bytes, 1), ARENA_ALIGNMENT);
    struct pool_block *block = take_free_block(pool, bytes);
    if (!block) {
        gpud_status status = add_slab(pool, bytes, &block, err);
        if (status != GPUD_OK)
            return status;
    }
    free_the_rest(pool, block, bytes);
    pool->stats->pool_used_bytes += block->bytes;
    *out = block;
    return GPUD_OK;
}

static void absorb_next(struct pool_block *block)
{
    struct pool_block *next = block->after;
    block->bytes += next->bytes;
    block->after = next->after;
    if (block->after)
        block->after->before = block;
    free(next);
}

void pool_free(struct pool *pool, struct pool_block *block)
{
    assert(pthread_equal(pool->owner, pthread_self()) && !is_free(block));
    if (!block)
        return;
    pool->stats->pool_used_bytes -= block->bytes;
    if (is_free(block->after)) {
        mark_used(pool, block->after);
        absorb_next(block);
    }
    if (is_free(block->before)) {
        block = block->before;
        mark_used(pool, block);
        absorb_next(block);
    }
    mark_free(pool, block);
}

void pool_trim(struct pool *pool)
{
    assert(pthread_equal(pool->owner, pthread_self()));
    for (size_t i = 0; pool->empty_slabs > 0 && i < ARRAY_LEN(pool->classes); i++) {
        LIST_EACH (link, &pool->classes[i]) {
            struct pool_block *block = CONTAINER_OF(link, struct pool_block, in_class);
            if (!is_whole_slab(block))
                continue;
            mark_used(pool, block);
            pool->backend->ops->release(pool->backend, block->memory);
            pool->stats->pool_reserved_bytes -= block->bytes;
            free(block);
        }
    }
}
