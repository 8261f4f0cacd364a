/* The commands about device tensors. Each is an order for the device thread. */
#include <inttypes.h>
#include <stdlib.h>

#include "server/native/commands.h"

struct order_job {
    struct connection *connection;
    size_t weight_bytes;
    struct kept_frame frame;  /* Of an upload. */
    struct attachment output; /* Of a download. */
    struct task answer;
    struct order order;
};

static void answer(struct task *task)
{
    struct order_job *job = CONTAINER_OF(task, struct order_job, answer);
    const struct order *order = &job->order;
    if (order->error.status == GPUD_OK) {
        Gpud__DeviceTensor tensor = GPUD__DEVICE_TENSOR__INIT;
        tensor.handle = order->handle;
        Gpud__Reply reply =
            reply_to(order->id, order->kind == ORDER_ALLOC ? GPUD__REPLY__RESULT_DEVICE_TENSOR
                                                           : GPUD__REPLY__RESULT__NOT_SET);
        reply.device_tensor = &tensor;
        connection_reply(job->connection, &reply, job->output);
    } else {
        connection_free_attachment(job->connection, job->output);
        connection_refuse(job->connection, order->id, &order->error);
    }
    connection_free_frame(job->connection, job->frame);
    connection_end_job(job->connection, job->weight_bytes);
    free(job);
}

static void finish(struct order *order)
{
    struct order_job *job = CONTAINER_OF(order, struct order_job, order);
    inbox_post(job->connection->server->inbox, &job->answer);
}

/* Gives a copy that names no region its bytes on the host. */
static gpud_status attach_host(struct order_job *job, struct frame *frame, gpud_error *err)
{
    struct order *order = &job->order;
    if (order->kind == ORDER_DOWNLOAD) {
        gpud_status status =
            connection_new_output(job->connection, order->bytes, &job->output, err);
        order->host = job->output.payload;
        return status;
    }
    if (order->bytes != frame->header.payload_bytes)
        return error_set(err, GPUD_INVALID, "expected a payload of %" PRIu64 " bytes, got %" PRIu64,
                         order->bytes, frame->header.payload_bytes);
    order->host = (char *)frame->payload;
    job->weight_bytes += frame->header.message_bytes + order->bytes;
    job->frame = connection_keep_frame(job->connection, frame);
    return GPUD_OK;
}

static gpud_status start(struct connection *connection, const struct order *order,
                         struct frame *frame, gpud_error *err)
{
    struct order_job *job = malloc(sizeof *job);
    if (!job)
        return error_no_memory(err);
    *job = (struct order_job){connection, sizeof *job, .output = NO_ATTACHMENT,
                              .answer.run = answer, .order = *order};
    job->order.finish = finish;
    job->order.client = connection->device_client;
    bool copies = order->kind == ORDER_UPLOAD || order->kind == ORDER_DOWNLOAD;
    gpud_status status = copies && !order->region ? attach_host(job, frame, err) : GPUD_OK;
    if (status != GPUD_OK) {
        free(job);
        return status;
    }
    connection_begin_job(connection, job->weight_bytes);
    order_submit(&job->order);
    return GPUD_OK;
}

gpud_status command_alloc_tensor(struct connection *connection, const Gpud__Request *request,
                                 struct frame *frame, gpud_error *err)
{
    const Gpud__AllocTensor *alloc = request->alloc_tensor;
    struct order order = {ORDER_ALLOC, .id = request->id, .bytes = alloc->bytes,
                          .timeout_us = alloc->timeout_us, .no_wait = alloc->no_wait};
    return start(connection, &order, frame, err);
}

gpud_status command_free_tensor(struct connection *connection, const Gpud__Request *request,
                                struct frame *frame, gpud_error *err)
{
    const Gpud__FreeTensor *which = request->free_tensor;
    struct order order = {which->request ? ORDER_FORGET : ORDER_FREE, .id = request->id,
                          .handle = which->request ? which->request : which->handle};
    return start(connection, &order, frame, err);
}

gpud_status command_copy(struct connection *connection, const Gpud__Request *request,
                         struct frame *frame, gpud_error *err)
{
    bool upload = request->command_case == GPUD__REQUEST__COMMAND_UPLOAD;
    const Gpud__Copy *copy = upload ? request->upload : request->download;
    struct order order = {upload ? ORDER_UPLOAD : ORDER_DOWNLOAD,
                          .id = request->id,
                          .handle = copy->handle,
                          .offset = copy->offset,
                          .bytes = copy->bytes,
                          .timeout_us = copy->timeout_us,
                          .region = copy->region,
                          .region_offset = copy->region_offset};
    return start(connection, &order, frame, err);
}
