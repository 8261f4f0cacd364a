/* The Infer command: a request whose tensors come and go in frames. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/text.h"
#include "device/plans/model.h"
#include "server/native/commands.h"

struct infer_job {
    struct connection *connection;
    uint64_t id;
    size_t weight_bytes;
    struct kept_frame frame;
    struct attachment outputs;
    struct task answer;
    struct request request;
};

static gpud_status place(struct request *request, gpud_error *err)
{
    struct infer_job *job = CONTAINER_OF(request, struct infer_job, request);
    size_t bytes = 0;
    for (size_t i = 0; i < request->output_count; i++)
        bytes += request->outputs[i].on_device ? 0 : request->outputs[i].span.bytes;
    /* A request that is run again with larger bounds is placed again. */
    connection_free_attachment(job->connection, job->outputs);
    job->outputs = NO_ATTACHMENT;
    gpud_status status = connection_new_output(job->connection, bytes, &job->outputs, err);
    char *next = job->outputs.payload;
    for (size_t i = 0; status == GPUD_OK && i < request->output_count; i++) {
        if (request->outputs[i].on_device)
            continue;
        request->outputs[i].span.host = next;
        next += request->outputs[i].span.bytes;
    }
    return status;
}

static void send_outputs(const struct infer_job *job)
{
    const struct request *request = &job->request;
    Gpud__Tensor tensors[MAX_PORTS], *pointers[MAX_PORTS];
    for (size_t i = 0; i < request->output_count; i++) {
        struct request_output *output = &request->outputs[i];
        Gpud__Tensor *tensor = pointers[i] = &tensors[i];
        gpud__tensor__init(tensor);
        tensor->dtype = output->dtype;
        tensor->n_shape = (size_t)output->shape.rank;
        tensor->shape = output->shape.dims;
        if (!output->on_device)
            tensor->offset = (size_t)(output->span.host - (char *)job->outputs.payload);
        tensor->bytes = output->span.bytes;
    }
    Gpud__Outputs outputs = GPUD__OUTPUTS__INIT;
    outputs.version = request->version;
    outputs.is_ephemeral = request->is_ephemeral;
    outputs.n_tensors = request->output_count;
    outputs.tensors = pointers;
    Gpud__Reply reply = reply_to(job->id, GPUD__REPLY__RESULT_OUTPUTS);
    reply.outputs = &outputs;
    connection_reply(job->connection, &reply, job->outputs);
}

static void answer(struct task *task)
{
    struct infer_job *job = CONTAINER_OF(task, struct infer_job, answer);
    if (job->request.error.status == GPUD_OK) {
        send_outputs(job);
    } else {
        connection_free_attachment(job->connection, job->outputs);
        Gpud__Reply reply = reply_to(job->id, GPUD__REPLY__RESULT__NOT_SET);
        reply.status = job->request.error.status;
        reply.error = job->request.error.message;
        reply.was_lost = job->request.was_lost;
        text_mend_utf8(reply.error);
        connection_reply(job->connection, &reply, NO_ATTACHMENT);
    }
    connection_free_frame(job->connection, job->frame);
    connection_end_job(job->connection, job->weight_bytes);
    request_free(&job->request);
    free(job);
}

static void finish(struct request *request)
{
    struct infer_job *job = CONTAINER_OF(request, struct infer_job, request);
    inbox_post(job->connection->server->inbox, &job->answer);
}

static bool read_input(struct request *request, size_t port, const Gpud__Tensor *tensor,
                       const struct frame *frame)
{
    uint64_t payload_bytes = frame->header.payload_bytes;
    struct span data = {.bytes = tensor->bytes};
    if (tensor->device) {
        request_use_device_tensor(request, false, port, tensor->device, tensor->offset);
    } else if (tensor->offset > payload_bytes || tensor->bytes > payload_bytes - tensor->offset) {
        error_format(&request->error, GPUD_INVALID,
                     "%" PRIu64 " bytes at offset %" PRIu64 " do not fit in a payload of %" PRIu64,
                     tensor->bytes, tensor->offset, payload_bytes);
        return false;
    } else {
        data.host = (char *)frame->payload + tensor->offset;
    }
    return request_set_input(request, port, tensor->dtype, tensor->n_shape, tensor->shape, data);
}

static bool read_output(struct request *request, const Gpud__WantedOutput *wanted)
{
    if (!request_want_output(request, wanted->port, wanted->max_bytes))
        return false;
    if (wanted->device)
        request_use_device_tensor(request, true, wanted->port, wanted->device,
                                  wanted->device_offset);
    return true;
}

void infer_read_call(struct request *request, struct connection *connection,
                     const Gpud__Infer *infer, const struct frame *frame)
{
    bool valid = request_begin(request, connection->device_client, infer->model, infer->n_inputs);
    request->retried = infer->retried;
    request->is_seeded = infer->is_seeded;
    request->seed = infer->seed;
    for (size_t i = 0; valid && i < infer->n_inputs; i++)
        valid = read_input(request, i, infer->inputs[i], frame);
    for (size_t i = 0; valid && i < infer->n_outputs; i++)
        valid = read_output(request, infer->outputs[i]);
}

gpud_status command_infer(struct connection *connection, const Gpud__Request *request,
                          struct frame *frame, gpud_error *err)
{
    static const struct request_ops ops = {place, finish};
    const Gpud__Infer *infer = request->infer;
    struct infer_job *job = malloc(sizeof *job);
    if (!job)
        return error_no_memory(err);
    *job = (struct infer_job){
        connection, request->id, .outputs = NO_ATTACHMENT, .answer.run = answer,
        .request = {&ops, .timeout_us = infer->timeout_us, request->id, infer->priority}};

    infer_read_call(&job->request, connection, infer, frame);

    job->frame = connection_keep_frame(job->connection, frame);
    job->weight_bytes = sizeof *job + job->request.allocated_bytes + frame->header.message_bytes +
                        frame->header.payload_bytes;
    connection_begin_job(connection, job->weight_bytes);
    request_submit(&job->request);
    return GPUD_OK;
}

gpud_status command_cancel(struct connection *connection, const Gpud__Request *request,
                           struct frame *frame, gpud_error *err)
{
    (void)frame;
    (void)err;
    device_client_cancel(connection->device_client, request->cancel->request);
    Gpud__Reply reply = reply_to(request->id, GPUD__REPLY__RESULT__NOT_SET);
    connection_reply(connection, &reply, NO_ATTACHMENT);
    return GPUD_OK;
}
