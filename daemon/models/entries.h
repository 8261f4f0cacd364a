/* entries.h: what the registry's parts share. Thread: the loop. */
#pragma once

#include "models/registry.h"

/* ---- entries.c ---- */

/* NULL if the name is not there. */
struct model_entry *entries_find(const struct registry *registry, const char *name);

/* Finds the entry, or makes it. */
gpud_status entries_add(struct registry *registry, const char *name, struct model_entry **out,
                        gpud_error *err);

/* Frees an entry that has no version, no failure, no change under way and no version number to
 * remember. */
void entries_tidy(struct model_entry *entry);

/* After an entry's versions or failure changed: aims its handle, and counts and lists anew. */
void entries_publish(struct model_entry *entry);

/* Calls that are pinned to a number go on to the version that takes it, if its ports are
 * the same. */
void entries_pass_handle(struct model_version *from, struct model_version *to);

gpud_status entries_refuse_name(const struct registry *registry, const char *name, gpud_error *err);

/* ---- changes.c ---- */

/* Ends one count of `busy`. */
void registry_end_work(struct registry *registry);
