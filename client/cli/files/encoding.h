/* encoding.h: undoes what editors and spreadsheets do to text. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

bool encoding_is_utf16(const char *bytes, size_t size);

/* Converts UTF-16, drops byte-order marks, ends every line with '\n', and replaces typographic
 * spaces and minus signs. `*text` is NUL-terminated, and to be freed even after a failure. */
gpud_status encoding_to_plain_text(const char *bytes, size_t size, char **text, gpud_error *err);
