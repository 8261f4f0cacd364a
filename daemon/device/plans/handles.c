#include "device/plans/handles.h"

#include <inttypes.h>

#include "device/plans/model.h"
#include "device/state.h"

static struct handle_slot *slot_of(const struct device *device, uint32_t handle)
{
    return &device->handles[handle % MAX_HANDLES];
}

gpud_status handle_open(struct device *device, struct served_model *model, const char *name,
                        bool pinned, uint32_t *handle, gpud_error *err)
{
    for (size_t tries = 0; tries < MAX_HANDLES; tries++) {
        uint32_t next = ++device->last_handle;
        struct handle_slot *slot = slot_of(device, next);
        if (next == 0 || slot->is_open)
            continue;
        /* The handle is written before the model, and handle_find() reads them in the opposite
         * order, so an old handle never finds the new model. */
        slot->handle = next;
        slot->is_open = true;
        slot->name = name;
        slot->pinned_version = pinned ? model->version : 0;
        slot->model = model;
        *handle = next;
        return GPUD_OK;
    }
    return error_set(err, GPUD_NO_MEMORY, "%d models and versions are open, which is the limit",
                     MAX_HANDLES);
}

void handle_aim(struct device *device, uint32_t handle, struct served_model *model)
{
    if (handle)
        slot_of(device, handle)->model = model;
}

void handle_close(struct device *device, uint32_t handle)
{
    if (!handle)
        return;
    slot_of(device, handle)->is_open = false;
    slot_of(device, handle)->model = NULL;
}

struct served_model *handle_find(const struct device *device, uint32_t handle, gpud_error *err)
{
    const struct handle_slot *slot = slot_of(device, handle);
    struct served_model *model = slot->model;
    bool known = handle != 0 && slot->handle == handle;
    if (known && model)
        return model;

    const char *name = slot->name;
    uint64_t version = slot->pinned_version;
    if (!known || !name)
        error_format(err, GPUD_NOT_FOUND, "no model has the handle %" PRIu32, handle);
    else if (version)
        error_format(err, GPUD_NOT_FOUND, "model '%s' no longer has version %" PRIu64, name,
                     version);
    else if (slot->is_open)
        error_format(err, GPUD_NOT_FOUND, "model '%s' is not loaded any more", name);
    else
        error_format(
            err, GPUD_INVALID,
            "model '%s' has other inputs or outputs than when it was opened; open it again", name);
    return NULL;
}
