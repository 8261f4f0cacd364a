/* A call in a lane's slot. A tensor in a buffer is named where it lies. Other inputs are copied to
 * one area, the slot or a scratch region, and the rest of that area is room for other outputs. */
#include <string.h>

#include "lib/calls/call.h"
#include "lib/memory/scratch.h"
#include "proto/row_hash.h"
#include "proto/tensor.h"

/* The most room that is reserved on a guess. For larger outputs, the daemon reports the size
 * first. */
#define MAX_ROOM_GUESS_BYTES (256 * MIB)

/* With less to copy, running the call in parts would cost more than it hides. */
#define MIN_STREAMED_CALL_BYTES (2 * MIB)

struct area {
    uint32_t region;
    char *base; /* Of the region. */
    size_t offset, end;
};

static gpud_status locate(struct client_call *call, const gpud_tensor *tensor,
                          struct placement *out, gpud_error *err)
{
    if (tensor->device) {
        *out = (struct placement){true, REGION_DEVICE, tensor->device_offset};
        return GPUD_OK;
    }
    return buffers_locate(&call->model->client->buffers, call->link, tensor->data, tensor->bytes,
                          call->pending.deadline_ns, out, err);
}

static gpud_status locate_inputs(struct client_call *call, struct placement *places,
                                 size_t *copied_bytes, gpud_error *err)
{
    const gpud_model *model = call->model;
    call->input_bytes = *copied_bytes = 0;
    for (size_t port = 0; port < model->input_count; port++) {
        const gpud_tensor *input = &call->inputs[call->input_of_port[port]];
        gpud_status status = locate(call, input, &places[port], err);
        if (status == GPUD_OK && input->bytes > SIZE_MAX / 8 / SLOT_TENSORS)
            status = error_no_memory(err);
        if (status != GPUD_OK) {
            error_prefix(err, "model '%s': input '%s'", model->name, model->inputs[port].name);
            return status;
        }
        call->input_bytes += input->bytes;
        *copied_bytes += places[port].shared ? 0 : tensor_padded(input->bytes);
    }
    return GPUD_OK;
}

static bool overlaps_an_input(const struct client_call *call, const gpud_tensor *output)
{
    for (size_t i = 0; output->data && i < call->model->input_count; i++) {
        uintptr_t written = (uintptr_t)output->data, read = (uintptr_t)call->inputs[i].data;
        if (written < read + call->inputs[i].bytes && read < written + output->bytes)
            return true;
    }
    return false;
}

static gpud_status locate_outputs(struct client_call *call, struct placement *places,
                                  gpud_error *err)
{
    call->in_room = 0;
    for (size_t i = 0; i < call->output_count; i++) {
        gpud_status status = locate(call, &call->outputs[i], &places[i], err);
        if (status != GPUD_OK) {
            error_prefix(err, "model '%s': output '%s'", call->model->name,
                         call->model->outputs[call->port_of_output[i]].name);
            return status;
        }
        /* An output that overlaps an input is not written in place. The device could overwrite the
         * input before reading it, or before a retry needs it. */
        if (places[i].shared && overlaps_an_input(call, &call->outputs[i]))
            places[i].shared = false;
        call->in_room |= places[i].shared ? 0 : UINT32_C(1) << i;
    }
    return GPUD_OK;
}

/* A guess that is too small costs one more trip, after which the model's guesses are better. */
static size_t guess_room(const struct client_call *call)
{
    double most_bytes = 0, padding_bytes = 0;
    for (uint64_t left = call->in_room; left;) {
        most_bytes += (double)call_max_output_bytes(&call->outputs[take_lowest_bit(&left)]);
        padding_bytes += (double)tensor_padded(1);
    }
    double ratio = atomic_load_explicit(&call->model->room_ratio, memory_order_relaxed);
    double bytes = ratio * (double)call->input_bytes;
    bytes = bytes < most_bytes ? bytes : most_bytes;
    return bytes < (double)MAX_ROOM_GUESS_BYTES ? (size_t)(bytes + padding_bytes) : 0;
}

static gpud_status find_area(struct client_call *call, size_t bytes, struct area *area,
                             gpud_error *err)
{
    struct client_slot *client_slot = call->pending.client_slot;
    size_t tensors = call->model->input_count + call->output_count;
    char *base = (char *)client_slot->lane->shared;
    size_t start = (size_t)(client_slot->shared->bytes - base);
    *area = (struct area){REGION_LANE, base,
                          start + tensor_padded(tensors * sizeof(struct slot_tensor)),
                          start + (call->hashed_rows ? sizeof client_slot->shared->before_hashes
                                                     : sizeof client_slot->shared->bytes)};
    if (bytes <= area->end - area->offset)
        return GPUD_OK;
    struct scratch *scratch;
    gpud_status status =
        scratch_reserve(client_slot, bytes, call->pending.deadline_ns, &scratch, err);
    if (status == GPUD_OK)
        *area = (struct area){scratch->region, scratch->memory, 0, scratch->bytes};
    return status;
}

