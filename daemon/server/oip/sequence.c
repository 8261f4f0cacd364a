#include "server/oip/sequence.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"

#define SWEEP_MS 1000
#define VALUE_ALIGNMENT 256

struct sequence_value {
    size_t output;
    struct shape shape;
    size_t bytes;
    bool on_device;
    uint64_t offset;        /* Within each half of the sequence's tensor. */
    struct blob host, next; /* Otherwise. */
};

struct sequence_key {
    const char *model, *version, *text;
    uint64_t number;
};

struct sequence {
    struct sequence_key key;
    struct sequences *all;
    struct list in_all;
    struct list calls; /* It is the first one's turn. */
    bool is_open;      /* It has started and not ended. */
    uint64_t idle_ns, expiry_ns;

    struct digest layout;
    struct sequence_value *values;
    size_t value_count;
    uint64_t tensor, half_bytes;
    bool reads_second_half;

    size_t charged_bytes;
    char strings[];
};

struct sequences {
    struct service *service;
    struct budget budget;
    struct device_client *device_client; /* It owns their tensors, so they outlive connections. */
    void *tree;
    struct list list;
    size_t count;
    uv_timer_t sweeps;
};

static void resume(struct oip_call *call)
{
    inbox_post(call->client->service->server->inbox, &call->task);
}

/* ---- Device tensors ---- */

struct tensor_order {
    struct order order;
    struct service *service;
    struct oip_call *call; /* That waits for an allocation; or NULL. */
    struct task task;
};

static void on_order_done(struct task *task)
{
    struct tensor_order *job = CONTAINER_OF(task, struct tensor_order, task);
    if (job->call && job->order.error.status == GPUD_OK) {
        job->call->sequence->tensor = job->order.handle;
    } else if (job->call) {
        job->call->request.error = job->order.error;
        error_prefix(&job->call->request.error, "the sequence's state");
    }
    if (job->call)
        resume(job->call);
    job->service->clients--;
    free(job);
}

static void finish_order(struct order *order)
{
    struct tensor_order *job = CONTAINER_OF(order, struct tensor_order, order);
    inbox_post(job->service->server->inbox, &job->task);
}

/* False if there is no memory. An order counts as a client, so that a stop waits for it. */
static bool place_order(struct sequences *all, struct order order, struct oip_call *call)
{
    struct tensor_order *job = malloc(sizeof *job);
    if (!job)
        return false;
    *job = (struct tensor_order){order, all->service, call, {.run = on_order_done}};
    job->order.client = all->device_client;
    job->order.finish = finish_order;
    all->service->clients++;
    order_submit(&job->order);
    return true;
}

/* ---- The table ---- */

static int compare_keys(const void *first, const void *second)
{
    const struct sequence_key *a = first, *b = second;
    if (a->number != b->number)
        return a->number < b->number ? -1 : 1;
    int order = strcmp(a->text, b->text);
    order = order ? order : strcmp(a->model, b->model);
    return order ? order : strcmp(a->version, b->version);
}

static void clear_values(struct sequence *s)
{
    if (s->tensor)
        place_order(s->all, (struct order){ORDER_FREE, .handle = s->tensor}, NULL);
    for (size_t i = 0; i < s->value_count; i++)
        blob_free(&s->values[i].host);
    budget_give(&s->all->budget, s->value_count * sizeof *s->values);
    free(s->values);
    s->values = NULL;
    s->tensor = s->half_bytes = s->value_count = 0;
    s->is_open = false;
}

static void free_sequence(struct sequence *s)
{
    clear_values(s);
    tdelete(&s->key, &s->all->tree, compare_keys);
    list_remove(&s->in_all);
    s->all->count--;
    budget_give(&s->all->budget, s->charged_bytes);
    free(s);
}

static bool has_expired(const struct sequence *s)
{
    return list_is_empty(&s->calls) && clock_now_ns() >= s->expiry_ns;
}

