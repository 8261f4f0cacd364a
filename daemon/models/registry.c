/* registry.c: starts and stops the registry, and queues the changes that come from the model
 * directory. */
#include "models/registry.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/log.h"
#include "models/entries.h"
#include "models/update.h"

#define UPDATERS 16

struct own_change {
    struct model_change change;
    struct registry *registry;
    struct task task;
    bool tells_ensembles;
    char name[];
};

/* ---- The registry's own changes ---- */

static void count_first_load(struct registry *registry)
{
    if (--registry->first_loads == 0 && !registry->stopping)
        registry->loaded->run(registry->loaded);
}

static void end_own_change(struct model_change *change)
{
    struct own_change *own = CONTAINER_OF(change, struct own_change, change);
    struct registry *registry = own->registry;
    bool is_first = change->kind == CHANGE_START;
    free(own);
    if (is_first)
        count_first_load(registry);
    registry_end_work(registry);
}

static bool post_change(struct registry *registry, const char *name, enum change_kind kind,
                        bool tells_ensembles);

/* Any model may be a step of an ensemble, which finds out whether its own files have changed. */
static void begin_own_change(struct task *task)
{
    struct own_change *own = CONTAINER_OF(task, struct own_change, task);
    struct registry *registry = own->registry;
    for (size_t i = 0; own->tells_ensembles && i < registry->count; i++) {
        const struct model_entry *entry = registry->entries[i];
        if (entry->triton_config && entry->triton_config->ensemble &&
            strcmp(entry->name, own->name) != 0)
            post_change(registry, entry->name, CHANGE_NOTICE, false);
    }
    registry_change(registry, &own->change);
}

/* Thread: any. */
static bool post_change(struct registry *registry, const char *name, enum change_kind kind,
                        bool tells_ensembles)
{
    size_t name_bytes = strlen(name) + 1;
    struct own_change *own = malloc(sizeof *own + name_bytes);
    if (!own)
        return false;
    *own = (struct own_change){{kind, own->name, .done = end_own_change},
                               registry,
                               {.run = begin_own_change},
                               tells_ensembles};
    memcpy(own->name, name, name_bytes);
    registry->busy++;
    registry->post_to_loop(registry->loop, &own->task);
    return true;
}

static bool on_files_changed(void *registry, const char *name, bool was_poked)
{
    return post_change(registry, name, was_poked ? CHANGE_REREAD : CHANGE_NOTICE, !was_poked);
}

/* ---- Version numbers across an exec ---- */

int registry_save_exec_state(const struct registry *registry)
{
    if (registry->store.path)
        return -1;
    json_t *all = json_object();
    int failures = 0;
    for (size_t i = 0; i < registry->count; i++) {
        const struct model_entry *entry = registry->entries[i];
        failures -= json_object_set_new(all, entry->name,
                                        record_to_json(&(struct record){entry->numbering}));
    }
    int fd = memfd_create("gpud-versions", MFD_CLOEXEC);
    if (failures > 0 || fd < 0 || json_dumpfd(all, fd, JSON_COMPACT) != 0 ||
        lseek(fd, 0, SEEK_SET) != 0)
        log_error("cannot pass on the version numbers, so they start again");
    json_decref(all);
    return fd;
}

static gpud_status inherit(struct registry *registry, int exec_state, gpud_error *err)
{
    json_t *all = json_loadfd(exec_state, 0, NULL), *json;
    close(exec_state);
    gpud_status status = GPUD_OK;
    const char *name;
    json_object_foreach (all, name, json) {
        struct record record;
        struct model_entry *entry;
        status = record_from_json(json, &record, err);
        if (status == GPUD_OK)
            status = entries_add(registry, name, &entry, err);
        if (status != GPUD_OK)
            break;
        entry->numbering = record.numbering;
        entry->has_numbering = true;
    }
    json_decref(all);
    return status;
}

/* ---- Starting and stopping ---- */

static gpud_status add_name(void *registry, const char *name, gpud_error *err)
{
    struct model_entry *entry;
    return entries_add(registry, name, &entry, err);
}

gpud_status registry_open(struct registry *registry, int exec_state, gpud_error *err)
{
    const char *folder = registry->config->models, *state = registry->config->state;
    struct listing *listing = &registry->first_listing;
    /* Loaders call this too. Where another allocator has replaced glibc's, the first call sets that
     * up, and crashes if it is not alone. */
    malloc_trim(0);
    gpud_status status = exec_state >= 0 ? inherit(registry, exec_state, err) : GPUD_OK;
    if (status == GPUD_OK && folder)
        status = directory_scan(folder, true, listing, err);
    for (size_t i = 0; status == GPUD_OK && i < listing->count; i++)
        status = add_name(registry, listing->files[i].name, err);
    if (status == GPUD_OK && state)
        status = store_open(&registry->store, state, err);
    if (status == GPUD_OK)
        status = store_list(&registry->store, add_name, registry, err);

    if (status == GPUD_OK && registry->count == 0 && folder)
        log_warning("%s holds no NAME.onnx, NAME/model.onnx or NAME/VERSION/model.onnx", folder);
    else if (status == GPUD_OK && registry->count == 0)
        log_warning("there are no models: name their folder with --models, or use gpud-cli load");
    return status;
}

gpud_status registry_start(struct registry *registry, struct device *device, struct task *loaded,
                           gpud_error *err)
{
    const char *folder = registry->config->models;
    registry->device = device;
    registry->loaded = loaded;
    registry->first_loads = registry->count + 1;
    gpud_status status = workers_start("gpud-updater", UPDATERS, &registry->updaters, err);
    if (status != GPUD_OK)
        return status;
    for (size_t i = 0; i < registry->count; i++) {
        if (!post_change(registry, registry->entries[i]->name, CHANGE_START, false))
            return error_no_memory(err);
    }
    if (folder)
        status = watcher_start(folder, &registry->first_listing, on_files_changed, registry,
                               &registry->watcher, err);
    if (status == GPUD_OK)
        count_first_load(registry);
    return status;
}

void registry_reread(struct registry *registry)
{
    watcher_poke(registry->watcher);
}

void registry_stop(struct registry *registry, struct task *stopped)
{
    registry->stopping = true;
    watcher_stop(registry->watcher);
    registry->watcher = NULL;
    registry->stopped = stopped;
    registry->busy++;
    registry_end_work(registry);
}

void registry_free(struct registry *registry)
{
    workers_stop(registry->updaters);
    for (size_t i = 0; i < registry->count; i++) {
        struct model_entry *entry = registry->entries[i];
        for (size_t k = 0; k < entry->version_count; k++)
            version_free(entry->versions[k]);
        version_free(entry->spare_weights);
        triton_config_drop(entry->triton_config);
        free(entry->failure);
        free(entry);
    }
    free((void *)registry->entries);
    region_free(&registry->first_listing.memory);
    store_close(&registry->store);
}
