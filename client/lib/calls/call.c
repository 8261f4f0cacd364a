#include "lib/calls/call.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "lib/calls/state.h"
#include "proto/tensor.h"

/* The inputs, or the outputs, of a model. */
struct side {
    const char *noun;
    const gpud_port *ports;
    size_t count;
};

/* Fails with "expected ... ('a', 'b'), got ...". */
static gpud_status refuse_with_names(struct side side, const char *expected, const char *got,
                                     gpud_error *err)
{
    struct text names = {0};
    for (size_t i = 0; i < side.count && names.length < 600; i++)
        text_printf(&names, "%s'%s'", i ? ", " : "", side.ports[i].name);
    error_format(err, GPUD_INVALID, "expected %s (%.700s), got %s", expected,
                 names.chars ? names.chars : "it has none", got);
    text_free(&names);
    return GPUD_INVALID;
}

static gpud_status refuse_count(struct side side, const char *bound, size_t count, gpud_error *err)
{
    struct label expected, got;
    snprintf(expected.chars, sizeof expected.chars, "%s%zu %s%s", bound, side.count, side.noun,
             side.count == 1 ? "" : "s");
    snprintf(got.chars, sizeof got.chars, "%zu", count);
    return refuse_with_names(side, expected.chars, got.chars, err);
}

static gpud_status find_port(struct side side, const char *name, size_t position, size_t *port,
                             gpud_error *err)
{
    *port = position;
    if (!name || strcmp(name, side.ports[position].name) == 0)
        return GPUD_OK;
    for (*port = 0; *port < side.count; ++*port) {
        if (strcmp(name, side.ports[*port].name) == 0)
            return GPUD_OK;
    }
    struct label expected, got;
    snprintf(expected.chars, sizeof expected.chars, "the name of an %s", side.noun);
    snprintf(got.chars, sizeof got.chars, "'%.120s'", name);
    return refuse_with_names(side, expected.chars, got.chars, err);
}

/* There are no more tensors than ports. */
static gpud_status find_ports(struct side side, const gpud_tensor *tensors, size_t count,
                              uint8_t *ports, gpud_error *err)
{
    uint64_t seen[MAX_PORTS / 64] = {0};
    for (size_t i = 0; i < count; i++) {
        size_t port;
        gpud_status status = find_port(side, tensors[i].name, i, &port, err);
        if (status != GPUD_OK)
            return status;
        uint64_t bit = UINT64_C(1) << port % 64;
        if (seen[port / 64] & bit)
            return error_set(err, GPUD_INVALID, "%s '%s' is given twice", side.noun,
                             side.ports[port].name);
        if (tensors[i].device ? tensors[i].data != NULL : tensors[i].device_offset != 0)
            return error_set(err, GPUD_INVALID, "%s '%s' is both on the host and on the device",
                             side.noun, side.ports[port].name);
        seen[port / 64] |= bit;
        ports[i] = (uint8_t)port;
    }
    return GPUD_OK;
}

static gpud_status check_input(const gpud_tensor *input, gpud_error *err)
{
    struct shape shape;
    gpud_status status =
        tensor_check(input->dtype, input->rank, input->shape, input->bytes, &shape, err);
    if (status == GPUD_OK && !input->data && !input->device && input->bytes > 0)
        return error_set(err, GPUD_INVALID, "expected %zu bytes of data, got NULL", input->bytes);
    return status;
}

static gpud_status match_inputs(struct client_call *call, size_t count, gpud_error *err)
{
    struct side side = {"input", call->model->inputs, call->model->input_count};
    if (count != side.count)
        return refuse_count(side, "", count, err);
    uint8_t ports[MAX_PORTS];
    gpud_status status = find_ports(side, call->inputs, count, ports, err);
    for (size_t i = 0; status == GPUD_OK && i < count; i++) {
        call->input_of_port[ports[i]] = (uint8_t)i;
        status = check_input(&call->inputs[i], err);
        if (status != GPUD_OK)
            error_prefix(err, "input '%s'", side.ports[ports[i]].name);
    }
    return status;
}

