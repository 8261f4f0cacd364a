/* A call in frames on the socket. */
#include <stdlib.h>

#include "lib/calls/call.h"

/* Too large for the stacks of some callers. */
struct infer_message {
    Gpud__Tensor inputs[MAX_PORTS], *input_pointers[MAX_PORTS];
    Gpud__WantedOutput outputs[MAX_PORTS], *output_pointers[MAX_PORTS];
    struct iovec parts[1 + MAX_PORTS];
};

static struct payload describe_inputs(const struct client_call *call, struct infer_message *message)
{
    struct payload payload = {message->parts, 1, 0};
    for (size_t port = 0; port < call->model->input_count; port++) {
        const gpud_tensor *input = &call->inputs[call->input_of_port[port]];
        Gpud__Tensor *tensor = message->input_pointers[port] = &message->inputs[port];
        gpud__tensor__init(tensor);
        tensor->dtype = input->dtype;
        tensor->n_shape = (size_t)input->rank;
        tensor->shape = (int64_t *)input->shape;
        tensor->device = input->device;
        tensor->offset = input->device ? input->device_offset : payload.bytes;
        tensor->bytes = input->bytes;
        if (input->device)
            continue;
        payload.parts[payload.part_count++] = (struct iovec){input->data, input->bytes};
        payload.bytes = min_size(payload.bytes + input->bytes, SIZE_MAX / 2);
    }
    return payload;
}

static void describe_outputs(const struct client_call *call, struct infer_message *message)
{
    for (size_t i = 0; i < call->output_count; i++) {
        Gpud__WantedOutput *wanted = message->output_pointers[i] = &message->outputs[i];
        gpud__wanted_output__init(wanted);
        wanted->port = call->port_of_output[i];
        wanted->max_bytes = call_max_output_bytes(&call->outputs[i]);
        wanted->device = call->outputs[i].device;
        wanted->device_offset = call->outputs[i].device_offset;
    }
}

gpud_status call_send(struct client_call *call, bool wait, gpud_error *err)
{
    return call_send_as(call, GPUD__REQUEST__COMMAND_INFER, wait, err);
}

gpud_status call_send_as(struct client_call *call, Gpud__Request__CommandCase command, bool wait,
                         gpud_error *err)
{
    struct infer_message *message = malloc(sizeof *message);
    if (!message)
        return error_no_memory(err);
    struct payload payload = describe_inputs(call, message);
    describe_outputs(call, message);
    Gpud__Infer infer = GPUD__INFER__INIT;
    infer.model = call->handle;
    infer.n_inputs = call->model->input_count;
    infer.inputs = message->input_pointers;
    infer.n_outputs = call->output_count;
    infer.outputs = message->output_pointers;
    infer.timeout_us = call->timeout_us;
    infer.retried = call->losses > 0;
    infer.is_seeded = call->is_seeded;
    infer.seed = call->seed;
    infer.priority = call->priority;
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case = command;
    request.infer = &infer; /* The commands are a union. */

    struct pending *pending = &call->pending;
    gpud_status status =
        wait ? link_ask(call->link, &request, payload, -1, pending->deadline_ns, pending, err)
             : link_send(call->link, &request, payload, -1, pending, err);
    free(message);
    return status;
}

gpud_status call_read_reply(struct client_call *call, gpud_error *err)
{
    gpud_status status = pending_status(call->link, &call->pending, err);
    if (status != GPUD_OK)
        return status;
    const Gpud__Reply *reply = call->pending.reply;
    const struct frame *frame = &call->pending.frame;
    if (reply->result_case != GPUD__REPLY__RESULT_OUTPUTS ||
        reply->outputs->n_tensors != call->output_count)
        return bad_reply(err);
    struct result results[MAX_PORTS];
    for (size_t i = 0; i < call->output_count; i++) {
        const Gpud__Tensor *tensor = reply->outputs->tensors[i];
        results[i] =
            (struct result){tensor->dtype, tensor->n_shape, tensor->shape, NULL, tensor->bytes};
        if (call->outputs[i].device)
            continue;
        if (tensor->offset > frame->header.payload_bytes ||
            tensor->bytes > frame->header.payload_bytes - tensor->offset)
            return bad_reply(err);
        results[i].data = frame->payload + tensor->offset;
    }
    model_note_answer(call->model, call->link, reply->outputs->version,
                      reply->outputs->is_ephemeral);
    return call_deliver(call, results, reply->outputs->version, err);
}
