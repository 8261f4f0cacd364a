#include "device/memory/pool.h"

#include <assert.h>
#include <stdlib.h>

#define FEWEST_SLABS 16 /* That fit under the limit. */

/* However a client breaks up its memory, a search stays short. */
#define TRIES_PER_CLASS 64

#define assert_owner(pool) assert(pthread_equal((pool)->owner, pthread_self()))

static size_t align_down(size_t bytes)
{
    return bytes - bytes % ARENA_ALIGNMENT;
}

static size_t tensor_room(const struct pool *pool)
{
    size_t left_bytes =
        pool->stats->pool_limit_bytes - (pool->plans.reserved_bytes - pool->plans.empty_bytes);
    return align_down(left_bytes - min_size(left_bytes, pool->reserve_bytes));
}

void pool_init(struct pool *pool, struct backend *backend, struct stats *stats, size_t limit_bytes,
               size_t reserve_bytes)
{
    *pool =
        (struct pool){backend, stats, pthread_self(),
                      min_size(SLAB_BYTES, align_down(limit_bytes / FEWEST_SLABS)), reserve_bytes};
    stats->pool_limit_bytes = limit_bytes;
    stats->tensor_limit_bytes = tensor_room(pool);
    list_init(&pool->empty_slabs);
    for (size_t i = 0; i < ARRAY_LEN(pool->plans.classes); i++) {
        list_init(&pool->plans.classes[i]);
        list_init(&pool->tensors.classes[i]);
    }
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
    list_append(&block->heap->classes[class_of(block->bytes)], &block->in_class);
    if (is_whole_slab(block)) {
        list_append(&pool->empty_slabs, &block->in_empty);
        block->heap->empty_bytes += block->bytes;
        block->stale = false;
    }
}

static void mark_used(struct pool_block *block)
{
    list_remove(&block->in_class);
    if (is_whole_slab(block)) {
        list_remove(&block->in_empty);
        block->heap->empty_bytes -= block->bytes;
    }
}

/* A small block in a large slab would keep the whole slab from being returned to the device. */
static bool suits(const struct pool_block *block, size_t bytes)
{
    return block->bytes >= bytes && (!block->unsplit || block->bytes - bytes <= bytes / 8);
}

static struct pool_block *take_free_block(struct heap *heap, size_t bytes)
{
    for (size_t i = class_of(bytes); i < ARRAY_LEN(heap->classes); i++) {
        int tries = 0;
        LIST_EACH (link, &heap->classes[i]) {
            struct pool_block *block = CONTAINER_OF(link, struct pool_block, in_class);
            if (suits(block, bytes)) {
                mark_used(block);
                return block;
            }
            if (++tries == TRIES_PER_CLASS) {
                /* The next search starts here. */
                list_move_to_end(link, &heap->classes[i]);
                break;
            }
        }
    }
    return NULL;
}

/* How large a new slab may be: now, or once the empty ones have gone back. */
static size_t growth_bytes(const struct pool *pool, const struct heap *heap, bool trimmed)
{
    size_t empty_bytes = trimmed ? pool->plans.empty_bytes + pool->tensors.empty_bytes : 0;
    size_t bytes = pool->stats->pool_limit_bytes - pool->stats->pool_reserved_bytes + empty_bytes;
    if (heap == &pool->tensors) {
        size_t room_bytes = tensor_room(pool);
        size_t held_bytes = heap->reserved_bytes - (trimmed ? heap->empty_bytes : 0);
        bytes = min_size(bytes, room_bytes - min_size(room_bytes, held_bytes));
    }
    return align_down(bytes);
}

static gpud_status allocate_slab(struct pool *pool, struct pool_block *slab, size_t bytes,
                                 gpud_error *err)
{
    slab->bytes = bytes;
    pool->stats->device_allocations++;
    return pool->backend->ops->allocate(pool->backend, bytes, &slab->memory, err);
}

/* GPUD_BUSY if the limit leaves no room for it. */
static gpud_status add_slab(struct pool *pool, struct pool_block *slab, size_t bytes,
                            gpud_error *err)
{
    if (bytes > growth_bytes(pool, slab->heap, true))
        return GPUD_BUSY;
    if (bytes > growth_bytes(pool, slab->heap, false))
        pool_trim(pool);
    slab->unsplit = bytes > pool->slab_bytes / 2;
    size_t roomy_bytes =
        slab->unsplit ? bytes : min_size(pool->slab_bytes, growth_bytes(pool, slab->heap, false));
    gpud_status status = allocate_slab(pool, slab, roomy_bytes, err);
    if (status == GPUD_NO_MEMORY && (roomy_bytes > bytes || !list_is_empty(&pool->empty_slabs))) {
        /* Another process may have most of the card. */
        pool_trim(pool);
        status = allocate_slab(pool, slab, bytes, err);
    }
    if (status == GPUD_OK) {
        slab->heap->reserved_bytes += slab->bytes;
        pool->stats->pool_reserved_bytes += slab->bytes;
    }
    return status;
}

