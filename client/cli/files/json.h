/* json.h: tensors as JSON or JSON Lines.
 *
 * A document is a nested array, or an object of them by name. Several documents, or an array of
 * objects, are rows: they are stacked on a new first axis.
 */
#pragma once

#include "cli/files/layout.h"
#include "cli/files/tensors.h"

/* Appends the tensors to `list`. With `rows`, even a single document is a row. */
gpud_status json_parse_tensors(const char *text, size_t first_line, bool rows,
                               const struct table_options *options, struct tensors *list,
                               gpud_error *err);
