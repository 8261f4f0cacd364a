#include "cli/files/layout.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/suggest.h"
#include "common/text.h"

#define MAX_WORD_BYTES 1024

struct search {
    struct cells *cells;
    const struct table_options *options;
    const struct row *header; /* May stay NULL. */
    const struct row *data;   /* The row below the titles and the header. */
    size_t first_column;      /* After the margin, and after a column of row labels. */
    struct region *memory;
    struct layout *layout;
    gpud_error *err;
};

/* ---- The user's lists of columns ---- */

/* Takes the next word of a list, without spaces around it. False at the list's end. */
static bool next_word(const char **list, char word[MAX_WORD_BYTES])
{
    if (!*list)
        return false;
    const char *start = *list + strspn(*list, " ");
    size_t length = strcspn(start, ",");
    *list = start[length] ? start + length + 1 : NULL;
    while (length > 0 && start[length - 1] == ' ')
        length--;
    snprintf(word, MAX_WORD_BYTES, "%.*s", (int)length, start);
    return true;
}

static bool is_position(const char *word)
{
    return !word[strspn(word, "0123456789:")];
}

char layout_find_delimiter(const char *text, const struct table_options *options)
{
    const char *lists[] = {options->ids, options->columns};
    char delimiter = 0, word[MAX_WORD_BYTES];
    for (size_t i = 0; i < ARRAY_LEN(lists); i++) {
        while (!delimiter && next_word(&lists[i], word)) {
            word[strcspn(word, ":")] = '\0';
            if (!is_position(word))
                delimiter = cells_delimiter_beside(text, word);
        }
    }
    return delimiter;
}

/* numpy.savetxt() writes its header as a comment. */
static const char *name_in(const struct row *header, size_t position)
{
    const char *cell = header->cells[position];
    return position == 0 && header->is_comment && cell[1] == ' ' ? cell + 2 : cell;
}

/* Is the word one of the row's cells, or a range that starts with one? */
static bool is_named_in(const struct row *row, const char *word)
{
    for (size_t i = 0; i < row->count; i++) {
        const char *name = name_in(row, i);
        size_t length = strlen(name);
        if (length > 0 && strncasecmp(word, name, length) == 0 && strchr(":", word[length]))
            return true;
    }
    return false;
}

/* ---- The header ---- */

/* The first of the rows that have most of the chosen names, or NULL if none has any. */
static const struct row *find_header_by_names(const struct search *s)
{
    const struct row *best = NULL;
    size_t most = 0, wanted = SIZE_MAX;
    for (size_t at = 0; at < s->cells->row_count && most < wanted; at++) {
        const struct row *row = &s->cells->rows[at];
        const char *lists[] = {s->options->ids, s->options->columns};
        char word[MAX_WORD_BYTES];
        size_t found = wanted = 0;
        for (size_t i = 0; i < ARRAY_LEN(lists); i++) {
            while (next_word(&lists[i], word)) {
                wanted += !is_position(word);
                found += !is_position(word) && is_named_in(row, word);
            }
        }
        best = found > most ? row : best;
        most = max_size(most, found);
    }
    return best;
}

/* The next row from this one on that has cells and is no comment, or NULL. */
static const struct row *next_filled(const struct search *s, const struct row *row)
{
    for (; row < s->cells->rows + s->cells->row_count; row++) {
        if (row->count > 0 && !row->is_comment)
            return row;
    }
    return NULL;
}

/* pandas calls unnamed columns 0, 1, 2 and so on. */
static bool counts_from_zero(const struct row *row, size_t from)
{
    for (size_t i = from; i < row->count; i++) {
        char number[24];
        snprintf(number, sizeof number, "%zu", i - from);
        if (strcmp(row->cells[i], number) != 0)
            return false;
    }
    return true;
}

static bool allows_empty_cells(const struct table_options *options)
{
    return options->empty_is_nan || options->columns || options->ids;
}

/* A title or a header. A first row of data with a bad cell must not pass for one. */
static bool is_heading(const struct search *s, const struct row *row, const struct row *last)
{
    size_t first = cells_leading_empty(row);
    if (first == 1 && *last->cells[0] && counts_from_zero(row, 1))
        return true;
    size_t length = allows_empty_cells(s->options) ? row->width : row->count;
    if (length < last->count && !cells_is_value(row->cells[first]))
        return true;
    for (size_t i = first; i < row->count; i++) {
        if (cells_is_value(row->cells[i]))
            return false;
    }
    return true;
}