/* Without memory to note the rest in, the block just stays larger. */
static void free_the_rest(struct pool *pool, struct pool_block *block, size_t bytes)
{
    struct pool_block *rest = block->bytes > bytes && !block->unsplit ? malloc(sizeof *rest) : NULL;
    if (!rest)
        return;
    *rest = (struct pool_block){(char *)block->memory + bytes, block->bytes - bytes, block->heap,
                                block, block->after};
    if (rest->after)
        rest->after->before = rest;
    block->after = rest;
    block->bytes = bytes;
    mark_free(pool, rest);
}

static gpud_status take(struct pool *pool, struct heap *heap, size_t bytes, struct pool_block **out,
                        gpud_error *err)
{
    assert_owner(pool);
    bytes = align_up(max_size(bytes, 1), ARENA_ALIGNMENT);
    struct pool_block *block = take_free_block(heap, bytes);
    if (!block) {
        block = malloc(sizeof *block);
        if (!block)
            return error_no_memory(err);
        *block = (struct pool_block){.heap = heap};
        list_init(&block->in_class);
        gpud_status status = add_slab(pool, block, bytes, err);
        if (status != GPUD_OK) {
            free(block);
            /* The card may be full of tensors before the limit is reached. */
            bool others = heap == &pool->tensors && heap->reserved_bytes > heap->empty_bytes;
            return status == GPUD_NO_MEMORY && others ? GPUD_BUSY : status;
        }
    }
    free_the_rest(pool, block, bytes);
    pool->stats->pool_used_bytes += block->bytes;
    pool->stats->tensor_limit_bytes = tensor_room(pool);
    *out = block;
    return GPUD_OK;
}

gpud_status pool_alloc(struct pool *pool, size_t bytes, struct pool_block **out, gpud_error *err)
{
    const struct stats *stats = pool->stats;
    gpud_status status = bytes > min_size(stats->pool_limit_bytes, SIZE_MAX / 2)
                             ? GPUD_BUSY
                             : take(pool, &pool->plans, bytes, out, err);
    if (status != GPUD_BUSY)
        return status;
    return error_set(err, GPUD_NO_MEMORY,
                     "cannot fit %s of device memory: %s is in use, and the limit is %s",
                     bytes_label(bytes).chars, bytes_label(stats->pool_used_bytes).chars,
                     bytes_label(stats->pool_limit_bytes).chars);
}

gpud_status pool_check_tensor(const struct pool *pool, size_t bytes, gpud_error *err)
{
    assert_owner(pool);
    if (max_size(bytes, 1) <= tensor_room(pool))
        return GPUD_OK;
    return error_set(err, GPUD_NO_MEMORY,
                     "a device tensor of %s can never fit in %s: of the limit of %s, models hold "
                     "%s, and %s is kept for new plans",
                     bytes_label(bytes).chars, bytes_label(tensor_room(pool)).chars,
                     bytes_label(pool->stats->pool_limit_bytes).chars,
                     bytes_label(pool->plans.reserved_bytes - pool->plans.empty_bytes).chars,
                     bytes_label(pool->reserve_bytes).chars);
}

gpud_status pool_alloc_tensor(struct pool *pool, size_t bytes, struct pool_block **out,
                              gpud_error *err)
{
    gpud_status status = pool_check_tensor(pool, bytes, err);
    if (status != GPUD_OK)
        return status;
    /* If plans have grown into the reserve, empty slabs are returned to the device and not reused,
     * which restores the reserve. */
    if (pool->tensors.reserved_bytes > tensor_room(pool) && pool->tensors.empty_bytes > 0)
        pool_trim(pool);
    return take(pool, &pool->tensors, bytes, out, err);
}

struct pool_range pool_slab_of(const struct pool_block *block)
{
    while (block->before)
        block = block->before;
    struct pool_range slab = {(uintptr_t)block->memory};
    for (; block; block = block->after)
        slab.bytes += block->bytes;
    return slab;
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
    assert_owner(pool);
    assert(!is_free(block));
    if (!block)
        return;
    pool->frees++;
    pool->stats->pool_used_bytes -= block->bytes;
    if (is_free(block->after)) {
        mark_used(block->after);
        absorb_next(block);
    }
    if (is_free(block->before)) {
        block = block->before;
        mark_used(block);
        absorb_next(block);
    }
    mark_free(pool, block);
    pool->stats->tensor_limit_bytes = tensor_room(pool);
}

static void release_slabs(struct pool *pool, bool all)
{
    assert_owner(pool);
    LIST_EACH (link, &pool->empty_slabs) {
        struct pool_block *slab = CONTAINER_OF(link, struct pool_block, in_empty);
        if (!all && !slab->stale) {
            slab->stale = true;
            continue;
        }
        mark_used(slab);
        pool->backend->ops->release(pool->backend, slab->memory);
        slab->heap->reserved_bytes -= slab->bytes;
        pool->stats->pool_reserved_bytes -= slab->bytes;
        free(slab);
    }
}

void pool_trim(struct pool *pool)
{
    release_slabs(pool, true);
}

void pool_age(struct pool *pool)
{
    release_slabs(pool, false);
}
