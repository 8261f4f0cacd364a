/* Loading, pushing weights and unloading. None is tried again, since it may have happened. */
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/text.h"
#include "lib/client.h"
#include "lib/models/onnx_file.h"
#include "proto/tensor.h"

/* What a load and a push have in common. */
struct change {
    gpud_load_options options;
    Gpud__Settings settings;
    Gpud__Request request;
};

static gpud_status begin(struct change *change, const gpud_load_options *options, gpud_error *err)
{
    *change = (struct change){.settings = GPUD__SETTINGS__INIT, .request = GPUD__REQUEST__INIT};
    const gpud_load_options *chosen = &change->options;
    gpud_status status = options_read(options, &change->options, sizeof *chosen,
                                      GPUD_LOAD_NO_PERSIST | GPUD_LOAD_REPRODUCIBLE, err);
    change->settings.result_cache = chosen->result_cache;
    change->settings.reproducible = (chosen->flags & GPUD_LOAD_REPRODUCIBLE) != 0;
    change->settings.precision = chosen->precision ? (char *)chosen->precision : "";
    change->settings.max_batch = chosen->max_batch;
    change->settings.batch_delay_us = chosen->batch_delay_us;
    change->settings.priority = chosen->priority;
    change->settings.keep_versions = chosen->keep_versions;
    change->settings.warm_up = chosen->warm_up ? (char *)chosen->warm_up : "";
    return status;
}

/* An older daemon would ignore the settings that it does not know. */
static bool has_new_settings(const Gpud__Request *request)
{
    const Gpud__Settings *settings = NULL;
    if (request->command_case == GPUD__REQUEST__COMMAND_LOAD)
        settings = request->load->settings;
    else if (request->command_case == GPUD__REQUEST__COMMAND_PUSH_WEIGHTS)
        settings = request->push_weights->settings;
    return settings && (settings->result_cache || settings->reproducible);
}

static gpud_status ask_one(struct link *link, Gpud__Request *request, struct payload payload,
                           uint64_t deadline_ns, uint64_t *version, gpud_error *err)
{
    if (link->revision == 0 && has_new_settings(request))
        return older_daemon(err, "result caches and reproducible models");
    /* Sending changes the parts, so each daemon gets a copy of them. */
    size_t parts_bytes = payload.part_count * sizeof *payload.parts;
    struct iovec *parts = malloc(parts_bytes);
    if (!parts)
        return error_no_memory(err);
    payload.parts = memcpy(parts, payload.parts, parts_bytes);
    struct pending answer;
    gpud_status status = link_ask(link, request, payload, -1, deadline_ns, &answer, err);
    if (status == GPUD_OK && version && answer.reply->result_case != GPUD__REPLY__RESULT_LOADED)
        status = bad_reply(err);
    if (status == GPUD_OK && version)
        *version = answer.reply->loaded->version;
    pending_free(&answer);
    free(parts);
    return status;
}

/* A list may name a daemon twice, to give it more of the calls. */
static bool is_repeated(const gpud_client *client, const struct route *route)
{
    for (const struct route *earlier = client->routes; earlier < route; earlier++) {
        if (strcmp(earlier->address, route->address) == 0)
            return true;
    }
    return false;
}

static gpud_status ask_each(gpud_client *client, Gpud__Request *request, struct payload payload,
                            uint64_t timeout_us, uint64_t *version, gpud_error *err)
{
    gpud_status first = GPUD_OK;
    struct text failures = {0};
    size_t count = 0, done = 0;
    bool interrupted = false;
    for (struct route *r = client->routes; r < client->routes + client->route_count; r++) {
        if (is_repeated(client, r))
            continue;
        count++;
        if (interrupted)
            continue;
        uint64_t deadline_ns = clock_after_us(clock_now_ns(), timeout_us);
        struct link *link;
        gpud_error why;
        gpud_status status = route_wait(r, deadline_ns, &link, &why);
        if (status == GPUD_OK)
            status = ask_one(link, request, payload, deadline_ns, done ? NULL : version, &why);
        uint64_t ask_ns = status == GPUD_TIMEOUT ? 0 : NEVER;
        interrupted = interrupt_is_asked(client->interrupt, &ask_ns);
        if (status == GPUD_OK)
            done++;
        else
            text_printf(&failures, "; %s: %s", r->address, why.message);
        first = first == GPUD_OK ? status : first;
    }
    if (first != GPUD_OK)
        error_format(err, first, "done on %zu of %zu daemons%s", done, count,
                     failures.chars ? failures.chars : "");
    text_free(&failures);
    return first;
}

/* Calls go to every daemon of a list, so a change must too. A lone daemon is waited for. */
static gpud_status ask(gpud_client *client, Gpud__Request *request, struct payload payload,
                       uint64_t timeout_us, uint64_t *version, gpud_error *err)
{
    timeout_us = timeout_us ? timeout_us : client->timeout_us;
    if (client->route_count > 1)
        return ask_each(client, request, payload, timeout_us, version, err);
    uint64_t deadline_ns = clock_after_us(clock_now_ns(), timeout_us);
    struct link *link;
    gpud_status status = client_link(client, deadline_ns, &link, err);
    return status == GPUD_OK ? ask_one(link, request, payload, deadline_ns, version, err) : status;
}

