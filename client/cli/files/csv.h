/* csv.h: a table of numbers, as spreadsheets, pandas, R and numpy.savetxt write one. It is read in
 * pieces of whole lines, the first of which has its headings and some of its rows.
 */
#pragma once

#include "cli/files/tensors.h"

/* What the pieces so far have shown. Set `memory`, and zero the rest. */
struct csv {
    struct region *memory;
    const char **column_names; /* In `memory`, or NULL if there is no header. */

    char delimiter;
    size_t header_line;              /* 0 if there is none. */
    size_t top_line;                 /* Of the first row of numbers. */
    size_t margin;                   /* The empty columns at the left. */
    size_t first_column, end_column; /* After the margin, and after a column of row labels. */
    bool starts_by_counting, has_floats;

    size_t row_count, gap_line; /* The first row that has a blank line above it. */
    bool has_rows_without_gaps;

    /* A row of only delimiters is a spreadsheet's blank line, but also pandas's row of NaN. */
    size_t skipped_line;   /* The first that has rows of the table above and below it. */
    size_t empty_row_line; /* One that is below all the rows so far. */

    size_t comma_line;
    char comma_cell[41];
    bool has_points, commas_are_decimal;
};

/* Appends the piece's rows to `list` as one tensor of [rows, columns]. Lines end in '\n'. `text` is
 * changed. */
gpud_status csv_parse(struct csv *csv, char *text, size_t first_line, struct tensors *list,
                      gpud_error *err);

/* After the last piece: refuses a table that can be read in two ways. */
gpud_status csv_check(const struct csv *csv, gpud_error *err);
