/* pieces.h: reads CSV or JSON in UTF-8, of any length, a piece at a time.
 *
 * CSV is cut between lines, JSON Lines between documents, and a JSON array between its elements.
 * What cannot be cut, such as a single JSON object, is read whole.
 */
#pragma once

#include "cli/files/file.h"

enum text_format {
    TEXT_BY_CONTENT,
    TEXT_CSV,
    TEXT_JSON,
};

/* Fills a zeroed `file`. */
gpud_status pieces_read(const struct store *text, enum text_format format,
                        const struct table_options *options, struct spooled_file *file,
                        gpud_error *err);
