/* describe.h: the protocol's questions that are answered at once.
 *
 * An answer is the JSON that HTTP sends. Its keys are also the field names of gRPC's messages.
 *
 * Thread: the loop.
 * Ownership: the caller frees the answer.
 */
#pragma once

#include <jansson.h>

#include "server/oip/service.h"

struct question {
    const struct service *service;
    const char *model, *version; /* Empty if not given. */
    bool ready_only;             /* For the index. */
};

/* Returns NULL with `err` set; or, if there is no memory, with `err` as it was. */
typedef json_t *describe_function(const struct question *question, gpud_error *err);

describe_function describe_live, describe_ready, describe_server;
describe_function describe_model_ready, describe_model, describe_config, describe_statistics;
describe_function describe_index;

/* For the extensions that gpud lacks: no region of shared memory exists, and all else fails. */
describe_function describe_no_regions, describe_unimplemented;

gpud_status describe(describe_function *function, const struct question *question, json_t **answer,
                     gpud_error *err);
