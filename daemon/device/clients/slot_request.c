#include "device/clients/slot_request.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "device/plans/model.h"
#include "device/state.h"
#include "proto/tensor.h"

#define CALL_FLAGS (SLOT_RETRIED | SLOT_SEEDED | SLOT_STREAMED | SLOT_HASHED)

static struct slot *slot_of(const struct slot_request *self)
{
    return &((struct lane *)self->lane->host)->slots[self->index];
}

/* The compiler may not go back to the shared bytes in place of the copy. */
static void copy_once(void *copy, const void *shared, size_t bytes)
{
    memcpy(copy, shared, bytes);
    __asm__ volatile("" : : "r"(copy) : "memory");
}

static struct span span_part(struct span whole, size_t offset, size_t bytes)
{
    return (struct span){whole.host + offset, whole.device + offset, bytes};
}

static bool find_span(struct slot_request *self, uint32_t id, uint64_t offset, uint64_t bytes,
                      struct span *out)
{
    gpud_error *err = &self->request.error;
    struct span whole = *self->lane;
    if (id != REGION_LANE) {
        struct client_region *region;
        if (device_client_hold_region(self->request.client, id, &region, err) != GPUD_OK)
            return false;
        self->regions[self->region_count++] = region;
        whole = region->memory;
    }
    return span_cut(whole, offset, bytes, out, err) == GPUD_OK;
}

static bool read_input(struct slot_request *self, size_t port, const struct slot_tensor *tensor)
{
    struct span data = {.bytes = tensor->bytes};
    if (tensor->region == REGION_DEVICE)
        request_use_device_tensor(&self->request, false, port, tensor->device, tensor->offset);
    else if (!find_span(self, tensor->region, tensor->offset, tensor->bytes, &data))
        return false;
    return request_set_input(&self->request, port, tensor->dtype, tensor->rank, tensor->shape,
                             data);
}

static bool read_output(struct slot_request *self, size_t position,
                        const struct slot_tensor *tensor)
{
    self->targets[position] = (struct span){0};
    if (!request_want_output(&self->request, tensor->port, tensor->bytes))
        return false;
    if (tensor->region == REGION_DEVICE)
        request_use_device_tensor(&self->request, true, tensor->port, tensor->device,
                                  tensor->offset);
    return tensor->region == REGION_ROOM || tensor->region == REGION_DEVICE ||
           find_span(self, tensor->region, tensor->offset, tensor->bytes, &self->targets[position]);
}

static void write_status(struct slot *slot, const gpud_error *outcome)
{
    slot->status = (uint16_t)outcome->status;
    if (outcome->status != GPUD_OK)
        snprintf(slot->error, sizeof slot->error, "%s", outcome->message);
}

static void alloc_or_free(struct slot_request *self, struct device_client *client, bool allocates)
{
    struct slot *slot = slot_of(self);
    struct slot_tensor tensor;
    copy_once(&tensor, &slot->tensors[0], sizeof tensor);
    gpud_error outcome;
    outcome.status = allocates ? tensor_alloc_at_once(client, tensor.offset, tensor.bytes,
                                                      &tensor.device, &outcome)
                               : tensor_free(client, tensor.device, &outcome);
    slot->tensors[0].device = tensor.device;
    write_status(slot, &outcome);
    self->answered(self);
}

static void read_hashes(struct row_hashes *hashes, const struct row_hashes *shared)
{
    copy_once(&hashes->count, &shared->count, sizeof hashes->count);
    copy_once(hashes->of_row, shared->of_row,
              min_size(hashes->count, MAX_HASHED_ROWS) * sizeof *hashes->of_row);
}

static void read_call(struct slot_request *self, struct device_client *client,
                      struct slot_call call)
{
    const struct slot *slot = slot_of(self);
    struct request *request = &self->request;
    request->timeout_us = call.timeout_us;
    request->priority = call.priority;
    self->input_count = call.input_count;
    if (!request_begin(request, client, call.model, call.input_count))
        return;
    request->retried = call.flags & SLOT_RETRIED;
    request->copied_steps = call.flags & SLOT_STREAMED ? &slot->copied_steps : NULL;
    request->is_seeded = call.flags & SLOT_SEEDED;
    copy_once(&request->seed, &slot->seed, sizeof request->seed);
    if (call.flags & SLOT_HASHED)
        read_hashes(&request->lookup.hashes, &slot->row_hashes);
    size_t count = (size_t)call.input_count + call.output_count;
    if (count > SLOT_TENSORS || (call.flags & ~CALL_FLAGS)) {
        error_format(&request->error, GPUD_INVALID,
                     "expected up to %d tensors and known flags in a slot, got %zu and %#" PRIx16,
                     SLOT_TENSORS, count, call.flags);
        return;
    }
    bool valid = find_span(self, call.room_region, call.room_offset, call.room_bytes, &self->room);
    for (size_t i = 0; valid && i < count; i++) {
        struct slot_tensor tensor;
        copy_once(&tensor, &slot->tensors[i], sizeof tensor);
        valid = i < call.input_count ? read_input(self, i, &tensor)
                                     : read_output(self, i - call.input_count, &tensor);
    }
}

