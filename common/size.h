/* size.h: amounts of memory, as people write them in flags and files. */
#pragma once

#include "common/error.h"

/* Reads a size of 1 MiB or more, such as 512M. */
gpud_status size_parse(const char *text, size_t *out, gpud_error *err);
