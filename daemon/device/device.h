/* device.h: the device thread, which owns the backend, the pool and the scheduler; and the threads
 * that do its blocking work.
 *
 * Thread: any but the device thread, unless a function says otherwise.
 */
#pragma once

#include "backend/backend.h"
#include "device/stats.h"
#include "device/task.h"

struct device;
struct served_model;

struct device_options {
    gpud_status (*open_backend)(const struct backend_options *options, struct backend **out,
                                gpud_error *err);
    struct backend_options backend;
    size_t memory_limit_bytes;        /* 0: all of the device's. */
    size_t plan_reserve_bytes;        /* What tensors leave free. 0: an eighth of the limit. */
    size_t client_memory_limit_bytes; /* For one client's tensors. 0: none. */
    size_t client_pinned_limit_bytes; /* 0: a quarter of the host's memory. */
    size_t plan_host_limit_bytes;     /* What plans keep in host memory. 0: the default. */
    uint64_t compile_timeout_ms;      /* 0: the default. */
    size_t queue_limit;        /* Past this many open requests, clients get only an equal share. */
    uint64_t batch_timeout_ms; /* A batch that takes longer loses the device. 0: the default. */
    struct task *on_lost;      /* Run by the device thread, once, if the device fails for good. */
};

/* Returns once the backend is open. `stats` outlives the device. */
gpud_status device_start(const struct device_options *options, struct stats *stats,
                         struct device **out, gpud_error *err);

/* After every client is released and every model is cleared. Accepts NULL. */
void device_stop(struct device *device);

struct backend *device_backend(const struct device *device);

/* These hand a task to the device thread, to a loader, or to the thread that pins memory, which
 * never waits behind a compiler. Thread: any. */
void device_post(struct device *device, struct task *task);
void device_post_to_loader(struct device *device, struct task *task);
void device_post_to_pinner(struct device *device, struct task *task);

/* Runs `work` on the device thread, and returns when it has. Never from the loop. */
void device_call(struct device *device, void (*work)(void *argument), void *argument);

/* Has a call found the device lost? `on_lost` may not have run yet. */
bool device_is_lost(const struct device *device);

/* Call it every DEVICE_WATCH_MS, from one thread. Returns false if the device thread is hung, in
 * which case `on_lost` will not run. */
#define DEVICE_WATCH_MS 250
bool device_watch(struct device *device);

/* Refuses requests from now on. The device thread runs `drained` when it holds none, and nothing
 * is compiling. One at a time. */
void device_drain(struct device *device, struct task *drained);

/* Drains, and waits for it. */
void device_settle(struct device *device);
