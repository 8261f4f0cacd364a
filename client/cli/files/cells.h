/* cells.h: splits delimited text into rows of cells. */
#pragma once

#include <stdbool.h>

#include "common/error.h"
#include "common/region.h"

/* Cells have no quotes or spaces around them, and the last one of a row is never empty. */
struct row {
    size_t line;
    size_t count;
    char **cells;
    bool after_gap;        /* An empty row comes before it. */
    size_t empty_row_line; /* Of one in that gap that has delimiters, or 0. */
};

struct cells {
    char delimiter; /* ' ' stands for any run of spaces. */
    size_t row_count;
    struct row *rows;
    size_t empty_cell_line; /* The last line that is only "", or 0. It is not among the rows. */
    size_t empty_row_line;  /* As in a row, for the gap at the end. */
    struct region memory;
};

/* Finds the delimiter if that is 0, and leaves out empty rows and lines that start with '#'. Lines
 * end in '\n'. The cells point into `text`, which is changed. Free `memory` even after a failure.
 */
gpud_status cells_split(char *text, size_t first_line, char delimiter, struct cells *cells,
                        gpud_error *err);

/* Does the text start with a spreadsheet's #N/A, #DIV/0! or the like? That is no comment. */
bool cells_is_error_code(const char *text);
