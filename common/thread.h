/* thread.h: starting threads, spinning, and the size of the host. */
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "common/error.h"

#define CACHE_LINE 64

/* The new thread takes no signals. `name` has at most 15 characters. */
gpud_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *argument),
                         void *argument, gpud_error *err);

/* A condition whose timed waits follow clock_now_ns(). */
void condition_init(pthread_cond_t *condition);

/* Polls for `spin_ns` before it sleeps, which spares the poster a system call and the waiter the
 * time to wake. Meanwhile it yields to any other thread that wants its core. */
void semaphore_wait(sem_t *semaphore, uint64_t spin_ns);

/* The cores and the memory that this process may use, within its control groups' limits. */
int core_count(void);
size_t host_memory_bytes(void);

/* With so few cores, a thread that polls takes one that others need. */
#define CRAMPED_CORES 2

/* One turn of a spinning loop. */
static inline void spin_pause(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
