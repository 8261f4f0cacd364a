/* stats.h: the numbers that the daemon keeps about itself.
 *
 * Thread: any may read, and never waits. Each number is exact, but two that are read one after the
 * other may be from different moments. Only the loop walks or changes the lists.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/macros.h"
#include "gpud/gpud.h"

#define STATUS_COUNT (GPUD_LOST + 1)
#define HISTOGRAM_BOUNDS 25

/* counts[i] is the number of values above 2^(i-1) steps and up to 2^i steps; the last count is of
 * all greater ones. A step is a microsecond for times, and a unit for batches. */
struct histogram {
    _Atomic uint64_t counts[HISTOGRAM_BOUNDS + 1];
    _Atomic uint64_t sum; /* In nanoseconds, or in units. */
};

/* Written by the device thread alone, but for the compiles. */
struct model_stats {
    const char *name;
    struct model_stats *next;
    _Atomic uint64_t requests[STATUS_COUNT]; /* Those that have ended, by outcome. */
    _Atomic uint64_t batches, units;
    _Atomic uint64_t mixed_batches; /* Those of them that it shared with other weights. */
    _Atomic uint64_t batches_ahead; /* Those that were launched before their calls came. */
    _Atomic uint64_t overflows;     /* Requests that left fp16's range, and were run again. */
    _Atomic uint64_t cache_hits, cache_misses; /* Units that the result cache spared, or did not. */
    _Atomic uint64_t request_run_ns;           /* Each batch's time, once for each request in it. */
    _Atomic uint64_t compiles, compile_ns, evictions;
    _Atomic uint64_t tunings; /* Plans that are compiled ahead, or tuned, or queued for that. */
    _Atomic uint64_t input_bytes, padding_bytes; /* Of the batches' inputs; the first has both. */
    struct histogram queue_time;  /* Of each request, from its arrival to its first batch. */
    struct histogram run_time;    /* Of each batch. */
    struct histogram batch_units; /* Of each batch. */
};

/* What one connection holds. */
struct client_stats {
    _Atomic uint64_t tensors, tensor_bytes, waiting_allocations;
    _Atomic uint64_t pinned_bytes;

    /* The loop's. */
    struct client_stats *next, **link; /* `link` is what points to this. */
    uint64_t id;
    int pid;       /* 0 if it is not known. */
    char name[16]; /* The process's, in printable ASCII. May be empty. */
};

static inline bool client_stats_hold_any(const struct client_stats *client)
{
    return client->tensors > 0 || client->waiting_allocations > 0 || client->pinned_bytes > 0;
}

struct stats {
    struct model_stats *models; /* Those that are ready, in the order of their names. */
    _Atomic uint64_t pool_used_bytes, pool_reserved_bytes, pool_limit_bytes;
    _Atomic uint64_t plan_host_bytes;
    _Atomic uint64_t device_allocations; /* Calls of the backend's allocate(). */
    _Atomic uint64_t tensor_bytes, tensor_limit_bytes, waiting_allocations;
    struct client_stats *clients; /* Of the native protocol, the newest first. */
    uint64_t last_client;         /* The newest id. */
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
