/* repository_op.h: loading a model from the model directory for a client, or unloading it.
 *
 * Thread: the loop.
 * Ownership: it frees itself, after its delivery or repository_op_abandon().
 */
#pragma once

#include "server/oip/service.h"

struct repository_op;

/* Never called from repository_op_start(). */
typedef void repository_op_delivery(void *owner, const gpud_error *outcome);

gpud_status repository_op_start(struct client *client, const char *model, bool unloads,
                                repository_op_delivery *deliver, void *owner,
                                struct repository_op **out, gpud_error *err);

/* It is carried out all the same. */
void repository_op_abandon(struct repository_op *operation);

/* Refuses the parameters that would bring a model's files or its configuration along. */
gpud_status repository_op_check_parameter(const char *key, gpud_error *err);
