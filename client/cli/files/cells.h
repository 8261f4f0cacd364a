/* cells.h: splits delimited text into rows of cells. */
#pragma once

#include <stdbool.h>

#include "common/error.h"
#include "common/region.h"

struct row {
    size_t line;
    size_t width;    /* How many cells it has. */
    size_t count;    /* The same, without the empty ones at its end. It may be 0. */
    char **cells;    /* With no quotes or spaces around them. */
    char **verbatim; /* With `keeps_text`: the same cells, with only their quotes removed. */
    bool after_gap;  /* The line above it is blank, or has only empty cells. */
    bool is_comment; /* It starts with '#'. Only with `keeps_text`. */
};

/* Set the first two fields, and zero the rest. */
struct cells {
    char delimiter;  /* ' ' stands for any run of spaces, and 0 has it found. */
    bool keeps_text; /* Some columns hold text, which may start with '#' or be typographic. */
    size_t row_count;
    struct row *rows;
    struct region memory;
};

/* Leaves out blank lines, and comments that cannot be rows. Lines end in '\n'. The cells point into
 * `text`, which is changed. Free `memory` even after a failure. */
gpud_status cells_split(char *text, size_t first_line, struct cells *cells, gpud_error *err);

/* The delimiter beside the first cell that is `name` in any case, or 0. */
char cells_delimiter_beside(const char *text, const char *name);

/* How many empty cells start a row whose count is not 0. */
size_t cells_leading_empty(const struct row *row);

/* Was the cell meant as a value, even if it is a bad one? */
bool cells_is_value(const char *cell);

/* Is it empty, or a word such as NA that stands for no value? */
bool cells_is_missing(const char *cell);
