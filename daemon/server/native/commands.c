#include "server/native/commands.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "proto/lane.h"

static gpud_status command_hello(struct connection *connection, const Gpud__Request *request,
                                 struct frame *frame, gpud_error *err)
{
    (void)frame;
    const Gpud__Hello *hello = request->hello;
    if (hello->protocol < PROTOCOL_VERSION)
        return error_set(err, GPUD_UNSUPPORTED, "expected protocol %d or later, got %" PRIu32,
                         PROTOCOL_VERSION, hello->protocol);
    const struct access_rules *access = connection->server->access;
    gpud_status status = access_check(access, connection->socket, hello->token, RIGHT_INFER, err);
    if (status != GPUD_OK)
        return status;
    connection->may_administer =
        access_check(access, connection->socket, hello->token, RIGHT_ADMIN, NULL) == GPUD_OK;
    struct attachment bell = NO_ATTACHMENT;
    Gpud__Welcome welcome = GPUD__WELCOME__INIT;
    welcome.protocol = PROTOCOL_VERSION;
    welcome.revision = PROTOCOL_REVISION;
    welcome.release = GPUD_VERSION;
    if (connection->local && hello->lane_layout >= LANE_LAYOUT) {
        status = device_client_open_bell(connection->device_client, &bell.descriptor, err);
        if (status != GPUD_OK)
            return status;
        welcome.lane_layout = LANE_LAYOUT;
        connection->shares_memory = true;
    }
    connection->greeted = true;
    connection->reader.refuses_payloads = false;
    Gpud__Reply reply = reply_to(request->id, GPUD__REPLY__RESULT_WELCOME);
    reply.welcome = &welcome;
    connection_reply(connection, &reply, bell);
    return GPUD_OK;
}

static void describe_port(const struct port *port, Gpud__Port *out)
{
    gpud__port__init(out);
    out->name = (char *)port->name;
    out->dtype = port->dtype;
    out->is_string = port->is_string;
    out->any_rank = port->any_rank;
    out->n_shape = port->any_rank ? 0 : (size_t)port->shape.rank;
    out->shape = (int64_t *)port->shape.dims;
}

/* A classifier's labels can be more than a message may hold. */
static gpud_status attach_strings(struct connection *connection, const struct string_table *strings,
                                  struct attachment *out, gpud_error *err)
{
    if (strings->count == 0)
        return GPUD_OK;
    size_t bytes = 0;
    for (size_t i = 0; i < strings->count; i++)
        bytes += strlen(strings->texts[i]) + 1;
    gpud_status status = connection_new_output(connection, bytes, out, err);
    char *next = out->payload;
    for (size_t i = 0; status == GPUD_OK && i < strings->count; i++)
        next = stpcpy(next, strings->texts[i]) + 1;
    return status;
}

static gpud_status command_open_model(struct connection *connection, const Gpud__Request *request,
                                      struct frame *frame, gpud_error *err)
{
    (void)frame;
    const Gpud__OpenModel *open = request->open_model;
    struct model_version *version;
    Gpud__Model model = GPUD__MODEL__INIT;
    gpud_status status =
        registry_find(connection->server->registry, open->name, open->version, &version, err);
    if (status == GPUD_OK && version->from_start &&
        version->served.version <= open->ephemeral_version)
        status = error_set(err, GPUD_LOST,
                           "model '%s' lost version %" PRIu64 " when the daemon restarted; load it "
                           "again, or open the model again to use version %" PRIu64,
                           open->name, open->ephemeral_version, version->served.version);
    if (status == GPUD_OK)
        status = model_version_handle(version, open->version != 0, &model.handle, err);
    if (status != GPUD_OK)
        return status;

    const struct signature *signature = &version->served.source->signature;
    size_t inputs = signature->input_count;
    Gpud__Port ports[2 * MAX_PORTS], *pointers[2 * MAX_PORTS];
    for (size_t i = 0; i < inputs + signature->output_count; i++) {
        pointers[i] = &ports[i];
        describe_port(i < inputs ? &signature->inputs[i] : &signature->outputs[i - inputs],
                      &ports[i]);
    }
    model.n_inputs = inputs;
    model.inputs = pointers;
    model.n_outputs = signature->output_count;
    model.outputs = pointers + inputs;
    if (!version->triton) /* A config.pbtxt may change the ports. */
        model.structure = (char *)onnx_summarize(version->onnx).structure;
    struct attachment strings = NO_ATTACHMENT;
    status = attach_strings(connection, &signature->strings, &strings, err);
    if (status != GPUD_OK)
        return status;
    Gpud__Reply reply = reply_to(request->id, GPUD__REPLY__RESULT_MODEL);
    reply.model = &model;
    connection_reply(connection, &reply, strings);
    return GPUD_OK;
}