static gpud_status match_outputs(struct client_call *call, gpud_error *err)
{
    struct side side = {"output", call->model->outputs, call->model->output_count};
    if (call->output_count > side.count)
        return refuse_count(side, "at most ", call->output_count, err);
    return find_ports(side, call->outputs, call->output_count, call->port_of_output, err);
}

static gpud_status find_home(struct client_call *call, gpud_error *err)
{
    size_t input_count = call->model->input_count;
    for (size_t i = 0; i < input_count + call->output_count; i++) {
        const gpud_tensor *t = i < input_count ? &call->inputs[i] : &call->outputs[i - input_count];
        if (!t->device)
            continue;
        struct link *link;
        gpud_status status = device_find_link(call->model->client, t->device, &link, err);
        if (status != GPUD_OK)
            return status;
        if (call->home && call->home != link)
            return error_set(err, GPUD_INVALID, "its device tensors are on different daemons");
        call->home = link;
    }
    return GPUD_OK;
}

gpud_status call_prepare(struct client_call *call, gpud_model *model, const gpud_tensor *inputs,
                         size_t input_count, gpud_tensor *outputs, size_t output_count,
                         const gpud_call_options *options, gpud_error *err)
{
    call->pending.client_slot = NULL;
    call->pending.reply = NULL;
    call->pending.outcome = GPUD_OK;
    call->home = NULL;
    call->state = NULL;
    call->tries = call->losses = 0;
    if (!model || (!inputs && input_count > 0) || (!outputs && output_count > 0))
        return error_set(err, GPUD_INVALID, "the model, the inputs or the outputs are NULL");
    gpud_call_options chosen = {0};
    gpud_status status = options_read(options, &chosen, sizeof chosen, 0, err);
    if (status != GPUD_OK)
        return status;
    if (chosen.reserved)
        return later_option(err);
    if (chosen.priority < GPUD_PRIORITY_LOW || chosen.priority > GPUD_PRIORITY_HIGH)
        return error_set(err, GPUD_INVALID, "expected a priority from %d to %d, got %" PRId32,
                         GPUD_PRIORITY_LOW, GPUD_PRIORITY_HIGH, chosen.priority);
    call->priority = (int16_t)chosen.priority;
    call->model = model;
    call->inputs = inputs;
    call->outputs = outputs;
    call->output_count = output_count;
    call->timeout_us = chosen.timeout_us ? chosen.timeout_us : model->client->timeout_us;
    call->version = chosen.version;
    call->room_bytes = 0;
    call->is_seeded = chosen.seed != NULL;
    call->seed = chosen.seed ? *chosen.seed : 0;
    if (chosen.state)
        status = state_join_call(chosen.state, call, &input_count, err);
    if (status == GPUD_OK)
        status = match_inputs(call, input_count, err);
    if (status == GPUD_OK)
        status = match_outputs(call, err);
    if (status == GPUD_OK)
        status = find_home(call, err);
    if (status != GPUD_OK) {
        error_prefix(err, "model '%s'", model->name);
        return status;
    }

    call->pending.deadline_ns = clock_after_us(clock_now_ns(), call->timeout_us);
    return GPUD_OK;
}

bool call_takes_lane(const struct client_call *call)
{
    return call->link->bell >= 0 && call->model->input_count + call->output_count <= SLOT_TENSORS;
}

/* Leaves in `memory` what each output will point to. */
static gpud_status allocate_outputs(const struct client_call *call, const struct result *results,
                                    void **memory, gpud_error *err)
{
    for (size_t i = 0; i < call->output_count; i++) {
        const gpud_tensor *output = &call->outputs[i];
        if (results[i].rank > GPUD_MAX_RANK || results[i].bytes > call_max_output_bytes(output))
            return bad_reply(err);
        if (call->state && state_check_output(call, i, results[i].bytes, err) != GPUD_OK)
            return GPUD_INVALID;
    }
    for (size_t i = 0; i < call->output_count; i++) {
        const gpud_tensor *output = &call->outputs[i];
        bool given = output->data || output->device;
        memory[i] = given ? output->data : malloc(max_size(results[i].bytes, 1));
        if (given || memory[i])
            continue;
        while (i-- > 0) {
            if (!call->outputs[i].data)
                free(memory[i]);
        }
        return error_no_memory(err);
    }
    return GPUD_OK;
}

