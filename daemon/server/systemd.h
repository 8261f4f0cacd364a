/* systemd.h: socket activation, readiness and the watchdog. Without systemd, these do nothing.
 *
 * Thread: the loop.
 * Ownership: the struct and `stats` must last until the loop has ended.
 */
#pragma once

#include <stdbool.h>
#include <uv.h>

#include "device/stats.h"

#define SYSTEMD_MAX_LISTENERS 8

struct systemd {
    uv_timer_t timer; /* It does not keep the loop alive. */
    const struct stats *stats;
    uint64_t watchdog_us;
    bool stalled;
};

/* The listening sockets that systemd handed over, which the caller then owns. Call it before any
 * thread starts, because it changes the environment. */
gpud_status systemd_listeners(int listeners[SYSTEMD_MAX_LISTENERS], size_t *count, gpud_error *err);

/* Puts off the start's timeout for as long as the loop runs. */
void systemd_starting(struct systemd *s, uv_loop_t *loop, const struct stats *stats);

/* From now on, the watchdog is fed while both the loop and the device thread make progress. */
void systemd_ready(struct systemd *s);

/* Before the process replaces itself. */
void systemd_restarting(void);

/* Once, after systemd_starting(). */
void systemd_stopping(struct systemd *s);
