/* pretend_gpu.h: the CPU backend, made to behave as a GPU does, and to misbehave on command.
 *
 * It has four streams, does a batch's work only when it is polled, and reaches its own and pinned
 * memory at addresses that the host cannot use. Its new memory starts with POISON. There is one at
 * a time.
 */
#pragma once

#include <stdatomic.h>

#include "backend/backend.h"

#define POISON 0xa5

struct pretend_gpu {
    /* Commands. */
    atomic_bool hold_batches, hold_prepares, hold_copies, lost;
    atomic_bool is_failing; /* It is lost once one more batch has ended. */
    atomic_bool has_tiers, declines_quick;
    atomic_bool misses_gates; /* A batch that was launched ahead has given up when it is opened. */
    atomic_bool makes_trials, hold_trials; /* It makes them while prepares are held. */
    atomic_long allocations_left; /* Of any kind of memory. The one at which it is 0 fails. */

    /* What has happened. */
    atomic_long allocations, launches, prepares, copies, pins;
    atomic_long quick_executables, quick_launches, running_batches, trials, disturbed_trials;
    atomic_long launches_ahead, withdrawals;
    atomic_long last_units;
    atomic_int last_stream;
    _Atomic(char *) last_input, last_output; /* The first of each, as the host sees them. */
};

extern struct pretend_gpu gpu;

gpud_status pretend_gpu_open(const struct backend_options *options, struct backend **out,
                             gpud_error *err);
