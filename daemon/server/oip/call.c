#include "server/oip/call.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "device/plans/model.h"
#include "server/clients.h"
#include "server/oip/classify.h"
#include "server/oip/datatype.h"
#include "server/oip/match.h"
#include "server/oip/models.h"
#include "server/oip/parameters.h"
#include "server/oip/sequence.h"
#include "server/oip/strings.h"

/* Up to this, a step costs the loop about as much as handing it to a worker and back would. */
#define MAX_LOOP_EFFORT_NS (200 * NS_PER_US)
#define EXPAND_NS_PER_BYTE 2
#define OUTPUT_ALIGNMENT 8

/* ---- Moving from step to step ---- */

static void on_loop(struct task *task)
{
    struct oip_call *call = CONTAINER_OF(task, struct oip_call, task);
    call->next(call);
}

static void return_to_loop(struct oip_call *call)
{
    call->task.run = on_loop;
    inbox_post(call->client->service->server->inbox, &call->task);
}

static bool goes_on(const struct oip_call *call)
{
    return call->request.error.status == GPUD_OK && !call->abandoned;
}

static void on_worker(struct task *task)
{
    struct oip_call *call = CONTAINER_OF(task, struct oip_call, task);
    if (goes_on(call))
        call->step->run(call, &call->request.error);
    return_to_loop(call);
}

/* The step is passed over after a failure. `next` runs on the loop in any case. */
static void take_step(struct oip_call *call, const struct call_step *step,
                      void (*next)(struct oip_call *call))
{
    uint64_t effort_ns = goes_on(call) ? step->effort_ns(call) : 0;
    if (effort_ns > MAX_LOOP_EFFORT_NS) {
        call->step = step;
        call->next = next;
        call->task.run = on_worker;
        service_post(call->client->service, &call->task, effort_ns);
        return;
    }
    if (goes_on(call))
        step->run(call, &call->request.error);
    next(call);
}

/* ---- The steps, last first ---- */

static void deliver(struct oip_call *call)
{
    struct client *client = call->client;
    if (!call->abandoned)
        call->ops->deliver(call);
    blob_free(&call->output_data);
    blob_free(&call->classes);
    blob_free(&call->reply);
    for (size_t i = 0; i < call->output_count; i++)
        json_decref(call->outputs[i].labels);
    if (call->string_source)
        model_drop(call->string_source);
    request_free(&call->request);
    region_free(&call->memory);
    budget_give(&client->budget, call->charged_bytes);
    free(call);
    client_drop(client);
}

static void encode(struct oip_call *call)
{
    take_step(call, &call->ops->encode, deliver);
}

static void classify(struct oip_call *call)
{
    call->on_device = false;
    sequence_leave(call);
    blob_free(&call->body);
    take_step(call, &classification, encode);
}

static gpud_status place(struct request *request, gpud_error *err)
{
    struct oip_call *call = CONTAINER_OF(request, struct oip_call, request);
    size_t bytes = 0;
    for (size_t i = 0; i < request->output_count; i++)
        bytes += request->outputs[i].on_device
                     ? 0
                     : align_up(request->outputs[i].span.bytes, OUTPUT_ALIGNMENT);
    struct blob *data = &call->output_data;
    blob_free(data);
    gpud_status status = blob_reserve(data, bytes, err);
    if (status != GPUD_OK) {
        error_prefix(err, "outputs of %s", bytes_label(bytes).chars);
        return status;
    }
    for (size_t i = 0; i < request->output_count; i++) {
        if (request->outputs[i].on_device)
            continue;
        request->outputs[i].span.host = data->data + data->bytes;
        data->bytes += align_up(request->outputs[i].span.bytes, OUTPUT_ALIGNMENT);
    }
    return GPUD_OK;
}

static void finish(struct request *request)
{
    return_to_loop(CONTAINER_OF(request, struct oip_call, request));
}

static gpud_status find_model(struct oip_call *call, struct model_view *model, gpud_error *err)
{
    struct client *client = call->client;
    gpud_status status = models_find(client->service, call->model, call->version, model, err);
    if (status == GPUD_OK && !client->device_client &&
        (client->device_client = device_client_new(client->service->server->device)))
        clients_note_user(client->device_client, client->socket);
    return status == GPUD_OK && !client->device_client ? error_no_memory(err) : status;
}

static void submit(struct oip_call *call)
{
    struct request *request = &call->request;
    struct model_view model;
    call->next = classify;
    if (call->abandoned || !call->model || find_model(call, &model, &request->error) != GPUD_OK) {
        return_to_loop(call);
        return;
    }
    const struct sequence_spec *sequences = model.triton ? model.triton->sequences : NULL;
    if (sequences && goes_on(call) && !sequence_join(call, &model) && goes_on(call)) {
        call->next = submit;
        call->task.run = on_loop;
        return;
    }
    /* A request that could not be decoded goes on too, to be counted against its model. */
    gpud_error failure;
    failure.status = request->error.status;
    if (failure.status != GPUD_OK)
        failure = request->error;
    struct device_client *shared = sequence_device_client(call);
    bool begun = request_begin_on(request, shared ? shared : call->client->device_client,
                                  model.served, model.signature->input_count);
    if (failure.status != GPUD_OK)
        request->error = failure;
    else if (begun && match_tensors(call, &model, &request->error) == GPUD_OK && sequences)
        sequence_fill_request(call, sequences, &request->error);

    snprintf(call->answering_version, sizeof call->answering_version, "%" PRIu64, model.version);
    call->has_batch_axis = model_view_has_batch_axis(&model);
    parameters_schedule(call, model.triton ? model.triton->config : NULL);
    request->id = ++call->client->last_request_id;
    /* A request that is not its connection's own runs to its end. */
    call->on_device = !shared;
    request_submit(request);
}

