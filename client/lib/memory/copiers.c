#include "lib/memory/copiers.h"

#include <sched.h>
#include <string.h>

#include "common/clock.h"
#include "common/uncached_copy.h"

#define CHUNK_BYTES (32 * KIB)

/* A thread must have this much to copy: much if it has to be woken, and little if it polls. */
#define BYTES_PER_WOKEN_THREAD (512 * KIB)
#define BYTES_PER_POLLING_THREAD (64 * KIB)

/* The threads poll once QUICK_COPIES copies in a row have come soon after the one before. They go
 * on for longer than that, or they would fall asleep just as they are counted on. */
#define QUICK_NS (300 * NS_PER_US)
#define SPIN_NS (500 * NS_PER_US)
#define QUICK_COPIES 2
#define SPINS_BEFORE_YIELD 2000

/* A smaller copy gains nothing from bypassing the caches. */
#define MIN_UNCACHED_BYTES MIB

struct chunked_copy {
    const struct shared_copy *whole;
    uint32_t chunks;
    bool bypasses_caches;
    atomic_bool is_copied[MAX_CHUNKS];
};

void copiers_init(struct copiers *copiers)
{
    *copiers = (struct copiers){0};
}

void copiers_stop(struct copiers *copiers)
{
    copiers->stopping = true;
    for (int i = 0; i < copiers->count; i++)
        sem_post(&copiers->threads[i].wake);
    for (int i = 0; i < copiers->count; i++) {
        pthread_join(copiers->threads[i].thread, NULL);
        sem_destroy(&copiers->threads[i].wake);
    }
}

static void copy_chunk(struct chunked_copy *copy, uint32_t chunk)
{
    const struct shared_copy *whole = copy->whole;
    for (const struct copy_part *p = whole->parts; p < whole->parts + whole->part_count; p++) {
        const size_t chunk_bytes = align_up(p->bytes / copy->chunks + 1, CACHE_LINE);
        const size_t start = min_size(chunk * chunk_bytes, p->bytes);
        const size_t bytes = min_size(chunk_bytes, p->bytes - start);
        if (copy->bypasses_caches)
            uncached_copy((char *)p->to + start, (const char *)p->from + start, bytes);
        else
            memcpy((char *)p->to + start, (const char *)p->from + start, bytes);
    }
    atomic_store_explicit(&copy->is_copied[chunk], true, memory_order_release);
}

/* A thread that comes late may find a later copy's chunks, which serves as well. */
static bool copy_next_chunk(struct copiers *copiers)
{
    uint32_t left = copiers->unclaimed;
    while (left > 0 && !atomic_compare_exchange_weak(&copiers->unclaimed, &left, left - 1))
        continue;
    if (left > 0)
        copy_chunk(copiers->copy, copiers->copy->chunks - left);
    return left > 0;
}

static void *help(void *argument)
{
    struct copier *self = argument;
    while (!self->all->stopping) {
        semaphore_wait(&self->wake, self->all->spin_ns);
        while (copy_next_chunk(self->all))
            continue;
    }
    return NULL;
}

static bool start_thread(struct copiers *copiers)
{
    struct copier *copier = &copiers->threads[copiers->count];
    copier->all = copiers;
    sem_init(&copier->wake, 0, 0);
    const bool started =
        thread_start(&copier->thread, "gpud-copier", help, copier, NULL) == GPUD_OK;
    copiers->count += started;
    return started;
}

int copiers_wanted(size_t bytes, bool polls, int cores, int callers)
{
    /* The daemon's device thread keeps one core, unless there are few. */
    const int64_t own_cores = (cores - (cores > CRAMPED_CORES)) / max_i64(callers, 1);
    const size_t threads = bytes / (polls ? BYTES_PER_POLLING_THREAD : BYTES_PER_WOKEN_THREAD);
    return (int)min_i64(max_i64(min_i64(own_cores, (int64_t)threads) - 1, 0), MAX_COPIERS);
}

static void call_threads(struct copiers *copiers, size_t bytes, int callers)
{
    const int cores = core_count();
    const bool is_quick = clock_now_ns() - copiers->last_end_ns < QUICK_NS;
    copiers->quick_copies = is_quick ? (int)min_i64(copiers->quick_copies + 1, QUICK_COPIES) : 0;
    const bool polls = copiers->quick_copies == QUICK_COPIES && cores > CRAMPED_CORES;
    copiers->spin_ns = polls ? SPIN_NS : 0;
    for (int i = 0, wanted = copiers_wanted(bytes, polls, cores, callers); i < wanted; i++) {
        if (i == copiers->count && !start_thread(copiers))
            return;
        sem_post(&copiers->threads[i].wake);
    }
}

/* A chunk that takes long has a thread that lost its core, perhaps to this one. */
static void wait_briefly(uint32_t *waits)
{
    if (++*waits < SPINS_BEFORE_YIELD)
        spin_pause();
    else
        sched_yield();
}

/* `copiers` is NULL if the caller copies alone. */
static void copy_and_report(struct copiers *copiers, struct chunked_copy *copy)
{
    const struct shared_copy *whole = copy->whole;
    const uint32_t chunks = copy->chunks;
    for (uint32_t copied = 0, reported_steps = 0, waits = 0; copied < chunks;) {
        if (!copiers)
            copy_chunk(copy, copied);
        else if (!copy_next_chunk(copiers) && !copy->is_copied[copied])
            wait_briefly(&waits);
        while (copied < chunks && copy->is_copied[copied])
            copied++;
        const uint32_t steps = copied * STREAM_STEPS / chunks;
        if (whole->progressed && steps > reported_steps)
            whole->progressed(whole->context, steps);
        reported_steps = steps;
    }
}

void copiers_run(struct copiers *copiers, const struct shared_copy *whole, int callers)
{
    size_t bytes = 0;
    for (size_t i = 0; i < whole->part_count; i++)
        bytes += whole->parts[i].bytes;
    struct chunked_copy copy = {whole, (uint32_t)min_size(bytes / CHUNK_BYTES + 1, MAX_CHUNKS),
                                whole->is_for_device && bytes >= MIN_UNCACHED_BYTES};
    if (bytes < 2 * BYTES_PER_POLLING_THREAD || atomic_exchange(&copiers->is_taken, true)) {
        copy_and_report(NULL, &copy);
        return;
    }
    copiers->copy = &copy;
    copiers->unclaimed = copy.chunks;
    call_threads(copiers, bytes, callers);
    copy_and_report(copiers, &copy);
    copiers->last_end_ns = clock_now_ns();
    copiers->is_taken = false;
}