static void on_sweep(uv_timer_t *timer)
{
    struct sequences *all = CONTAINER_OF(timer, struct sequences, sweeps);
    for (struct list *link = all->list.next; link != &all->list;) {
        struct sequence *s = CONTAINER_OF(link, struct sequence, in_all);
        link = link->next;
        if (has_expired(s))
            free_sequence(s);
    }
}

static struct sequences *open_sequences(struct service *service)
{
    struct sequences *all = calloc(1, sizeof *all);
    if (!all || !(all->device_client = device_client_new(service->server->device))) {
        free(all);
        return NULL;
    }
    all->service = service;
    all->budget =
        (struct budget){&service->budget, "the open sequences", service->budget.limit_bytes / 2};
    list_init(&all->list);
    uv_timer_init(service->watch.loop, &all->sweeps);
    uv_timer_start(&all->sweeps, on_sweep, SWEEP_MS, SWEEP_MS);
    return all;
}

static void on_closed(uv_handle_t *handle)
{
    free(CONTAINER_OF((uv_timer_t *)handle, struct sequences, sweeps));
}

void sequences_close(struct sequences *all)
{
    if (!all)
        return;
    for (struct list *link = all->list.next; link != &all->list;) {
        struct sequence *s = CONTAINER_OF(link, struct sequence, in_all);
        link = link->next;
        s->tensor = 0; /* It goes with the device's client. */
        free_sequence(s);
    }
    device_client_leave(all->device_client);
    device_client_release(all->device_client);
    uv_close((uv_handle_t *)&all->sweeps, on_closed);
}

static struct sequence *add_sequence(struct sequences *all, const struct sequence_key *key,
                                     gpud_error *err)
{
    if (all->count == MAX_SEQUENCES) {
        error_format(err, GPUD_BUSY, "%d sequences are open, which is the limit", MAX_SEQUENCES);
        return NULL;
    }
    size_t bytes =
        sizeof(struct sequence) + strlen(key->model) + strlen(key->version) + strlen(key->text) + 3;
    if (budget_take(&all->budget, 0, bytes, err) != GPUD_OK)
        return NULL;
    struct sequence *s = malloc(bytes);
    if (s) {
        *s = (struct sequence){.all = all, .charged_bytes = bytes};
        char *version = stpcpy(s->strings, key->model) + 1;
        char *text = stpcpy(version, key->version) + 1;
        stpcpy(text, key->text);
        s->key = (struct sequence_key){s->strings, version, text, key->number};
    }
    if (!s || !tsearch(&s->key, &all->tree, compare_keys)) {
        free(s);
        budget_give(&all->budget, bytes);
        error_format(err, GPUD_NO_MEMORY, "out of host memory");
        return NULL;
    }
    list_init(&s->calls);
    list_append(&all->list, &s->in_all);
    all->count++;
    return s;
}

static struct sequence *find_sequence(struct oip_call *call, gpud_error *err)
{
    struct service *service = call->client->service;
    if (!call_names_sequence(call)) {
        error_format(err, GPUD_INVALID,
                     "a request to model '%s' must specify a non-zero or non-empty correlation ID "
                     "as its sequence_id",
                     call->model);
        return NULL;
    }
    if (!service->sequences && !(service->sequences = open_sequences(service))) {
        error_format(err, GPUD_NO_MEMORY, "out of host memory");
        return NULL;
    }
    struct sequence_key key = {call->model, call->version, call->sequence_text, call->sequence_id};
    struct sequence *const *found = tfind(&key, &service->sequences->tree, compare_keys);
    if (found && has_expired(*found))
        clear_values(*found);
    return found ? *found : add_sequence(service->sequences, &key, err);
}

/* ---- A call's turn ---- */