/* A call that comes while models are loading waits, since a load balancer may not have noticed that
 * the daemon was restarted. */
static void await_start(struct oip_call *call)
{
    struct service *service = call->client->service;
    if (service->server->registry || service->stopping) {
        submit(call);
        return;
    }
    call->next = submit;
    call->task.run = on_loop;
    mailbox_post(&service->early, &call->task);
}

/* A small call may be decoded before a large one that came first, and a sequence needs them in
 * order. */
static void keep_order(struct oip_call *call)
{
    struct list *waiting = &call->client->calls_in_order;
    call->is_decoded = true;
    if (!call_names_sequence(call)) {
        list_remove(&call->in_client);
        await_start(call);
    }
    while (!list_is_empty(waiting) &&
           CONTAINER_OF(waiting->next, struct oip_call, in_client)->is_decoded)
        await_start(CONTAINER_OF(list_pop(waiting), struct oip_call, in_client));
}

static void decode(struct oip_call *call)
{
    take_step(call, &call->ops->decode, keep_order);
}

static uint64_t expand_effort_ns(const struct oip_call *call)
{
    return call->body.bytes * MAX_EXPANSION * EXPAND_NS_PER_BYTE;
}

static gpud_status expand(struct oip_call *call, gpud_error *err)
{
    return blob_expand(&call->body, call->encoding, err);
}

gpud_status call_new(const struct call_ops *ops, struct client *client, struct oip_call **out,
                     gpud_error *err)
{
    static const struct request_ops request_ops = {place, finish};
    gpud_status status = budget_take(&client->budget, 0, ops->bytes, err);
    if (status != GPUD_OK)
        return status;
    struct oip_call *call = *out = calloc(1, ops->bytes);
    if (!call) {
        budget_give(&client->budget, ops->bytes);
        return error_no_memory(err);
    }
    call->ops = ops;
    call->client = client;
    call->body = call->output_data = call->classes = call->reply = client_blob(client);
    call->arrival_ns = clock_now_ns();
    call->deadline_ns = NEVER;
    call->version = call->id = call->sequence_text = "";
    call->request.ops = &request_ops;
    call->charged_bytes = ops->bytes;
    list_append(&client->calls_in_order, &call->in_client);
    client_hold(client);
    return GPUD_OK;
}

void call_start(struct oip_call *call)
{
    static const struct call_step expansion = {expand_effort_ns, expand};
    if (call->encoding == ENCODING_IDENTITY)
        decode(call);
    else
        take_step(call, &expansion, decode);
}

void call_abandon(struct oip_call *call)
{
    call->abandoned = true;
    if (call->on_device)
        device_client_cancel(call->client->device_client, call->request.id);
}

/* ---- For decode() and encode() ---- */

void *call_alloc(struct oip_call *call, size_t count, size_t element_bytes, gpud_error *err)
{
    /* The region rounds up. */
    size_t bytes = count * element_bytes + sizeof(max_align_t);
    if (budget_take(&call->client->budget, call->charged_bytes, call->charged_bytes + bytes, err) !=
        GPUD_OK)
        return NULL;
    call->charged_bytes += bytes;
    void *memory = region_alloc(&call->memory, count, element_bytes);
    if (!memory)
        error_format(err, GPUD_NO_MEMORY, "out of host memory");
    return memory;
}

const char *call_keep(struct oip_call *call, const char *text, gpud_error *err)
{
    size_t bytes = strlen(text) + 1;
    char *copy = call_alloc(call, bytes, 1, err);
    return copy ? memcpy(copy, text, bytes) : NULL;
}

gpud_status call_list_tensors(struct oip_call *call, size_t inputs, size_t outputs, gpud_error *err)
{
    if (inputs > MAX_PORTS || outputs > MAX_PORTS)
        return error_set(err, GPUD_INVALID,
                         "expected at most %d inputs and as many outputs, got %zu and %zu",
                         MAX_PORTS, inputs, outputs);
    call->inputs = call_alloc(call, inputs, sizeof *call->inputs, err);
    call->outputs = call_alloc(call, outputs, sizeof *call->outputs, err);
    if (!call->inputs || !call->outputs)
        return err->status;
    call->input_count = inputs;
    call->output_count = outputs;
    return GPUD_OK;
}

gpud_status call_describe_input(struct oip_call *call, struct call_input *input,
                                const char *datatype, size_t rank, const int64_t *dims,
                                gpud_error *err)
{
    input->is_string = strcmp(datatype, STRING_DATATYPE) == 0;
    input->dtype = GPUD_INT64;
    if (!input->is_string && datatype_parse(datatype, &input->dtype, err) != GPUD_OK)
        return GPUD_INVALID;
    if (rank > GPUD_MAX_RANK)
        return error_set(err, GPUD_INVALID, "expected at most %d axes, got %zu", GPUD_MAX_RANK,
                         rank);
    for (; (size_t)input->shape.rank < rank; input->shape.rank++)
        input->shape.dims[input->shape.rank] = dims[input->shape.rank];
    gpud_status status = shape_bytes(&input->shape, dtype_size(input->dtype), &input->bytes, err);
    if (status != GPUD_OK)
        return status;

    size_t bytes = 0, limit = call->client->service->request_limit_bytes;
    for (const struct call_input *each = call->inputs; each <= input; each++)
        bytes += each->bytes;
    if (bytes > limit)
        return error_set(err, GPUD_NO_MEMORY, "inputs of %s are over the limit of %s",
                         bytes_label(bytes).chars, bytes_label(limit).chars);
    return GPUD_OK;
}

const char *call_output_datatype(const struct oip_call *call, size_t index)
{
    return call_output_is_text(&call->outputs[index])
               ? STRING_DATATYPE
               : datatype_name(call->request.outputs[index].dtype);
}
