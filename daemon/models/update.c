/* update.c: makes versions, and keeps an update's list of them. */
#include "models/update.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/log.h"
#include "device/memory/result_cache.h"
#include "models/warm_up.h"

/* ---- Versions ---- */

void version_free_source(struct model_version *version)
{
    triton_model_free(version->triton);
    onnx_free(version->onnx);
    result_cache_free(version->result_cache);
    version->result_cache = NULL;
    version->triton = NULL;
    version->onnx = NULL;
}

void version_free(struct model_version *version)
{
    if (!version)
        return;
    model_clear(&version->served);
    version_free_source(version);
    free(version);
}

struct model_settings update_settings(const struct update *update)
{
    const struct config *config = update->registry->config;
    struct model_settings settings = {precision_names[config->precision],
                                      .keep_versions = DEFAULT_KEPT_VERSIONS};
    const struct model_settings *configured = config_find_model(config, update->entry->name);
    if (update->triton_config)
        model_settings_apply(&settings, &update->triton_config->settings);
    /* The file limits a batch only for the sake of its own delay. */
    if (configured && configured->has_batch_delay)
        settings.max_batch = 0;
    if (configured)
        model_settings_apply(&settings, configured);
    return settings;
}

static void set_up(struct model_version *version, struct device *device, uint64_t number)
{
    const struct model_settings *settings = &version->settings;
    struct served_model *served = &version->served;
    served->device = device;
    served->stats = &version->entry->stats;
    served->usage = &version->entry->usage;
    served->version = number;
    served->target = device_backend(device)->target;
    for (size_t i = 0; i < PRECISION_COUNT; i++) {
        if (settings->precision == precision_names[i])
            served->target.precision = (enum precision)i;
    }
    served->target.reproducible = settings->is_reproducible;
    served->result_cache = version->result_cache;
    served->max_units = (int64_t)settings->max_batch;
    served->batch_delay_ns = settings->batch_delay_us * NS_PER_US;
    served->priority = settings->priority;
}

static gpud_status make_source(const struct update *update, struct model_version *version,
                               gpud_error *err)
{
    struct triton_config *config = update->triton_config;
    gpud_status status = version->onnx ? onnx_check(version->onnx, NULL, err) : GPUD_OK;
    /* A file that a client sends is not the ensemble whose name it takes. */
    if (status == GPUD_OK && config && !(config->ensemble && version->onnx))
        status = triton_model_new(config, version->onnx, update->registry->config->models,
                                  &version->triton, err);
    if (status == GPUD_OK)
        version->served.source =
            version->triton ? &version->triton->source : onnx_source(version->onnx);
    return status;
}

static gpud_status start(struct update *update, struct model_version *version, uint64_t number,
                         gpud_error *err)
{
    const struct model_version *previous = update_find(update, 0);
    struct model_origin origin = {
        .is_lazy = update->change->kind == CHANGE_SNAPSHOT && !version->settings.warm_up[0],
        .previous = previous ? &previous->served : NULL,
        .spare_weights = update->spare_weights ? &update->spare_weights->served : NULL};
    struct region memory = {0};
    gpud_status status = make_source(update, version, err);
    if (status == GPUD_OK)
        status = version->triton && !version->settings.warm_up[0]
                     ? triton_warm_up(version->triton, &memory, &origin, err)
                     : warm_up_read(version->settings.warm_up, &version->served.source->signature,
                                    &memory, &origin, err);
    if (status == GPUD_OK && version->settings.result_cache_bytes)
        status =
            result_cache_new(version->settings.result_cache_bytes, &version->result_cache, err);
    if (status == GPUD_OK) {
        set_up(version, update->registry->device, number);
        status = model_start(&version->served, &origin, err);
        version_free(update->spare_weights);
        update->spare_weights = NULL;
    }
    region_free(&memory);
    return status;
}

