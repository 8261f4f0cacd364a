/* registry.h: the daemon's models, by name.
 *
 * Thread: the loop, but for the loading itself. Nothing changes after registry_publish().
 */
#pragma once

#include "device/model.h"
#include "models/directory.h"
#include "onnx/onnx.h"

struct model_entry {
    struct model_file file;
    gpud_status status; /* Of its loading. */
    char *error;        /* Unless that is GPUD_OK. NULL if even the message did not fit. */
    uint32_t handle;    /* If it is ready. */
    struct onnx_model *onnx;
    struct served_model served;

    struct registry *registry;
    struct task load;
};

struct registry {
    struct model_entry *entries; /* In the order of their names. */
    size_t count, ready_count;

    struct device *device;
    struct served_model **ready;
    struct task *loaded;
    atomic_size_t loads_left;
    atomic_bool cancelled;
    struct region memory;
};

/* Lists the folder into a zeroed registry. Without a folder, there are no models. */
gpud_status registry_scan(struct registry *registry, const char *folder, gpud_error *err);

/* Loads every model on the device's loaders. The thread that ends the last load runs `loaded`. */
void registry_load(struct registry *registry, struct device *device, struct task *loaded);

/* Loads that have not begun will be skipped. */
void registry_cancel(struct registry *registry);

/* After `loaded`: hands the models that are ready to the device and to `stats`. */
void registry_publish(struct registry *registry, struct stats *stats);

/* Finds a model that is ready. Version 0 means any. One that failed to load gives that failure. */
gpud_status registry_find(const struct registry *registry, const char *name, uint64_t version,
                          const struct model_entry **out, gpud_error *err);

const char *model_entry_error(const struct model_entry *entry);

/* After `loaded`, if loading began, and once the device has settled. */
void registry_free(struct registry *registry);
