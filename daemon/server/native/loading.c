/* The commands that change models: Load, PushWeights, Snapshot and Unload. */
#include <inttypes.h>
#include <stdlib.h>

#include "proto/tensor.h"
#include "server/native/commands.h"

struct loading_job {
    struct model_change change;
    struct connection *connection;
    uint64_t id;
    size_t weight_bytes;
    struct kept_frame frame;
    struct model_settings settings;
    struct region memory;
};

static void free_job(struct loading_job *job)
{
    onnx_free(job->change.original);
    region_free(&job->memory);
    free(job);
}

static void answer(struct model_change *change)
{
    struct loading_job *job = CONTAINER_OF(change, struct loading_job, change);
    Gpud__Loaded loaded = GPUD__LOADED__INIT;
    loaded.version = change->version;
    Gpud__Reply reply =
        reply_to(job->id, change->kind == CHANGE_UNLOAD ? GPUD__REPLY__RESULT__NOT_SET
                                                        : GPUD__REPLY__RESULT_LOADED);
    reply.loaded = &loaded;
    if (change->error.status == GPUD_OK)
        connection_reply(job->connection, &reply, NO_ATTACHMENT);
    else
        connection_refuse(job->connection, job->id, &change->error);
    connection_free_frame(job->connection, job->frame);
    connection_end_job(job->connection, job->weight_bytes);
    free_job(job);
}

static gpud_status read_settings(struct loading_job *job, const Gpud__Settings *given,
                                 gpud_error *err)
{
    if (!given)
        return GPUD_OK;
    gpud_load_options options = {.flags = given->reproducible ? GPUD_LOAD_REPRODUCIBLE : 0,
                                 .result_cache = given->result_cache,
                                 .precision = given->precision,
                                 .max_batch = given->max_batch,
                                 .batch_delay_us = given->batch_delay_us,
                                 .priority = given->priority,
                                 .keep_versions = given->keep_versions,
                                 .warm_up = given->warm_up};
    return model_settings_read(&options, &job->settings, err);
}

static gpud_status read_weight(const Gpud__Weight *weight, const struct frame *frame,
                               struct named_tensor *out, gpud_error *err)
{
    const Gpud__Tensor *tensor = weight->tensor;
    uint64_t payload_bytes = frame->header.payload_bytes;
    if (!tensor || tensor->offset > payload_bytes || tensor->bytes > payload_bytes - tensor->offset)
        return error_set(err, GPUD_INVALID, "it does not lie in the payload of %" PRIu64 " bytes",
                         payload_bytes);
    out->dtype = (gpud_dtype)tensor->dtype;
    out->data = frame->payload + tensor->offset;
    return tensor_check(out->dtype, (int64_t)tensor->n_shape, tensor->shape, tensor->bytes,
                        &out->shape, err);
}

static gpud_status read_push(struct loading_job *job, const Gpud__PushWeights *push,
                             const struct frame *frame, gpud_error *err)
{
    struct named_tensor *weights = region_alloc(&job->memory, push->n_weights, sizeof *weights);
    gpud_status status = weights ? read_settings(job, push->settings, err) : error_no_memory(err);
    for (size_t i = 0; status == GPUD_OK && i < push->n_weights; i++) {
        weights[i].name = region_strdup(&job->memory, push->weights[i]->name);
        status = weights[i].name ? read_weight(push->weights[i], frame, &weights[i], err)
                                 : error_no_memory(err);
        if (status != GPUD_OK)
            error_prefix(err, "weight '%.200s'", push->weights[i]->name);
    }
    job->change =
        (struct model_change){CHANGE_PUSH, push->name, .weights = weights,
                              .weight_count = push->n_weights, .persists = !push->no_persist};
    return status;
}

/* A snapshot has its original's settings, but for those that cost time or memory at once. */
static gpud_status read_snapshot(struct loading_job *job, const Gpud__Snapshot *snapshot,
                                 gpud_error *err)
{
    job->change =
        (struct model_change){CHANGE_SNAPSHOT, snapshot->name, .persists = !snapshot->no_persist};
    struct model_version *original;
    gpud_status status = read_settings(job, snapshot->settings, err);
    if (status == GPUD_OK)
        status = registry_find(job->connection->server->registry, snapshot->original,
                               snapshot->version, &original, err);
    if (status != GPUD_OK)
        return status;
    if (original->triton)
        return error_set(err, GPUD_UNSUPPORTED,
                         "model '%s' has a config.pbtxt, which a snapshot cannot keep",
                         snapshot->original);
    struct model_settings settings = original->settings;
    settings.result_cache_bytes = 0;
    settings.warm_up[0] = '\0';
    model_settings_apply(&settings, &job->settings);
    job->settings = settings;
    job->change.original = onnx_share(original->onnx);
    return GPUD_OK;
}

static gpud_status read_change(struct loading_job *job, const Gpud__Request *request,
                               const struct frame *frame, gpud_error *err)
{
    if (request->command_case == GPUD__REQUEST__COMMAND_PUSH_WEIGHTS)
        return read_push(job, request->push_weights, frame, err);
    if (request->command_case == GPUD__REQUEST__COMMAND_SNAPSHOT)
        return read_snapshot(job, request->snapshot, err);
    if (request->command_case == GPUD__REQUEST__COMMAND_UNLOAD) {
        job->change =
            (struct model_change){CHANGE_UNLOAD, request->unload->name, request->unload->version};
        return GPUD_OK;
    }
    job->change = (struct model_change){CHANGE_LOAD, request->load->name, .onnx = frame->payload,
                                        .onnx_bytes = frame->header.payload_bytes,
                                        .persists = !request->load->no_persist};
    return read_settings(job, request->load->settings, err);
}

gpud_status command_change_model(struct connection *connection, const Gpud__Request *request,
                                 struct frame *frame, gpud_error *err)
{
    struct loading_job *job = malloc(sizeof *job);
    if (!job)
        return error_no_memory(err);
    *job = (struct loading_job){.connection = connection, .id = request->id};
    gpud_status status = read_change(job, request, frame, err);
    job->change.name = region_strdup(&job->memory, job->change.name);
    if (status == GPUD_OK && !job->change.name)
        status = error_no_memory(err);
    if (status != GPUD_OK) {
        free_job(job);
        return status;
    }
    job->change.settings = &job->settings;
    job->change.done = answer;
    job->frame = connection_keep_frame(job->connection, frame);

    /* One large load must not stop the connection's calls from being read, but a second does. */
    size_t bytes = sizeof *job + job->memory.used_bytes + frame->header.message_bytes +
                   frame->header.payload_bytes;
    job->weight_bytes = min_size(bytes, MAX_HELD_BYTES / 2);
    connection_begin_job(connection, job->weight_bytes);
    registry_change(connection->server->registry, &job->change);
    return GPUD_OK;
}
