#include "cli/files/csv.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli/files/numbers.h"
#include "common/text.h"

#define DIGITS "0123456789"
#define ABOUT_MISSING "write nan for a missing value, or use infer's --empty-as-nan"

/* Fewer rows that count up by one may well be data. */
#define LEAST_NUMBERED_ROWS 5

/* ---- Cells ---- */

/* Such as 1,234, whose comma marks thousands in some countries and decimals in others. */
static bool may_be_grouped(const char *cell)
{
    cell += strspn(cell, "+-");
    size_t lead = strspn(cell, DIGITS);
    return lead >= 1 && lead <= 3 && *cell != '0' && cell[lead] == ',' &&
           strspn(cell + lead + 1, DIGITS) == 3 && cell[lead + 4] == '\0';
}

static void note_decimal_mark(struct csv *csv, const char *cell, size_t line)
{
    csv->has_points |= strchr(cell, '.') != NULL;
    if (!strchr(cell, ','))
        return;
    csv->commas_are_decimal |= !may_be_grouped(cell);
    if (!csv->comma_line) {
        csv->comma_line = line;
        snprintf(csv->comma_cell, sizeof csv->comma_cell, "%s", cell);
    }
}

static gpud_status refuse_comma(const struct csv *csv, gpud_error *err)
{
    return error_set(err, GPUD_INVALID,
                     "line %zu: the comma in '%s' may mark decimals or thousands; save the "
                     "numbers with decimal points and no thousands separators",
                     csv->comma_line, csv->comma_cell);
}

static bool add_number(struct numbers *numbers, char *cell)
{
    bool truth = strcasecmp(cell, "true") == 0;
    if (truth || strcasecmp(cell, "false") == 0) {
        numbers_add_int(numbers, truth);
        return true;
    }
    char *end;
    errno = 0;
    long long integer = strtoll(cell, &end, 10);
    if (end > cell && !*end && errno == 0) {
        numbers_add_int(numbers, integer);
        return true;
    }
    char *comma = strchr(cell, ',');
    if (comma)
        *comma = '.';
    errno = 0;
    double value = strtod(cell, &end);
    if (comma)
        *comma = ',';
    if (end == cell || *end || (errno == ERANGE && isinf(value)))
        return false;
    numbers_add_float(numbers, value);
    return true;
}

static gpud_status refuse_cell(const struct csv *csv, const struct row *row, size_t position,
                               gpud_error *err)
{
    const char *cell = row->cells[position], *advice = "";
    if (!*cell)
        return error_set(err, GPUD_INVALID, "line %zu, column %zu is empty; " ABOUT_MISSING,
                         row->line, position + 1);
    if (cells_is_missing(cell))
        advice = "; " ABOUT_MISSING;
    else if (csv->row_count == 0 && !csv->table->layout.has_header)
        advice = "; infer's --header yes skips a header, and --id passes a column of text through";
    else if (csv->row_count == 0 && !cells_is_value(cell))
        advice = "; infer's --id passes a column of text through, and --columns chooses the others";
    return error_set(err, GPUD_INVALID, "line %zu, column %zu: '%.40s' is not a number%s",
                     row->line, position + 1, cell, advice);
}

static gpud_status read_cell(struct csv *csv, const struct row *row, size_t position,
                             struct numbers *numbers, gpud_error *err)
{
    char *cell = row->cells[position];
    if (csv->options->empty_is_nan && cells_is_missing(cell)) {
        numbers_add_float(numbers, NAN);
        return GPUD_OK;
    }
    note_decimal_mark(csv, cell, row->line);
    if (!add_number(numbers, cell))
        return refuse_cell(csv, row, position, err);
    return csv->comma_line && csv->has_points ? refuse_comma(csv, err) : GPUD_OK;
}

/* In another encoding, a category would silently count as one that the model does not know. */
static gpud_status read_string(const struct row *row, size_t position, struct numbers *numbers,
                               gpud_error *err)
{
    const char *text = row->verbatim[position];
    if (!text_is_utf8(text))
        return error_set(err, GPUD_INVALID,
                         "line %zu, column %zu is not UTF-8; save the file as CSV UTF-8", row->line,
                         position + 1);
    numbers_add_int(numbers, string_code(text, strlen(text)));
    return GPUD_OK;
}

