#include "device/workers.h"

#include <stdlib.h>

#include "base/thread.h"

struct workers {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct task *first, **end;
    bool stopping;
    int count;
    pthread_t threads[];
};

static struct task *wait_for_task(struct workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    while (!workers->first && !workers->stopping)
        pthread_cond_wait(&workers->changed, &workers->lock);
    struct task *task = workers->first;
    if (task)
        workers->first = task->next;
    if (!workers->first)
        workers->end = &workers->first;
    bool more = workers->first != NULL;
    pthread_mutex_unlock(&workers->lock);
    if (more)
        pthread_cond_signal(&workers->changed);
    return task;
}

static void *work(void *argument)
{
    for (struct task *task; (task = wait_for_task(argument));)
        task->run(task);
    return NULL;
}

gpud_status workers_start(const char *name, int count, struct workers **out, gpud_error *err)
{
    struct workers *workers = calloc(1, sizeof *workers + (size_t)count * sizeof(pthread_t));
    if (!workers)
        return error_no_memory(err);
    /* The device thread posts, and would rather spin for the lock than sleep. */
    workers->lock = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
    pthread_cond_init(&workers->changed, NULL);
    workers->end = &workers->first;
    for (; workers->count < count; workers->count++) {
        gpud_status status =
            thread_start(&workers->threads[workers->count], name, work, workers, err);
        if (status != GPUD_OK) {
            workers_stop(workers);
            return status;
        }
    }
    *out = workers;
    return GPUD_OK;
}

void workers_post(struct workers *workers, struct task *task)
{
    task->next = NULL;
    pthread_mutex_lock(&workers->lock);
    /* A worker that leaves tasks behind wakes the next, so a burst costs its poster one wake. */
    bool first = !workers->first;
    *workers->end = task;
    workers->end = &task->next;
    pthread_mutex_unlock(&workers->lock);
    if (first)
        pthread_cond_signal(&workers->changed);
}

void workers_stop(struct workers *workers)
{
    if (!workers)
        return;
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->changed);
    pthread_mutex_unlock(&workers->lock);
    for (int i = 0; i < workers->count; i++)
        pthread_join(workers->threads[i], NULL);
    pthread_cond_destroy(&workers->changed);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}
