#include "models/registry.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/suggest.h"

#define MAX_NAMES_LISTED 8

gpud_status registry_scan(struct registry *registry, const char *folder, gpud_error *err)
{
    struct model_file *files = NULL;
    size_t count = 0;
    gpud_status status =
        folder ? directory_scan(folder, &registry->memory, &files, &count, err) : GPUD_OK;
    if (status != GPUD_OK)
        return status;
    if (!folder)
        log_warning("there are no models: name their folder with --models");
    else if (count == 0)
        log_warning("%s holds no NAME.onnx, NAME/model.onnx or NAME/VERSION/model.onnx", folder);

    registry->entries = region_alloc(&registry->memory, count + 1, sizeof *registry->entries);
    registry->ready = region_alloc(&registry->memory, count + 1, sizeof *registry->ready);
    if (!registry->entries || !registry->ready)
        return error_no_memory(err);
    registry->count = count;
    for (size_t i = 0; i < count; i++)
        registry->entries[i].file = files[i];
    return GPUD_OK;
}

static gpud_status load(struct model_entry *entry, gpud_error *err)
{
    gpud_status status = onnx_load(entry->file.path, &entry->onnx, err);
    if (status == GPUD_OK)
        status = onnx_check(entry->onnx, NULL, err);
    if (status == GPUD_OK)
        status = model_start(&entry->served, entry->registry->device, entry->file.name,
                             entry->file.version, onnx_source(entry->onnx), err);
    return status;
}

static void unload(struct model_entry *entry)
{
    model_clear(&entry->served);
    onnx_free(entry->onnx);
    entry->onnx = NULL;
}

static void load_and_log(struct model_entry *entry)
{
    uint64_t start_ns = clock_now_ns();
    gpud_error err;
    entry->status = load(entry, &err);
    if (entry->status == GPUD_OK) {
        log_debug("model '%s' loaded in %" PRIu64 " ms", entry->file.name,
                  (clock_now_ns() - start_ns) / NS_PER_MS);
        return;
    }
    log_error("model '%s' failed to load: %s", entry->file.name, err.message);
    entry->error = strdup(err.message);
    unload(entry);
}

static void count_load(struct registry *registry)
{
    if (--registry->loads_left == 0)
        registry->loaded->run(registry->loaded);
}

static void run_load(struct task *task)
{
    struct model_entry *entry = CONTAINER_OF(task, struct model_entry, load);
    if (entry->registry->cancelled)
        entry->status = GPUD_CANCELLED;
    else
        load_and_log(entry);
    count_load(entry->registry);
}

void registry_load(struct registry *registry, struct device *device, struct task *loaded)
{
    registry->device = device;
    registry->loaded = loaded;
    registry->loads_left = registry->count + 1;
    for (size_t i = 0; i < registry->count; i++) {
        struct model_entry *entry = &registry->entries[i];
        entry->registry = registry;
        entry->load.run = run_load;
        device_post_to_loader(device, &entry->load);
    }
    count_load(registry);
}

void registry_cancel(struct registry *registry)
{
    registry->cancelled = true;
}

void registry_publish(struct registry *registry, struct stats *stats)
{
    struct model_stats **end = &stats->models;
    for (size_t i = 0; i < registry->count; i++) {
        struct model_entry *entry = &registry->entries[i];
        if (entry->status != GPUD_OK)
            continue;
        registry->ready[registry->ready_count++] = &entry->served;
        entry->handle = (uint32_t)registry->ready_count;
        *end = &entry->served.stats;
        end = &entry->served.stats.next;
    }
    device_set_models(registry->device, registry->ready, registry->ready_count);
}

static int compare_name(const void *name, const void *entry)
{
    return strcmp(name, ((const struct model_entry *)entry)->file.name);
}

static gpud_status refuse_name(const struct registry *registry, const char *name, gpud_error *err)
{
    if (registry->count == 0)
        return error_set(err, GPUD_NOT_FOUND, "no model is named '%.255s': the daemon has none",
                         name);
    struct suggestion nearest = {.typed = name};
    for (size_t i = 0; i < registry->count; i++)
        suggestion_offer(&nearest, registry->entries[i].file.name);
    if (suggestion_is_close(&nearest))
        return error_set(err, GPUD_NOT_FOUND, "no model is named '%.255s'; did you mean '%s'?",
                         name, nearest.best);

    struct text names = {0};
    for (size_t i = 0; i < min_size(registry->count, MAX_NAMES_LISTED); i++)
        text_printf(&names, "%s'%s'", i ? ", " : "", registry->entries[i].file.name);
    if (registry->count > MAX_NAMES_LISTED)
        text_printf(&names, " and %zu more", registry->count - MAX_NAMES_LISTED);
    error_format(err, GPUD_NOT_FOUND, "no model is named '%.255s'; the daemon has %s", name,
                 names.failed ? "others" : names.chars);
    text_free(&names);
    return GPUD_NOT_FOUND;
}

const char *model_entry_error(const struct model_entry *entry)
{
    return entry->error ? entry->error : status_name(entry->status);
}

gpud_status registry_find(const struct registry *registry, const char *name, uint64_t version,
                          const struct model_entry **out, gpud_error *err)
{
    const struct model_entry *entry =
        bsearch(name, registry->entries, registry->count, sizeof *entry, compare_name);
    if (!entry)
        return refuse_name(registry, name, err);
    if (version != 0 && version != entry->file.version)
        return error_set(err, GPUD_NOT_FOUND,
                         "model '%s' has no version %" PRIu64
                         "; the daemon serves version %" PRIu64,
                         name, version, entry->file.version);
    if (entry->status != GPUD_OK)
        return error_set(err, entry->status, "model '%s' failed to load: %s", name,
                         model_entry_error(entry));
    *out = entry;
    return GPUD_OK;
}

void registry_free(struct registry *registry)
{
    for (size_t i = 0; i < registry->count; i++) {
        unload(&registry->entries[i]);
        free(registry->entries[i].error);
    }
    region_free(&registry->memory);
}
