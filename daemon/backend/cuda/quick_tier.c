#include "backend/cuda/quick_tier.h"

#include <stdlib.h>

#include "backend/cuda/cache.h"
#include "backend/cuda/source/quick.h"
#include "backend/cuda/tuning/choice.h"
#include "common/log.h"
#include "common/thread.h"

struct quick_tier {
    struct schedule schedule;
    struct kernel_set kernels;
    struct compile_watch watch;
    pthread_t thread;
    bool has_thread;
};

/* A plan that comes meanwhile waits for the same kernels, and reports any failure. */
static void *load_kernels(void *argument)
{
    struct gpu *gpu = argument;
    struct quick_tier *tier = gpu->quick_tier;
    const uint64_t start_ns = clock_now_ns();
    gpud_error err;
    if (kernel_set_load(gpu, &tier->kernels, &tier->watch, &err) == GPUD_OK)
        log_debug("the quick tier's kernels took %.1f ms",
                  (double)(clock_now_ns() - start_ns) / NS_PER_MS);
    return NULL;
}

gpud_status quick_tier_open(struct gpu *gpu, gpud_error *err)
{
    if (gpu->switches.tier == TIER_TUNED)
        return GPUD_OK;
    struct quick_tier *tier = gpu->quick_tier = calloc(1, sizeof *tier);
    if (!tier)
        return error_no_memory(err);
    tier->watch.deadline_ns = NEVER;
    gpud_status status = schedule_make_quick(NULL, &gpu->traits, &tier->schedule, err);
    if (status == GPUD_OK)
        status = kernel_set_init(&tier->kernels, &tier->schedule, err);
    for (size_t i = 0; status == GPUD_OK && i < tier->schedule.kernel_count; i++)
        tier->kernels.needs[i] = KERNEL_NEEDED;
    if (status == GPUD_OK)
        status = thread_start(&tier->thread, "gpud-nvrtc", load_kernels, gpu, err);
    tier->has_thread = status == GPUD_OK;
    return status;
}

void quick_tier_close(struct gpu *gpu)
{
    struct quick_tier *tier = gpu->quick_tier;
    if (!tier)
        return;
    tier->watch.cancelled = true;
    if (tier->has_thread)
        pthread_join(tier->thread, NULL);
    kernel_set_drop(gpu, &tier->kernels);
    schedule_free(&tier->schedule);
    free(tier);
}

static struct digest mark_of(const struct gpu *gpu, const struct plan *plan)
{
    struct digest key = plan_digest(plan);
    choices_digest_gpu(gpu, &key);
    return key;
}

static void free_mark(struct shared_cache_item *item)
{
    free(item);
}

struct shared_cache_item *quick_tier_mark_tuned(struct gpu *gpu, const struct plan *plan)
{
    const struct digest key = mark_of(gpu, plan);
    struct shared_cache_item *mark = shared_cache_take(&gpu->choices, key);
    if (mark)
        return mark;
    cache_write(gpu->cache, key, "tuned", 5);
    if ((mark = malloc(sizeof *mark))) {
        *mark = (struct shared_cache_item){key, 1, free_mark};
        shared_cache_offer(&gpu->choices, mark);
    }
    return mark;
}

bool gpu_is_slow_to_prepare(struct backend *self, const struct plan *plan)
{
    struct gpu *gpu = gpu_of(self);
    if (gpu->switches.tier != TIER_BOTH)
        return false;
    const struct digest key = mark_of(gpu, plan);
    struct shared_cache_item *mark = shared_cache_take(&gpu->choices, key);
    if (mark) {
        shared_cache_drop(&gpu->choices, mark);
        return false;
    }
    return !cache_has(gpu->cache, key);
}