/* ---- Rows ---- */

/* A line that starts with '#' is a row if it has all the table's cells and its first is not an
 * input. */
static bool is_comment(const struct csv *csv, const struct row *row)
{
    const struct layout *layout = &csv->table->layout;
    if (!row->is_comment || row->width < layout->width || row->count > layout->width)
        return row->is_comment;
    for (size_t i = 0; i < layout->inputs.count; i++) {
        if (layout->inputs.positions[i] == 0 &&
            !table_has_strings(csv->options, layout->inputs.names[i]))
            return true;
    }
    return false;
}

static gpud_status check_width(const struct layout *layout, const struct row *row, gpud_error *err)
{
    if (row->count > layout->width || row->width < layout->width)
        return error_set(err, GPUD_INVALID, "line %zu ends at column %zu, but line %zu at %zu",
                         row->line, row->count, layout->first_line, layout->width);
    if (row->count > 0 && cells_leading_empty(row) < layout->margin)
        return error_set(err, GPUD_INVALID, "line %zu starts at column %zu, but line %zu at %zu",
                         row->line, cells_leading_empty(row) + 1, layout->first_line,
                         layout->margin + 1);
    return GPUD_OK;
}

static void note_gap(struct csv *csv, const struct row *row)
{
    bool after_gap = row->after_gap && !csv->after_empty_row;
    csv->after_empty_row = row->count == 0;
    if (csv->row_count == 0 && !csv->table->layout.has_header)
        return;
    csv->gap_line = !csv->gap_line && after_gap ? row->line : csv->gap_line;
    csv->has_rows_without_gaps |= !after_gap;
}

/* Does the first input column number the rows, from 0 or from 1? */
static void note_numbering(struct csv *csv, const char *cell)
{
    if (csv->row_count > 0 && !csv->numbers_rows)
        return;
    char *end;
    int64_t value = strtoll(cell, &end, 10);
    if (csv->row_count == 0)
        csv->first_value = value == 1;
    csv->numbers_rows = end > cell && !*end && value == csv->first_value + (int64_t)csv->row_count;
}

static gpud_status read_row(struct csv *csv, const struct row *row, struct numbers *numbers,
                            struct text *ids, gpud_error *err)
{
    struct table *table = csv->table;
    const struct layout *layout = &table->layout;
    if (is_comment(csv, row))
        return GPUD_OK;
    bool is_missing_values = csv->options->empty_is_nan && row->width >= layout->width;
    if (row->count == 0 && !is_missing_values) {
        if (layout->width == 1 && row->width == 1)
            return error_set(err, GPUD_INVALID, "line %zu is an empty cell; " ABOUT_MISSING,
                             row->line);
        if (!table->skipped_line && row->width > 1)
            table->skipped_line = row->line;
        return GPUD_OK;
    }
    gpud_status status = check_width(layout, row, err);
    for (size_t i = 0; status == GPUD_OK && i < layout->inputs.count; i++) {
        const size_t at = layout->inputs.positions[i];
        if (table_has_strings(csv->options, layout->inputs.names[i]))
            status = read_string(row, at, numbers, err);
        else
            status = read_cell(csv, row, at, numbers, err);
    }
    if (status != GPUD_OK)
        return status;
    for (size_t i = 0; i < layout->ids.count; i++) {
        const char *id = row->verbatim[layout->ids.positions[i]];
        text_printf(ids, "%s%c", id, '\0');
        if (!table->non_utf8_line && !text_is_utf8(id))
            table->non_utf8_line = row->line;
    }
    if (row->is_comment && !table->hash_line)
        table->hash_line = row->line;
    note_gap(csv, row);
    note_numbering(csv, row->cells[layout->inputs.positions[0]]);
    csv->row_count++;
    return GPUD_OK;
}

/* ---- Pieces ---- */

bool csv_keeps_text(const struct table_options *options)
{
    return options->columns || options->ids || options->string_model;
}

static gpud_status keep_ids(struct table *table, const struct text *ids, gpud_error *err)
{
    if (ids->failed)
        return error_no_memory(err);
    if (ids->length == 0)
        return GPUD_OK;
    for (const char *id = ids->chars; id < ids->chars + ids->length; id += strlen(id) + 1)
        digest_add(&table->id_digest, id, strlen(id));
    return store_write(&table->ids, table->ids.bytes, ids->chars, ids->length, err);
}

