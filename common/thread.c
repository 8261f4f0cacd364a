#include "common/thread.h"

#include <sched.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "common/cgroup.h"
#include "common/clock.h"

gpud_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *argument),
                         void *argument, gpud_error *err)
{
    sigset_t blocked, before;
    sigfillset(&blocked);
    /* A fault must still reach a crash reporter's handler. */
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int code = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code != 0)
        return error_set(err, GPUD_NO_MEMORY, "cannot start the thread %s: %s", name,
                         strerror(code));
    pthread_setname_np(*thread, name);
    return GPUD_OK;
}

void condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void semaphore_wait(sem_t *semaphore, uint64_t spin_ns)
{
    for (const uint64_t until_ns = clock_now_ns() + spin_ns; clock_now_ns() < until_ns;) {
        if (sem_trywait(semaphore) == 0)
            return;
        sched_yield();
    }
    while (sem_wait(semaphore) != 0)
        continue;
}

static struct cgroup_limits limits;
static pthread_once_t limits_once = PTHREAD_ONCE_INIT;

static void read_limits(void)
{
    limits = cgroup_read_limits("/proc/self/cgroup", "/sys/fs/cgroup");
}

int core_count(void)
{
    cpu_set_t cores;
    int64_t count = sched_getaffinity(0, sizeof cores, &cores) == 0
                        ? CPU_COUNT(&cores)
                        : max_i64(sysconf(_SC_NPROCESSORS_ONLN), 1);
    pthread_once(&limits_once, read_limits);
    return (int)min_size((size_t)count, limits.cores);
}

size_t host_memory_bytes(void)
{
    pthread_once(&limits_once, read_limits);
    return min_size((size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE),
                    limits.memory_bytes);
}
