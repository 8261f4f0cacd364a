/* pause.h: lets a tuner time kernels with no batch beside them, and lets batches run in between.
 *
 * A pause begins when the running batches have ended. That wait is its cost, so it then stays open
 * for further trials in proportion. After it, batches get a turn.
 */
#pragma once

#include <semaphore.h>

#include "device/device.h"

/* The device thread's. A zeroed struct is no pause. */
struct pause {
    sem_t *waiter; /* Of a tuner whose trial is due. */
    bool is_open, has_trial;
    uint64_t asked_ns; /* Unless 0, no batch has started since. */
    uint64_t opened_ns, ends_ns, trial_ns, next_ns;
};

/* What backends get in a binding. Thread: any. */
struct device_call device_call_of(struct device *device);

/* Moves the pause on, and says whether batches must wait. Thread: device thread, in every turn. */
bool pause_holds_batches(struct device *device);
