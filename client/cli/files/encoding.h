/* encoding.h: undoes what editors and spreadsheets do to text. */
#pragma once

#include "cli/files/store.h"

/* Replaces a store that starts with UTF-16's byte-order mark by the same text in UTF-8. */
gpud_status encoding_from_utf16(struct store *store, gpud_error *err);

/* Replaces typographic spaces and minus signs with ASCII ones. */
void encoding_replace_typography(char *text);

/* Drops byte-order marks, and ends every line with '\n'. `*text` is NUL-terminated, and to be freed
 * even after a failure. */
gpud_status encoding_to_plain_text(const char *bytes, size_t size, char **text, gpud_error *err);
