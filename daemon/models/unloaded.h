/* unloaded.h: the last version number of each name that has nothing else in the state directory.
 * They share one file, which forgets the oldest once it has MAX_UNLOADED_NAMES.
 *
 * Thread: any that may block.
 */
#pragma once

#include "common/error.h"

#define MAX_UNLOADED_NAMES 10000

struct unloaded_names;

gpud_status unloaded_open(const char *folder, struct unloaded_names **out, gpud_error *err);

/* 0 if the name is not there. */
uint64_t unloaded_last_version(struct unloaded_names *names, const char *name);

gpud_status unloaded_add(struct unloaded_names *names, const char *name, uint64_t last_version,
                         gpud_error *err);

/* Accepts NULL. */
void unloaded_close(struct unloaded_names *names);
