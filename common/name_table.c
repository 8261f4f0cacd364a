#include "common/name_table.h"

#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/digest.h"

#define FIRST_CAPACITY 16

struct name_entry {
    const char *name;
    void *value;
};

/* The name's entry, or the empty one where it belongs. */
static struct name_entry *probe(const struct names *table, const char *name)
{
    struct digest digest = {0};
    digest_add_word(&digest, table->seed);
    digest_add(&digest, name, strlen(name));
    for (size_t at = digest.low;; at++) {
        struct name_entry *entry = &table->entries[at & (table->capacity - 1)];
        if (!entry->name || strcmp(entry->name, name) == 0)
            return entry;
    }
}

static bool grow(struct names *table)
{
    /* The seed is unpredictable, so that a model file cannot choose names that all collide. */
    struct names larger = {
        .count = table->count,
        .capacity = table->capacity ? 2 * table->capacity : FIRST_CAPACITY,
        .seed = clock_now_ns(),
    };
    larger.entries = calloc(larger.capacity, sizeof *larger.entries);
    if (!larger.entries)
        return false;
    for (size_t i = 0; i < table->capacity; i++)
        if (table->entries[i].name)
            *probe(&larger, table->entries[i].name) = table->entries[i];
    free(table->entries);
    *table = larger;
    return true;
}

void *names_find(const struct names *table, const char *name)
{
    return table->count ? probe(table, name)->value : NULL;
}

bool names_set(struct names *table, const char *name, void *value)
{
    if (2 * table->count >= table->capacity && !grow(table))
        return false;
    struct name_entry *entry = probe(table, name);
    table->count += !entry->name;
    *entry = (struct name_entry){name, value};
    return true;
}

void names_free(struct names *table)
{
    free(table->entries);
    *table = (struct names){0};
}
