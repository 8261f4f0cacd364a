#include "server/systemd.h"

#include <inttypes.h>
#include <string.h>
#include <systemd/sd-daemon.h>

#include "common/clock.h"
#include "common/error.h"
#include "common/log.h"

#define EXTEND_EVERY_MS 5000
#define EXTEND_BY_US "30000000"
#define PINGS_PER_PERIOD 4

gpud_status systemd_listeners(int listeners[SYSTEMD_MAX_LISTENERS], size_t *count, gpud_error *err)
{
    int given = sd_listen_fds(true);
    if (given < 0)
        return error_set(err, GPUD_INVALID, "cannot take the sockets of LISTEN_FDS: %s",
                         strerror(-given));
    if (given > SYSTEMD_MAX_LISTENERS)
        return error_set(err, GPUD_INVALID, "systemd passed %d sockets; the limit is %d", given,
                         SYSTEMD_MAX_LISTENERS);
    for (int i = 0; i < given; i++) {
        listeners[i] = SD_LISTEN_FDS_START + i;
        if (sd_is_socket(listeners[i], AF_UNSPEC, SOCK_STREAM, true) <= 0)
            return error_set(err, GPUD_INVALID,
                             "descriptor %d from systemd is not a listening stream socket; the "
                             "socket unit needs ListenStream= and Accept=no",
                             listeners[i]);
    }
    *count = (size_t)given;
    return GPUD_OK;
}

static void extend_timeout(uv_timer_t *timer)
{
    (void)timer;
    sd_notify(false, "STATUS=Loading models\nEXTEND_TIMEOUT_USEC=" EXTEND_BY_US);
}

static void feed_watchdog(uv_timer_t *timer)
{
    struct systemd *s = CONTAINER_OF(timer, struct systemd, timer);
    uint64_t stalled_us = stats_stalled_ns(s->stats, clock_now_ns()) / NS_PER_US;
    bool stalled = stalled_us > s->watchdog_us / 2;
    if (!stalled)
        sd_notify(false, "WATCHDOG=1");
    else if (!s->stalled)
        log_error("the device has made no progress for %" PRIu64
                  " ms; unless it does, systemd's watchdog will end the daemon",
                  stalled_us / 1000);
    s->stalled = stalled;
}

void systemd_starting(struct systemd *s, uv_loop_t *loop, const struct stats *stats)
{
    *s = (struct systemd){.stats = stats};
    uv_timer_init(loop, &s->timer);
    uv_unref((uv_handle_t *)&s->timer);
    extend_timeout(&s->timer);
    uv_timer_start(&s->timer, extend_timeout, EXTEND_EVERY_MS, EXTEND_EVERY_MS);
}

void systemd_ready(struct systemd *s)
{
    uv_timer_stop(&s->timer);
    sd_notify(false, "READY=1\nSTATUS=Serving");
    if (sd_watchdog_enabled(false, &s->watchdog_us) > 0) {
        uint64_t every_ms = s->watchdog_us / 1000 / PINGS_PER_PERIOD + 1;
        uv_timer_start(&s->timer, feed_watchdog, 0, every_ms);
    }
}

void systemd_restarting(void)
{
    sd_notifyf(false, "RELOADING=1\nSTATUS=The device was lost\nMONOTONIC_USEC=%" PRIu64,
               clock_now_ns() / NS_PER_US);
}

void systemd_stopping(struct systemd *s)
{
    sd_notify(false, "STOPPING=1\nSTATUS=Stopping");
    uv_close((uv_handle_t *)&s->timer, NULL);
}