static gpud_status lay_out_values(struct sequence *s, const struct sequence_spec *spec,
                                  gpud_error *err)
{
    clear_values(s);
    struct budget *budget = &s->all->budget;
    gpud_status status = budget_take(budget, 0, spec->state_count * sizeof *s->values, err);
    if (status != GPUD_OK)
        return status;
    s->values = calloc(spec->state_count + 1, sizeof *s->values);
    if (!s->values) {
        budget_give(budget, spec->state_count * sizeof *s->values);
        return error_no_memory(err);
    }
    s->value_count = spec->state_count;
    s->layout = spec->layout;
    for (size_t i = 0; i < spec->state_count; i++) {
        const struct sequence_state *state = &spec->states[i];
        struct sequence_value *value = &s->values[i];
        value->on_device = state->is_fixed && state->bytes > MAX_KEY_BYTES &&
                           spec->is_implicit_output[state->output];
        value->host = value->next = (struct blob){budget, budget->limit_bytes};
        value->shape = state->shape;
        value->bytes = state->bytes;
        value->offset = s->half_bytes;
        s->half_bytes += value->on_device ? align_up(state->bytes, VALUE_ALIGNMENT) : 0;
    }
    return GPUD_OK;
}

static gpud_status check_call(const struct oip_call *call, const struct model_view *model,
                              gpud_error *err)
{
    const struct sequence *s = call->sequence;
    for (size_t i = 0; model->triton->config->has_batch_axis && i < call->input_count; i++) {
        const struct shape *shape = &call->inputs[i].shape;
        if (shape->rank > 0 && shape->dims[0] != 1)
            return error_set(err, GPUD_INVALID,
                             "a request of a sequence has one row, and '%.128s' is %s",
                             call->inputs[i].name, shape_label(shape).chars);
    }
    if (!call->starts_sequence && !s->is_open)
        return error_set(err, GPUD_INVALID,
                         "the sequence has not started, has ended or was idle too long: a client "
                         "must specify the START flag on the first request of a sequence");
    if (!call->starts_sequence && !digest_equal(s->layout, model->triton->sequences->layout))
        return error_set(err, GPUD_INVALID,
                         "model '%s' has changed its states, so the sequence must start again",
                         call->model);
    return GPUD_OK;
}

bool sequence_join(struct oip_call *call, const struct model_view *model)
{
    const struct sequence_spec *spec = model->triton->sequences;
    gpud_error *err = &call->request.error;
    if (!call->sequence) {
        call->sequence = find_sequence(call, err);
        if (!call->sequence)
            return false;
        list_append(&call->sequence->calls, &call->in_sequence);
    }
    struct sequence *s = call->sequence;
    if (s->calls.next != &call->in_sequence)
        return false;
    s->idle_ns = spec->idle_ns;
    if (check_call(call, model, err) != GPUD_OK)
        return false;
    if ((!s->values || !digest_equal(s->layout, spec->layout)) &&
        lay_out_values(s, spec, err) != GPUD_OK)
        return false;
    if (s->half_bytes == 0 || s->tensor)
        return true;
    if (!place_order(
            s->all, (struct order){ORDER_ALLOC, .bytes = 2 * s->half_bytes, .no_wait = true}, call))
        error_format(err, GPUD_NO_MEMORY, "out of host memory");
    return false;
}

struct device_client *sequence_device_client(const struct oip_call *call)
{
    return call->sequence && call->sequence->tensor ? call->sequence->all->device_client : NULL;
}

static bool set_input(struct oip_call *call, size_t port, gpud_dtype dtype,
                      const struct shape *shape, const void *data, size_t bytes)
{
    return request_set_input(&call->request, port, dtype, (size_t)shape->rank, shape->dims,
                             (struct span){.host = (char *)data, .bytes = bytes});
}

