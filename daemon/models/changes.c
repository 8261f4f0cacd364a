/* changes.c: the loop's part of a change: its turn, its taking effect, and the end of the versions
 * that it drops. */
#include <inttypes.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "device/plans/handles.h"
#include "models/entries.h"
#include "models/update.h"

static void begin_changes(struct model_entry *entry);

static void post_to_loop(const struct registry *registry, struct task *task,
                         void (*run)(struct task *task))
{
    task->run = run;
    registry->post_to_loop(registry->loop, task);
}

void registry_end_work(struct registry *registry)
{
    struct task *stopped = registry->stopped;
    if (--registry->busy == 0 && stopped) {
        registry->stopped = NULL;
        stopped->run(stopped);
    }
}

static struct model_change *first_change(const struct model_entry *entry)
{
    return CONTAINER_OF(entry->changes.next, struct model_change, in_entry);
}

static void end_change(struct model_entry *entry)
{
    struct model_change *change = first_change(entry);
    struct registry *registry = entry->registry;
    /* A placeholder keeps the head of the queue during done(), so that a change that done() asks
     * for waits, and does not start at once. */
    struct list place;
    list_append(&change->in_entry, &place);
    list_remove(&change->in_entry);
    change->done(change);
    list_remove(&place);
    registry_end_work(registry);
}

/* ---- Dropped versions ---- */

static struct model_version *version_of(struct task *task)
{
    return CONTAINER_OF(task, struct model_version, task);
}

static void end_leaving(struct model_entry *entry)
{
    struct registry *registry = entry->registry;
    if (--entry->leaving_count == 0 && entry->awaits_leaving) {
        entry->awaits_leaving = false;
        end_change(entry);
        begin_changes(entry);
    }
    registry_end_work(registry);
}

static void on_cleared(struct task *task)
{
    struct model_entry *entry = version_of(task)->entry;
    free(version_of(task));
    end_leaving(entry);
}

static void clear_on_loader(struct task *task)
{
    model_clear(&version_of(task)->served);
    /* Without this, malloc() would not return the version's memory to the system. */
    malloc_trim(0);
    post_to_loop(version_of(task)->entry->registry, task, on_cleared);
}

/* For a version that is leaving, and has neither holds nor a source. */
static void keep_or_clear(struct task *task)
{
    struct model_version *version = version_of(task);
    struct model_entry *entry = version->entry;
    if (version->may_be_spare && !entry->spare_weights && entry->version_count > 0 &&
        !entry->awaits_leaving) {
        entry->spare_weights = version;
        end_leaving(entry);
    } else {
        task->run = clear_on_loader;
        device_post_to_loader(entry->registry->device, task);
    }
}

static void free_source_on_pinner(struct task *task)
{
    struct model_version *version = version_of(task);
    version_free_source(version);
    post_to_loop(version->entry->registry, task, keep_or_clear);
}

/* The loaders may all be busy, and the next swap needs its spare. */
static void on_released(struct task *task)
{
    task->run = free_source_on_pinner;
    device_post_to_pinner(version_of(task)->entry->registry->device, task);
}

static void begin_leaving(struct model_version *version, bool may_be_spare)
{
    version->may_be_spare = may_be_spare;
    version->entry->leaving_count++;
    version->entry->registry->busy++;
}

static void retire(struct model_version *version, bool may_be_spare)
{
    begin_leaving(version, may_be_spare);
    handle_close(version->served.device, version->handle);
    version->task.run = on_released;
    model_retire(&version->served, &version->task);
}

static void return_spare(struct model_version *spare_weights, bool is_wanted)
{
    if (!spare_weights)
        return;
    begin_leaving(spare_weights, is_wanted);
    keep_or_clear(&spare_weights->task);
}

/* ---- Taking effect ---- */

static bool reads_files(const struct model_change *change)
{
    return change->kind >= CHANGE_READ_DIRECTORY;
}

/* A client hears of its own failure, so only a file's is kept and logged. */
static void note_outcome(struct model_entry *entry, struct model_change *change)
{
    gpud_status status = change->error.status;
    bool has_no_file = change->kind == CHANGE_READ_DIRECTORY && status == GPUD_NOT_FOUND;
    if (status == GPUD_OK) {
        free(entry->failure);
        entry->failure = NULL;
        return;
    }
    if (reads_files(change) && !has_no_file && !entry->registry->stopping) {
        entry->failure = entry->failure ? entry->failure : malloc(sizeof *entry->failure);
        if (entry->failure)
            *entry->failure = change->error;
        const struct model_version *newest = model_entry_newest(entry);
        log_error("model '%s' failed to load: %s", entry->name, change->error.message);
        if (newest)
            log_info("model '%s' goes on serving version %" PRIu64, entry->name,
                     newest->served.version);
    }
    error_prefix(&change->error, "model '%s'", entry->name);
}

