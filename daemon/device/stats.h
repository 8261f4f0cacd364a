/* stats.h: the numbers that the daemon keeps about itself.
 *
 * Thread: any may read, and never waits. Each number is exact, but two that are read one after the
 * other may be from different moments. Only the loop walks or changes the list of models.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/macros.h"
#include "gpud/gpud.h"

#define STATUS_COUNT (GPUD_LOST + 1)
#define HISTOGRAM_BOUNDS 25

/* counts[i] is the number of values above 2^(i-1) steps and up to 2^i steps; the last count is of
 * all greater ones. A step is a microsecond for times, and a unit for batches. */
struct histogram {
    _Atomic uint64_t counts[HISTOGRAM_BOUNDS + 1];
    _Atomic uint64_t sum; /* In nanoseconds, or in units. */
};

/* Written by the device thread alone. */
struct model_stats {
    const char *name;
    struct model_stats *next;
    _Atomic uint64_t requests[STATUS_COUNT]; /* Those that have ended, by outcome. */
    _Atomic uint64_t batches, units;
    _Atomic uint64_t request_run_ns; /* Each batch's time, once for each request in it. */
    struct histogram queue_time;     /* Of each request, from its arrival to its first batch. */
    struct histogram run_time;       /* Of each batch. */
    struct histogram batch_units;    /* Of each batch. */
};

struct stats {
    struct model_stats *models; /* Those that are ready, in the order of their names. */
    _Atomic uint64_t pool_used_bytes, pool_reserved_bytes, pool_limit_bytes;
    _Atomic uint64_t device_allocations; /* Calls of the backend's allocate(). */
    _Atomic uint64_t pinned_bytes;
    _Atomic uint64_t connections; /* Open ones, of the native protocol. */
    _Atomic uint64_t restarts;    /* Of this process, each after a lost device. */

    /* When the device thread was last seen to make progress, by clock_now_ns(); 0 while it sleeps
     * for want of work. */
    _Atomic uint64_t heartbeat_ns;
};

/* For a number with one writer: cheaper than an atomic addition. */
static inline void counter_add(_Atomic uint64_t *counter, uint64_t amount)
{
    uint64_t before = atomic_load_explicit(counter, memory_order_relaxed);
    atomic_store_explicit(counter, before + amount, memory_order_relaxed);
}

static inline void histogram_add(struct histogram *h, uint64_t value, uint64_t step)
{
    uint64_t steps = (value + step - 1) / step;
    size_t bucket = steps <= 1 ? 0 : (size_t)(64 - __builtin_clzll(steps - 1));
    counter_add(&h->counts[min_size(bucket, HISTOGRAM_BOUNDS)], 1);
    counter_add(&h->sum, value);
}

/* How long the device thread has had work and made no progress with it. */
static inline uint64_t stats_stalled_ns(const struct stats *stats, uint64_t now_ns)
{
    uint64_t seen_ns = stats->heartbeat_ns;
    return seen_ns && seen_ns < now_ns ? now_ns - seen_ns : 0;
}