/* The width of the rows from `top` down. The last cells of `top` itself may be empty. */
static size_t measure_width(const struct search *s, const struct row *top)
{
    size_t widest = 0;
    for (const struct row *row = top; row; row = next_filled(s, row + 1))
        widest = max_size(widest, row->count);
    return top->width >= widest ? widest : top->count;
}

static bool is_header_of(const struct search *s, const struct row *heading, const struct row *top)
{
    return heading->count == measure_width(s, top) ||
           (allows_empty_cells(s->options) && heading->count >= top->count &&
            heading->count <= top->width);
}

static gpud_status guess_header(struct search *s)
{
    const struct row *top = next_filled(s, s->cells->rows), *last = top, *heading = NULL;
    for (const struct row *row = top; row; row = next_filled(s, row + 1))
        last = row;
    size_t heading_count = 0;
    for (; top && s->options->header != HEADER_NO && is_heading(s, top, last); heading_count++) {
        heading = top;
        top = next_filled(s, top + 1);
    }
    if (!top)
        return error_set(s->err, GPUD_INVALID, "there are no rows of numbers");

    s->header = heading && is_header_of(s, heading, top) ? heading : NULL;
    if (heading && !s->header && heading->count > top->count && heading->count <= top->width)
        s->layout->empty_column_line = heading->line;
    if (s->options->header == HEADER_YES && !s->header && !s->layout->empty_column_line) {
        if (heading && heading->count > 1 && heading->count + 1 == top->count)
            return error_set(s->err, GPUD_INVALID, "line %zu has %zu names for %zu columns",
                             heading->line, heading->count, top->count);
        s->header = heading = top;
    }
    /* In a single column, a bad first value looks like a heading. */
    if (s->options->header == HEADER_AUTO && top->count == 1 && s->header && heading_count > 1 &&
        !heading->after_gap)
        return error_set(s->err, GPUD_INVALID,
                         "line %zu: '%.40s' may be a header or a bad value; if it is a header, put "
                         "a blank line above it",
                         heading->line, heading->cells[0]);
    s->data = heading ? heading + 1 : s->cells->rows;
    return GPUD_OK;
}

static void measure(struct search *s)
{
    struct layout *layout = s->layout;
    const struct row *header = s->header, *top = next_filled(s, s->data);
    layout->has_header = header != NULL;
    layout->first_line = (header ? header : top)->line;
    layout->margin = layout->width = header ? header->count : measure_width(s, top);
    for (const struct row *row = top; row; row = next_filled(s, row + 1))
        layout->margin = min_size(layout->margin, cells_leading_empty(row));
    if (header && (!top || allows_empty_cells(s->options)))
        layout->margin = min_size(layout->margin, cells_leading_empty(header));
    if (header && cells_leading_empty(header) < layout->margin)
        layout->empty_column_line = header->line;
    s->first_column =
        layout->margin + (header && cells_leading_empty(header) == layout->margin + 1);
    layout->starts_by_counting =
        !header && s->options->header == HEADER_AUTO && counts_from_zero(top, layout->margin);
}

/* ---- The columns ---- */

/* For a model with strings, its inputs' names choose the columns, and may match in another case. */
static const char *as_input_is_named(const struct signature *model, const char *name)
{
    const char *found = name;
    for (size_t i = 0; model && i < model->input_count; i++) {
        if (strcmp(model->inputs[i].name, name) == 0)
            return name;
        if (strcasecmp(model->inputs[i].name, name) == 0)
            found = model->inputs[i].name;
    }
    return found;
}

static gpud_status add_column(const struct search *s, struct columns *columns, size_t position)
{
    struct label number;
    snprintf(number.chars, sizeof number.chars, "%zu", position + 1);
    const char *name = s->header ? name_in(s->header, position) : number.chars;
    if (columns == &s->layout->inputs)
        name = as_input_is_named(s->options->string_model, name);
    name = region_strdup(s->memory, name);
    columns->positions =
        region_grow(s->memory, columns->positions, columns->count, sizeof position);
    columns->names = region_grow(s->memory, columns->names, columns->count, sizeof name);
    if (!name || !columns->positions || !columns->names)
        return error_no_memory(s->err);
    columns->positions[columns->count] = position;
    columns->names[columns->count++] = name;
    return GPUD_OK;
}

static size_t count_named(const struct row *header, const char *word,
                          int (*compare)(const char *a, const char *b), size_t *position)
{
    size_t found = 0;
    for (size_t i = 0; header && *word && i < header->count; i++) {
        if (compare(word, name_in(header, i)) == 0 && found++ == 0)
            *position = i;
    }
    return found;
}

