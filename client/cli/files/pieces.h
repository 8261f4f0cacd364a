/* pieces.h: reads CSV or JSON in UTF-8, of any length, a piece at a time.
 *
 * CSV is cut between lines, JSON Lines between documents, and a JSON array between its elements.
 * What cannot be cut, such as a single JSON object, is read whole.
 */
#pragma once

#include "cli/files/spool.h"

enum text_format {
    TEXT_BY_CONTENT,
    TEXT_CSV,
    TEXT_JSON,
};

/* Fills an empty list. `*format` becomes what was found. `*column_names` lives as long as the list,
 * and is NULL unless the text is CSV with a header. */
gpud_status pieces_read(const struct store *file, enum text_format *format, struct spools *list,
                        const char ***column_names, gpud_error *err);