static const struct command {
    command_function *run;
    bool needs_shared_memory;
    bool answers_at_once;
    bool administers;
} commands[] = {
    [GPUD__REQUEST__COMMAND_HELLO] = {command_hello},
    [GPUD__REQUEST__COMMAND_REPORT] = {command_report, .answers_at_once = true},
    [GPUD__REQUEST__COMMAND_OPEN_MODEL] = {command_open_model, .answers_at_once = true},
    [GPUD__REQUEST__COMMAND_INFER] = {command_infer},
    [GPUD__REQUEST__COMMAND_CANCEL] = {command_cancel, .answers_at_once = true},
    [GPUD__REQUEST__COMMAND_ALLOC_TENSOR] = {command_alloc_tensor},
    [GPUD__REQUEST__COMMAND_FREE_TENSOR] = {command_free_tensor},
    [GPUD__REQUEST__COMMAND_UPLOAD] = {command_copy},
    [GPUD__REQUEST__COMMAND_DOWNLOAD] = {command_copy},
    [GPUD__REQUEST__COMMAND_OPEN_LANE] = {command_open_lane, .needs_shared_memory = true},
    [GPUD__REQUEST__COMMAND_ADD_REGION] = {command_add_region, .needs_shared_memory = true},
    [GPUD__REQUEST__COMMAND_REMOVE_REGION] = {command_remove_region, .needs_shared_memory = true},
    [GPUD__REQUEST__COMMAND_PROFILE] = {command_profile, .administers = true},
    [GPUD__REQUEST__COMMAND_LOAD] = {command_change_model, .administers = true},
    [GPUD__REQUEST__COMMAND_PUSH_WEIGHTS] = {command_change_model, .administers = true},
    [GPUD__REQUEST__COMMAND_SNAPSHOT] = {command_change_model, .administers = true},
    [GPUD__REQUEST__COMMAND_UNLOAD] = {command_change_model, .administers = true},
};

static gpud_status run(struct connection *connection, const Gpud__Request *request,
                       struct frame *frame, gpud_error *err)
{
    size_t number = (size_t)request->command_case;
    const struct command *command = number < ARRAY_LEN(commands) ? &commands[number] : NULL;
    if (!command || !command->run)
        return error_set(err, GPUD_UNSUPPORTED, "gpud %s does not know this command", GPUD_VERSION);
    if (command->administers && !connection->may_administer)
        return access_refuse_admin(err);
    if (command->needs_shared_memory && !connection->shares_memory)
        return error_set(err, GPUD_UNSUPPORTED, "this connection has no shared memory");
    if (!frame->payload)
        return connection_explain_drop(connection, frame, err);
    /* One read can bring hundreds of short requests with long replies, so the limit is also checked
     * for each request. */
    if (command->answers_at_once && connection->unsent_bytes > 2 * MAX_HELD_BYTES)
        return error_set(err, GPUD_BUSY, "%s of replies wait for this client to read them",
                         bytes_label(connection->unsent_bytes).chars);
    return command->run(connection, request, frame, err);
}

gpud_status commands_run(struct connection *connection, struct frame *frame, gpud_error *err)
{
    Gpud__Request *request =
        gpud__request__unpack(NULL, frame->header.message_bytes, frame->message);
    if (!request)
        return error_set(err, GPUD_INVALID, "a message of %" PRIu32 " bytes is not a Request",
                         frame->header.message_bytes);
    gpud_status status = GPUD_OK;
    if (connection->greeted == (request->command_case == GPUD__REQUEST__COMMAND_HELLO))
        status = error_set(err, GPUD_INVALID, "Hello must come first, and only once");
    else if (run(connection, request, frame, err) != GPUD_OK)
        connection_refuse(connection, request->id, err);
    /* One try at the token for each connection. */
    if (!connection->greeted && status == GPUD_OK)
        connection_close(connection);
    gpud__request__free_unpacked(request, NULL);
    return status;
}
