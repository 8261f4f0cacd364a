/* lanes.h: the daemon's side of shared-memory lanes: it turns slots into requests, and answers
 * them.
 *
 * Thread: the device thread, unless a function says otherwise.
 * Ownership: a lane belongs to its client.
 */
#pragma once

#include "device/clients/client.h"

/* Thread: the pinner. The caller sends `*memfd` to the client, and closes it. */
gpud_status lanes_add(struct device_client *client, int *memfd, gpud_error *err);

/* Thread: the pinner, as it frees the client. */
void lanes_free(struct device_client *client);

void lanes_stop_polling(struct device_client *client);

/* Admits the requests whose doorbells have rung. Returns false if there were none. */
bool lanes_poll(struct device *device);

/* Lets callers see the answers that have been written since the last time, and wakes them. */
void lanes_publish(struct device *device);

/* Tells clients whether they must ring the bell. Poll once more before sleeping. */
void lanes_set_asleep(struct device *device, bool asleep);
