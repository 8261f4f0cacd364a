/* The backend of gpud-faulty, a daemon for tests: the real one, made to fail on command.
 *
 * SIGUSR1 poisons the context in the next batch, and SIGUSR2 while nothing runs. So does a batch
 * whose first input, one float32 for each unit, holds one of the magic numbers below. A GPU really
 * traps or spins; the CPU pretends. With GPUD_FAULTY_AT_START set, it is poisoned from the start.
 *
 * With GPUD_FAULTY_LEAKS set, it does none of that, but leaks host and device memory with each
 * plan.
 */
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/log.h"
#include "gpu_fault.h"

#define POISONS 666001.0F /* A kernel traps. */
#define STICKS 666002.0F  /* A kernel does not end. */
#define HANGS 666003.0F   /* The launch does not return. */
#define REFUSES 666004.0F /* The launch finds the context poisoned. */
#define FAILS 666005.0F   /* The launch fails, and the device is unharmed. */

#define LEAK_BYTES (2 * MIB)

static const struct backend_ops *real;
static bool on_gpu, is_stuck, loss_is_told;
static atomic_bool poison_is_due, is_poisoned, is_poisoned_unseen;

static void on_signal(int number)
{
    *(number == SIGUSR1 ? &poison_is_due : &is_poisoned_unseen) = true;
}

static bool holds(const struct launch *work, float magic)
{
    const float *values = work->inputs[0];
    for (int64_t i = 0; i < work->units; i++) {
        if (values[i] == magic)
            return true;
    }
    return false;
}

static gpud_status tell(gpud_status status)
{
    loss_is_told = status == GPUD_UNAVAILABLE;
    return status;
}

static void check_not_lost(const char *operation)
{
    if (loss_is_told) {
        log_error("%s was called after the device was lost", operation);
        abort();
    }
}

static gpud_status launch(struct backend *self, struct executable *executable, int stream,
                          const struct launch *work, gpud_error *err)
{
    check_not_lost("launch");
    while (holds(work, HANGS))
        pause();
    if (holds(work, REFUSES))
        return tell(error_set(err, GPUD_UNAVAILABLE, "a launch is refused, as asked"));
    if (holds(work, FAILS))
        return error_set(err, GPUD_INTERNAL, "a launch fails, as asked");
    bool sticks = holds(work, STICKS);
    bool poisons =
        holds(work, POISONS) || (poison_is_due && atomic_exchange(&poison_is_due, false));
    if (!on_gpu) {
        is_stuck |= sticks;
        is_poisoned |= poisons;
    } else if ((sticks || poisons) && gpu_fault(self, stream, sticks, err) != GPUD_OK) {
        log_error("cannot inject a fault: %s", err->message);
        abort();
    }
    return tell(real->launch(self, executable, stream, work, err));
}

static gpud_status poll_stream(struct backend *self, int stream, bool *done, gpud_error *err)
{
    check_not_lost("poll");
    *done = false;
    if (is_poisoned)
        return tell(error_set(err, GPUD_UNAVAILABLE, "the context is poisoned, as asked"));
    return is_stuck ? GPUD_OK : tell(real->poll(self, stream, done, err));
}

static bool is_lost(const struct backend *self)
{
    return is_poisoned_unseen || (real->is_lost && real->is_lost(self));
}

/* No counter of the daemon's sees it. The blocks stay reachable, so no sanitizer does either. */
static gpud_status prepare_and_leak(struct backend *self, const struct plan *plan,
                                    const struct binding *binding, struct executable **out,
                                    gpud_error *err)
{
    static _Atomic(void *) newest;
    gpud_status status = real->prepare(self, plan, binding, out, err);
    void **host = malloc(LEAK_BYTES);
    if (host) {
        memset(host, 1, LEAK_BYTES);
        real->allocate(self, LEAK_BYTES, &host[1], NULL);
        host[0] = atomic_exchange(&newest, host);
    }
    return status;
}

/* The linker sends the daemon's call here. NOLINTBEGIN(bugprone-reserved-identifier) */
__typeof__(backend_open) __real_backend_open, __wrap_backend_open;

gpud_status __wrap_backend_open(const struct backend_options *options, struct backend **out,
                                gpud_error *err)
{
    static struct backend_ops ops;
    gpud_status status = __real_backend_open(options, out, err);
    if (status != GPUD_OK)
        return status;
    real = (*out)->ops;
    on_gpu = real->is_lost != NULL;
    ops = *real;
    (*out)->ops = &ops;
    if (getenv("GPUD_FAULTY_LEAKS")) {
        ops.prepare = prepare_and_leak;
        return GPUD_OK;
    }
    ops.launch = launch;
    ops.launch_ahead = NULL; /* Every batch must pass through launch(). */
    ops.poll = poll_stream;
    ops.is_lost = is_lost;
    signal(SIGUSR1, on_signal);
    signal(SIGUSR2, on_signal);
    is_poisoned_unseen = getenv("GPUD_FAULTY_AT_START") != NULL;
    return GPUD_OK;
}
/* NOLINTEND(bugprone-reserved-identifier) */
