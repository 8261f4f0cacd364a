/* request.c: how a request's origin fills it in. */
#include "device/scheduling/request.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "device/clients/client.h"
#include "device/plans/handles.h"
#include "device/plans/model.h"
#include "proto/tensor.h"

gpud_status span_cut(struct span whole, uint64_t offset, uint64_t bytes, struct span *out,
                     gpud_error *err)
{
    if (offset > whole.bytes || bytes > whole.bytes - offset)
        return error_set(err, GPUD_INVALID,
                         "%" PRIu64 " bytes at offset %" PRIu64 " do not fit in a region of %zu",
                         bytes, offset, whole.bytes);
    *out = (struct span){whole.host + offset, whole.device + offset, bytes};
    return GPUD_OK;
}

static bool size_arrays(struct request *request, const struct signature *signature)
{
    size_t inputs = signature->input_count, outputs = signature->output_count;
    size_t bytes = inputs * (sizeof *request->arguments + sizeof *request->inputs) +
                   outputs * (sizeof *request->outputs + sizeof *request->outputs_by_port) +
                   (inputs + outputs) * sizeof *request->device_operands + 1;
    if (bytes > request->allocated_bytes) {
        request_free(request);
        request->arguments = malloc(bytes);
        if (!request->arguments)
            return request_refuse(request, GPUD_NO_MEMORY, "out of host memory");
        request->allocated_bytes = bytes;
    }
    request->inputs = (struct span *)(request->arguments + inputs);
    request->outputs = (struct request_output *)(request->inputs + inputs);
    request->outputs_by_port = (struct request_output **)(request->outputs + outputs);
    request->device_operands = (struct device_operand *)(request->outputs_by_port + outputs);
    memset(request->outputs_by_port, 0, outputs * sizeof *request->outputs_by_port);
    return true;
}

void request_free(struct request *request)
{
    free(request->arguments);
    request->arguments = NULL;
    request->allocated_bytes = 0;
}

bool request_begin_on(struct request *request, struct device_client *client,
                      struct served_model *model, size_t input_count)
{
    request->client = client;
    request->model = model;
    request->version = model->version;
    request->copied_steps = NULL;
    request->is_ephemeral = model->is_ephemeral;
    request->comes_again = request->retried = request->is_seeded = false;
    request->output_count = request->device_operand_count = 0;
    request->error.status = GPUD_OK;
    const struct signature *signature = request_signature(request);
    if (input_count != signature->input_count)
        return request_refuse(request, GPUD_INVALID, "expected %zu inputs, got %zu",
                              signature->input_count, input_count);
    return size_arrays(request, signature);
}

bool request_begin(struct request *request, struct device_client *client, uint32_t handle,
                   size_t input_count)
{
    struct served_model *model = handle_find(client->device, handle, &request->error);
    if (model)
        return request_begin_on(request, client, model, input_count);
    request->client = client;
    request->model = NULL;
    request->output_count = request->device_operand_count = 0;
    request->comes_again = request->retried = request->is_seeded = false;
    return false;
}

bool request_set_input(struct request *request, size_t port, uint32_t dtype, size_t rank,
                       const int64_t *shape, struct span data)
{
    struct argument *argument = &request->arguments[port];
    argument->dtype = (gpud_dtype)dtype;
    argument->data = data.host;
    request->inputs[port] = data;
    if (tensor_check(argument->dtype, (int64_t)rank, shape, data.bytes, &argument->shape,
                     &request->error) == GPUD_OK)
        return true;
    error_prefix(&request->error, "input '%s'", request_signature(request)->inputs[port].name);
    return false;
}

bool request_want_output(struct request *request, size_t port, size_t max_bytes)
{
    const struct signature *signature = request_signature(request);
    if (port >= signature->output_count)
        return request_refuse(request, GPUD_INVALID, "asked for the output at position %zu, of %zu",
                              port, signature->output_count);
    if (request->outputs_by_port[port])
        return request_refuse(request, GPUD_INVALID, "output '%s' is asked for twice",
                              signature->outputs[port].name);
    struct request_output *output = &request->outputs[request->output_count++];
    output->port = port;
    output->max_bytes = max_bytes;
    output->on_device = false;
    request->outputs_by_port[port] = output;
    return true;
}

void request_use_device_tensor(struct request *request, bool is_output, size_t port,
                               uint64_t handle, uint64_t offset)
{
    request->device_operands[request->device_operand_count++] =
        (struct device_operand){handle, offset, port, is_output};
    if (is_output)
        request->outputs_by_port[port]->on_device = true;
}
