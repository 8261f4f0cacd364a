/* file.h: reads settings from an INI file.
 *
 * Thread: one at a time, because inih's own settings are global.
 */
#pragma once

#include "config/config.h"

/* Changes the fields that the file sets, and leaves the others. */
gpud_status config_file_read(struct config *config, const char *path, gpud_error *err);