/* A call on a lane has few outputs, and the large ones are copied together. */
static void copy_outputs(const struct client_call *call, const struct result *results)
{
    const struct client_slot *own = call->pending.client_slot;
    struct copy_part large[SLOT_TENSORS];
    struct shared_copy copy = {large};
    for (size_t i = 0; i < call->output_count; i++) {
        const struct copy_part part = {call->outputs[i].data, results[i].data, results[i].bytes};
        if (!part.to || !part.from)
            continue;
        if (own && part.bytes >= MIN_STREAMED_BYTES)
            large[copy.part_count++] = part;
        else
            memcpy(part.to, part.from, part.bytes);
    }
    if (copy.part_count > 0)
        copiers_run(&call->model->client->copiers, &copy, own->shared->recent_concurrency);
}

gpud_status call_deliver(struct client_call *call, const struct result *results, uint64_t version,
                         gpud_error *err)
{
    void *memory[MAX_PORTS];
    gpud_status status = allocate_outputs(call, results, memory, err);
    if (status != GPUD_OK)
        return status;
    for (size_t i = 0; i < call->output_count; i++) {
        const struct result *result = &results[i];
        gpud_tensor *output = &call->outputs[i];
        if (!output->data && !output->device)
            output->bytes = result->bytes;
        output->data = memory[i];
        output->dtype = (gpud_dtype)result->dtype;
        output->rank = (int32_t)result->rank;
        for (size_t axis = 0; axis < GPUD_MAX_RANK; axis++)
            output->shape[axis] = axis < result->rank ? result->shape[axis] : 0;
    }
    copy_outputs(call, results);
    if (call->state)
        state_advance(call);
    if (call->version)
        *call->version = version;
    return GPUD_OK;
}

void call_release(struct client_call *call)
{
    if (call->state && call->pending.outcome != GPUD_OK)
        call->state->next_is_stale = true;
    client_slot_release(call->pending.client_slot);
    pending_free(&call->pending);
    call->pending.client_slot = NULL;
    call->pending.outcome = GPUD_OK;
}

void call_end(struct client_call *call)
{
    call_release(call);
    if (call->state)
        state_release(call->state);
    call->state = NULL;
}

static gpud_status infer_on_lane(struct client_call *call, gpud_error *err)
{
    gpud_status status;
    do {
        status = call_run_in_slot(call, err);
    } while (status == GPUD_OK && call_needs_room(call));
    return status == GPUD_OK ? call_read_slot(call, err) : status;
}

static gpud_status infer_on_socket(struct client_call *call, gpud_error *err)
{
    gpud_status status = call_send(call, true, err);
    return status == GPUD_OK ? call_read_reply(call, err) : status;
}

static gpud_status infer_once(struct client_call *call, struct link *link, gpud_error *err)
{
    gpud_status status = call_begin_try(call, link, err);
    if (status != GPUD_OK)
        return status;
    return call_takes_lane(call) ? infer_on_lane(call, err) : infer_on_socket(call, err);
}

gpud_status gpud_infer(gpud_model *model, const gpud_tensor *inputs, size_t input_count,
                       gpud_tensor *outputs, size_t output_count, const gpud_call_options *options,
                       gpud_error *err)
{
    struct client_call call;
    gpud_status status =
        call_prepare(&call, model, inputs, input_count, outputs, output_count, options, err);
    for (bool again = status == GPUD_OK; again;) {
        struct link *link = call_find_link(&call);
        if (!link &&
            (status = client_link(model->client, call.pending.deadline_ns, &link, err)) != GPUD_OK)
            break;
        status = infer_once(&call, link, err);
        again = status != GPUD_OK && call_is_retried(&call, status);
        call_release(&call);
    }
    if (status != GPUD_OK)
        status = call_give_up(&call, status, err);
    call_end(&call);
    return status;
}
