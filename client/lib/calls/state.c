#include "lib/calls/state.h"

#include <stdlib.h>
#include <string.h>

#include "lib/calls/call.h"

static gpud_status take(gpud_state *state, gpud_error *err)
{
    if (!state)
        return error_set(err, GPUD_INVALID, "the state is NULL");
    if (atomic_exchange(&state->is_taken, true))
        return error_set(err, GPUD_INVALID, "the state is in use by a call that has not ended");
    return GPUD_OK;
}

void state_release(gpud_state *state)
{
    state->is_taken = false;
}

/* `name` is that of the input. NULL if the state does not carry it. */
static struct carried *find_carried(gpud_state *state, const char *name)
{
    for (size_t i = 0; name && i < state->count; i++) {
        if (strcmp(state->carried[i].input.name, name) == 0)
            return &state->carried[i];
    }
    return NULL;
}

static bool carries_output(const gpud_state *state, const char *name)
{
    for (size_t i = 0; i < state->count; i++) {
        if (strcmp(state->carried[i].output, name) == 0)
            return true;
    }
    return false;
}

/* ---- Its tensors ---- */

static gpud_status check_not_lost(const gpud_state *state, gpud_error *err)
{
    struct link *link;
    for (size_t i = 0; i < state->count; i++) {
        if (device_find_link(state->client, state->carried[i].input.device, &link, NULL) != GPUD_OK)
            return error_set(err, GPUD_LOST,
                             "the state was lost with its connection; reset it to start again");
    }
    return GPUD_OK;
}

static gpud_status replace(gpud_state *state, gpud_device_tensor *tensor, size_t bytes,
                           const gpud_device_options *options, gpud_error *err)
{
    gpud_device_free(state->client, *tensor, NULL);
    return gpud_device_alloc(state->client, bytes, options, tensor, err);
}

static gpud_status replace_next(gpud_state *state, const gpud_device_options *options,
                                gpud_error *err)
{
    gpud_status status = GPUD_OK;
    for (struct carried *c = state->carried; status == GPUD_OK && c < state->carried + state->count;
         c++)
        status = replace(state, &c->next, c->input.bytes, options, err);
    state->next_is_stale = status != GPUD_OK;
    return status;
}

static gpud_status replace_all(gpud_state *state, const gpud_device_options *options,
                               gpud_error *err)
{
    gpud_status status = replace_next(state, options, err);
    for (struct carried *c = state->carried; status == GPUD_OK && c < state->carried + state->count;
         c++)
        status = replace(state, &c->input.device, c->input.bytes, options, err);
    return status;
}

static void swap_tensors(gpud_state *state)
{
    for (struct carried *c = state->carried; c < state->carried + state->count; c++) {
        gpud_device_tensor written = c->next;
        c->next = c->input.device;
        c->input.device = written;
    }
    state->is_zero = false;
}

/* ---- Opening ---- */

static const gpud_port *port_named(const gpud_port *ports, size_t count, const char *name)
{
    for (size_t i = 0; name && i < count; i++) {
        if (strcmp(ports[i].name, name) == 0)
            return &ports[i];
    }
    return NULL;
}

/* The shape that the input has in a call of `rows` rows. */
static gpud_status choose_shape(const gpud_port *port, size_t rows, gpud_tensor *out,
                                gpud_error *err)
{
    struct shape shape = {port->rank};
    int dynamic_axes = 0;
    for (int axis = 0; axis < port->rank; axis++) {
        dynamic_axes += port->shape[axis] < 0;
        shape.dims[axis] = port->shape[axis] < 0 ? (int64_t)rows : port->shape[axis];
    }
    if (port->rank < 0 || dynamic_axes > 1)
        return error_set(err, GPUD_UNSUPPORTED,
                         "a state has a fixed size, but input '%s' may vary in more than its rows",
                         port->name);
    /* A model that was exported for one row takes several stacked. */
    if (dynamic_axes == 0 && port->rank > 0 && shape.dims[0] == 1)
        shape.dims[0] = (int64_t)rows;
    out->dtype = port->dtype;
    out->rank = port->rank;
    memcpy(out->shape, shape.dims, (size_t)port->rank * sizeof *out->shape);
    return shape_bytes(&shape, dtype_size(port->dtype), &out->bytes, err);
}

