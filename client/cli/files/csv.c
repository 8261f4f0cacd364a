#include "cli/files/csv.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli/files/cells.h"
#include "cli/files/numbers.h"

#define DIGITS "0123456789"

/* Was the cell meant as a value, be it a bad one? */
static bool is_value(const char *cell)
{
    static const char *const words[] = {"nan", "inf", "infinity", "true", "false",
                                        "na",  "n/a", "null",     "none"};
    cell += strspn(cell, "+-.,");
    for (size_t i = 0; i < ARRAY_LEN(words); i++)
        if (strcasecmp(cell, words[i]) == 0)
            return true;
    return isdigit((unsigned char)*cell) || cells_is_error_code(cell);
}

static size_t leading_empty_cells(const struct row *row)
{
    size_t count = 0;
    while (!*row->cells[count])
        count++;
    return count;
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

/* A title or a header. A first row of data with a bad cell must not pass for one. */
static bool is_heading(const struct row *row, const struct row *last)
{
    size_t first = leading_empty_cells(row);
    if (first == 1 && *last->cells[0] && counts_from_zero(row, 1))
        return true;
    if (row->count < last->count && !is_value(row->cells[first]))
        return true;
    for (size_t i = first; i < row->count; i++)
        if (is_value(row->cells[i]))
            return false;
    return true;
}

static gpud_status copy_names(struct csv *csv, const struct row *header, gpud_error *err)
{
    size_t count = csv->end_column - csv->first_column;
    const char **names = csv->column_names = region_alloc(csv->memory, count, sizeof *names);
    if (!names)
        return error_no_memory(err);
    for (size_t i = 0; i < count; i++)
        if (!(names[i] = region_strdup(csv->memory, header->cells[csv->first_column + i])))
            return error_no_memory(err);
    return GPUD_OK;
}

/* Learns from the first piece where the numbers are, and drops the rows above them. */
static gpud_status find_table(struct csv *csv, struct cells *cells, gpud_error *err)
{
    size_t first = 0;
    while (first < cells->row_count &&
           is_heading(&cells->rows[first], &cells->rows[cells->row_count - 1]))
        first++;
    if (first == cells->row_count)
        return error_set(err, GPUD_INVALID, "there are no rows of numbers");
    const struct row *top = &cells->rows[first];
    const struct row *header = first > 0 && top[-1].count == top->count ? &top[-1] : NULL;
    /* In a single column, a bad first value looks like a heading. */
    if (top->count == 1 && header && first > 1 && !header->after_gap)
        return error_set(err, GPUD_INVALID,
                         "line %zu: '%.40s' may be a header or a bad value; if it is a header, put "
                         "a blank line above it",
                         header->line, header->cells[0]);
    cells->rows += first;
    cells->row_count -= first;

    csv->delimiter = cells->delimiter;
    csv->commas_are_decimal = cells->delimiter == ';';
    csv->header_line = header ? header->line : 0;
    csv->top_line = top->line;
    csv->margin = csv->end_column = top->count;
    for (size_t i = 0; i < cells->row_count; i++)
        csv->margin = min_size(csv->margin, leading_empty_cells(&top[i]));
    csv->first_column = csv->margin + (header && leading_empty_cells(header) == csv->margin + 1);
    csv->starts_by_counting = !header && top->count > 1 && counts_from_zero(top, 0);
    return header ? copy_names(csv, header, err) : GPUD_OK;
}

/* Such as 1,234: a thousand and more in some countries, and little over one in others. */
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

static gpud_status read_row(struct csv *csv, const struct row *row, struct numbers *numbers,
                            gpud_error *err)
{
    if (row->count != csv->end_column)
        return error_set(err, GPUD_INVALID, "line %zu ends at column %zu, but line %zu at %zu",
                         row->line, row->count, csv->top_line, csv->end_column);
    if (leading_empty_cells(row) < csv->margin)
        return error_set(err, GPUD_INVALID, "line %zu starts at column %zu, but line %zu at %zu",
                         row->line, leading_empty_cells(row) + 1, csv->top_line, csv->margin + 1);
    if (csv->row_count++ > 0 || csv->column_names) {
        csv->gap_line = !csv->gap_line && row->after_gap ? row->line : csv->gap_line;
        csv->has_rows_without_gaps |= !row->after_gap;
        if (!csv->skipped_line)
            csv->skipped_line = csv->empty_row_line ? csv->empty_row_line : row->empty_row_line;
    }
    for (size_t i = csv->first_column; i < csv->end_column; i++) {
        if (!*row->cells[i])
            return error_set(err, GPUD_INVALID,
                             "line %zu, column %zu is empty; write nan for a missing value",
                             row->line, i + 1);
        note_decimal_mark(csv, row->cells[i], row->line);
        if (csv->comma_line && csv->has_points)
            return refuse_comma(csv, err);
        if (!add_number(numbers, row->cells[i]))
            return error_set(err, GPUD_INVALID, "line %zu, column %zu: '%.40s' is not a number",
                             row->line, i + 1, row->cells[i]);
    }
    return GPUD_OK;
}

gpud_status csv_parse(struct csv *csv, char *text, size_t first_line, struct tensors *list,
                      gpud_error *err)
{
    struct cells cells;
    struct numbers numbers = {0};
    gpud_status status = cells_split(text, first_line, csv->delimiter, &cells, err);
    if (status == GPUD_OK && !csv->top_line)
        status = find_table(csv, &cells, err);
    for (size_t i = 0; status == GPUD_OK && i < cells.row_count; i++)
        status = read_row(csv, &cells.rows[i], &numbers, err);
    if (cells.empty_row_line)
        csv->empty_row_line = cells.empty_row_line;
    /* That is how pandas writes a missing value in a single column. */
    if (status == GPUD_OK && csv->end_column == 1 && cells.empty_cell_line > csv->header_line)
        status =
            error_set(err, GPUD_INVALID, "line %zu is an empty cell; write nan for a missing value",
                      cells.empty_cell_line);
    csv->has_floats |= numbers.floats;
    struct shape shape =
        SHAPE((int64_t)cells.row_count, (int64_t)(csv->end_column - csv->first_column));
    if (status == GPUD_OK)
        status = numbers_to_tensor(&numbers, NULL, &shape, list, err);

    numbers_free(&numbers);
    region_free(&cells.memory);
    return status;
}

gpud_status csv_check(const struct csv *csv, gpud_error *err)
{
    /* In a single column, a missing value looks like a blank line, and skipping it would shift all
     * the rows below it. */
    bool double_spaced = csv->row_count > 2 && !csv->has_rows_without_gaps;
    if (csv->end_column == 1 && csv->gap_line && !double_spaced)
        return error_set(err, GPUD_INVALID,
                         "the blank line above line %zu may be a missing value; delete it, or "
                         "write nan",
                         csv->gap_line);
    if (csv->comma_line && !csv->commas_are_decimal)
        return refuse_comma(csv, err);
    if (csv->starts_by_counting && csv->has_floats)
        return error_set(err, GPUD_INVALID,
                         "line %zu counts 0, 1, ... and may be a header or data; delete it if it "
                         "is a header, and otherwise write its 0 as 0.0",
                         csv->top_line);
    return GPUD_OK;
}
