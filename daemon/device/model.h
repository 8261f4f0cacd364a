/* model.h: a model as the device thread serves it: a bounded cache of plans, and the requests that
 * wait for one to be compiled.
 *
 * A model compiles one plan at a time, on a loader, while its other plans go on running.
 *
 * Ownership: the caller owns the struct, the name and the source, until model_clear().
 */
#pragma once

#include "base/list.h"
#include "compiler/compiler.h"
#include "device/device.h"
#include "device/scheduler.h"

#define MAX_PLANS 32 /* For each model. Beyond it, the idle ones go, least recently used first. */

/* How the model's first plan batches. */
struct batching_summary {
    enum batching batching;
    int64_t max_units;
    char reason[]; /* May be empty. */
};

struct served_model {
    /* Fixed. */
    struct device *device;
    const struct source *source;
    uint64_t version;

    /* Any thread may read these. */
    _Atomic(struct batching_summary *) summary; /* NULL until a plan has been compiled. */
    atomic_size_t plan_count, weight_bytes;
    struct model_stats stats;

    /* The device thread's. */
    struct list runners; /* The most recently used first. */
    struct list waiting; /* Requests that no runner serves. */
    struct usage usage;
    bool compiling;
    void *weights; /* A tree, by id. */
};

/* Compiles once, so that refusals come now, and prepares that plan if calls are sure to use it.
 * Call model_clear() even after a failure. Thread: a loader. */
gpud_status model_start(struct served_model *model, struct device *device, const char *name,
                        uint64_t version, const struct source *source, gpud_error *err);

/* Frees the plans of a model that has no requests and is not compiling. Accepts a zeroed struct.
 * Thread: any that may block. */
void model_clear(struct served_model *model);