static void put_in_force(struct update *update)
{
    struct model_entry *entry = update->entry;
    struct model_version *before[MAX_KEPT_VERSIONS];
    size_t before_count = entry->version_count;
    memcpy((void *)before, (void *)entry->versions, sizeof before);

    entry->version_count = update->version_count;
    for (size_t i = 0; i < update->version_count; i++) {
        entry->versions[i] = update->versions[i];
        entry->versions[i]->is_live = true;
    }
    entry->numbering = update->numbering;
    triton_config_drop(entry->triton_config);
    entry->triton_config = update->triton_config;
    entry->has_numbering = update->has_numbering;
    entry->is_restored = update->is_restored;
    note_outcome(entry, update->change);
    entries_publish(entry);

    /* A spare is worth its memory only to a model whose weights keep changing. */
    const struct model_version *newest = model_entry_newest(entry);
    bool wants_spare =
        newest && newest->served.has_same_plans && update->change->kind != CHANGE_UNLOAD;
    for (size_t i = 0; i < before_count; i++) {
        struct model_version *now = update_find(update, before[i]->served.version);
        if (now && now != before[i])
            entries_pass_handle(before[i], now);
        if (now != before[i])
            retire(before[i], wants_spare);
    }
    struct model_version *spares[] = {update->spare_weights, entry->spare_weights};
    entry->spare_weights = NULL;
    for (size_t i = 0; i < ARRAY_LEN(spares); i++)
        return_spare(spares[i], wants_spare);
    if (newest && update->change->kind != CHANGE_UNLOAD)
        update->change->version = newest->served.version;
}

static void on_updated(struct task *task)
{
    struct update *update = CONTAINER_OF(task, struct update, task);
    struct model_entry *entry = update->entry;
    put_in_force(update);
    entry->awaits_leaving = update->change->kind == CHANGE_UNLOAD && entry->leaving_count > 0;
    free(update);
    if (!entry->awaits_leaving) {
        end_change(entry);
        begin_changes(entry);
    }
}

/* ---- Turns ---- */

static void run_update(struct task *task)
{
    struct update *update = CONTAINER_OF(task, struct update, task);
    update_run(update);
    post_to_loop(update->registry, task, on_updated);
}

static gpud_status check_target(const struct model_entry *entry, const struct model_change *change,
                                gpud_error *err)
{
    struct model_version *version;
    bool unloads_failure = change->kind == CHANGE_UNLOAD && change->version == 0 && entry->failure;
    if (unloads_failure || (change->kind != CHANGE_PUSH && change->kind != CHANGE_UNLOAD))
        return GPUD_OK;
    return registry_find(entry->registry, entry->name,
                         change->kind == CHANGE_UNLOAD ? change->version : 0, &version, err);
}

static gpud_status begin_update(struct model_entry *entry, struct model_change *change)
{
    gpud_status status = check_target(entry, change, &change->error);
    if (status != GPUD_OK)
        return status;
    struct update *update = malloc(sizeof *update);
    if (!update)
        return error_no_memory(&change->error);
    *update = (struct update){entry->registry,
                              entry,
                              change,
                              &change->error,
                              entry->version_count,
                              .spare_weights = entry->spare_weights,
                              .has_numbering = entry->has_numbering,
                              .is_restored = entry->is_restored,
                              .numbering = entry->numbering,
                              .triton_config = triton_config_hold(entry->triton_config),
                              .task.run = run_update};
    memcpy((void *)update->versions, (void *)entry->versions, sizeof entry->versions);
    entry->spare_weights = NULL;

    /* A change that may be a swap of weights has threads of its own, so that it never waits behind
     * a load. */
    if (entry->version_count > 0 && change->kind != CHANGE_REREAD)
        workers_post(entry->registry->updaters, &update->task);
    else
        device_post_to_loader(entry->registry->device, &update->task);
    return GPUD_OK;
}

/* For an entry that has no change under way. It may be freed. */
static void begin_changes(struct model_entry *entry)
{
    while (!list_is_empty(&entry->changes)) {
        if (begin_update(entry, first_change(entry)) == GPUD_OK)
            return;
        end_change(entry);
    }
    entries_tidy(entry);
}

void registry_change(struct registry *registry, struct model_change *change)
{
    struct model_entry *entry = entries_find(registry, change->name);
    gpud_error *err = &change->error;
    if (registry->stopping)
        err->status = error_set(err, GPUD_UNAVAILABLE, "the daemon is stopping");
    else if (!entry && (change->kind == CHANGE_PUSH || change->kind == CHANGE_UNLOAD))
        err->status = entries_refuse_name(registry, change->name, err);
    else
        err->status = entries_add(registry, change->name, &entry, err);
    if (!entry || err->status != GPUD_OK) {
        change->done(change);
        return;
    }
    bool is_idle = list_is_empty(&entry->changes);
    registry->busy++;
    list_append(&entry->changes, &change->in_entry);
    if (is_idle)
        begin_changes(entry);
}
