/* remote.h: the daemon and its models, in the forms that the commands work with. */
#pragma once

#include <jansson.h>

#include "ir/signature.h"

struct remote_model {
    gpud_client *client;
    gpud_model *model;
    struct signature signature; /* Only its inputs. */
    struct port inputs[MAX_PORTS];
};

/* Close `remote->client` afterwards, even after a failure. */
gpud_status remote_open(const char *server, const char *name, struct remote_model *remote,
                        gpud_error *err);

/* The caller releases `*report`. */
gpud_status remote_report(gpud_client *client, const char *topic, json_t **report, gpud_error *err);

/* One model of the "models" report, or NULL. */
const json_t *remote_find_model(const json_t *report, const char *name);

/* The addresses, with commas between them, if `server` or else $GPUD_SERVER is such a list. */
const char *remote_list(const char *server);