static bool fill_control(struct oip_call *call, const struct sequence_control *control,
                         gpud_error *err)
{
    const bool flags[] = {[CONTROL_START] = call->starts_sequence,
                          [CONTROL_READY] = true,
                          [CONTROL_END] = call->ends_sequence,
                          [CONTROL_ID] = false};
    const void *data = &control->values[flags[control->kind]];
    if (control->kind == CONTROL_ID) {
        void *id = call_alloc(call, 1, sizeof(uint64_t), err);
        if (!id)
            return false;
        element_set_int(control->dtype, id, 0, (int64_t)call->sequence_id);
        if (*call->sequence_text ||
            (uint64_t)element_get_int(control->dtype, id, 0) != call->sequence_id)
            return request_refuse(&call->request, GPUD_INVALID,
                                  "the model needs a sequence_id that is a %s",
                                  dtype_name(control->dtype));
        data = id;
    }
    return set_input(call, control->port, control->dtype, &control->shape, data,
                     dtype_size(control->dtype));
}

static bool fill_state(struct oip_call *call, const struct sequence_state *state,
                       struct sequence_value *value)
{
    const struct sequence *s = call->sequence;
    struct request *request = &call->request;
    value->output = state->output;
    if (call->starts_sequence ? !set_input(call, state->input, state->dtype, &state->shape,
                                           state->initial, state->bytes)
                              : !set_input(call, state->input, state->dtype, &value->shape,
                                           value->host.data, value->bytes))
        return false;
    if (value->on_device && !call->starts_sequence)
        request_use_device_tensor(request, false, state->input, s->tensor,
                                  value->offset + (s->reads_second_half ? s->half_bytes : 0));
    if (!request->outputs_by_port[state->output] &&
        !request_want_output(request, state->output, value->on_device ? value->bytes : SIZE_MAX))
        return false;
    if (value->on_device)
        request_use_device_tensor(request, true, state->output, s->tensor,
                                  value->offset + (s->reads_second_half ? 0 : s->half_bytes));
    return true;
}

gpud_status sequence_fill_request(struct oip_call *call, const struct sequence_spec *spec,
                                  gpud_error *err)
{
    bool is_filled = true;
    for (size_t i = 0; is_filled && i < spec->control_count; i++)
        is_filled = fill_control(call, &spec->controls[i], err);
    for (size_t i = 0; is_filled && i < spec->state_count; i++)
        is_filled = fill_state(call, &spec->states[i], &call->sequence->values[i]);
    call->carries_state = is_filled;
    return is_filled ? GPUD_OK : call->request.error.status;
}

/* Either all values advance or none does. */
static void advance(struct sequence *s, struct request *request)
{
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < s->value_count; i++) {
        struct sequence_value *value = &s->values[i];
        const struct request_output *output = request->outputs_by_port[value->output];
        if (!value->on_device)
            status =
                blob_append(&value->next, output->span.host, output->span.bytes, &request->error);
        else if (!shape_equal(&output->shape, &value->shape))
            status = error_set(&request->error, GPUD_INVALID,
                               "a state is declared as %s, and came out as %s",
                               shape_label(&value->shape).chars, shape_label(&output->shape).chars);
    }
    for (size_t i = 0; i < s->value_count; i++) {
        struct sequence_value *value = &s->values[i];
        if (status == GPUD_OK && !value->on_device) {
            blob_free(&value->host);
            value->host = blob_move(&value->next);
            value->shape = request->outputs_by_port[value->output]->shape;
            value->bytes = value->host.bytes;
        }
        blob_free(&value->next);
    }
    s->reads_second_half ^= status == GPUD_OK;
    s->is_open |= status == GPUD_OK;
}

void sequence_leave(struct oip_call *call)
{
    struct sequence *s = call->sequence;
    if (!s)
        return;
    if (call->carries_state && call->request.error.status == GPUD_OK) {
        if (call->ends_sequence)
            s->is_open = false;
        else
            advance(s, &call->request);
    }
    list_remove(&call->in_sequence);
    call->sequence = NULL;
    s->expiry_ns = clock_now_ns() + s->idle_ns;
    if (!list_is_empty(&s->calls))
        resume(CONTAINER_OF(s->calls.next, struct oip_call, in_sequence));
    else if (!s->is_open)
        free_sequence(s);
}
