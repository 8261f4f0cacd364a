/* text.h: a string that grows, and sizes as people read them.
 *
 * A zeroed struct is empty. A failed allocation sets `failed` and drops all later writes, so a
 * writer checks once, at the end.
 */
#pragma once

#include <stdbool.h>

#include "common/macros.h"

struct text {
    char *chars; /* NUL-terminated; NULL until the first write. */
    size_t length, capacity;
    bool failed;
};

void text_printf(struct text *t, const char *format, ...) PRINTF_LIKE(2, 3);
void text_free(struct text *t);

bool text_is_utf8(const char *text);

/* Replaces each byte that is not part of a UTF-8 character with '?'. A message may have such bytes
 * from a file, or where a name in it was cut short. */
void text_mend_utf8(char *text);

/* Also replaces each control character, newlines included, so that a name cannot move the cursor
 * or forge a line. */
void text_mend_for_terminal(char *text);

/* A few words returned by value, for use in a message: printf("%s", bytes_label(n).chars). */
struct label {
    char chars[128];
};

/* Such as "912 MiB". */
struct label bytes_label(size_t bytes);