static void write_input(struct client_call *call, struct slot_tensor *tensor,
                        const gpud_tensor *input, struct placement place, struct area *area)
{
    if (!place.shared) {
        place = (struct placement){true, area->region, area->offset};
        if (input->bytes >= MIN_STREAMED_BYTES)
            call->large_inputs[call->large_input_count++] =
                (struct copy_part){area->base + area->offset, input->data, input->bytes};
        else if (input->bytes > 0)
            memcpy(area->base + area->offset, input->data, input->bytes);
        area->offset += tensor_padded(input->bytes);
    }
    tensor->region = place.region;
    tensor->offset = place.offset;
    tensor->bytes = input->bytes;
    tensor->dtype = (uint8_t)input->dtype;
    tensor->rank = (uint8_t)input->rank;
    memcpy(tensor->shape, input->shape, sizeof tensor->shape);
    tensor->device = input->device;
}

#ifdef GPUD_HAS_ROW_HASH
/* How many rows to hash for the model's result cache. The daemon ignores a wrong guess. */
static size_t rows_to_hash(const struct client_call *call)
{
    const gpud_model *model = call->model;
    if (!atomic_load_explicit(&model->has_result_cache, memory_order_relaxed) ||
        call->link->revision == 0 || call->home || call->is_streamed || model->input_count == 0)
        return 0;
    const int64_t rows = call->inputs[0].shape[0];
    for (size_t i = 0; i < model->input_count; i++) {
        if (call->inputs[i].rank == 0 || call->inputs[i].shape[0] != rows)
            return 1;
    }
    return rows <= MAX_HASHED_ROWS ? (size_t)rows : 0;
}

static void write_hashes(const struct client_call *call, struct row_hashes *hashes)
{
    hashes->count = call->hashed_rows;
    for (size_t row = 0; row < call->hashed_rows; row++) {
        uint64_t hash = 0;
        for (size_t port = 0; port < call->model->input_count; port++) {
            const gpud_tensor *input = &call->inputs[call->input_of_port[port]];
            const size_t bytes = input->bytes / call->hashed_rows;
            hash =
                row_hash_add(hash, bytes ? (const char *)input->data + row * bytes : NULL, bytes);
        }
        hashes->of_row[row] = hash;
    }
}
#else
/* The daemon hashes the rows of a call that brings no hashes. */
static size_t rows_to_hash(const struct client_call *call)
{
    (void)call;
    return 0;
}

static void write_hashes(const struct client_call *call, struct row_hashes *hashes)
{
    (void)call;
    (void)hashes;
}
#endif

static void write_slot(struct client_call *call, const struct placement *places, struct area area)
{
    struct slot *slot = call->pending.client_slot->shared;
    size_t input_count = call->model->input_count;
    for (size_t port = 0; port < input_count; port++)
        write_input(call, &slot->tensors[port], &call->inputs[call->input_of_port[port]],
                    places[port], &area);
    for (size_t i = 0; i < call->output_count; i++) {
        struct placement place = places[input_count + i];
        struct slot_tensor *tensor = &slot->tensors[input_count + i];
        tensor->region = place.shared ? place.region : REGION_ROOM;
        tensor->offset = place.shared ? place.offset : 0;
        tensor->bytes = call_max_output_bytes(&call->outputs[i]);
        tensor->port = call->port_of_output[i];
        tensor->device = call->outputs[i].device;
    }
    if (call->hashed_rows)
        write_hashes(call, &slot->row_hashes);
    slot->seed = call->seed;
    call->room = area.base + area.offset;
    slot->call = (struct slot_call){.model = call->handle,
                                    .input_count = (uint16_t)input_count,
                                    .output_count = (uint16_t)call->output_count,
                                    .timeout_us = call->timeout_us,
                                    .flags = (call->losses ? SLOT_RETRIED : 0) |
                                             (call->is_seeded ? SLOT_SEEDED : 0) |
                                             (call->hashed_rows ? SLOT_HASHED : 0),
                                    .priority = call->priority,
                                    .room_region = area.region,
                                    .room_offset = area.offset,
                                    .room_bytes = area.end - area.offset};
}

