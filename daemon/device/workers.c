#include "device/workers.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/thread.h"

struct worker {
    struct workers *workers;
    struct worker *next_idle;
    sem_t wake;
    pthread_t thread;
};

struct workers {
    pthread_mutex_t lock;
    struct task *first, **end;
    struct worker *idle; /* The last to have worked is first. */
    _Atomic uint64_t spin_ns;
    bool stopping;
    int count;
    struct worker all[];
};

static void unlock_and_wake(struct workers *workers, bool wakes)
{
    struct worker *worker = wakes ? workers->idle : NULL;
    if (worker)
        workers->idle = worker->next_idle;
    pthread_mutex_unlock(&workers->lock);
    if (worker)
        sem_post(&worker->wake);
}

/* A worker that leaves tasks behind wakes the next, so a burst costs its poster one wake. */
static struct task *wait_for_task(struct worker *self)
{
    struct workers *workers = self->workers;
    pthread_mutex_lock(&workers->lock);
    while (!workers->first && !workers->stopping) {
        self->next_idle = workers->idle;
        workers->idle = self;
        pthread_mutex_unlock(&workers->lock);
        semaphore_wait(&self->wake, workers->spin_ns);
        pthread_mutex_lock(&workers->lock);
    }
    struct task *task = workers->first;
    if (task)
        workers->first = task->next;
    if (!workers->first)
        workers->end = &workers->first;
    unlock_and_wake(workers, workers->first || workers->stopping);
    return task;
}

static void *work(void *worker)
{
    for (struct task *task; (task = wait_for_task(worker));)
        task->run(task);
    return NULL;
}

gpud_status workers_start(const char *name, int count, struct workers **out, gpud_error *err)
{
    struct workers *workers = calloc(1, sizeof *workers + (size_t)count * sizeof(struct worker));
    if (!workers)
        return error_no_memory(err);
    /* The device thread posts, and would rather spin for the lock than sleep. */
    workers->lock = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
    workers->end = &workers->first;
    for (; workers->count < count; workers->count++) {
        struct worker *worker = &workers->all[workers->count];
        worker->workers = workers;
        sem_init(&worker->wake, 0, 0);
        gpud_status status = thread_start(&worker->thread, name, work, worker, err);
        if (status != GPUD_OK) {
            workers_stop(workers);
            return status;
        }
    }
    *out = workers;
    return GPUD_OK;
}

void workers_spin(struct workers *workers, uint64_t spin_ns)
{
    workers->spin_ns = spin_ns;
}

void workers_post(struct workers *workers, struct task *task)
{
    task->next = NULL;
    pthread_mutex_lock(&workers->lock);
    bool first = !workers->first;
    *workers->end = task;
    workers->end = &task->next;
    unlock_and_wake(workers, first);
}

void workers_stop(struct workers *workers)
{
    if (!workers)
        return;
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    unlock_and_wake(workers, true);
    for (int i = 0; i < workers->count; i++)
        pthread_join(workers->all[i].thread, NULL);
    for (int i = 0; i < workers->count; i++)
        sem_destroy(&workers->all[i].wake);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}
