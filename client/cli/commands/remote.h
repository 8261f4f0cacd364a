/* remote.h: the daemon and its models, in the forms that the commands work with. */
#pragma once

#include <jansson.h>

#include "cli/commands/commands.h"
#include "cli/inputs.h"

struct remote_model {
    gpud_client *client;
    gpud_model *model;
    struct signature signature; /* Only its inputs. */
    struct port inputs[MAX_PORTS];
};

/* How long each request to a daemon may take. */
uint64_t remote_timeout_us(const struct invocation *call, uint64_t default_us);

/* Opens the model that the first operand names. Close `remote->client` afterwards, even after a
 * failure. */
gpud_status remote_open(const struct invocation *call, struct remote_model *remote,
                        gpud_error *err);

/* One call's inputs: from the files that the other operands name, or else random ones. */
gpud_status remote_make_inputs(const struct invocation *call, const struct remote_model *remote,
                               struct tensors *inputs, gpud_error *err);

/* Frees `text`, which came from the library. The caller releases `*report`. */
gpud_status remote_parse_report(char *text, json_t **report, gpud_error *err);

/* The caller releases `*report`. */
gpud_status remote_report(gpud_client *client, const char *topic, json_t **report, gpud_error *err);

/* One model of the "models" report, or NULL. */
const json_t *remote_find_model(const json_t *report, const char *name);

/* The addresses, with commas between them, if `server` or else $GPUD_SERVER is such a list. */
const char *remote_list(const char *server);
