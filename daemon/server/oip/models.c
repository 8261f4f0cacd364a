#include "server/oip/models.h"

#include <stdlib.h>
#include <string.h>

#define MAX_VERSION_DIGITS 19

gpud_status models_check_loaded(const struct service *service, gpud_error *err)
{
    if (!service->server->registry)
        return error_set(err, GPUD_UNAVAILABLE, "the daemon has not loaded its models yet");
    return GPUD_OK;
}

static struct model_view view_of(struct model_version *version)
{
    struct served_model *served = &version->served;
    const struct batching_summary *summary = served->summary;
    return (struct model_view){
        .name = version->entry->name,
        .served = served,
        .version = served->version,
        .is_newest = version == model_entry_newest(version->entry),
        .signature = &served->source->signature,
        .triton = version->triton,
        .stats = served->stats,
        .max_batch_rows = summary && summary->batching == BATCH_ROWS ? summary->max_units : 0,
    };
}

bool model_view_hides_port(const struct model_view *view, bool is_output, size_t port)
{
    const struct sequence_spec *spec = view->triton ? view->triton->sequences : NULL;
    return spec && (is_output ? spec->is_implicit_output : spec->is_implicit_input)[port];
}

static bool rows_come_first(const struct port *ports, size_t count, int min_rank)
{
    for (const struct port *port = ports; port < ports + count; port++) {
        if (port->any_rank || port->shape.rank < min_rank || port->shape.dims[0] >= 0)
            return false;
    }
    return count > 0;
}

bool model_view_has_batch_axis(const struct model_view *view)
{
    const struct triton_config *config = view->triton ? view->triton->config : NULL;
    if (config && (config->has_batch_axis || field_get(config->root, "input") ||
                   field_get(config->root, "output")))
        return config->has_batch_axis;
    const struct signature *signature = view->signature;
    return rows_come_first(signature->inputs, signature->input_count, 2) &&
           rows_come_first(signature->outputs, signature->output_count, 1);
}

gpud_status models_find(const struct service *service, const char *name, const char *version,
                        struct model_view *view, gpud_error *err)
{
    size_t digits = strspn(version, "0123456789");
    uint64_t number = digits <= MAX_VERSION_DIGITS ? strtoull(version, NULL, 10) : 0;
    if (version[digits] || (digits > 0 && number == 0))
        return error_set(err, GPUD_INVALID, "expected a version from 1, got '%.32s'", version);
    struct model_version *found;
    gpud_status status = models_check_loaded(service, err);
    if (status == GPUD_OK)
        status = registry_find(service->server->registry, name, number, &found, err);
    if (status == GPUD_OK)
        *view = view_of(found);
    return status;
}

gpud_status models_visit(const struct service *service,
                         void (*visit)(const struct model_view *view, void *context), void *context,
                         gpud_error *err)
{
    const struct registry *registry = service->server->registry;
    gpud_status status = models_check_loaded(service, err);
    for (size_t i = 0; status == GPUD_OK && i < registry->count; i++) {
        const struct model_entry *entry = registry->entries[i];
        for (size_t k = 0; k < entry->version_count; k++) {
            struct model_view view = view_of(entry->versions[k]);
            visit(&view, context);
        }
        if (entry->failure)
            visit(&(struct model_view){entry->name, entry->failure->message}, context);
    }
    return status;
}
