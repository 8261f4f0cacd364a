/* blocks.h: memory of one size for each stream, which plans share.
 *
 * A plan takes a block that is large enough, or adds a larger one. A block goes with its
 * last user. */
#pragma once

#include "device/memory/pool.h"
#include "device/scheduling/request.h"

struct device;

struct block {
    struct list in_device;
    size_t bytes;
    size_t users;
    struct pool_block *arenas[MAX_STREAMS];
    struct span staging[MAX_STREAMS];
};

/* Device memory. Thread: the device thread. Dropping accepts NULL. */
gpud_status blocks_take_arenas(struct device *device, size_t bytes, struct block **out,
                               gpud_error *err);
void blocks_drop_arenas(struct device *device, struct block *block);

/* Pinned host memory. Thread: a loader. Dropping accepts NULL. */
gpud_status blocks_take_staging(struct device *device, size_t bytes, struct block **out,
                                gpud_error *err);
void blocks_drop_staging(struct device *device, struct block *block);
