/* utf16.h: converts the UTF-16 that Windows programs write to UTF-8. Thread: any. */
#pragma once

#include <stdbool.h>

#include "common/error.h"

#define UTF16_MARK_BYTES 2

/* The most UTF-8 that this many bytes of UTF-16 can become. */
#define UTF8_ROOM(utf16_bytes) (2 * (utf16_bytes))

/* Does the text start with a byte-order mark? */
bool utf16_has_mark(const char *bytes, size_t size);

/* Converts part of the text that follows `mark`. It stops before a character that is broken or cut
 * short, and sets `*in_bytes` to how many it took. `out` has UTF8_ROOM(*in_bytes) bytes. */
gpud_status utf16_convert(const char *mark, char *in, size_t *in_bytes, char *out,
                          size_t *out_bytes, gpud_error *err);
