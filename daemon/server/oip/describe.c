#include "server/oip/describe.h"

#include <inttypes.h>

#include "common/json.h"
#include "server/oip/datatype.h"
#include "server/oip/models.h"
#include "server/oip/strings.h"

#define PLATFORM "onnx_onnxv1"

gpud_status describe(describe_function *function, const struct question *question, json_t **answer,
                     gpud_error *err)
{
    err->status = GPUD_OK;
    *answer = function(question, err);
    return *answer || err->status != GPUD_OK ? err->status : error_no_memory(err);
}

/* ---- The server ---- */

json_t *describe_live(const struct question *question, gpud_error *err)
{
    (void)question;
    (void)err;
    return json_pack("{sb}", "live", true);
}

json_t *describe_ready(const struct question *question, gpud_error *err)
{
    (void)err;
    return json_pack("{sb}", "ready", service_is_ready(question->service));
}

json_t *describe_server(const struct question *question, gpud_error *err)
{
    (void)question;
    (void)err;
    return json_pack("{ss ss s[sssssss]}", "name", "gpud", "version", GPUD_VERSION, "extensions",
                     "binary_tensor_data", "classification", "model_configuration",
                     "model_repository", "schedule_policy", "sequence", "statistics");
}

json_t *describe_no_regions(const struct question *question, gpud_error *err)
{
    (void)question;
    (void)err;
    return json_array();
}

json_t *describe_unimplemented(const struct question *question, gpud_error *err)
{
    (void)question;
    error_format(err, GPUD_UNSUPPORTED,
                 "this extension is unimplemented; the server's metadata lists those that exist");
    return NULL;
}

/* ---- Lists with an item for some versions ---- */

struct selection {
    const struct question *question;
    bool newest_only;
    json_t *(*item_of)(const struct model_view *model);
    json_t *list;
};

static void list_model(const struct model_view *model, void *context)
{
    struct selection *selection = context;
    const struct question *question = selection->question;
    if ((question->ready_only && model->failure) || (selection->newest_only && !model->is_newest) ||
        (question->model[0] && strcmp(question->model, model->name) != 0) ||
        (question->version[0] && strtoull(question->version, NULL, 10) != model->version))
        return;
    selection->list = append(selection->list, selection->item_of(model));
}

static json_t *list_models(struct question question, bool newest_only,
                           json_t *(*item_of)(const struct model_view *model), gpud_error *err)
{
    struct selection selection = {&question, newest_only, item_of, json_array()};
    if (models_visit(question.service, list_model, &selection, err) == GPUD_OK)
        return selection.list;
    json_decref(selection.list);
    return NULL;
}

static json_t *version_of(const struct model_view *model)
{
    return json_sprintf("%" PRIu64, model->version);
}

static json_t *index_entry_of(const struct model_view *model)
{
    if (model->failure)
        return json_pack("{so ss so}", "name", text_of(model->name), "state", "UNAVAILABLE",
                         "reason", text_of(model->failure));
    return json_pack("{so so ss}", "name", text_of(model->name), "version", version_of(model),
                     "state", "READY");
}

json_t *describe_index(const struct question *question, gpud_error *err)
{
    return list_models((struct question){question->service, "", "", question->ready_only}, false,
                       index_entry_of, err);
}

/* ---- One model ---- */

static bool find(const struct question *question, struct model_view *model, gpud_error *err)
{
    return models_find(question->service, question->model, question->version, model, err) ==
           GPUD_OK;
}

json_t *describe_model_ready(const struct question *question, gpud_error *err)
{
    (void)err;
    struct model_view model;
    gpud_error ignored;
    bool ready = service_is_serving(question->service) && find(question, &model, &ignored);
    return json_pack("{so sb}", "name", text_of(question->model), "ready", ready);
}

static json_t *dims_of(const struct port *port, int first_axis)
{
    if (port->any_rank)
        return json_pack("[i]", -1);
    json_t *dims = json_array();
    for (int axis = first_axis; axis < port->shape.rank; axis++)
        dims = append(dims, json_integer(port->shape.dims[axis]));
    return dims;
}

static json_t *metadata_of(const struct port *port, bool has_batch_axis)
{
    (void)has_batch_axis;
    return json_pack("{so ss so}", "name", text_of(port->name), "datatype", port_datatype(port),
                     "shape", dims_of(port, 0));
}

static json_t *config_of(const struct port *port, bool has_batch_axis)
{
    return json_pack("{so ss+ so}", "name", text_of(port->name), "data_type", "TYPE_",
                     port->is_string ? "STRING" : datatype_name(port->dtype), "dims",
                     dims_of(port, has_batch_axis));
}

