/* slot_request.h: the request in one slot of a lane.
 *
 * Each field of the slot is read once, into the daemon's own memory, and only the copy is checked
 * and used. Nothing that the daemon writes to a slot is read back.
 *
 * Thread: the device thread.
 */
#pragma once

#include "device/clients/client.h"
#include "proto/lane.h"

struct slot_request {
    const struct span *lane;
    size_t index;
    void (*answered)(struct slot_request *self);

    size_t input_count;
    struct span room;
    size_t needed_bytes;
    size_t region_count;
    struct client_region *regions[SLOT_TENSORS + 1]; /* Held until the request ends. */
    struct span targets[SLOT_TENSORS];               /* Of the outputs; zeroed for the room. */
    struct request request;
};

/* `answered` is called when the answer is in the slot, but for its state. */
void slot_request_init(struct slot_request *self, const struct span *lane, size_t index,
                       void (*answered)(struct slot_request *self));

/* Fills `request` from the slot, or leaves an error in it. Returns false if the slot held no call,
 * and is answered already. */
bool slot_request_read(struct slot_request *self, struct device_client *client);
