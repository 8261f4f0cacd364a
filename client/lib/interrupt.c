#include "lib/interrupt.h"

#define PERIOD_NS (50 * NS_PER_MS)

static _Thread_local struct interrupt replacement;

void interrupt_replace_for_thread(struct interrupt own)
{
    replacement = own;
}

uint64_t interrupt_due_ns(struct interrupt interrupt)
{
    return interrupt.asked || replacement.asked ? clock_now_ns() + PERIOD_NS : NEVER;
}

bool interrupt_is_asked(struct interrupt interrupt, uint64_t *due_ns)
{
    if (replacement.asked)
        interrupt = replacement;
    if (!interrupt.asked || clock_left_ns(*due_ns) > 0)
        return false;
    bool asked = interrupt.asked(interrupt.context);
    *due_ns = interrupt_due_ns(interrupt);
    return asked;
}

struct timespec wall_time_towards(uint64_t deadline_ns)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return clock_timespec((uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec +
                          min_size(clock_left_ns(deadline_ns), NS_PER_S));
}

gpud_status lock_by(pthread_mutex_t *lock, uint64_t deadline_ns, struct interrupt interrupt,
                    gpud_error *err)
{
    if (pthread_mutex_trylock(lock) == 0)
        return GPUD_OK;
    for (uint64_t ask_ns = interrupt_due_ns(interrupt);;) {
        if (clock_left_ns(deadline_ns) == 0 || interrupt_is_asked(interrupt, &ask_ns))
            return timed_out(err);
        struct timespec until = wall_time_towards(min_size(deadline_ns, ask_ns));
        if (pthread_mutex_timedlock(lock, &until) == 0)
            return GPUD_OK;
    }
}