/* The word is a name in the header, or else one in another case, or else a position. */
static gpud_status find_column(const struct search *s, const char *word, size_t *position,
                               gpud_error *err)
{
    size_t found = count_named(s->header, word, strcmp, position), line = s->layout->first_line;
    if (found == 0)
        found = count_named(s->header, word, strcasecmp, position);
    if (found > 1)
        return error_set(err, GPUD_INVALID,
                         "line %zu names %zu columns '%.40s'; choose one by its position", line,
                         found, word);
    if (found == 1)
        return GPUD_OK;
    if (*word && is_position(word) && !strchr(word, ':')) {
        *position = strtoull(word, NULL, 10) - 1;
        if (*position < s->layout->width)
            return GPUD_OK;
        return error_set(err, GPUD_INVALID,
                         "there is no column %.40s: line %zu has columns 1 to %zu", word, line,
                         s->layout->width);
    }
    if (!s->header)
        return error_set(err, GPUD_INVALID,
                         "no header names a column '%.40s'; choose columns by position, from 1",
                         word);
    struct suggestion nearest = {.typed = word};
    for (size_t i = 0; i < s->header->count; i++)
        suggestion_offer(&nearest, name_in(s->header, i));
    return error_set(err, GPUD_INVALID, "line %zu names no column '%.40s'; the nearest is '%.40s'",
                     line, word, nearest.best ? nearest.best : "");
}

static gpud_status add_word(const struct search *s, char *word, struct columns *columns)
{
    size_t first = 0, last = 0;
    char *colon = strchr(word, ':');
    if (!colon || find_column(s, word, &first, NULL) == GPUD_OK) {
        gpud_status status = find_column(s, word, &first, s->err);
        return status == GPUD_OK ? add_column(s, columns, first) : status;
    }
    *colon = '\0';
    gpud_status status = find_column(s, word, &first, s->err);
    if (status == GPUD_OK)
        status = find_column(s, colon + 1, &last, s->err);
    if (status == GPUD_OK && first > last)
        return error_set(s->err, GPUD_INVALID, "column '%.40s' comes after column '%.40s'", word,
                         colon + 1);
    for (; status == GPUD_OK && first <= last; first++)
        status = add_column(s, columns, first);
    return status;
}

static gpud_status add_list(const struct search *s, const char *list, struct columns *columns)
{
    gpud_status status = GPUD_OK;
    for (char word[MAX_WORD_BYTES]; status == GPUD_OK && next_word(&list, word);)
        status = add_word(s, word, columns);
    return status;
}

static bool has_column(const struct columns *columns, size_t position)
{
    for (size_t i = 0; i < columns->count; i++) {
        if (columns->positions[i] == position)
            return true;
    }
    return false;
}

static gpud_status choose_columns(const struct search *s)
{
    struct layout *layout = s->layout;
    gpud_status status = add_list(s, s->options->ids, &layout->ids);
    if (status == GPUD_OK && s->options->columns)
        return add_list(s, s->options->columns, &layout->inputs);
    for (size_t i = s->first_column; status == GPUD_OK && i < layout->width; i++) {
        if (!has_column(&layout->ids, i))
            status = add_column(s, &layout->inputs, i);
    }
    if (status == GPUD_OK && layout->inputs.count == 0)
        return error_set(s->err, GPUD_INVALID, "no column is left for the model");
    return status;
}

gpud_status layout_find(struct cells *cells, const struct table_options *options,
                        struct region *memory, struct layout *layout, gpud_error *err)
{
    struct search s = {cells, options, .memory = memory, .layout = layout, .err = err};
    s.header = options->header == HEADER_NO ? NULL : find_header_by_names(&s);
    gpud_status status = s.header ? GPUD_OK : guess_header(&s);
    if (status != GPUD_OK)
        return status;
    s.data = s.header ? s.header + 1 : s.data;
    measure(&s);
    status = choose_columns(&s);
    size_t above = (size_t)(s.data - cells->rows);
    cells->rows += above;
    cells->row_count -= above;
    return status;
}

bool table_has_strings(const struct table_options *options, const char *name)
{
    const struct signature *model = options->string_model;
    for (size_t i = 0; model && name && i < model->input_count; i++) {
        if (model->inputs[i].is_string && strcmp(model->inputs[i].name, name) == 0)
            return true;
    }
    return options->all_strings;
}
