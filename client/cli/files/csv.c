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

/* Where the numbers are among the cells. */
struct table {
    const struct row *header; /* May be NULL. */
    const struct row *rows;
    size_t row_count;
    size_t first_column; /* After any empty columns, and after a column of row labels. */
    size_t end_column;
};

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

static gpud_status find_table(const struct cells *cells, struct table *table, gpud_error *err)
{
    size_t first = 0;
    while (first < cells->row_count &&
           is_heading(&cells->rows[first], &cells->rows[cells->row_count - 1]))
        first++;
    if (first == cells->row_count)
        return error_set(err, GPUD_INVALID, "there are no rows of numbers");
    const struct row *top = &cells->rows[first];
    *table = (struct table){
        .header = first > 0 && top[-1].count == top->count ? &top[-1] : NULL,
        .rows = top,
        .row_count = cells->row_count - first,
        .end_column = top->count,
    };
    size_t margin = top->count;
    for (size_t i = 0; i < table->row_count; i++) {
        if (top[i].count != top->count)
            return error_set(err, GPUD_INVALID, "line %zu ends at column %zu, but line %zu at %zu",
                             top[i].line, top[i].count, top->line, top->count);
        margin = min_size(margin, leading_empty_cells(&top[i]));
    }
    bool labelled = table->header && leading_empty_cells(table->header) == margin + 1;
    table->first_column = margin + labelled;
    return GPUD_OK;
}

/* In a single column, a bad first value looks like a heading, and a missing value like a blank
 * line. Skipping either would shift all the rows below it. */
static gpud_status check_single_column(const struct cells *cells, const struct table *table,
                                       gpud_error *err)
{
    const struct row *header = table->header, *end = table->rows + table->row_count;
    if (header && header > cells->rows && !header->after_gap)
        return error_set(err, GPUD_INVALID,
                         "line %zu: '%.40s' may be a header or a bad value; if it is a header, put "
                         "a blank line above it",
                         header->line, header->cells[0]);
    const struct row *gap = NULL;
    bool double_spaced = table->row_count > 2;
    for (const struct row *row = table->rows + !header; row < end; row++) {
        gap = !gap && row->after_gap ? row : gap;
        double_spaced &= row->after_gap;
    }
    if (gap && !double_spaced)
        return error_set(err, GPUD_INVALID,
                         "the blank line above line %zu may be a missing value; delete it, or "
                         "write nan",
                         gap->line);
    return GPUD_OK;
}

/* Such as 1,234: a thousand and more in some countries, and little over one in others. */
static bool may_be_grouped(const char *cell)
{
    cell += strspn(cell, "+-");
    size_t lead = strspn(cell, DIGITS);
    return lead >= 1 && lead <= 3 && *cell != '0' && cell[lead] == ',' &&
           strspn(cell + lead + 1, DIGITS) == 3 && cell[lead + 4] == '\0';
}

/* Commas in cells are decimal marks, unless something in the file leaves doubt. */
static gpud_status check_decimal_marks(const struct table *table, char delimiter, gpud_error *err)
{
    const char *comma = NULL;
    size_t comma_line = 0;
    bool point = false, certain = delimiter == ';';
    for (const struct row *row = table->rows; row < table->rows + table->row_count; row++) {
        for (size_t i = table->first_column; i < table->end_column; i++) {
            const char *cell = row->cells[i];
            point |= strchr(cell, '.') != NULL;
            if (!strchr(cell, ','))
                continue;
            certain |= !may_be_grouped(cell);
            comma_line = comma ? comma_line : row->line;
            comma = comma ? comma : cell;
        }
    }
    if (comma && (point || !certain))
        return error_set(err, GPUD_INVALID,
                         "line %zu: the comma in '%.40s' may mark decimals or thousands; save the "
                         "numbers with decimal points and no thousands separators",
                         comma_line, comma);
    return GPUD_OK;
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

static gpud_status read_numbers(const struct table *table, struct numbers *numbers, gpud_error *err)
{
    for (const struct row *row = table->rows; row < table->rows + table->row_count; row++) {
        for (size_t i = table->first_column; i < table->end_column; i++) {
            if (!*row->cells[i])
                return error_set(err, GPUD_INVALID,
                                 "line %zu, column %zu is empty; write nan for a missing value",
                                 row->line, i + 1);
            if (!add_number(numbers, row->cells[i]))
                return error_set(err, GPUD_INVALID, "line %zu, column %zu: '%.40s' is not a number",
                                 row->line, i + 1, row->cells[i]);
        }
    }
    if (!table->header && numbers->floats && table->end_column > 1 &&
        counts_from_zero(table->rows, 0))
        return error_set(err, GPUD_INVALID,
                         "line %zu counts 0, 1, ... and may be a header or data; delete it if it "
                         "is a header, and otherwise write its 0 as 0.0",
                         table->rows->line);
    return GPUD_OK;
}

static gpud_status copy_names(const struct table *table, struct region *memory, const char ***names,
                              gpud_error *err)
{
    size_t count = table->end_column - table->first_column;
    *names = region_alloc(memory, count, sizeof **names);
    if (!*names)
        return error_no_memory(err);
    for (size_t i = 0; i < count; i++)
        if (!((*names)[i] = region_strdup(memory, table->header->cells[table->first_column + i])))
            return error_no_memory(err);
    return GPUD_OK;
}

gpud_status csv_parse(char *text, struct tensors *list, const char ***column_names, gpud_error *err)
{
    struct cells cells;
    struct table table = {0};
    struct numbers numbers = {0};
    *column_names = NULL;

    gpud_status status = cells_split(text, &cells, err);
    if (status == GPUD_OK)
        status = find_table(&cells, &table, err);
    if (status == GPUD_OK && table.end_column == 1)
        status = check_single_column(&cells, &table, err);
    if (status == GPUD_OK)
        status = check_decimal_marks(&table, cells.delimiter, err);
    if (status == GPUD_OK)
        status = read_numbers(&table, &numbers, err);
    if (status == GPUD_OK && table.header)
        status = copy_names(&table, &list->memory, column_names, err);
    struct shape shape =
        SHAPE((int64_t)table.row_count, (int64_t)(table.end_column - table.first_column));
    if (status == GPUD_OK)
        status = numbers_to_tensor(&numbers, NULL, &shape, list, err);

    numbers_free(&numbers);
    region_free(&cells.memory);
    return status;
}
