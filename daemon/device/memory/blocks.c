#include "device/memory/blocks.h"

#include <stdlib.h>

#include "device/memory/pinned.h"
#include "device/state.h"

#define MIN_BLOCK_BYTES (64 * KIB)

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

static gpud_status add(struct device *device, struct list *blocks, stream_allocator allocate,
                       size_t bytes, struct block **out, gpud_error *err)
{
    struct block *block = malloc(sizeof *block);
    if (!block)
        return error_no_memory(err);
    *block = (struct block){.bytes = bytes, .users = 1};
    list_append(blocks, &block->in_device);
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

/* The list is in order of size, since a block is added only when it is the largest. */
static gpud_status take(struct device *device, struct list *blocks, stream_allocator allocate,
                        size_t bytes, struct block **out, gpud_error *err)
{
    size_t largest_bytes = 0;
    LIST_EACH (link, blocks) {
        struct block *block = CONTAINER_OF(link, struct block, in_device);
        if (block->bytes >= bytes) {
            block->users++;
            *out = block;
            return GPUD_OK;
        }
        largest_bytes = block->bytes;
    }
    /* Growing by half keeps the sum of all blocks in proportion to the largest. */
    size_t roomy_bytes = max_size(largest_bytes + largest_bytes / 2, MIN_BLOCK_BYTES);
    if (roomy_bytes > bytes && add(device, blocks, allocate, roomy_bytes, out, NULL) == GPUD_OK)
        return GPUD_OK;
    return add(device, blocks, allocate, max_size(bytes, 1), out, err);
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
