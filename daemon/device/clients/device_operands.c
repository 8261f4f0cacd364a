#include "device/clients/device_operands.h"

#include <stdlib.h>

#include "device/clients/client.h"
#include "device/plans/model.h"
#include "device/state.h"

struct bounce_buffer {
    struct request *request;
    bool started;
    struct copy copy;
    char bytes[];
};

static struct span *span_of(struct request *request, const struct device_operand *device_operand)
{
    return device_operand->is_output ? &request->outputs_by_port[device_operand->port]->span
                                     : &request->inputs[device_operand->port];
}

/* Always false. */
static bool blame(struct request *request, const struct device_operand *device_operand)
{
    const struct signature *signature = request_signature(request);
    const struct port *ports = device_operand->is_output ? signature->outputs : signature->inputs;
    error_prefix(&request->error, "%s '%s'", device_operand->is_output ? "output" : "input",
                 ports[device_operand->port].name);
    return false;
}

bool device_operands_hold(struct request *request)
{
    for (size_t i = 0; i < request->device_operand_count; i++) {
        struct device_operand *device_operand = &request->device_operands[i];
        size_t bytes = device_operand->is_output
                           ? request->outputs_by_port[device_operand->port]->max_bytes
                           : request->inputs[device_operand->port].bytes;
        if (tensor_hold(request->client, device_operand->handle, device_operand->offset, bytes,
                        &device_operand->tensor, &device_operand->memory,
                        &request->error) != GPUD_OK)
            return blame(request, device_operand);
    }
    return true;
}

void device_operands_unplace(struct request *request)
{
    for (size_t i = 0; i < request->device_operand_count; i++) {
        struct device_operand *operand = &request->device_operands[i];
        if (operand->bounce_buffer)
            request->client->bounce_bytes -= operand->bounce_buffer->copy.bytes;
        free(operand->bounce_buffer);
        operand->bounce_buffer = NULL;
        if (operand->fills_blank)
            tensor_end_filling(operand->tensor,
                               request->error.status == GPUD_OK && !request->overflowed);
        operand->fills_blank = false;
        if (operand->tensor)
            span_of(request, operand)->host = span_of(request, operand)->device = NULL;
    }
}

void device_operands_drop(struct request *request)
{
    device_operands_unplace(request);
    for (size_t i = 0; i < request->device_operand_count; i++)
        tensor_drop(request->device_operands[i].tensor);
}

/* A kernel may write one element before it has read another. */
static gpud_status check_apart(struct request *request, const struct device_operand *output,
                               gpud_error *err)
{
    uint64_t end = output->offset + span_of(request, output)->bytes;
    for (size_t i = 0; i < request->device_operand_count; i++) {
        const struct device_operand *other = &request->device_operands[i];
        if (other == output || other->tensor != output->tensor)
            continue;
        uint64_t other_end = other->offset + span_of(request, other)->bytes;
        if (max_size(other->offset, output->offset) < min_size(other_end, end))
            return error_set(err, GPUD_INVALID, "it overlaps another of the call's tensors");
    }
    return GPUD_OK;
}

static bool every_batch_can_use(const struct plan_port *port, int64_t units, const char *memory)
{
    return !port->padded_axes && (units == 1 || plan_port_is_dense(port) || port->shared) &&
           (uintptr_t)memory % dtype_size(port->dtype) == 0;
}

static void on_copied(struct copy *copy)
{
    request_copied(CONTAINER_OF(copy, struct bounce_buffer, copy)->request, &copy->error);
}

static gpud_status add_bounce_buffer(struct request *request, struct device_operand *device_operand,
                                     gpud_error *err)
{
    struct span *span = span_of(request, device_operand);
    struct device_client *client = request->client;
    if (span->bytes > MAX_BOUNCE_BYTES - client->bounce_bytes)
        return error_set(err, span->bytes > MAX_BOUNCE_BYTES ? GPUD_NO_MEMORY : GPUD_BUSY,
                         "its %s must pass through the host, where this client has %s of %s",
                         bytes_label(span->bytes).chars, bytes_label(client->bounce_bytes).chars,
                         bytes_label(MAX_BOUNCE_BYTES).chars);
    struct bounce_buffer *bounce_buffer = device_operand->bounce_buffer =
        malloc(sizeof *bounce_buffer + span->bytes);
    if (!bounce_buffer)
        return error_no_memory(err);
    *bounce_buffer = (struct bounce_buffer){
        request,
        .copy = {device_operand->is_output ? COPY_UPLOAD : COPY_DOWNLOAD, device_operand->memory,
                 bounce_buffer->bytes, span->bytes, request->job.deadline_ns, on_copied}};
    client->bounce_bytes += span->bytes;
    span->host = bounce_buffer->bytes;
    return GPUD_OK;
}

bool device_operands_place(struct request *request, const struct plan *plan)
{
    for (size_t i = 0; i < request->device_operand_count; i++) {
        struct device_operand *device_operand = &request->device_operands[i];
        const struct plan_port *ports = device_operand->is_output ? plan->outputs : plan->inputs;
        if (device_operand->is_output &&
            check_apart(request, device_operand, &request->error) != GPUD_OK)
            return blame(request, device_operand);
        if (every_batch_can_use(&ports[device_operand->port], request->fit.units,
                                device_operand->memory)) {
            span_of(request, device_operand)->device = device_operand->memory;
        } else if (add_bounce_buffer(request, device_operand, &request->error) != GPUD_OK) {
            return blame(request, device_operand);
        }
    }
    return true;
}

static bool writes_whole(struct request *request, const struct device_operand *operand)
{
    return operand->is_output &&
           tensor_may_be_filled(operand->tensor, span_of(request, operand)->bytes);
}

static void on_zeroed(struct blank_waiter *waiter, const gpud_error *outcome)
{
    request_copied(CONTAINER_OF(waiter, struct device_operand, waiter)->request, outcome);
}

/* A request either fills its blank tensors or waits for them all, so no two wait for each other. */
bool device_operands_await_zeros(struct request *request)
{
    struct device_operand *first = request->device_operands;
    struct device_operand *end = first + request->device_operand_count;
    bool waits = false;
    for (struct device_operand *operand = first; operand < end; operand++)
        waits |= tensor_is_blank(operand->tensor) && !writes_whole(request, operand);
    for (struct device_operand *operand = first; operand < end; operand++) {
        if (!tensor_is_blank(operand->tensor))
            continue;
        if (!waits) {
            operand->fills_blank = true;
            tensor_begin_filling(operand->tensor);
            continue;
        }
        operand->request = request;
        operand->waiter.ready = on_zeroed;
        if (tensor_await_zeros(operand->tensor, &operand->waiter, &request->error) != GPUD_OK)
            return false;
        request->copies++;
    }
    return true;
}

static void start_copies(struct request *request, bool outputs)
{
    for (size_t i = 0; i < request->device_operand_count; i++) {
        struct bounce_buffer *bounce_buffer = request->device_operands[i].bounce_buffer;
        if (!bounce_buffer || bounce_buffer->started ||
            request->device_operands[i].is_output != outputs)
            continue;
        bounce_buffer->started = true;
        request->copies++;
        copy_start(request->client->device, &bounce_buffer->copy);
    }
}

void device_operands_fetch(struct request *request)
{
    start_copies(request, false);
}

void device_operands_store(struct request *request)
{
    start_copies(request, true);
}