static gpud_status read_rows(struct csv *csv, const struct cells *cells, struct tensors *list,
                             gpud_error *err)
{
    struct numbers numbers = {0};
    struct text ids = {0};
    size_t rows_before = csv->row_count;
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < cells->row_count; i++)
        status = read_row(csv, &cells->rows[i], &numbers, &ids, err);
    csv->has_floats |= numbers.floats;
    struct shape shape =
        SHAPE((int64_t)(csv->row_count - rows_before), (int64_t)csv->table->layout.inputs.count);
    if (status == GPUD_OK)
        status = numbers_to_tensor(&numbers, NULL, &shape, list, err);
    if (status == GPUD_OK)
        status = keep_ids(csv->table, &ids, err);
    numbers_free(&numbers);
    text_free(&ids);
    return status;
}

gpud_status csv_parse(struct csv *csv, char *text, size_t first_line, struct tensors *list,
                      gpud_error *err)
{
    bool is_first = !csv->delimiter;
    struct cells cells = {csv->delimiter, csv_keeps_text(csv->options)};
    if (is_first)
        cells.delimiter = layout_find_delimiter(text, csv->options);
    gpud_status status = cells_split(text, first_line, &cells, err);
    csv->delimiter = cells.delimiter;
    csv->commas_are_decimal |= cells.delimiter == ';';
    if (status == GPUD_OK && is_first)
        status = layout_find(&cells, csv->options, csv->memory, &csv->table->layout, err);
    if (status == GPUD_OK)
        status = read_rows(csv, &cells, list, err);
    region_free(&cells.memory);
    return status;
}

/* ---- The whole table ---- */

/* Such as id, user_id, PassengerId, or pandas's name for a column of row labels. */
static bool is_named_like_an_id(const char *name)
{
    static const char *const names[] = {"id", "idx", "index", "key", "row", "uuid", "Unnamed: 0"};
    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        if (strcasecmp(name, names[i]) == 0)
            return true;
    }
    size_t length = strlen(name);
    if (length < 3)
        return false;
    const char *end = name + length - 2;
    bool starts_word = strchr("_-. ", end[-1]) || (*end == 'I' && islower((unsigned char)end[-1]));
    return (starts_word && strcasecmp(end, "id") == 0) || strncasecmp(name, "id_", 3) == 0;
}

static const char *find_id_like(const struct csv *csv)
{
    const struct columns *inputs = &csv->table->layout.inputs;
    if (csv->options->columns || inputs->count < 2)
        return NULL;
    for (size_t i = 0; i < inputs->count; i++) {
        if (is_named_like_an_id(inputs->names[i]))
            return inputs->names[i];
    }
    return csv->numbers_rows && csv->row_count >= LEAST_NUMBERED_ROWS ? inputs->names[0] : NULL;
}

gpud_status csv_finish(const struct csv *csv, gpud_error *err)
{
    struct table *table = csv->table;
    const struct layout *layout = &table->layout;
    if (csv->row_count == 0)
        return error_set(err, GPUD_INVALID, "there are no rows of numbers");
    /* In a single column, a missing value looks like a blank line, and skipping it would shift all
     * the rows below it. */
    bool double_spaced = csv->row_count > 2 && !csv->has_rows_without_gaps;
    if (layout->width == 1 && csv->gap_line && !double_spaced)
        return error_set(err, GPUD_INVALID,
                         "the blank line above line %zu may be a missing value; delete it, or "
                         "write nan",
                         csv->gap_line);
    if (csv->comma_line && !csv->commas_are_decimal)
        return refuse_comma(csv, err);
    if (layout->starts_by_counting && csv->has_floats && layout->width > 1 && layout->margin == 0)
        return error_set(err, GPUD_INVALID,
                         "line %zu counts 0, 1, ... and may be a header or data; say which with "
                         "infer's --header yes or --header no",
                         layout->first_line);
    if (layout->starts_by_counting && csv->row_count > 1)
        table->counting_line = layout->first_line;
    table->id_like = find_id_like(csv);
    return GPUD_OK;
}
