/* entries.c: the table of names, and how a call finds a version in it. */
#include "models/entries.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/suggest.h"
#include "device/plans/handles.h"

#define MAX_NAMES_LISTED 8

/* Where the name is, or would go. */
static size_t place_of(const struct registry *registry, const char *name)
{
    size_t low = 0, high = registry->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (strcmp(registry->entries[middle]->name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct model_entry *entries_find(const struct registry *registry, const char *name)
{
    size_t place = place_of(registry, name);
    struct model_entry *entry = place < registry->count ? registry->entries[place] : NULL;
    return entry && strcmp(entry->name, name) == 0 ? entry : NULL;
}

gpud_status entries_add(struct registry *registry, const char *name, struct model_entry **out,
                        gpud_error *err)
{
    *out = entries_find(registry, name);
    gpud_status status = *out ? GPUD_OK : model_name_check(name, err);
    if (*out || status != GPUD_OK)
        return status;
    if (registry->count == MAX_MODELS)
        return error_set(err, GPUD_NO_MEMORY, "the daemon knows %d names, which is the limit",
                         MAX_MODELS);
    size_t count = registry->count, name_bytes = strlen(name) + 1;
    struct model_entry **entries = realloc((void *)registry->entries, (count + 1) * sizeof(void *));
    if (!entries)
        return error_no_memory(err);
    registry->entries = entries;
    struct model_entry *entry = *out = calloc(1, sizeof *entry + name_bytes);
    if (!entry)
        return error_no_memory(err);
    entry->registry = registry;
    entry->stats.name = memcpy(entry->name, name, name_bytes);
    list_init(&entry->changes);

    size_t place = place_of(registry, name);
    memmove((void *)&entries[place + 1], (void *)&entries[place], (count - place) * sizeof(void *));
    entries[place] = entry;
    registry->count++;
    return GPUD_OK;
}

void entries_tidy(struct model_entry *entry)
{
    if (model_entry_is_listed(entry) || entry->numbering.last_version > 0 ||
        !list_is_empty(&entry->changes))
        return;
    struct registry *registry = entry->registry;
    size_t place = place_of(registry, entry->name);
    memmove((void *)&registry->entries[place], (void *)&registry->entries[place + 1],
            (--registry->count - place) * sizeof(void *));
    triton_config_drop(entry->triton_config);
    free(entry);
}

/* ---- Handles ---- */

/* Calls name ports by position, so a handle cannot follow a model whose ports have changed. */
static struct digest ports_of(const struct model_version *version)
{
    const struct signature *s = &version->served.source->signature;
    struct digest digest = {0};
    digest_add_word(&digest, s->input_count);
    for (size_t i = 0; i < s->input_count + s->output_count; i++) {
        const struct port *port =
            i < s->input_count ? &s->inputs[i] : &s->outputs[i - s->input_count];
        digest_add(&digest, port->name, strlen(port->name));
        digest_add_word(&digest, port->dtype | (uint64_t)port->is_string << 32);
    }
    return digest;
}

gpud_status model_version_handle(struct model_version *version, bool pinned, uint32_t *handle,
                                 gpud_error *err)
{
    struct model_entry *entry = version->entry;
    uint32_t *kept = pinned ? &version->handle : &entry->handle;
    gpud_status status = *kept ? GPUD_OK
                               : handle_open(entry->registry->device, &version->served, entry->name,
                                             pinned, kept, err);
    *handle = *kept;
    return status;
}

void entries_pass_handle(struct model_version *from, struct model_version *to)
{
    if (!digest_equal(ports_of(from), ports_of(to)))
        return;
    to->handle = from->handle;
    from->handle = 0;
    handle_aim(to->served.device, to->handle, &to->served);
}

void entries_publish(struct model_entry *entry)
{
    struct registry *registry = entry->registry;
    struct model_version *newest = model_entry_newest(entry);
    if (newest && !digest_equal(entry->ports, ports_of(newest))) {
        handle_close(registry->device, entry->handle);
        entry->handle = 0;
        entry->ports = ports_of(newest);
    }
    handle_aim(registry->device, entry->handle, newest ? &newest->served : NULL);

    struct model_stats **end = &registry->stats->models;
    registry->ready_count = registry->failed_count = 0;
    for (size_t i = 0; i < registry->count; i++) {
        struct model_entry *other = registry->entries[i];
        registry->failed_count += other->version_count == 0 && other->failure;
        if (other->version_count == 0)
            continue;
        registry->ready_count++;
        *end = &other->stats;
        end = &other->stats.next;
    }
    *end = NULL;
}

/* ---- Finding ---- */

gpud_status entries_refuse_name(const struct registry *registry, const char *name, gpud_error *err)
{
    struct suggestion nearest = {.typed = name};
    struct text names = {0};
    size_t count = 0;
    for (size_t i = 0; i < registry->count; i++) {
        const struct model_entry *entry = registry->entries[i];
        if (!model_entry_is_listed(entry))
            continue;
        suggestion_offer(&nearest, entry->name);
        if (count++ < MAX_NAMES_LISTED)
            text_printf(&names, "%s'%s'", count > 1 ? ", " : "", entry->name);
    }
    if (count > MAX_NAMES_LISTED)
        text_printf(&names, " and %zu more", count - MAX_NAMES_LISTED);
    if (count == 0)
        error_format(err, GPUD_NOT_FOUND, "no model is named '%.255s': the daemon has none", name);
    else if (suggestion_is_close(&nearest))
        error_format(err, GPUD_NOT_FOUND, "no model is named '%.255s'; did you mean '%s'?", name,
                     nearest.best);
    else
        error_format(err, GPUD_NOT_FOUND, "no model is named '%.255s'; the daemon has %s", name,
                     names.failed ? "others" : names.chars);
    text_free(&names);
    return GPUD_NOT_FOUND;
}

static gpud_status refuse_version(const struct model_entry *entry, uint64_t version,
                                  gpud_error *err)
{
    struct text numbers = {0};
    for (size_t i = 0; i < entry->version_count; i++)
        text_printf(&numbers, "%s%" PRIu64, i ? ", " : "", entry->versions[i]->served.version);
    error_format(err, GPUD_NOT_FOUND,
                 "model '%s' has no version %" PRIu64 "; the daemon serves version%s %s",
                 entry->name, version, entry->version_count > 1 ? "s" : "",
                 numbers.failed ? "others" : numbers.chars);
    text_free(&numbers);
    return GPUD_NOT_FOUND;
}

gpud_status registry_find(const struct registry *registry, const char *name, uint64_t version,
                          struct model_version **out, gpud_error *err)
{
    const struct model_entry *entry = entries_find(registry, name);
    if (!entry || !model_entry_is_listed(entry))
        return entries_refuse_name(registry, name, err);
    if (entry->version_count == 0)
        return error_set(err, entry->failure->status, "model '%s' failed to load: %s", name,
                         entry->failure->message);
    for (size_t i = entry->version_count; i-- > 0;) {
        *out = entry->versions[i];
        if (version == 0 || (*out)->served.version == version)
            return GPUD_OK;
    }
    return refuse_version(entry, version, err);
}
