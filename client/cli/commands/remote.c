#include "cli/commands/remote.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

uint64_t remote_timeout_us(const struct invocation *call, uint64_t default_us)
{
    return call->timeout_s > 0 ? (uint64_t)(call->timeout_s * 1e6) + 1 : default_us;
}

gpud_status remote_open(const struct invocation *call, struct remote_model *remote, gpud_error *err)
{
    const char *name = call->operands.words[0];
    gpud_connect_options options = {sizeof options, .timeout_us = remote_timeout_us(call, 0)};
    gpud_status status = gpud_connect(call->server, &options, &remote->client, err);
    if (status == GPUD_OK)
        status = gpud_model_open(remote->client, name, NULL, &remote->model, err);
    if (status != GPUD_OK)
        return status;

    size_t count = gpud_model_input_count(remote->model);
    if (max_size(count, gpud_model_output_count(remote->model)) > MAX_PORTS)
        return error_set(err, GPUD_UNSUPPORTED, "model '%s' has over %d inputs or outputs", name,
                         MAX_PORTS);
    for (size_t i = 0; i < count; i++) {
        const gpud_port *declared = gpud_model_input(remote->model, i);
        struct port *port = &remote->inputs[i];
        *port = (struct port){declared->name, declared->dtype, .any_rank = declared->rank < 0,
                              .is_string = declared->is_string};
        port->shape.rank = port->any_rank ? 0 : declared->rank;
        memcpy(port->shape.dims, declared->shape, sizeof declared->shape);
    }
    remote->signature = (struct signature){.input_count = count, .inputs = remote->inputs};
    return GPUD_OK;
}

gpud_status remote_make_inputs(const struct invocation *call, const struct remote_model *remote,
                               struct tensors *inputs, gpud_error *err)
{
    const size_t file_count = call->operands.count - 1;
    if (file_count == 0)
        return inputs_make_up(&remote->signature, max_i64(call->rows, 1), inputs, err);
    return inputs_read(&remote->signature, call->operands.words + 1, file_count, inputs, err);
}

gpud_status remote_report(gpud_client *client, const char *topic, json_t **report, gpud_error *err)
{
    char *text;
    gpud_status status = gpud_report(client, topic, &text, err);
    return status == GPUD_OK ? remote_parse_report(text, report, err) : status;
}

gpud_status remote_parse_report(char *text, json_t **report, gpud_error *err)
{
    json_error_t cause;
    *report = json_loads(text, 0, &cause);
    gpud_free(text);
    if (!*report)
        return error_set(err, GPUD_INTERNAL, "the daemon's report is not JSON: %s", cause.text);
    return GPUD_OK;
}

const json_t *remote_find_model(const json_t *report, const char *name)
{
    const json_t *model;
    size_t index;
    json_array_foreach (json_object_get(report, "models"), index, model) {
        if (strcmp(report_text(model, "name"), name) == 0)
            return model;
    }
    return NULL;
}

const char *remote_list(const char *server)
{
    server = server ? server : getenv("GPUD_SERVER");
    return server && strchr(server, ',') && access(server, F_OK) != 0 ? server : NULL;
}
