/* The Report command: the daemon's state as JSON, built as json.h says. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/json.h"
#include "common/log_queue.h"
#include "server/native/commands.h"

static json_t *shape_of(const struct port *port)
{
    if (port->any_rank)
        return json_null();
    json_t *shape = json_array();
    for (int axis = 0; axis < port->shape.rank; axis++) {
        int64_t size = port->shape.dims[axis];
        const char *name = size < 0 ? port->axis_names[axis] : NULL;
        shape = append(shape, name ? text_of(name) : json_integer(size));
    }
    return shape;
}

static json_t *ports_of(const struct port *ports, size_t count)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        list = append(list, json_pack("{so ss so}", "name", text_of(ports[i].name), "dtype",
                                      port_type_name(&ports[i]), "shape", shape_of(&ports[i])));
    return list;
}

static json_t *batching_of(const struct batching_summary *summary)
{
    if (!summary)
        return json_pack("{sn sn sn sn}", "batching", "batching_reason", "max_batch", "rows_first");
    return json_pack("{ss so sI sb}", "batching",
                     summary->batching == BATCH_ROWS ? "rows" : "requests", "batching_reason",
                     summary->reason[0] ? text_of(summary->reason) : json_null(), "max_batch",
                     (json_int_t)summary->max_units, "rows_first", summary->rows_first);
}

struct totals {
    uint64_t requests, failed_requests, batches, mixed_batches, units, queue_ns, run_ns;
    uint64_t cache_hits, cache_misses;
};

static void add_totals(struct totals *totals, const struct model_stats *stats)
{
    for (size_t status = 0; status < STATUS_COUNT; status++) {
        uint64_t count = stats->requests[status];
        totals->requests += count;
        totals->failed_requests += status == GPUD_OK ? 0 : count;
    }
    totals->batches += stats->batches;
    totals->mixed_batches += stats->mixed_batches;
    totals->units += stats->units;
    totals->cache_hits += stats->cache_hits;
    totals->cache_misses += stats->cache_misses;
    totals->queue_ns += stats->queue_time.sum;
    totals->run_ns += stats->request_run_ns;
}

static json_t *counters_of(struct totals totals)
{
    return json_pack(
        "{so so so so so so so so so}", "requests", count_of(totals.requests), "failed_requests",
        count_of(totals.failed_requests), "batches", count_of(totals.batches), "mixed_batches",
        count_of(totals.mixed_batches), "units", count_of(totals.units), "queue_us",
        count_of(totals.queue_ns / NS_PER_US), "run_us", count_of(totals.run_ns / NS_PER_US),
        "cache_hits", count_of(totals.cache_hits), "cache_misses", count_of(totals.cache_misses));
}

static const char *precision_of(const struct server *server)
{
    return precision_names[device_backend(server->device)->target.precision];
}

static json_t *failure_of(const gpud_error *failure)
{
    return json_pack("{ss so}", "status", status_name(failure->status), "error",
                     text_of(failure->message));
}

static json_t *version_of(const struct model_version *version)
{
    const struct served_model *served = &version->served;
    const struct signature *signature = &served->source->signature;
    json_t *model =
        json_pack("{so so}", "inputs", ports_of(signature->inputs, signature->input_count),
                  "outputs", ports_of(signature->outputs, signature->output_count));
    model = merge(model, batching_of(served->summary));
    model = merge(model, json_pack("{so sb}", "result_cache_bytes",
                                   count_of(version->settings.result_cache_bytes), "reproducible",
                                   served->target.reproducible));
    return merge(model, json_pack("{ss so so so}", "precision", version->settings.precision,
                                  "weight_bytes", count_of(served->weight_bytes), "plans",
                                  count_of(served->plan_count), "reused_plans",
                                  count_of(served->reused_plans)));
}

static json_t *compiles_of(const struct model_stats *stats)
{
    return json_pack("{so so so so so so}", "compiles", count_of(stats->compiles), "tuning_plans",
                     count_of(stats->tunings), "compile_us",
                     count_of(stats->compile_ns / NS_PER_US), "evictions",
                     count_of(stats->evictions), "input_bytes", count_of(stats->input_bytes),
                     "padding_bytes", count_of(stats->padding_bytes));
}

static json_t *model_of(const struct model_entry *entry)
{
    const struct model_version *newest = model_entry_newest(entry);
    json_t *versions = json_array();
    for (size_t i = 0; i < entry->version_count; i++)
        versions = append(versions, count_of(entry->versions[i]->served.version));
    json_t *model = json_pack("{ss so so ss}", "name", entry->name, "version",
                              count_of(newest ? newest->served.version : 0), "versions", versions,
                              "state", newest ? "ready" : "failed");
    if (entry->failure)
        model = merge(model, failure_of(entry->failure));
    if (!newest)
        return model;
    struct totals totals = {0};
    add_totals(&totals, &entry->stats);
    model = merge(merge(model, version_of(newest)), counters_of(totals));
    return merge(model, compiles_of(&entry->stats));
}

static json_t *report_models(const struct server *server)
{
    json_t *models = json_array();
    for (size_t i = 0; i < server->registry->count; i++) {
        if (model_entry_is_listed(server->registry->entries[i]))
            models = append(models, model_of(server->registry->entries[i]));
    }
    return json_pack("{so}", "models", models);
}

static json_t *pool_of(const struct stats *stats)
{
    return json_pack(
        "{so so so so so so so}", "used_bytes", count_of(stats->pool_used_bytes), "reserved_bytes",
        count_of(stats->pool_reserved_bytes), "limit_bytes", count_of(stats->pool_limit_bytes),
        "device_allocations", count_of(stats->device_allocations), "tensor_bytes",
        count_of(stats->tensor_bytes), "tensor_limit_bytes", count_of(stats->tensor_limit_bytes),
        "waiting_allocations", count_of(stats->waiting_allocations));
}

static json_t *clients_of(const struct stats *stats)
{
    json_t *clients = json_array();
    for (const struct client_stats *c = stats->clients; c; c = c->next) {
        if (!client_stats_hold_any(c))
            continue;
        clients = append(clients, json_pack("{so so ss so so so so}", "id", count_of(c->id), "pid",
                                            c->pid ? json_integer(c->pid) : json_null(), "name",
                                            c->name, "tensors", count_of(c->tensors),
                                            "tensor_bytes", count_of(c->tensor_bytes),
                                            "waiting_allocations", count_of(c->waiting_allocations),
                                            "pinned_bytes", count_of(c->pinned_bytes)));
    }
    return clients;
}

static json_t *report_status(const struct server *server)
{
    const struct stats *stats = server->stats;
    const struct registry *registry = server->registry;
    const struct backend *backend = device_backend(server->device);
    struct totals totals = {0};
    for (size_t i = 0; i < registry->count; i++)
        add_totals(&totals, &registry->entries[i]->stats);

    double uptime_seconds = (double)(clock_now_ns() - server->started_ns) / NS_PER_S;
    json_t *status = json_pack("{ss si si sf}", "release", GPUD_VERSION, "protocol",
                               PROTOCOL_VERSION, "pid", getpid(), "uptime_seconds", uptime_seconds);
    status = merge(status, json_pack("{s{ss so si} ss}", "device", "kind", backend->kind, "name",
                                     text_of(backend->name), "streams", backend->streams,
                                     "precision", precision_of(server)));
    status = merge(status,
                   json_pack("{so so so so}", "pool", pool_of(stats), "pinned_bytes",
                             count_of(stats->pinned_bytes), "connections",
                             count_of(stats->connections), "restarts", count_of(stats->restarts)));
    status =
        merge(status, json_pack("{s{so so}}", "models", "ready", count_of(registry->ready_count),
                                "failed", count_of(registry->failed_count)));
    status = merge(status, json_pack("{so so}", "clients", clients_of(stats), "dropped_log_lines",
                                     count_of(log_queue_dropped_lines())));
    return merge(status, counters_of(totals));
}

static const struct {
    const char *name;
    json_t *(*make)(const struct server *server);
} topics[] = {
    {"status", report_status},
    {"models", report_models},
};

gpud_status command_report(struct connection *connection, const Gpud__Request *request,
                           struct frame *frame, gpud_error *err)
{
    (void)frame;
    for (size_t i = 0; i < ARRAY_LEN(topics); i++) {
        if (strcmp(topics[i].name, request->report->topic) != 0)
            continue;
        json_t *report = topics[i].make(connection->server);
        char *json = json_dumps(report, JSON_COMPACT | JSON_REAL_PRECISION(12));
        json_decref(report);
        if (!json)
            return error_no_memory(err);
        Gpud__Reply reply = reply_to(request->id, GPUD__REPLY__RESULT__NOT_SET);
        connection_reply(connection, &reply,
                         (struct attachment){json, strlen(json), .descriptor = -1});
        return GPUD_OK;
    }
    return error_set(err, GPUD_NOT_FOUND, "expected the topic 'status' or 'models', got '%.64s'",
                     request->report->topic);
}
