/* request.h: one call of a model, however it came.
 *
 * Thread: its origin fills it on any thread. From request_submit() until finish() it is the
 * device thread's.
 * Ownership: the origin embeds it, and keeps the tensors' memory until finish().
 */
#pragma once

#include "common/signature.h"
#include "device/clients/tensors.h"
#include "device/plans/needs.h"
#include "device/scheduling/cached_calls.h"
#include "device/scheduling/scheduler.h"
#include "device/task.h"

struct device_client;
struct request;
struct runner;
struct served_model;

struct span {
    char *host;   /* NULL for bytes that are only on the device. */
    char *device; /* The same bytes as the device sees them; NULL if it cannot. */
    size_t bytes;
};

/* A part of a pinned region, unless it would not fit. */
gpud_status span_cut(struct span whole, uint64_t offset, uint64_t bytes, struct span *out,
                     gpud_error *err);

struct request_output {
    size_t port;
    size_t max_bytes;
    bool on_device; /* Then place() leaves it alone. */
    gpud_dtype dtype;
    struct shape shape;
    struct span span;
};

/* An input or output that lies in a device tensor. */
struct device_operand {
    uint64_t handle, offset;
    size_t port;
    bool is_output;

    /* The device thread's own. */
    struct tensor *tensor;
    char *memory;
    struct bounce_buffer *bounce_buffer;
    struct request *request;
    struct blank_waiter waiter;
    bool fills_blank; /* It writes the whole of a tensor that was never zeroed. */
};

/* Both run on the device thread. */
struct request_ops {
    /* The outputs now have types, shapes and sizes. Gives their spans addresses. */
    gpud_status (*place)(struct request *request, gpud_error *err);

    /* Hands the request back, with its outcome in `error`. */
    void (*finish)(struct request *request);
};

struct request {
    const struct request_ops *ops;
    struct device_client *client;
    struct served_model *model; /* NULL if the handle was wrong. It may be gone after finish(). */
    uint64_t timeout_us;        /* 0: none. */
    uint64_t id;                /* The origin's choice, for device_client_cancel(). */
    int priority;               /* GPUD_PRIORITY_*. Any other is refused. */
    bool retried;               /* It was lost once, so it runs with nothing beside it. */
    bool is_seeded;             /* Its draws then depend only on `seed`. */
    uint64_t seed;
    bool was_lost;    /* Its GPUD_INTERNAL means that the device failed while it ran. */
    bool comes_again; /* Its failure only asks for another try, and is not counted. */

    const _Atomic uint32_t
        *copied_steps; /* As a slot's, until all the inputs are there. Or NULL. */

    struct argument *arguments;
    struct span *inputs;
    size_t output_count;
    struct request_output *outputs;          /* In the caller's order. */
    struct request_output **outputs_by_port; /* NULL where one is not wanted. */
    size_t device_operand_count;
    struct device_operand *device_operands;
    size_t allocated_bytes; /* Of the five arrays together. */

    uint64_t version; /* These two are the model's. */
    bool is_ephemeral;

    /* The device thread's own. */
    struct task task;
    struct list in_device, in_client, in_model, in_arriving;
    struct runner *runner;
    struct fit fit;
    int64_t units; /* Those that it runs. */
    struct job job;
    int copies;            /* Those under way, for its device tensors or the result cache. */
    bool overflowed;       /* In its present run, a value left the range of fp16. */
    bool follows_overflow; /* That was so in the run before. */
    bool awaits_compile;
    bool outgrew; /* With `overflowed`: it was a size that exceeded its bound instead. */
    struct plan_needs needs;
    uint64_t arrival_ns;

    gpud_error error;
    struct lookup lookup;
};

/* For a request that has a model. */
#define request_signature(request) (&(request)->model->source->signature)

/* Leaves an error in the request, and is false. */
#define request_refuse(request, ...) (error_format(&(request)->error, __VA_ARGS__), false)

/* Starts a request in a struct that is zeroed or has finished, and allocates only if the model has
 * more ports than the last. These leave their failures in the request's `error`. */
bool request_begin(struct request *request, struct device_client *client, uint32_t handle,
                   size_t input_count);

/* On the event loop, call request_submit() in the same turn as either of these, unless the caller
 * holds the model. */
bool request_begin_on(struct request *request, struct device_client *client,
                      struct served_model *model, size_t input_count);

/* `shape` is read only if `rank` is valid. */
bool request_set_input(struct request *request, size_t port, uint32_t dtype, size_t rank,
                       const int64_t *shape, struct span data);

bool request_want_output(struct request *request, size_t port, size_t max_bytes);

/* Says that a port lies in a device tensor. An input must also be set, with a span that has only a
 * size. An output must be marked as wanted first. */
void request_use_device_tensor(struct request *request, bool is_output, size_t port,
                               uint64_t handle, uint64_t offset);

/* Submit a request even if it has failed already, so that the failure is counted. */
void request_submit(struct request *request);

/* Frees the arrays. */
void request_free(struct request *request);
