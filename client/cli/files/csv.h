/* csv.h: a table of numbers, as spreadsheets, pandas, R and numpy.savetxt write one. It is read in
 * pieces of whole lines, the first of which has its headings and some of its rows.
 */
#pragma once

#include "cli/files/layout.h"
#include "cli/files/store.h"
#include "cli/files/tensors.h"
#include "common/digest.h"

/* What a table has besides its numbers. A line that is 0 means that there is no such thing. */
struct table {
    struct layout layout;
    struct store ids; /* The cells of the id columns, row by row, each with a NUL. Close it. */
    struct digest id_digest;

    size_t skipped_line;  /* The first row of empty cells: a blank line, or pandas's row of NaN. */
    size_t counting_line; /* A first row that was read as data, and may be pandas's header. */
    size_t hash_line;     /* The first row that starts with '#', and was read as data. */
    size_t non_utf8_line; /* The first row with an id that is not UTF-8. */
    const char *id_like;  /* The name of an input column that looks like an id, or NULL. */
};

/* What the pieces so far have shown. Set the first three fields, and zero the rest. */
struct csv {
    const struct table_options *options;
    struct region *memory; /* For the table's layout. */
    struct table *table;

    char delimiter;
    bool has_floats;

    size_t row_count, gap_line; /* The first row that has a blank line above it. */
    bool has_rows_without_gaps, after_empty_row;

    int64_t first_value; /* Of the first input column, which may number the rows. */
    bool numbers_rows;

    size_t comma_line;
    char comma_cell[41];
    bool has_points, commas_are_decimal;
};

/* Do the options choose columns, so that the others may hold any text? */
bool csv_keeps_text(const struct table_options *options);

/* Appends the piece's rows to `list` as one tensor of [rows, columns]. Lines end in '\n'. `text` is
 * changed. */
gpud_status csv_parse(struct csv *csv, char *text, size_t first_line, struct tensors *list,
                      gpud_error *err);

/* After the last piece: refuses a table that can be read in two ways, and notes lesser doubts. */
gpud_status csv_finish(const struct csv *csv, gpud_error *err);