static gpud_status add_carried(gpud_state *state, const gpud_model *model, const char *output_name,
                               const char *input_name, size_t rows, gpud_error *err)
{
    const gpud_port *output = port_named(model->outputs, model->output_count, output_name);
    const gpud_port *input = port_named(model->inputs, model->input_count, input_name);
    if (!output || !input) {
        const char *name = output ? input_name : output_name;
        return error_set(err, GPUD_INVALID, "it has no %s named '%.200s'",
                         output ? "input" : "output", name ? name : "");
    }
    if (find_carried(state, input->name) || carries_output(state, output->name))
        return error_set(err, GPUD_INVALID, "output '%s' or input '%s' is given twice",
                         output->name, input->name);
    if (output->dtype != input->dtype)
        return error_set(err, GPUD_INVALID, "output '%s' is %s, and cannot feed input '%s', a %s",
                         output->name, dtype_name(output->dtype), input->name,
                         dtype_name(input->dtype));
    struct carried *carried = &state->carried[state->count++];
    carried->input.name = region_strdup(&state->names, input->name);
    carried->output = region_strdup(&state->names, output->name);
    if (!carried->input.name || !carried->output)
        return error_no_memory(err);
    return choose_shape(input, rows, &carried->input, err);
}

static gpud_status make_zeros(gpud_state *state, gpud_error *err)
{
    size_t bytes = 1;
    for (size_t i = 0; i < state->count; i++)
        bytes = max_size(bytes, state->carried[i].input.bytes);
    state->zeros = calloc(1, bytes);
    state->is_zero = true;
    return state->zeros ? GPUD_OK : error_no_memory(err);
}

gpud_status gpud_state_open(gpud_model *model, const char *const *outputs,
                            const char *const *inputs, size_t count, size_t rows,
                            const gpud_device_options *options, gpud_state **state, gpud_error *err)
{
    if (state)
        *state = NULL;
    if (!model || !outputs || !inputs || !state)
        return missing(err, "model, outputs, inputs or state");
    if (count == 0 || count > MAX_PORTS || rows == 0 || rows > INT64_MAX)
        return error_set(err, GPUD_INVALID,
                         "expected 1 to %d values to carry and at least one row, got %zu and %zu",
                         MAX_PORTS, count, rows);
    gpud_state *made = calloc(1, sizeof *made + count * sizeof *made->carried);
    if (!made)
        return error_no_memory(err);
    made->client = model->client;
    client_adopt(made->client, &made->client->states, &made->in_client);
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < count; i++)
        status = add_carried(made, model, outputs[i], inputs[i], rows, err);
    if (status == GPUD_OK)
        status = replace_all(made, options, err);
    if (status == GPUD_OK)
        status = make_zeros(made, err);
    if (status == GPUD_OK) {
        *state = made;
    } else {
        error_prefix(err, "a state for model '%s'", model->name);
        gpud_state_close(made);
    }
    return status;
}

void state_close_item(struct list *in_client)
{
    gpud_state *state = CONTAINER_OF(in_client, gpud_state, in_client);
    client_forget(state->client, in_client);
    region_free(&state->names);
    free(state->tensors);
    free(state->zeros);
    free(state);
}

void gpud_state_close(gpud_state *state)
{
    if (!state)
        return;
    for (size_t i = 0; i < state->count; i++) {
        gpud_device_free(state->client, state->carried[i].input.device, NULL);
        gpud_device_free(state->client, state->carried[i].next, NULL);
    }
    state_close_item(&state->in_client);
}

/* ---- Resetting, reading and copying ---- */

