/* handles.h: the numbers by which calls name a model. A handle is pinned to one version, or is
 * aimed at each new one in turn. No number comes twice in 2^32.
 *
 * Thread: one thread, the loop, opens, aims and closes. A model that is taken from a handle must
 * then go through model_retire(), since the device thread may have just found it.
 */
#pragma once

#include "device/device.h"

#define MAX_HANDLES 65536

struct handle_slot {
    _Atomic(struct served_model *) model;
    _Atomic uint32_t handle;
    atomic_bool is_open;

    /* For messages, even once it is closed. */
    _Atomic(const char *) name;
    _Atomic uint64_t pinned_version;
};

/* `name` outlives the device's requests. */
gpud_status handle_open(struct device *device, struct served_model *model, const char *name,
                        bool pinned, uint32_t *handle, gpud_error *err);

/* With NULL, calls are refused until it is aimed again. Both accept the handle 0. */
void handle_aim(struct device *device, uint32_t handle, struct served_model *model);
void handle_close(struct device *device, uint32_t handle);

/* Thread: the loop or the device thread. NULL, with the reason, if calls cannot use the handle. */
struct served_model *handle_find(const struct device *device, uint32_t handle, gpud_error *err);
