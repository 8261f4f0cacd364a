/* interrupt.h: lets a thread cut its own waits short, as gpud_connect_options describes.
 *
 * Thread: any.
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>

#include "common/clock.h"
#include "common/error.h"

struct interrupt {
    int (*asked)(void *context); /* May be NULL. */
    void *context;
};

#define NO_INTERRUPT ((struct interrupt){0})

/* For a thread of the library's: from now on it asks this, whichever interrupt it is given. */
void interrupt_replace_for_thread(struct interrupt own);

/* When a wait that begins now must first be broken to ask. */
uint64_t interrupt_due_ns(struct interrupt interrupt);

/* Asks, if that is due, and then moves `*due_ns` on. Hold no lock that a reply needs. */
bool interrupt_is_asked(struct interrupt interrupt, uint64_t *due_ns);

/* For the timed waits of locks and semaphores, since ThreadSanitizer does not know the ones that
 * take a clock. The wall clock may jump, so this is at most a second ahead. */
struct timespec wall_time_towards(uint64_t deadline_ns);

/* GPUD_TIMEOUT if the deadline or the interrupt comes before the lock is had. */
gpud_status lock_by(pthread_mutex_t *lock, uint64_t deadline_ns, struct interrupt interrupt,
                    gpud_error *err);

#define timed_out(err) \
    error_set(err, GPUD_TIMEOUT, "the deadline passed before the daemon answered")