gpud_status gpud_state_reset(gpud_state *state, gpud_error *err)
{
    gpud_status status = take(state, err);
    if (status != GPUD_OK)
        return status;
    if (check_not_lost(state, NULL) != GPUD_OK)
        status = replace_all(state, NULL, err);
    state->is_zero = true;
    state_release(state);
    return status;
}

static gpud_status read_value(gpud_state *state, gpud_tensor *value, gpud_error *err)
{
    const struct carried *carried = find_carried(state, value->name);
    if (!carried)
        return error_set(err, GPUD_INVALID, "the state carries no input named '%.200s'",
                         value->name ? value->name : "");
    const gpud_tensor *input = &carried->input;
    if (value->device || (value->data && value->bytes < input->bytes))
        return error_set(err, GPUD_INVALID, "'%s' needs %zu bytes of host memory, got %zu",
                         input->name, input->bytes, value->data ? value->bytes : 0);
    void *data = value->data ? value->data : malloc(max_size(input->bytes, 1));
    gpud_status status = data ? check_not_lost(state, err) : error_no_memory(err);
    if (status == GPUD_OK && state->is_zero)
        memset(data, 0, input->bytes);
    else if (status == GPUD_OK)
        status =
            gpud_device_download(state->client, input->device, 0, data, input->bytes, NULL, err);
    if (status != GPUD_OK) {
        if (!value->data)
            free(data);
        return status;
    }
    value->bytes = value->data ? value->bytes : input->bytes;
    value->data = data;
    value->dtype = input->dtype;
    value->rank = input->rank;
    memcpy(value->shape, input->shape, sizeof value->shape);
    return GPUD_OK;
}

gpud_status gpud_state_read(gpud_state *state, gpud_tensor *value, gpud_error *err)
{
    if (!value)
        return missing(err, "value");
    gpud_status status = take(state, err);
    if (status != GPUD_OK)
        return status;
    status = read_value(state, value, err);
    state_release(state);
    return status;
}

static bool are_alike(gpud_state *a, gpud_state *b)
{
    for (size_t i = 0; i < a->count; i++) {
        const gpud_tensor *ours = &a->carried[i].input;
        const struct carried *theirs = find_carried(b, ours->name);
        if (!theirs || theirs->input.dtype != ours->dtype || theirs->input.rank != ours->rank ||
            memcmp(theirs->input.shape, ours->shape, sizeof ours->shape) != 0)
            return false;
    }
    return a->count == b->count;
}

static gpud_status copy_values(gpud_state *to, gpud_state *from, gpud_error *err)
{
    if (!are_alike(to, from))
        return error_set(err, GPUD_INVALID, "the two states differ in their inputs or their rows");
    gpud_status status = check_not_lost(from, err);
    if (status == GPUD_OK && check_not_lost(to, NULL) != GPUD_OK)
        status = replace_all(to, NULL, err);
    if (status == GPUD_OK && to->next_is_stale)
        status = replace_next(to, NULL, err);
    for (size_t i = 0; status == GPUD_OK && !from->is_zero && i < to->count; i++) {
        gpud_tensor value = {to->carried[i].input.name};
        status = read_value(from, &value, err);
        if (status == GPUD_OK)
            status = gpud_device_upload(to->client, to->carried[i].next, 0, value.data, value.bytes,
                                        NULL, err);
        to->next_is_stale = status != GPUD_OK;
        free(value.data);
    }
    if (status == GPUD_OK) {
        swap_tensors(to);
        to->is_zero = from->is_zero;
    }
    return status;
}

gpud_status gpud_state_copy(gpud_state *to, gpud_state *from, gpud_error *err)
{
    gpud_status status = take(from, err);
    if (status != GPUD_OK)
        return status;
    if (to != from && (status = take(to, err)) == GPUD_OK) {
        status = copy_values(to, from, err);
        state_release(to);
    }
    state_release(from);
    return status;
}

/* ---- Calls ---- */

