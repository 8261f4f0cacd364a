/* idle_spin.h: how long the device thread goes on polling after its last work.
 *
 * Polling spares a caller the cost of waking the thread. But where every core is busy, as when
 * NumPy's threads spin, the kernel may put both on one core. The caller then runs only once the
 * thread sleeps, and each call costs a whole spin. So if work keeps coming soon after the thread
 * has given up, it gives up early for a while.
 *
 * Thread: device thread only.
 */
#pragma once

#include "common/thread.h"

/* After this many futile spins in a row, that many are short. */
#define MAX_FUTILE_SPINS 3
#define SHORT_SPINS 32

struct idle_spin {
    uint64_t full_ns, short_ns;
    int futile_spins, short_spins_left;
};

static inline struct idle_spin idle_spin_make(uint64_t full_ns, uint64_t short_ns)
{
    return (struct idle_spin){core_count() > CRAMPED_CORES ? full_ns : short_ns, short_ns};
}

static inline uint64_t idle_spin_limit_ns(const struct idle_spin *spin)
{
    return spin->short_spins_left > 0 ? spin->short_ns : spin->full_ns;
}

/* Work came while the thread polled. */
static inline void idle_spin_note_success(struct idle_spin *spin)
{
    spin->futile_spins = spin->short_spins_left = 0;
}

static inline void idle_spin_note_sleep(struct idle_spin *spin, uint64_t slept_ns)
{
    if (spin->short_spins_left > 0)
        spin->short_spins_left--;
    else if (slept_ns >= spin->full_ns)
        spin->futile_spins = 0;
    else if (spin->futile_spins < MAX_FUTILE_SPINS - 1)
        spin->futile_spins++;
    else
        spin->short_spins_left = SHORT_SPINS;
}
