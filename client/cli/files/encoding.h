/* encoding.h: undoes what editors and spreadsheets do to text. */
#pragma once

#include "cli/files/store.h"

bool encoding_is_utf16(const char *bytes, size_t size);

/* Puts a store of the same text in UTF-8 in the place of one that starts with UTF-16's mark. */
gpud_status encoding_from_utf16(struct store *store, gpud_error *err);

/* Drops byte-order marks, ends every line with '\n', and replaces typographic spaces and minus
 * signs. `*text` is NUL-terminated, and to be freed even after a failure. */
gpud_status encoding_to_plain_text(const char *bytes, size_t size, char **text, gpud_error *err);
