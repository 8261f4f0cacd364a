/* save.h: writes a store to the file that the user named. */
#pragma once

#include "cli/files/store.h"

/* An earlier file stays whole if this fails. Its permissions, and links to its name, are kept. "-"
 * is standard output. */
gpud_status save_store(const struct store *store, const char *path, gpud_error *err);
