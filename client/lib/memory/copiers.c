#include "lib/memory/copiers.h"

#include <string.h>

void copiers_init(struct copiers *copiers)
{
    *copiers = (struct copiers){PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP, PTHREAD_COND_INITIALIZER,
                                PTHREAD_COND_INITIALIZER};
}

void copiers_stop(struct copiers *copiers)
{
    pthread_mutex_lock(&copiers->lock);
    copiers->stopping = true;
    pthread_cond_broadcast(&copiers->work_came);
    pthread_mutex_unlock(&copiers->lock);
    for (int i = 0; i < copiers->count; i++)
        pthread_join(copiers->threads[i], NULL);
}

static void copy_step(const struct shared_copy *copy, uint32_t step)
{
    for (const struct copy_part *p = copy->parts; p < copy->parts + copy->part_count; p++) {
        size_t step_bytes = align_up(p->bytes / STREAM_STEPS + 1, CACHE_LINE);
        size_t start = min_size(step * step_bytes, p->bytes);
        memcpy((char *)p->to + start, (const char *)p->from + start,
               min_size(step_bytes, p->bytes - start));
    }
}

/* With the lock, which it lets go of while it copies. */
static void take_steps(struct copiers *copiers)
{
    while (copiers->copy && copiers->taken_steps < STREAM_STEPS) {
        const struct shared_copy *copy = copiers->copy;
        uint32_t step = copiers->taken_steps++;
        pthread_mutex_unlock(&copiers->lock);
        copy_step(copy, step);
        pthread_mutex_lock(&copiers->lock);
        copiers->is_copied[step] = true;
        if (step != copiers->copied_steps)
            continue;
        while (copiers->copied_steps < STREAM_STEPS && copiers->is_copied[copiers->copied_steps])
            copiers->copied_steps++;
        if (copy->progressed)
            copy->progressed(copy->context, copiers->copied_steps);
        if (copiers->copied_steps == STREAM_STEPS)
            pthread_cond_signal(&copiers->work_ended);
    }
}

static void *help(void *argument)
{
    struct copiers *copiers = argument;
    pthread_mutex_lock(&copiers->lock);
    for (take_steps(copiers); !copiers->stopping; take_steps(copiers))
        pthread_cond_wait(&copiers->work_came, &copiers->lock);
    pthread_mutex_unlock(&copiers->lock);
    return NULL;
}

void copiers_run(struct copiers *copiers, const struct shared_copy *copy, int busy_cores)
{
    int helpers = (int)min_i64(core_count() - max_i64(busy_cores, 1), MAX_COPIERS);
    pthread_mutex_lock(&copiers->lock);
    if (copiers->copy) {
        pthread_mutex_unlock(&copiers->lock);
        for (uint32_t step = 0; step < STREAM_STEPS; step++) {
            copy_step(copy, step);
            if (copy->progressed)
                copy->progressed(copy->context, step + 1);
        }
        return;
    }
    copiers->copy = copy;
    copiers->taken_steps = copiers->copied_steps = 0;
    memset(copiers->is_copied, 0, sizeof copiers->is_copied);
    while (copiers->count < helpers && thread_start(&copiers->threads[copiers->count],
                                                    "gpud-copier", help, copiers, NULL) == GPUD_OK)
        copiers->count++;
    pthread_mutex_unlock(&copiers->lock);
    if (helpers >= MAX_COPIERS)
        pthread_cond_broadcast(&copiers->work_came);
    for (int i = 0; helpers < MAX_COPIERS && i < helpers; i++)
        pthread_cond_signal(&copiers->work_came);

    pthread_mutex_lock(&copiers->lock);
    take_steps(copiers);
    while (copiers->copied_steps < STREAM_STEPS)
        pthread_cond_wait(&copiers->work_ended, &copiers->lock);
    copiers->copy = NULL;
    pthread_mutex_unlock(&copiers->lock);
}
