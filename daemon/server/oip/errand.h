/* errand.h: loading a model from the model directory for a client, or unloading it.
 *
 * Thread: the loop.
 * Ownership: it frees itself, after its delivery or errand_abandon().
 */
#pragma once

#include "server/oip/service.h"

struct errand;

/* Never called from errand_start(). */
typedef void errand_delivery(void *owner, const gpud_error *outcome);

gpud_status errand_start(struct client *client, const char *model, bool unloads,
                         errand_delivery *deliver, void *owner, struct errand **out,
                         gpud_error *err);

/* It is carried out all the same. */
void errand_abandon(struct errand *errand);

/* Refuses the parameters that would bring a model's files or its configuration along. */
gpud_status errand_check_parameter(const char *key, gpud_error *err);
