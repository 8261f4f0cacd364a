#include "device/plans/tensor_room.h"

#include "device/plans/runner.h"
#include "device/state.h"

#define LONG_UNUSED_NS (60 * NS_PER_S)

struct survey {
    struct runner *oldest, *in_slab;
    size_t freed_bytes; /* About what evicting all that may go would free. */
};

static bool is_in(struct pool_range slab, const struct runner *runner)
{
    for (size_t i = 0; i < runner->plan->weight_count; i++) {
        if ((uintptr_t)runner->weight_addresses[i] - slab.start < slab.bytes)
            return true;
    }
    return false;
}

/* How much the plans hold beyond what the largest of them needs to come back. */
static size_t spare_bytes(const struct device *device)
{
    size_t needed_bytes = 0;
    LIST_EACH (link, &device->plans.models) {
        needed_bytes =
            max_size(needed_bytes, CONTAINER_OF(link, struct served_model, in_cache)->peak_bytes);
    }
    const size_t bytes =
        device->stats->pool_used_bytes - device->stats->tensor_bytes + device->pool.reserve_bytes;
    return bytes - min_size(bytes, needed_bytes);
}

static struct survey survey_plans(const struct device *device)
{
    const size_t most_bytes = spare_bytes(device);
    struct survey s = {0};
    LIST_EACH (in_cache, &device->plans.models) {
        LIST_EACH (link, &CONTAINER_OF(in_cache, struct served_model, in_cache)->runners) {
            struct runner *runner = CONTAINER_OF(link, struct runner, in_model);
            if (!plan_cache_may_evict(runner) || runner->weight_bytes == 0 ||
                runner->weight_bytes > most_bytes ||
                (!plan_group_has_others(runner) &&
                 device->now_ns < runner->use.used_ns + LONG_UNUSED_NS))
                continue;
            s.freed_bytes = min_size(s.freed_bytes + runner->weight_bytes, most_bytes);
            if (!s.oldest || runner->use.used_ns < s.oldest->use.used_ns)
                s.oldest = runner;
            if (!s.in_slab && is_in(device->tensor_room.slab, runner))
                s.in_slab = runner;
        }
    }
    return s;
}

static void choose_victim(void *argument)
{
    struct device *device = argument;
    struct tensor_room *room = &device->tensor_room;
    const struct survey s = survey_plans(device);
    room->victim = s.in_slab ? s.in_slab : s.oldest;
    if (room->victim && !s.in_slab)
        room->slab = runner_slab(room->victim);
    if (room->victim)
        plan_cache_remove(room->victim);
}

static void end_eviction(struct task *task)
{
    struct device *device = CONTAINER_OF(task, struct device, tensor_room.task);
    device->tensor_room.is_evicting = false;
    device->compiles--;
    device->alloc_queue.wake_ns = 0;
}

/* Thread: a loader. */
static void evict(struct task *task)
{
    struct device *device = CONTAINER_OF(task, struct device, tensor_room.task);
    pthread_mutex_lock(&device->plans.eviction_lock);
    device_call(device, choose_victim, device);
    if (device->tensor_room.victim)
        model_free_runner(device->tensor_room.victim);
    pthread_mutex_unlock(&device->plans.eviction_lock);
    task->run = end_eviction;
    device_post(device, task);
}

bool tensor_room_make(struct alloc_queue *queue, size_t bytes)
{
    struct device *device = CONTAINER_OF(queue, struct device, alloc_queue);
    struct tensor_room *room = &device->tensor_room;
    if (room->is_evicting)
        return true;
    const struct survey s = survey_plans(device);
    const size_t free_bytes =
        device->stats->pool_limit_bytes - device->stats->pool_used_bytes + s.freed_bytes;
    if (!s.oldest || bytes > free_bytes - min_size(free_bytes, device->pool.reserve_bytes))
        return false;
    room->is_evicting = true;
    room->task.run = evict;
    device->compiles++;
    workers_post(device->loaders, &room->task);
    return true;
}
