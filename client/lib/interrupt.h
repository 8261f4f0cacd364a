/* interrupt.h: lets a caller cut its own waits short, as gpud_connect_options describes. */
#pragma once

#include <stdbool.h>

#include "base/clock.h"

#define INTERRUPT_PERIOD_NS (50 * NS_PER_MS)

struct interrupt {
    int (*asked)(void *context); /* May be NULL. */
    void *context;
};

/* When a wait that begins now must first be broken to ask. */
static inline uint64_t interrupt_due_ns(struct interrupt interrupt)
{
    return interrupt.asked ? clock_now_ns() + INTERRUPT_PERIOD_NS : NEVER;
}

/* Asks, if that is due, and then moves `*due_ns` on. Hold no lock that a reply needs. */
static inline bool interrupt_is_asked(struct interrupt interrupt, uint64_t *due_ns)
{
    if (!interrupt.asked || clock_left_ns(*due_ns) > 0)
        return false;
    bool asked = interrupt.asked(interrupt.context);
    *due_ns = interrupt_due_ns(interrupt);
    return asked;
}
