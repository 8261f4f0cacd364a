/* tuning.h: the two tiers. A runner starts on its backend's quick executable where the tuned one
 * would be slow to make. A tuner then makes that, and it takes over between batches.
 *
 * Ownership: a tuning holds its model from being queued until it ends.
 */
#pragma once

#include "common/list.h"
#include "device/device.h"

struct runner;

/* A load that has taken this long starts on the quick tier, so that it is ready within 3 s. */
#define LOAD_PATIENCE_NS (2 * NS_PER_S)

/* How long whoever wants a runner waits for its tuned executable. */
struct patience {
    uint64_t until_ns; /* On clock_now_ns()'s clock. With NEVER, there is no quick one. */
    const struct compile_watch *watch; /* Ends the wait with an error. May be NULL. */
    bool is_unwanted;                  /* Its tuning is put off until it gets a call. */
};

/* A part of a runner. It is the device thread's, but for what a running tuner reads. */
struct tuning {
    enum {
        TUNING_IDLE,
        TUNING_QUEUED,
        TUNING_RUNNING,
    } state;
    bool is_quick;       /* The runner's executable is. */
    uint64_t awaited_ns; /* Until then a load waits, so it starts however many others run. */
    uint64_t calls;      /* Those on the quick tier that it has had room for. */
    uint64_t retry_ns;
    struct list in_cache;
    struct task task;
    struct compile_watch watch;
    struct pool_block *scratch;
    gpud_error error;
};

/* Would the plan start on the quick tier, if nobody waited? Thread: any that may block. */
bool tuning_is_needed(struct device *device, const struct plan *plan);

/* Gives a new runner, whose weights are in place, its first executable. Takes `scratch`.
 * Thread: the one that makes the runner. */
gpud_status tuning_prepare(struct runner *runner, struct pool_block *scratch,
                           struct patience patience, gpud_error *err);

/* Each returns once the runner has no tuning: the first starts it now if it is queued, and the
 * second cancels it. Thread: any that may block. */
void tuning_finish(struct runner *runner);
void tuning_stop(struct runner *runner);

/* Waits until a running tuning has given back its memory. False if none runs. Likewise. */
bool tunings_await_memory(struct device *device);

/* For each call on the quick tier that it has room for. The plan with the most is tuned first, and
 * a tuning that found no memory is tried again. Thread: device thread. */
void tuning_note_call(struct runner *runner);

/* These cancel a runner's, and those of a model or, with NULL, all. Thread: device thread. */
void tuning_cancel(struct runner *runner);
void tunings_cancel(struct device *device, const struct served_model *model);
