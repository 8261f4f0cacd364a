/* pinned.h: host memory that the device can reach.
 *
 * Thread: loaders and the pinner, since pinning and unpinning block.
 */
#pragma once

#include "device/device.h"
#include "device/scheduling/request.h"

/* The daemon's own. */
gpud_status pinned_alloc(struct device *device, size_t bytes, struct span *out, gpud_error *err);

/* Accepts a zeroed span. */
void pinned_free(struct device *device, struct span span);

/* The rest count against a client's limit, and are for the pinner alone. */

/* A new memfd that cannot change its size. The caller closes it. */
gpud_status pinned_share(struct device_client *client, size_t bytes, struct span *out, int *memfd,
                         gpud_error *err);

/* A client's memfd, once its type, seals and size are checked. The caller closes it. */
gpud_status pinned_adopt(struct device_client *client, int memfd, size_t bytes, struct span *out,
                         gpud_error *err);

/* Accepts a zeroed span. */
void pinned_disown(struct device_client *client, struct span span);