gpud_status gpud_load(gpud_client *client, const char *name, const void *onnx, size_t bytes,
                      const gpud_load_options *options, uint64_t *version, gpud_error *err)
{
    if (!client || !name || (!onnx && bytes > 0))
        return missing(err, "client, name or onnx");
    struct change change;
    gpud_status status = begin(&change, options, err);
    if (status != GPUD_OK)
        return status;
    Gpud__Load load = GPUD__LOAD__INIT;
    load.name = (char *)name;
    load.settings = &change.settings;
    load.no_persist = (change.options.flags & GPUD_LOAD_NO_PERSIST) != 0;
    change.request.command_case = GPUD__REQUEST__COMMAND_LOAD;
    change.request.load = &load;
    struct iovec parts[] = {{0}, {(void *)onnx, bytes}};
    return ask(client, &change.request, (struct payload){parts, ARRAY_LEN(parts), bytes},
               change.options.timeout_us, version, err);
}

gpud_status gpud_load_file(gpud_client *client, const char *name, const char *path,
                           const gpud_load_options *options, uint64_t *version, gpud_error *err)
{
    if (!client || !name || !path)
        return missing(err, "client, name or path");
    uint8_t *onnx = NULL;
    size_t bytes = 0;
    gpud_status status = onnx_file_read(path, &onnx, &bytes, err);
    if (status == GPUD_OK)
        status = gpud_load(client, name, onnx, bytes, options, version, err);
    free(onnx);
    return status;
}

struct weight_message {
    Gpud__Weight weight;
    Gpud__Tensor tensor;
};

static gpud_status add_weight(const gpud_tensor *given, struct weight_message *out,
                              struct payload *payload, gpud_error *err)
{
    struct shape shape;
    if (!given->name)
        return error_set(err, GPUD_INVALID, "the weight at position %zu has no name",
                         payload->part_count - 1);
    gpud_status status =
        tensor_check(given->dtype, given->rank, given->shape, given->bytes, &shape, err);
    if (status == GPUD_OK && !given->data && given->bytes > 0)
        status = error_set(err, GPUD_INVALID, "expected %zu bytes of host memory, got NULL",
                           given->bytes);
    if (status != GPUD_OK) {
        error_prefix(err, "weight '%.200s'", given->name);
        return status;
    }
    *out = (struct weight_message){GPUD__WEIGHT__INIT, GPUD__TENSOR__INIT};
    out->weight.name = (char *)given->name;
    out->weight.tensor = &out->tensor;
    out->tensor.dtype = given->dtype;
    out->tensor.n_shape = (size_t)given->rank;
    out->tensor.shape = (int64_t *)given->shape;
    out->tensor.offset = payload->bytes;
    out->tensor.bytes = given->bytes;
    payload->parts[payload->part_count++] = (struct iovec){given->data, given->bytes};
    payload->bytes = min_size(payload->bytes + given->bytes, SIZE_MAX / 2);
    return GPUD_OK;
}

gpud_status gpud_push_weights(gpud_client *client, const char *name, const gpud_tensor *weights,
                              size_t count, const gpud_load_options *options, uint64_t *version,
                              gpud_error *err)
{
    if (!client || !name || (!weights && count > 0))
        return missing(err, "client, name or weights");
    struct region memory = {0};
    struct weight_message *messages = region_alloc(&memory, count, sizeof *messages);
    struct payload payload = {region_alloc(&memory, count + 1, sizeof(struct iovec)), 1, 0};
    Gpud__PushWeights push = GPUD__PUSH_WEIGHTS__INIT;
    push.weights = region_alloc(&memory, count, sizeof(Gpud__Weight *));
    struct change change;
    gpud_status status = begin(&change, options, err);
    if (status == GPUD_OK && (!messages || !payload.parts || !push.weights))
        status = error_no_memory(err);
    for (size_t i = 0; status == GPUD_OK && i < count; i++) {
        status = add_weight(&weights[i], &messages[i], &payload, err);
        push.weights[push.n_weights++] = &messages[i].weight;
    }
    push.name = (char *)name;
    push.settings = &change.settings;
    push.no_persist = (change.options.flags & GPUD_LOAD_NO_PERSIST) != 0;
    change.request.command_case = GPUD__REQUEST__COMMAND_PUSH_WEIGHTS;
    change.request.push_weights = &push;
    if (status == GPUD_OK)
        status = ask(client, &change.request, payload, change.options.timeout_us, version, err);
    region_free(&memory);
    return status;
}

gpud_status gpud_snapshot(gpud_client *client, const char *name, const char *original,
                          uint64_t original_version, const gpud_load_options *options,
                          uint64_t *version, gpud_error *err)
{
    if (!client || !name || !original)
        return missing(err, "client, name or original");
    struct change change;
    gpud_status status = begin(&change, options, err);
    if (status != GPUD_OK)
        return status;
    Gpud__Snapshot snapshot = GPUD__SNAPSHOT__INIT;
    snapshot.name = (char *)name;
    snapshot.settings = &change.settings;
    snapshot.no_persist = (change.options.flags & GPUD_LOAD_NO_PERSIST) != 0;
    snapshot.original = (char *)original;
    snapshot.version = original_version;
    change.request.command_case = GPUD__REQUEST__COMMAND_SNAPSHOT;
    change.request.snapshot = &snapshot;
    return ask(client, &change.request, NO_PAYLOAD, change.options.timeout_us, version, err);
}

gpud_status gpud_unload(gpud_client *client, const char *name, uint64_t version, gpud_error *err)
{
    if (!client || !name)
        return missing(err, "client or name");
    Gpud__Unload unload = GPUD__UNLOAD__INIT;
    unload.name = (char *)name;
    unload.version = version;
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case = GPUD__REQUEST__COMMAND_UNLOAD;
    request.unload = &unload;
    return ask(client, &request, NO_PAYLOAD, 0, NULL, err);
}