static bool is_given(const gpud_tensor *tensors, size_t count, const char *name)
{
    for (size_t i = 0; i < count; i++) {
        if (tensors[i].name && strcmp(tensors[i].name, name) == 0)
            return true;
    }
    return false;
}

/* Copies the caller's tensors. Without a name, the nth is the nth port that is not carried. */
static gpud_tensor *add_callers(gpud_state *state, const gpud_tensor *given, size_t count,
                                const gpud_port *ports, size_t port_count, bool are_outputs,
                                gpud_tensor *next)
{
    for (size_t i = 0, port = 0; i < count; i++, port++, next++) {
        while (port < port_count && (are_outputs ? carries_output(state, ports[port].name)
                                                 : find_carried(state, ports[port].name) != NULL))
            port++;
        *next = given[i];
        if (!next->name && port < port_count)
            next->name = ports[port].name;
    }
    return next;
}

static void merge_tensors(gpud_state *state, struct client_call *call, size_t *input_count)
{
    const gpud_model *model = call->model;
    gpud_tensor *next = add_callers(state, call->inputs, *input_count, model->inputs,
                                    model->input_count, false, state->tensors);
    for (const struct carried *c = state->carried; c < state->carried + state->count; c++) {
        if (is_given(call->inputs, *input_count, c->input.name))
            continue;
        *next = c->input;
        if (state->is_zero) {
            next->device = 0;
            next->data = state->zeros;
        }
        next++;
    }
    call->inputs = state->tensors;
    *input_count = (size_t)(next - state->tensors);

    state->callers_outputs = call->outputs;
    call->outputs = next;
    next = add_callers(state, state->callers_outputs, call->output_count, model->outputs,
                       model->output_count, true, next);
    for (const struct carried *c = state->carried; c < state->carried + state->count; c++)
        *next++ = (gpud_tensor){c->output, .bytes = c->input.bytes, .device = c->next};
    call->output_count += state->count;
}

gpud_status state_join_call(gpud_state *state, struct client_call *call, size_t *input_count,
                            gpud_error *err)
{
    if (state->client != call->model->client)
        return error_set(err, GPUD_INVALID, "the state and the model are of different clients");
    if (*input_count > MAX_PORTS || call->output_count > MAX_PORTS)
        return error_set(err, GPUD_INVALID, "a call has at most %d inputs and outputs", MAX_PORTS);
    gpud_status status = take(state, err);
    if (status != GPUD_OK)
        return status;
    call->state = state;
    status = check_not_lost(state, err);
    if (status == GPUD_OK && state->next_is_stale)
        status = replace_next(
            state, &(gpud_device_options){sizeof(gpud_device_options), 0, call->timeout_us}, err);
    if (status != GPUD_OK)
        return status;
    size_t count = *input_count + call->output_count + 2 * state->count;
    if (count > state->tensor_capacity) {
        free(state->tensors);
        state->tensors = malloc(count * sizeof *state->tensors);
        state->tensor_capacity = state->tensors ? count : 0;
    }
    if (!state->tensors)
        return error_no_memory(err);
    merge_tensors(state, call, input_count);
    return GPUD_OK;
}

gpud_status state_check_output(const struct client_call *call, size_t index, size_t bytes,
                               gpud_error *err)
{
    size_t first = call->output_count - call->state->count;
    const struct carried *c = index < first ? NULL : &call->state->carried[index - first];
    if (c && bytes != c->input.bytes)
        return error_set(err, GPUD_INVALID,
                         "model '%s': output '%s' has %zu bytes, and cannot feed input '%s', "
                         "which has %zu",
                         call->model->name, c->output, bytes, c->input.name, c->input.bytes);
    return GPUD_OK;
}

void state_advance(struct client_call *call)
{
    gpud_state *state = call->state;
    for (size_t i = 0; i < call->output_count - state->count; i++) {
        const char *name = state->callers_outputs[i].name;
        state->callers_outputs[i] = call->outputs[i];
        state->callers_outputs[i].name = name;
    }
    swap_tensors(state);
}
