/* string_codes.h: strings travel as int64 codes. A code is a hash of the bytes, so a caller needs
 * no dictionary to send one, and it means the same to every version of every model.
 *
 * Thread: any. A table does not change once it is made, and borrows its strings.
 */
#pragma once

#include "common/region.h"
#include "gpud/gpud.h"

/* FNV-1a, folded to 52 bits so that a float64 holds it exactly. Programs store these, so it can
 * never change. */
int64_t string_code(const char *text, size_t bytes);

struct coded_string {
    int64_t code;
    const char *text;
};

/* The strings that a model can give. */
struct string_table {
    size_t count;
    const char *const *texts;
    const struct coded_string *items; /* In order of their codes. */
};

/* The strings are all different. Fails if two have one code. */
gpud_status string_table_init(struct string_table *table, const char *const *strings, size_t count,
                              struct region *memory, gpud_error *err);

/* NULL if it has no string with this code. */
const char *string_table_find(const struct string_table *table, int64_t code);
