#include "device/memory/blocks.h"

#include <stdlib.h>

#include "device/memory/pinned.h"
#include "device/state.h"

#define MIN_BLOCK_BYTES (64 * KIB)
#define MAX_SLACK_BYTES (8 * MIB)

typedef gpud_status (*stream_allocator)(struct device *device, struct block *block, int stream,
                                        gpud_error *err);

static gpud_status allocate_arena(struct device *device, struct block *block, int stream,
                                  gpud_error *err)
{
    return pool_alloc(&device->pool, block->bytes, &block->arenas[stream], err);
}

static gpud_status allocate_staging(struct device *device, struct block *block, int stream,
                                    gpud_error *err)
{
    return pinned_alloc(device, block->bytes, &block->staging[stream], err);
}

static void drop(struct device *device, struct block *block)
{
    if (!block || --block->users > 0)
        return;
    for (int stream = 0; stream < MAX_STREAMS; stream++) {
        if (block->arenas[stream])
            pool_free(&device->pool, block->arenas[stream]);
        pinned_free(device, block->staging[stream]);
    }
    list_remove(&block->in_device);
    free(block);
}

static gpud_status add(struct device *device, struct list *before, stream_allocator allocate,
                       size_t bytes, struct block **out, gpud_error *err)
{
    struct block *block = malloc(sizeof *block);
    if (!block)
        return error_no_memory(err);
    *block = (struct block){.bytes = bytes, .users = 1};
    list_append(before, &block->in_device);
    for (int stream = 0; stream < device->backend->streams; stream++) {
        gpud_status status = allocate(device, block, stream, err);
        if (status != GPUD_OK) {
            drop(device, block);
            return status;
        }
    }
    *out = block;
    return GPUD_OK;
}

/* A plan does not join a block that is far too large for it, which it would keep from being freed
 * with the plan that needed it. */
static bool is_oversized(const struct block *block, size_t bytes)
{
    return block->bytes > MAX_SLACK_BYTES && (block->bytes - MAX_SLACK_BYTES) / 4 > bytes;
}

/* The list is in order of size. */
static gpud_status take(struct device *device, struct list *blocks, stream_allocator allocate,
                        size_t bytes, struct block **out, gpud_error *err)
{
    size_t largest_bytes = 0;
    struct block *larger = NULL;
    LIST_EACH (link, blocks) {
        struct block *block = CONTAINER_OF(link, struct block, in_device);
        if (block->bytes < bytes)
            largest_bytes = block->bytes;
        else if (!larger)
            larger = block;
    }
    struct list *next = larger ? &larger->in_device : blocks;
    if (!larger || is_oversized(larger, bytes)) {
        /* Growing by half keeps the sum of all blocks in proportion to the largest. */
        size_t roomy_bytes = max_size(largest_bytes + largest_bytes / 2, MIN_BLOCK_BYTES);
        if (roomy_bytes > bytes && add(device, next, allocate, roomy_bytes, out, NULL) == GPUD_OK)
            return GPUD_OK;
        gpud_status status = add(device, next, allocate, max_size(bytes, 1), out, err);
        if (status == GPUD_OK || !larger)
            return status;
    }
    larger->users++;
    *out = larger;
    return GPUD_OK;
}

gpud_status blocks_take_arenas(struct device *device, size_t bytes, struct block **out,
                               gpud_error *err)
{
    return take(device, &device->arenas, allocate_arena, bytes, out, err);
}

void blocks_drop_arenas(struct device *device, struct block *block)
{
    drop(device, block);
}

gpud_status blocks_take_staging(struct device *device, size_t bytes, struct block **out,
                                gpud_error *err)
{
    pthread_mutex_lock(&device->staging_lock);
    gpud_status status = take(device, &device->stagings, allocate_staging, bytes, out, err);
    pthread_mutex_unlock(&device->staging_lock);
    return status;
}

void blocks_drop_staging(struct device *device, struct block *block)
{
    pthread_mutex_lock(&device->staging_lock);
    drop(device, block);
    pthread_mutex_unlock(&device->staging_lock);
}