bool slot_request_read(struct slot_request *self, struct device_client *client)
{
    struct slot_call call;
    copy_once(&call, &slot_of(self)->call, sizeof call);
    bool is_call = call.flags != SLOT_ALLOC_TENSOR && call.flags != SLOT_FREE_TENSOR;
    if (is_call)
        read_call(self, client, call);
    else
        alloc_or_free(self, client, call.flags == SLOT_ALLOC_TENSOR);
    return is_call;
}

static void describe(struct slot_tensor *tensor, const struct request_output *output)
{
    tensor->dtype = (uint8_t)output->dtype;
    tensor->rank = (uint8_t)output->shape.rank;
    tensor->bytes = output->span.bytes;
    for (int axis = 0; axis < output->shape.rank; axis++)
        tensor->shape[axis] = output->shape.dims[axis];
}

static gpud_status place(struct request *request, gpud_error *err)
{
    struct slot_request *self = CONTAINER_OF(request, struct slot_request, request);
    self->needed_bytes = 0;
    for (size_t i = 0; i < request->output_count; i++) {
        if (!self->targets[i].host && !request->outputs[i].on_device)
            self->needed_bytes += tensor_padded(request->outputs[i].span.bytes);
    }
    request->comes_again = self->needed_bytes > self->room.bytes;
    if (request->comes_again)
        return error_set(err, GPUD_INVALID, "the outputs need more room");

    size_t offset = 0;
    for (size_t i = 0; i < request->output_count; i++) {
        struct request_output *output = &request->outputs[i];
        if (self->targets[i].host) {
            output->span = span_part(self->targets[i], 0, output->span.bytes);
        } else if (!output->on_device) {
            output->span = span_part(self->room, offset, output->span.bytes);
            offset += tensor_padded(output->span.bytes);
        }
    }
    return GPUD_OK;
}

/* An output whose size depends on data has shrunk since it was placed, and the client expects no
 * gaps in the room. */
static void describe_outputs(struct slot_request *self)
{
    size_t offset = 0;
    for (size_t i = 0; i < self->request.output_count; i++) {
        const struct request_output *output = &self->request.outputs[i];
        describe(&slot_of(self)->tensors[self->input_count + i], output);
        if (self->targets[i].host || output->on_device || output->span.bytes == 0)
            continue;
        if (output->span.host != self->room.host + offset)
            memmove(self->room.host + offset, output->span.host, output->span.bytes);
        offset += tensor_padded(output->span.bytes);
    }
}

static void finish(struct request *request)
{
    struct slot_request *self = CONTAINER_OF(request, struct slot_request, request);
    struct slot *slot = slot_of(self);
    if (request->error.status == GPUD_OK)
        describe_outputs(self);
    while (self->region_count > 0)
        device_client_drop_region(self->regions[--self->region_count]);

    write_status(slot, &request->error);
    slot->recent_concurrency =
        (uint16_t)min_size(request->client->device->recent_concurrency, UINT16_MAX);
    if (request->comes_again) {
        slot->status = ANSWER_NEEDS_ROOM;
        slot->needed_bytes = self->needed_bytes;
    } else if (request->error.status == GPUD_OK) {
        slot->version = request->version;
        slot->is_ephemeral = request->is_ephemeral;
        slot->call.flags &= (uint16_t)~SLOT_HASHED;
        slot->call.flags |= request->model->result_cache ? SLOT_HASHED : 0;
    } else {
        slot->was_lost = request->was_lost;
    }
    self->answered(self);
}

void slot_request_init(struct slot_request *self, const struct span *lane, size_t index,
                       void (*answered)(struct slot_request *self))
{
    static const struct request_ops ops = {place, finish};
    self->lane = lane;
    self->index = index;
    self->answered = answered;
    self->request.ops = &ops;
}
