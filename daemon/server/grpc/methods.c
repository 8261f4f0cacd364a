#include "server/grpc/methods.h"

#include <string.h>

#include "model_config.pb-c.h"
#include "oip.pb-c.h"

#define SERVICE_NAME "inference.GRPCInferenceService"
#define SERVICE "/" SERVICE_NAME "/"

/* Returns NULL once it has failed the turn. */
static void *unpack(struct turn *turn, const ProtobufCMessageDescriptor *type, struct blob *message,
                    enum encoding encoding)
{
    gpud_error err;
    ProtobufCMessage *unpacked = NULL;
    if (encoding == ENCODING_IDENTITY || blob_expand(message, encoding, &err) == GPUD_OK) {
        unpacked = protobuf_c_message_unpack(type, NULL, message->bytes, (uint8_t *)message->data);
        if (!unpacked)
            error_format(&err, GPUD_INVALID, "a message of %zu bytes is not this method's request",
                         message->bytes);
    }
    if (!unpacked)
        turn_fail(turn, &err);
    return unpacked;
}

static void answer(struct turn *turn, struct question question)
{
    const struct method *method = turn->stream->method;
    struct client *client = turn->stream->session->client;
    struct blob reply = client_blob(client);
    gpud_error err;
    json_t *description;
    question.service = client->service;
    gpud_status status = describe(method->describe, &question, &description, &err);
    if (status == GPUD_OK && method->wrapper)
        description = json_pack("{so}", method->wrapper, description);
    if (status == GPUD_OK)
        status = description ? message_pack_json(method->answer, description, &reply, &err)
                             : error_no_memory(&err);
    json_decref(description);
    if (status == GPUD_OK)
        turn_reply(turn, &reply);
    else
        turn_fail(turn, &err);
}

static void method_ask(struct turn *turn, struct blob *message, enum encoding encoding)
{
    Oip__ModelQuestion *asked = unpack(turn, &oip__model_question__descriptor, message, encoding);
    if (asked)
        answer(turn, (struct question){.model = asked->name, asked->version});
    oip__model_question__free_unpacked(asked, NULL);
}

static void method_index(struct turn *turn, struct blob *message, enum encoding encoding)
{
    Oip__IndexQuestion *asked = unpack(turn, &oip__index_question__descriptor, message, encoding);
    if (asked)
        answer(turn, (struct question){.model = "", "", asked->ready});
    oip__index_question__free_unpacked(asked, NULL);
}

static void deliver_repository_op(void *owner, const gpud_error *outcome)
{
    static const Oip__Nothing nothing = OIP__NOTHING__INIT;
    struct turn *turn = owner;
    struct blob reply = client_blob(turn->stream->session->client);
    gpud_error err = *outcome;
    turn->operation = NULL;
    if (err.status == GPUD_OK && message_pack(&nothing.base, &reply, &err) == GPUD_OK)
        turn_reply(turn, &reply);
    else
        turn_fail(turn, &err);
}

static void start_repository_op(struct turn *turn, struct blob *message, enum encoding encoding,
                                bool unloads)
{
    Oip__RepositoryOp *asked = unpack(turn, &oip__repository_op__descriptor, message, encoding);
    if (!asked)
        return;
    gpud_error err;
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < asked->n_parameters; i++)
        status = repository_op_check_parameter(asked->parameters[i]->key, &err);
    if (status == GPUD_OK)
        status = repository_op_start(turn->stream->session->client, asked->model_name, unloads,
                                     deliver_repository_op, turn, &turn->operation, &err);
    if (status != GPUD_OK)
        turn_fail(turn, &err);
    oip__repository_op__free_unpacked(asked, NULL);
}

static void method_load(struct turn *turn, struct blob *message, enum encoding encoding)
{
    start_repository_op(turn, message, encoding, false);
}

static void method_unload(struct turn *turn, struct blob *message, enum encoding encoding)
{
    start_repository_op(turn, message, encoding, true);
}

/* The question's name is a service's. */
static json_t *describe_health(const struct question *question, gpud_error *err)
{
    if (question->model[0] && strcmp(question->model, SERVICE_NAME) != 0) {
        error_format(err, GPUD_NOT_FOUND, "expected the service " SERVICE_NAME " or none");
        return NULL;
    }
    return json_pack("{ss}", "status",
                     service_is_ready(question->service) ? "SERVING" : "NOT_SERVING");
}

static const struct method methods[] = {
    {SERVICE "ModelInfer", RIGHT_INFER, method_infer, .takes_tensors = true},
    {SERVICE "ModelStreamInfer", RIGHT_INFER, method_infer, .takes_tensors = true, .streams = true},
    {"/grpc.health.v1.Health/Check", RIGHT_NONE, method_ask, describe_health,
     &oip__health__descriptor},
    {SERVICE "ServerLive", RIGHT_NONE, method_ask, describe_live, &oip__live__descriptor},
    {SERVICE "ServerReady", RIGHT_NONE, method_ask, describe_ready, &oip__ready__descriptor},
    {SERVICE "ServerMetadata", RIGHT_INFER, method_ask, describe_server, &oip__server__descriptor},
    {SERVICE "ModelReady", RIGHT_INFER, method_ask, describe_model_ready, &oip__ready__descriptor},
    {SERVICE "ModelMetadata", RIGHT_INFER, method_ask, describe_model, &oip__metadata__descriptor},
    {SERVICE "ModelConfig", RIGHT_INFER, method_ask, describe_config,
     &triton__config_reply__descriptor, "config"},
    {SERVICE "ModelStatistics", RIGHT_INFER, method_ask, describe_statistics,
     &oip__statistics__descriptor},
    {SERVICE "RepositoryIndex", RIGHT_INFER, method_index, describe_index, &oip__index__descriptor,
     "models"},
    {SERVICE "RepositoryModelLoad", RIGHT_ADMIN, method_load},
    {SERVICE "RepositoryModelUnload", RIGHT_ADMIN, method_unload},
    {SERVICE "SystemSharedMemoryStatus", RIGHT_INFER, method_ask, describe_no_regions,
     &oip__nothing__descriptor},
    {SERVICE "CudaSharedMemoryStatus", RIGHT_INFER, method_ask, describe_no_regions,
     &oip__nothing__descriptor},
};

const struct method *methods_find(const char *path)
{
    for (size_t i = 0; i < ARRAY_LEN(methods); i++) {
        if (strcmp(path, methods[i].path) == 0)
            return &methods[i];
    }
    return NULL;
}
