/* disk.h: writes that are on the disk when they return, and that a crash leaves whole or undone.
 *
 * Thread: any that may block, one at a time for each folder.
 */
#pragma once

#include <jansson.h>

#include "common/error.h"

/* The name of a file while it is being written. */
#define UNFINISHED "unfinished"

/* Reports errno. A full disk is GPUD_NO_MEMORY. */
gpud_status disk_error(gpud_error *err, const char *action, const char *path);

gpud_status disk_sync_folder(const char *path, gpud_error *err);
gpud_status disk_make_folder(const char *path, gpud_error *err);

/* Both make the file's folder too. A `json` of NULL means that there was no memory. */
gpud_status disk_replace_file(const char *path, const void *data, size_t bytes, gpud_error *err);
gpud_status disk_write_json(const char *path, const json_t *json, gpud_error *err);

/* `*out` is NULL if there is no such file. */
gpud_status disk_read_json(const char *path, json_t **out, gpud_error *err);
