/* layout.h: finds a table's header, and which of its columns hold inputs and ids. */
#pragma once

#include "cli/files/cells.h"
#include "common/signature.h"

enum header_choice {
    HEADER_AUTO,
    HEADER_YES,
    HEADER_NO,
    HEADER_CHOICE_COUNT
};

/* What the user has said about the tables. A zeroed struct says nothing. */
struct table_options {
    /* Names, positions from 1, or ranges FIRST:LAST, with commas between them; or NULL. */
    const char *columns, *ids;
    enum header_choice header;
    bool empty_is_nan;

    /* NULL, or a model that takes strings. What is named for such an input is read as their codes,
     * and with `all_strings`, everything is. */
    const struct signature *string_model;
    bool all_strings;
};

/* Does a column or a tensor hold strings? `name` may be NULL. */
bool table_has_strings(const struct table_options *options, const char *name);

struct columns {
    size_t count;
    size_t *positions;  /* In a row, from 0. */
    const char **names; /* As in the header, or the position from 1 if there is no header. */
};

struct layout {
    bool has_header;
    size_t first_line; /* Of the header, or else of the first row. */
    size_t margin;     /* The empty columns at the left. */
    size_t width;      /* With the margin. */
    struct columns inputs, ids;
    size_t
        empty_column_line;   /* Of a header that names a column which is left out as empty, or 0. */
    bool starts_by_counting; /* The first row is 0, 1, 2, ..., so it may be pandas's header. */
};

/* The delimiter of the header that has the chosen columns, or 0 if that does not tell. */
char layout_find_delimiter(const char *text, const struct table_options *options);

/* `cells` is the start of the file, and loses the rows that are above the data. The layout's arrays
 * are in `memory`. */
gpud_status layout_find(struct cells *cells, const struct table_options *options,
                        struct region *memory, struct layout *layout, gpud_error *err);
