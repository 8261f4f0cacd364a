/* Opening a model, and opening it again on a new link. */
#include <stdlib.h>
#include <string.h>

#include "common/signature.h"
#include "lib/client.h"

static gpud_status copy_ports(gpud_model *model, Gpud__Port *const *ports, size_t count,
                              gpud_port **out, gpud_error *err)
{
    if (count > MAX_PORTS)
        return bad_reply(err);
    *out = region_alloc(&model->memory, count + 1, sizeof **out);
    if (!*out)
        return error_no_memory(err);
    for (size_t i = 0; i < count; i++) {
        const Gpud__Port *from = ports[i];
        gpud_port *port = &(*out)[i];
        port->name = region_strdup(&model->memory, from->name);
        if (!port->name)
            return error_no_memory(err);
        port->dtype = (gpud_dtype)from->dtype;
        port->is_string = from->is_string != 0;
        port->rank = from->any_rank || from->n_shape > GPUD_MAX_RANK ? -1 : (int32_t)from->n_shape;
        for (int32_t axis = 0; axis < port->rank; axis++)
            port->shape[axis] = from->shape[axis];
    }
    return GPUD_OK;
}

static gpud_status learn_strings(gpud_model *model, const struct frame *frame, gpud_error *err)
{
    size_t bytes = frame->header.payload_bytes, count = 0;
    const char *next = region_copy(&model->memory, frame->payload, bytes);
    for (size_t i = 0; next && i < bytes; i++)
        count += next[i] == '\0';
    const char **texts = region_alloc(&model->memory, count, sizeof *texts);
    if (!next || !texts)
        return error_no_memory(err);
    for (size_t i = 0; i < count; i++, next += strlen(next) + 1)
        texts[i] = next;
    return string_table_init(&model->strings, texts, count, &model->memory, err);
}

static gpud_status learn_ports(gpud_model *model, const struct pending *answer, gpud_error *err)
{
    const Gpud__Model *described = answer->reply->model;
    model->input_count = described->n_inputs;
    model->output_count = described->n_outputs;
    if (described->structure[0] &&
        !(model->structure = region_strdup(&model->memory, described->structure)))
        return error_no_memory(err);
    gpud_status status =
        copy_ports(model, described->inputs, described->n_inputs, &model->inputs, err);
    if (status == GPUD_OK && answer->frame.header.payload_bytes > 0)
        status = learn_strings(model, &answer->frame, err);
    if (status != GPUD_OK)
        return status;
    return copy_ports(model, described->outputs, described->n_outputs, &model->outputs, err);
}

static bool same_ports(const gpud_port *ours, size_t count, Gpud__Port *const *theirs,
                       size_t their_count)
{
    for (size_t i = 0; count == their_count && i < count; i++) {
        if (strcmp(ours[i].name, theirs[i]->name) != 0 || ours[i].dtype != theirs[i]->dtype)
            return false;
    }
    return count == their_count;
}

/* Calls name ports by position, so a restarted daemon's model must have the same ones. */
static gpud_status check_ports(const gpud_model *model, const Gpud__Model *described,
                               gpud_error *err)
{
    if (same_ports(model->inputs, model->input_count, described->inputs, described->n_inputs) &&
        same_ports(model->outputs, model->output_count, described->outputs, described->n_outputs))
        return GPUD_OK;
    return error_set(
        err, GPUD_INVALID,
        "model '%s' has other inputs or outputs than when it was opened; open it again",
        model->name);
}

gpud_status model_handle(gpud_model *model, struct link *link, uint64_t deadline_ns,
                         uint32_t *handle, gpud_error *err)
{
    if (remote_id_get(&model->handle, link, handle))
        return GPUD_OK;
    Gpud__OpenModel open = GPUD__OPEN_MODEL__INIT;
    open.name = (char *)model->name;
    open.version = model->version;
    uint64_t answered = model->answered[link->route];
    open.ephemeral_version = answered % 2 ? answered / 2 : 0;
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case = GPUD__REQUEST__COMMAND_OPEN_MODEL;
    request.open_model = &open;
    struct pending answer;
    gpud_status status = link_ask(link, &request, NO_PAYLOAD, -1, deadline_ns, &answer, err);
    if (status == GPUD_OK && answer.reply->result_case != GPUD__REPLY__RESULT_MODEL)
        status = bad_reply(err);
    if (status == GPUD_OK)
        status = model->inputs ? check_ports(model, answer.reply->model, err)
                               : learn_ports(model, &answer, err);
    if (status == GPUD_OK) {
        *handle = answer.reply->model->handle;
        model->answered[link->route] = 0;
        remote_id_set(&model->handle, link, *handle);
    }
    pending_free(&answer);
    return status;
}

static gpud_status open_model(gpud_model *model, const char *name, gpud_error *err)
{
    model->name = region_strdup(&model->memory, name);
    if (!model->name)
        return error_no_memory(err);
    uint64_t deadline_ns = client_deadline(model->client);
    struct link *link;
    uint32_t handle;
    gpud_status status;
    do {
        status = client_link(model->client, deadline_ns, &link, err);
        if (status == GPUD_OK)
            status = model_handle(model, link, deadline_ns, &handle, err);
    } while (client_should_retry(link, status, deadline_ns));
    return status;
}

gpud_status gpud_model_open(gpud_client *client, const char *name,
                            const gpud_model_options *options, gpud_model **model, gpud_error *err)
{
    if (model)
        *model = NULL;
    if (!client || !name || !model)
        return missing(err, "client, name or model");
    gpud_model_options chosen = {0};
    gpud_status status = options_read(options, &chosen, sizeof chosen, 0, err);
    if (status != GPUD_OK)
        return status;
    gpud_model *made = calloc(1, sizeof *made);
    if (!made)
        return error_no_memory(err);
    made->client = client;
    made->version = chosen.version;
    client_adopt(client, &client->models, &made->in_client);
    status = open_model(made, name, err);
    if (status == GPUD_OK)
        *model = made;
    else
        gpud_model_close(made);
    return status;
}

void gpud_model_close(gpud_model *model)
{
    if (!model)
        return;
    client_forget(model->client, &model->in_client);
    region_free(&model->memory);
    free(model);
}

size_t gpud_model_input_count(const gpud_model *model)
{
    return model ? model->input_count : 0;
}

size_t gpud_model_output_count(const gpud_model *model)
{
    return model ? model->output_count : 0;
}

const gpud_port *gpud_model_input(const gpud_model *model, size_t index)
{
    return index < gpud_model_input_count(model) ? &model->inputs[index] : NULL;
}

const gpud_port *gpud_model_output(const gpud_model *model, size_t index)
{
    return index < gpud_model_output_count(model) ? &model->outputs[index] : NULL;
}

const char *gpud_model_structure(const gpud_model *model)
{
    return model ? model->structure : NULL;
}

int64_t gpud_string_code(const char *text, size_t bytes)
{
    return string_code(text, text ? bytes : 0);
}

const char *gpud_model_string(const gpud_model *model, int64_t code)
{
    return model ? string_table_find(&model->strings, code) : NULL;
}
