/* state.h: what the parts of the device thread share, and what they call of one another.
 *
 * Thread: device thread only, unless a field or function says otherwise.
 */
#pragma once

#include <stdalign.h>

#include "common/thread.h"
#include "device/device.h"
#include "device/memory/alloc_queue.h"
#include "device/plans/cache.h"
#include "device/plans/pause.h"
#include "device/plans/tensor_room.h"
#include "device/scheduling/copy_list.h"
#include "device/scheduling/launch_ahead.h"
#include "device/scheduling/plan_groups.h"
#include "device/scheduling/request.h"
#include "device/workers.h"

/* A launch, with the arrays that it points to. */
struct staged_launch {
    struct launch work;
    void *inputs[MAX_PORTS], *outputs[MAX_PORTS];
    void *const *unit_inputs[MAX_PORTS], *const *unit_outputs[MAX_PORTS];
};

struct stream {
    struct runner *runner; /* That of the batch's first share. NULL while it is free. */
    struct mixer *mixer;   /* NULL unless the batch is mixed. */
    uint64_t launched_ns;
    struct span staging;
    int64_t launched_units; /* Fewer than the batch's, if the result cache had some. */
    int64_t launched_share_units[MAX_MIXED_UNITS];
    bool has_device_operands, uses_cache;
    bool staged_outputs[MAX_PORTS];
    bool is_copying;  /* Its inputs are still on their way to the staging. */
    bool is_emptying; /* The device is done, and its outputs are on their way from there. */
    bool was_ahead;   /* Its batch was launched ahead, and has been let through the gate. */
    struct batch batch;
    struct staged_launch staged;
    struct copy_list copies; /* To the staging, after the launch to result caches, and at last from
                                the staging. */
    struct result_pin pins[MAX_MIXED_UNITS]; /* For each share, the entries that it fills. */
};

struct watch {
    struct task loss;
    uint64_t seen_ns, still_looks; /* The heartbeat, and how often it has been the same. */
};

struct device {
    /* Fixed once the device serves; any thread may read them. */
    struct device_options options;
    struct backend *backend;
    struct stats *stats;
    struct workers *loaders, *pinner, *wakers, *copiers, *row_helpers;
    struct handle_slot *handles; /* MAX_HANDLES of them. */
    size_t pinned_limit_bytes;
    uint64_t batch_timeout_ns;
    pthread_t thread;
    int epoll; /* The alarm, and the clients' bells. */
    int alarm; /* An eventfd, for those who post while the thread is asleep. */

    /* Any thread. */
    alignas(CACHE_LINE) struct mailbox mailbox;
    atomic_bool asleep;
    struct task drain, *drain_asker;
    struct watch watch; /* device_watch()'s. */

    /* The loop's. */
    uint32_t last_handle;
    uint64_t clients_made;

    /* Loaders, under the lock. */
    alignas(CACHE_LINE) pthread_mutex_t staging_lock;
    struct list stagings;

    alignas(CACHE_LINE) struct pool pool;
    uint64_t ageing_ns; /* When the pool is next aged. */
    struct alloc_queue alloc_queue;
    struct tensor_room tensor_room;
    uint64_t last_tensor; /* The newest handle. */
    struct list arenas;
    struct pause pause;
    struct scheduler scheduler;
    struct launch_ahead ahead;
    struct plan_cache plans;
    struct plan_groups groups;
    struct list requests; /* The open ones. */
    struct list
        arriving; /* Those of them that have a plan, and whose inputs are still being copied. */
    uint64_t expiry_ns;         /* None of them is to be failed as late before this. */
    struct list lanes;          /* Those that are polled. */
    struct list answered_lanes; /* Those with answers that their callers have yet to see. */
    size_t open_requests, busy_clients, compiles, copies;
    size_t recent_concurrency; /* A peak of open_requests that decays. */
    uint64_t now_ns, seed, batches_made;
    uint64_t unseen_ns; /* How long a request that is admitted now is taken to have waited. */
    int running_batches;
    struct stream *isolated; /* Has a retried request, which waits for the others or runs alone. */
    size_t isolations;       /* Since a restart. */
    uint64_t isolations_paid_ns; /* When the allowance of further ones will be full again. */
    struct task *drained;        /* To be run when nothing is open. */
    bool draining, lost, stopping;
    struct stream streams[MAX_STREAMS];
    struct tensor *recent_tensors[RECENT_TENSORS]; /* By handle: a cache of the clients' trees. */
};

static inline int stream_index(const struct device *device, const struct stream *stream)
{
    return (int)(stream - device->streams);
}

/* request_life.c */

/* Takes a request that has its inputs, or an error. Its finish() is called exactly once. */
void request_admit(struct request *request);

/* Places the outputs of a request that the runner's plan matches, and queues it. */
void request_enqueue(struct request *request, struct runner *runner);

/* Queues a request whose outputs are placed, once its inputs have come. */
void request_schedule(struct request *request);

/* Its own, or else its model's. */
int request_priority(const struct request *request);

/* Drops what still waits of it. It ends, with its first error, once none of it runs. */
void request_fail(struct request *request, const gpud_error *err);

/* A unit of it, in a batch that has yet to end, has this fault of its plan. After an overflow of
 * fp16, all of it is run again in tf32. Any other fault fails it. */
void request_fault(struct request *request, uint32_t fault);

/* Ends it if nothing of it waits or runs. */
void request_settle(struct request *request);

/* One of its `copies` has ended, with this outcome. */
void request_copied(struct request *request, const gpud_error *outcome);

/* Fails the requests that still wait at their deadlines, whatever they wait for. */
void requests_expire(struct device *device);

extern const gpud_error request_late, request_cancelled, device_lost, device_stopping;

/* model.c and model_route.c */

/* Enqueues the request on a plan of its model, at once or after a compile. */
void model_route(struct request *request);

/* Applies the model's settings to a plan that was just compiled. Thread: the one that did it. */
void model_fit_plan(struct served_model *model, struct plan *plan);

/* Thread: the one that starts the model, and then the device thread. */
void model_add_runner(struct served_model *model, struct runner *runner);

/* arrivals.c */

/* Queues the units whose inputs have come since the last time. False if there were none. */
bool arrivals_poll(struct device *device);

/* streams.c */

/* Each returns whether it did anything. */
bool streams_launch(struct device *device);
bool streams_advance_copies(struct device *device);
bool streams_poll(struct device *device);

/* Has the backend ended what it began on the stream at `since_ns`? This may lose the device. */
bool stream_has_ended(struct device *device, const struct stream *stream, uint64_t since_ns);

/* Gives the device up. What it was running fails as GPUD_INTERNAL, and all that comes after as
 * GPUD_UNAVAILABLE, so that a caller can tell whether its request may be the cause. */
void streams_lose(struct device *device, const gpud_error *cause);
