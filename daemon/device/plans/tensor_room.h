/* tensor_room.h: evicts idle plans for device tensors that do not fit.
 *
 * A plan may go if another has the same steps, or if it has been unused for long. Plans keep enough
 * of the pool for any one of them to come back, so tensors never make a call fail this way.
 *
 * Thread: the device thread. A loader frees the plans, one at a time.
 */
#pragma once

#include "device/memory/alloc_queue.h"
#include "device/task.h"

struct tensor_room {
    struct task task;
    bool is_evicting;
    struct pool_range slab; /* Only an empty slab is of use, so its other plans go next. */
    struct runner *victim;
};

/* The queue's `make_room`. */
bool tensor_room_make(struct alloc_queue *queue, size_t bytes);
