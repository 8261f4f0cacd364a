/* watch.h: what stops a compile that has taken too long, or that nobody waits for any more. */
#pragma once

#include <stdatomic.h>

#include "common/clock.h"
#include "common/error.h"

struct compile_watch {
    atomic_bool cancelled; /* Any thread may set it. */
    uint64_t deadline_ns;
};

/* Fails once the compile should stop. `watch` may be NULL. */
static inline gpud_status compile_watch_check(const struct compile_watch *watch, gpud_error *err)
{
    if (watch && watch->cancelled)
        return error_set(err, GPUD_CANCELLED, "nobody waits for the compile any more");
    if (watch && clock_now_ns() > watch->deadline_ns)
        return error_set(err, GPUD_UNSUPPORTED, "compiling takes longer than the compile-timeout");
    return GPUD_OK;
}