static json_t *list_ports(const struct model_view *model, bool are_outputs, bool has_batch_axis,
                          json_t *(*item_of)(const struct port *port, bool has_batch_axis))
{
    const struct signature *s = model->signature;
    json_t *list = json_array();
    for (size_t i = 0; i < (are_outputs ? s->output_count : s->input_count); i++) {
        if (!model_view_hides_port(model, are_outputs, i))
            list =
                append(list, item_of(are_outputs ? &s->outputs[i] : &s->inputs[i], has_batch_axis));
    }
    return list;
}

static const char *platform_of(const struct model_view *model)
{
    return !model->triton ? PLATFORM : model->triton->ensemble ? "ensemble" : "onnxruntime_onnx";
}

json_t *describe_model(const struct question *question, gpud_error *err)
{
    struct model_view model;
    if (!find(question, &model, err))
        return NULL;
    struct question ready = {question->service, question->model, question->version, true};
    return json_pack("{so so ss so so}", "name", text_of(model.name), "versions",
                     list_models(ready, false, version_of, err), "platform", platform_of(&model),
                     "inputs", list_ports(&model, false, false, metadata_of), "outputs",
                     list_ports(&model, true, false, metadata_of));
}

/* What the model's config.pbtxt has is reported as it stands, and the rest is filled in. */
static json_t *complete(const struct triton_config *config, json_t *found)
{
    json_t *all = json_copy(config->json), *value;
    const char *key;
    json_object_foreach (found, key, value) {
        bool is_ours = strcmp(key, "name") == 0 ||
                       (strcmp(key, "max_batch_size") == 0 && !config->has_batch_axis);
        if (is_ours || !field_get(config->root, key))
            all = merge(all, json_pack("{sO}", key, value));
    }
    if (config->sequences || config->ensemble)
        json_object_del(all, "dynamic_batching");
    json_decref(found);
    return all;
}

/* With a max_batch_size, clients leave out every first axis, and want an input to have another. */
json_t *describe_config(const struct question *question, gpud_error *err)
{
    struct model_view model;
    if (!find(question, &model, err))
        return NULL;
    bool batches = (model.triton || model.max_batch_rows > 0) && model_view_has_batch_axis(&model);
    json_t *found =
        json_pack("{so ss ss sI so so s{}}", "name", text_of(model.name), "platform",
                  platform_of(&model), "backend", "gpud", "max_batch_size",
                  (json_int_t)(batches ? min_i64(max_i64(model.max_batch_rows, 1), INT32_MAX) : 0),
                  "input", list_ports(&model, false, batches, config_of), "output",
                  list_ports(&model, true, batches, config_of), "dynamic_batching");
    return found && model.triton ? complete(model.triton->config, found) : found;
}

/* Clients read each of these without checking that it is there. Copies count as compute_infer. */
static json_t *durations_of(const struct model_stats *stats)
{
    uint64_t successes = stats->requests[GPUD_OK], failures = 0;
    uint64_t queue_ns = stats->queue_time.sum, run_ns = stats->request_run_ns;
    for (size_t status = GPUD_OK + 1; status < STATUS_COUNT; status++)
        failures += stats->requests[status];
    const struct {
        const char *name;
        uint64_t count, ns;
    } durations[] = {
        {"success", successes, queue_ns + run_ns},
        {"fail", failures},
        {"queue", successes, queue_ns},
        {"compute_input", successes},
        {"compute_infer", successes, run_ns},
        {"compute_output", successes},
        {"cache_hit", stats->cache_hits},
        {"cache_miss", stats->cache_misses},
    };
    json_t *all = json_object();
    for (size_t i = 0; i < ARRAY_LEN(durations); i++)
        all = merge(all, json_pack("{s{so so}}", durations[i].name, "count",
                                   count_of(durations[i].count), "ns", count_of(durations[i].ns)));
    return all;
}

static json_t *statistics_of(const struct model_view *model)
{
    return json_pack("{so so so so so s[]}", "name", text_of(model->name), "version",
                     version_of(model), "inference_count", count_of(model->stats->units),
                     "execution_count", count_of(model->stats->batches), "inference_stats",
                     durations_of(model->stats), "batch_stats");
}

/* A model's versions share their counts, so only one of them is listed. */
json_t *describe_statistics(const struct question *question, gpud_error *err)
{
    struct model_view model;
    if (question->model[0] && !find(question, &model, err))
        return NULL;
    struct question ready = {question->service, question->model, question->version, true};
    return json_pack("{so}", "model_stats",
                     list_models(ready, !question->version[0], statistics_of, err));
}
