/* daemon.h: the daemon's own loop, registry and device thread, inside a fuzzer's process.
 *
 * Thread: the fuzzer's, which turns the loop itself.
 */
#pragma once

#include "server/server.h"

struct fuzz_daemon {
    struct config config; /* Its owner sets the models, before the first start. */
    uv_loop_t loop;
    struct inbox inbox;
    struct stats stats;
    struct registry registry;
    struct device *device;
    struct access_rules access;
    struct server server;
};

/* Once, before the first start. */
void fuzz_daemon_init(struct fuzz_daemon *d);

/* Returns when the models are served. */
void fuzz_daemon_start(struct fuzz_daemon *d);

/* Returns when no other thread is still at work for a client that has gone. Restarts make thread
 * ids wrap, and LeakSanitizer then overlooks a thread with an old id, and reports what only it
 * holds. */
void fuzz_daemon_await_rest(struct fuzz_daemon *d);

/* Checks that the device's memory has all come back. */
void fuzz_daemon_stop(struct fuzz_daemon *d);
