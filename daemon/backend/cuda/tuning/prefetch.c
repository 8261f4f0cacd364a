#include "backend/cuda/tuning/prefetch.h"

#include "common/thread.h"

/* A thread gets library handles, and their device memory, for good. */
#define JOBS_PER_PREFETCHER 16
#define CORES_PER_PREFETCHER 4

struct prefetch_job {
    struct digest key;
    const struct node *node;
    int64_t units;
    enum {
        JOB_WAITING,
        JOB_RUNNING,
        JOB_DONE,
        JOB_GONE, /* It was taken, or has failed. */
    } progress;
    struct opened_library opened;
};

static struct prefetch_job *find_job(const struct prefetch *f, struct digest key)
{
    for (size_t i = 0; i < f->job_count; i++) {
        if (digest_equal(f->jobs[i].key, key))
            return &f->jobs[i];
    }
    return NULL;
}

void prefetch_add(struct prefetch *f, struct digest key, const struct node *node, int64_t units)
{
    struct prefetch_job *grown =
        find_job(f, key) ? NULL : region_grow(&f->memory, f->jobs, f->job_count, sizeof *grown);
    if (!grown)
        return;
    f->jobs = grown;
    grown[f->job_count++] = (struct prefetch_job){key, node, units};
}

static gpud_status open_all(const struct executable *e, const struct node *node, int64_t units,
                            struct library_context *libraries, struct opened_library *out,
                            gpud_error *err)
{
    const struct library *library = library_for(node->steps);
    *out = (struct opened_library){0};
    gpud_status status =
        library->open(e->gpu, libraries, &e->plan->program, node->steps, units, &out->state, err);
    for (int i = 0; i < library->algorithms && status == GPUD_OK; i++)
        out->algorithms |= (unsigned)library->select(out->state, i) << i;
    return status;
}

/* A job that fails is done again by its taker, which can report the error. */
static void *run_jobs(void *argument)
{
    struct prefetch *f = argument;
    struct library_context *libraries;
    if (library_context_take(f->executable->gpu, FOR_GRAPHS, &libraries, NULL) != GPUD_OK)
        return NULL;
    pthread_mutex_lock(&f->lock);
    while (f->next_job < f->job_count) {
        struct prefetch_job *job = &f->jobs[f->next_job++];
        if (job->progress != JOB_WAITING)
            continue;
        job->progress = JOB_RUNNING;
        pthread_mutex_unlock(&f->lock);
        const gpud_status status =
            open_all(f->executable, job->node, job->units, libraries, &job->opened, NULL);
        pthread_mutex_lock(&f->lock);
        job->progress = status == GPUD_OK ? JOB_DONE : JOB_GONE;
        pthread_cond_broadcast(&f->job_ended);
    }
    pthread_mutex_unlock(&f->lock);
    library_context_return(f->executable->gpu, libraries);
    return NULL;
}

void prefetch_start(struct prefetch *f)
{
    pthread_mutex_init(&f->lock, NULL);
    pthread_cond_init(&f->job_ended, NULL);
    const int64_t wanted = min_i64(ceil_div((int64_t)f->job_count, JOBS_PER_PREFETCHER),
                                   min_i64(core_count() / CORES_PER_PREFETCHER, MAX_PREFETCHERS));
    while ((int64_t)f->thread_count < wanted &&
           thread_start(&f->threads[f->thread_count], "gpud-prefetch", run_jobs, f, NULL) ==
               GPUD_OK)
        f->thread_count++;
}

gpud_status prefetch_take(struct prefetch *f, struct digest key, const struct node *node,
                          int64_t units, struct library_context *libraries,
                          struct opened_library *out, gpud_error *err)
{
    struct prefetch_job *job = find_job(f, key);
    pthread_mutex_lock(&f->lock);
    while (job && job->progress == JOB_RUNNING)
        pthread_cond_wait(&f->job_ended, &f->lock);
    const bool is_done = job && job->progress == JOB_DONE;
    if (job)
        job->progress = JOB_GONE;
    pthread_mutex_unlock(&f->lock);
    if (!is_done)
        return open_all(f->executable, node, units, libraries, out, err);
    *out = job->opened;
    job->opened.state = NULL;
    return GPUD_OK;
}

void prefetch_stop(struct prefetch *f)
{
    pthread_mutex_lock(&f->lock);
    f->next_job = f->job_count;
    pthread_mutex_unlock(&f->lock);
    while (f->thread_count > 0)
        pthread_join(f->threads[--f->thread_count], NULL);
    for (size_t i = 0; i < f->job_count; i++) {
        if (f->jobs[i].opened.state)
            library_for(f->jobs[i].node->steps)->close(f->jobs[i].opened.state);
    }
    pthread_cond_destroy(&f->job_ended);
    pthread_mutex_destroy(&f->lock);
    region_free(&f->memory);
}