static gpud_status describe_call(struct client_call *call, bool may_stream, gpud_error *err)
{
    call->large_input_count = 0;
    struct placement places[SLOT_TENSORS];
    size_t copied_bytes;
    gpud_status status = locate_inputs(call, places, &copied_bytes, err);
    if (status == GPUD_OK)
        status = locate_outputs(call, places + call->model->input_count, err);
    if (status == GPUD_OK && !call->pending.client_slot)
        status = client_slot_take(call->link, call->pending.deadline_ns, &call->pending.client_slot,
                                  err);
    if (status != GPUD_OK)
        return status;
    call->is_streamed = may_stream && copied_bytes >= MIN_STREAMED_CALL_BYTES;
    call->hashed_rows = rows_to_hash(call);
    struct area area;
    size_t room_bytes = call->room_bytes ? call->room_bytes : guess_room(call);
    status = find_area(call, copied_bytes + room_bytes, &area, err);
    if (status == GPUD_OK)
        write_slot(call, places, area);
    return status;
}

static void copy_large_inputs(const struct client_call *call, int callers,
                              void (*progressed)(void *context, uint32_t steps))
{
    struct shared_copy copy = {call->large_inputs, call->large_input_count, progressed,
                               call->pending.client_slot, .is_for_device = true};
    if (copy.part_count > 0 || progressed)
        copiers_run(&call->model->client->copiers, &copy, callers);
}

gpud_status call_fill_slot(struct client_call *call, gpud_error *err)
{
    gpud_status status = describe_call(call, false, err);
    if (status == GPUD_OK)
        copy_large_inputs(call, call->pending.client_slot->shared->recent_concurrency, NULL);
    return status;
}

static void tell_daemon(void *context, uint32_t steps)
{
    const struct client_slot *own = context;
    lane_note_steps(own->lane->shared, own->index, steps, own->link->bell);
}

gpud_status call_run_in_slot(struct client_call *call, gpud_error *err)
{
    struct pending *pending = &call->pending;
    gpud_status status = describe_call(call, call->link->revision > 0, err);
    if (status != GPUD_OK)
        return status;
    const struct client_slot *own = pending->client_slot;
    int callers = own->shared->recent_concurrency;
    if (!call->is_streamed) {
        copy_large_inputs(call, callers, NULL);
        return pending->outcome =
                   client_slot_call(&pending->client_slot, pending->deadline_ns, err);
    }
    own->shared->call.flags |= SLOT_STREAMED;
    own->shared->copied_steps = 0;
    lane_submit(own->lane->shared, own->index, SLOT_SPINNING, call->link->bell);
    copy_large_inputs(call, callers, tell_daemon);
    return pending->outcome = client_slot_await(&pending->client_slot, pending->deadline_ns, err);
}

static void note_room(const struct client_call *call, size_t bytes)
{
    float ratio = (float)bytes / (float)max_size(call->input_bytes, 1);
    float known = atomic_load_explicit(&call->model->room_ratio, memory_order_relaxed);
    /* Threads share the model's cache line, so it is written only for a real change. */
    if (ratio > known * 1.01F || ratio < known / 2)
        atomic_store_explicit(&call->model->room_ratio, ratio, memory_order_relaxed);
}

bool call_needs_room(struct client_call *call)
{
    const struct slot *slot = call->pending.client_slot->shared;
    if (slot->status != ANSWER_NEEDS_ROOM)
        return false;
    call->room_bytes = slot->needed_bytes;
    return true;
}

gpud_status call_read_slot(struct client_call *call, gpud_error *err)
{
    const struct slot *slot = call->pending.client_slot->shared;
    if (slot->status != GPUD_OK)
        return answer_status(slot->status, slot->error, err);
    struct result results[SLOT_TENSORS];
    const char *next = call->room;
    size_t room_bytes = 0;
    for (size_t i = 0; i < call->output_count; i++) {
        const struct slot_tensor *tensor = &slot->tensors[call->model->input_count + i];
        results[i] =
            (struct result){tensor->dtype, tensor->rank, tensor->shape, NULL, tensor->bytes};
        if (call->in_room >> i & 1) {
            results[i].data = next;
            next += tensor_padded(tensor->bytes);
            room_bytes += tensor->bytes;
        }
    }
    if (call->in_room)
        note_room(call, room_bytes);
    const bool has_cache = slot->call.flags & SLOT_HASHED;
    if (has_cache != atomic_load_explicit(&call->model->has_result_cache, memory_order_relaxed))
        atomic_store_explicit(&call->model->has_result_cache, has_cache, memory_order_relaxed);
    model_note_answer(call->model, call->link, slot->version, slot->is_ephemeral != 0);
    return call_deliver(call, results, slot->version, err);
}
