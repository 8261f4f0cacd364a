/* name_table.h: a hash table from names to pointers.
 *
 * Thread: one at a time. Ownership: the names are borrowed. A zeroed struct is empty.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct names {
    struct name_entry *entries;
    size_t count, capacity;
    uint64_t seed;
};

/* NULL if the name is not there. */
void *names_find(const struct names *table, const char *name);

/* Adds a name, or replaces its value. False if out of memory. */
bool names_set(struct names *table, const char *name, void *value);

void names_free(struct names *table);