gpud_status update_make_version(struct update *update, struct onnx_model *onnx, uint64_t number,
                                const struct model_settings *chosen, struct model_version **out,
                                gpud_error *err)
{
    struct model_version *version = malloc(sizeof *version);
    if (!version) {
        onnx_free(onnx);
        return error_no_memory(err);
    }
    *version = (struct model_version){update->entry, .chosen = *chosen,
                                      .settings = update_settings(update), .onnx = onnx,
                                      .from_start = update->change->kind == CHANGE_START};
    model_settings_apply(&version->settings, chosen);
    gpud_status status = start(update, version, number, err);
    if (status == GPUD_OK)
        *out = version;
    else
        version_free(version);
    return status;
}

/* ---- The list ---- */

struct model_version *update_find(const struct update *update, uint64_t number)
{
    for (size_t i = update->version_count; i-- > 0;) {
        if (number == 0 || update->versions[i]->served.version == number)
            return update->versions[i];
    }
    return NULL;
}

bool update_has_room(const struct update *update, uint64_t number)
{
    const struct model_version *newest = update_find(update, 0);
    return !newest || update->version_count < newest->settings.keep_versions ||
           number > update->versions[0]->served.version;
}

void update_remove(struct update *update, size_t index)
{
    if (!update->versions[index]->is_live)
        version_free(update->versions[index]);
    update->version_count--;
    for (size_t i = index; i < update->version_count; i++)
        update->versions[i] = update->versions[i + 1];
}

void update_insert(struct update *update, struct model_version *version)
{
    uint64_t number = version->served.version;
    for (size_t i = update->version_count; i-- > 0;) {
        if (update->versions[i]->served.version == number)
            update_remove(update, i);
    }
    size_t place = update->version_count++;
    for (; place > 0 && update->versions[place - 1]->served.version > number; place--)
        update->versions[place] = update->versions[place - 1];
    update->versions[place] = version;
    update->numbering.last_version = max_size(update->numbering.last_version, number);
    size_t keep = update->versions[update->version_count - 1]->settings.keep_versions;
    while (update->version_count > keep)
        update_remove(update, 0);
}

/* ---- Running ---- */

static gpud_status read_numbering(struct update *update)
{
    const struct store *store = &update->registry->store;
    const char *name = update->entry->name;
    struct record record;
    gpud_status status = store_read_record(store, name, &record, update->err);
    /* A client that replaces or unloads the model has no need of its damaged record. */
    enum change_kind kind = update->change->kind;
    if (status == GPUD_INVALID &&
        (kind == CHANGE_LOAD || kind == CHANGE_SNAPSHOT || kind == CHANGE_UNLOAD) &&
        (status = store_set_record_aside(store, name, update->err)) == GPUD_OK)
        status = store_read_record(store, name, &record, update->err);
    update->has_numbering = status == GPUD_OK;
    if (update->has_numbering)
        update->numbering = record.numbering;
    return status;
}

static gpud_status run(struct update *update)
{
    if (update->registry->stopping)
        return error_set(update->err, GPUD_UNAVAILABLE, "the daemon is stopping");
    gpud_status status = update->has_numbering ? GPUD_OK : read_numbering(update);
    if (status != GPUD_OK)
        return status;
    switch (update->change->kind) {
    case CHANGE_LOAD:
    case CHANGE_PUSH:
    case CHANGE_SNAPSHOT:
        return update_load(update);
    case CHANGE_UNLOAD:
        return update_unload(update);
    default:
        return update_from_files(update);
    }
}

void update_run(struct update *update)
{
    uint64_t start_ns = clock_now_ns();
    update->err->status = run(update);
    const struct model_version *newest = update_find(update, 0);
    if (!newest && update->err->status == GPUD_OK)
        store_tidy(&update->registry->store, update->entry->name);
    if (!newest || newest->is_live)
        return;
    /* A trainer may send many versions a second. */
    bool is_routine =
        newest->from_start || (newest->served.is_ephemeral && newest->served.has_same_plans);
    log_line(is_routine ? LOG_LEVEL_DEBUG : LOG_LEVEL_INFO,
             "model '%s' version %" PRIu64 " loaded in %.1f ms", update->entry->name,
             newest->served.version, (double)(clock_now_ns() - start_ns) / NS_PER_MS);
}
