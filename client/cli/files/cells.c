#include "cli/files/cells.h"

#include <ctype.h>
#include <string.h>

struct scanner {
    char *at;
    size_t line, empty_row_line;
    char delimiter;
};

bool cells_is_error_code(const char *text)
{
    size_t length = *text == '#' ? strspn(text + 1, "ABCDEFGHIJKLMNOPQRSTUVWXYZ/0") : 0;
    return length >= 3 &&
           (text[1 + length] == '!' || text[1 + length] == '?' || strncmp(text, "#N/A", 4) == 0);
}

static bool is_comment(const char *line)
{
    line += strspn(line, " \t");
    return *line == '#' && !cells_is_error_code(line);
}

static bool has_digit(const char *line)
{
    return isdigit((unsigned char)line[strcspn(line, "0123456789\n")]);
}

static bool has_unquoted(const char *line, size_t length, char wanted)
{
    bool quoted = false;
    for (size_t i = 0; i < length; i++) {
        quoted ^= line[i] == '"';
        if (!quoted && line[i] == wanted)
            return true;
    }
    return false;
}

/* Titles may hold any punctuation, so the last line of numbers decides. A comma comes late, since
 * beside another delimiter it is a decimal mark. */
static char find_delimiter(const char *text)
{
    const char *sample = text;
    for (const char *line = text; *line; line += *line == '\n') {
        if (!is_comment(line) && has_digit(line))
            sample = line;
        line += strcspn(line, "\n");
    }
    sample += strspn(sample, " \t");
    size_t length = strcspn(sample, "\n");
    while (length > 0 && isblank((unsigned char)sample[length - 1]))
        length--;
    for (const char *candidate = ";|\t, "; *candidate; candidate++)
        if (has_unquoted(sample, length, *candidate))
            return *candidate;
    return ',';
}

static bool is_padding(const struct scanner *s, char c)
{
    return c == ' ' || (c == '\t' && s->delimiter != '\t');
}

/* Copies a quoted part to `*out`, without its quotes. */
static gpud_status scan_quoted(struct scanner *s, char **out, gpud_error *err)
{
    size_t first_line = s->line;
    for (s->at++; *s->at; s->at++) {
        if (*s->at == '"' && *++s->at != '"')
            return GPUD_OK;
        s->line += *s->at == '\n';
        *(*out)++ = *s->at;
    }
    return error_set(err, GPUD_INVALID, "line %zu: a quote is never closed", first_line);
}

/* `*more` says whether the row goes on. */
static gpud_status scan_cell(struct scanner *s, char **cell, bool *more, gpud_error *err)
{
    while (is_padding(s, *s->at))
        s->at++;
    char *out = *cell = s->at;
    if (*s->at == '"' && scan_quoted(s, &out, err) != GPUD_OK)
        return GPUD_INVALID;
    while (*s->at && *s->at != '\n' && *s->at != s->delimiter)
        *out++ = *s->at++;
    *more = *s->at == s->delimiter;
    s->at += *s->at != '\0';
    while (out > *cell && isspace((unsigned char)out[-1]))
        out--;
    *out = '\0';
    *cell += strspn(*cell, " \t");
    return GPUD_OK;
}

static gpud_status scan_row(struct scanner *s, struct region *memory, struct row *row,
                            gpud_error *err)
{
    *row = (struct row){.line = s->line};
    size_t count = 0;
    for (bool more = true; more; count++) {
        row->cells = region_grow(memory, row->cells, count, sizeof *row->cells);
        if (!row->cells)
            return error_no_memory(err);
        if (scan_cell(s, &row->cells[count], &more, err) != GPUD_OK)
            return GPUD_INVALID;
        if (*row->cells[count])
            row->count = count + 1;
    }
    if (row->count == 0 && count > 1)
        s->empty_row_line = row->line;
    return GPUD_OK;
}

gpud_status cells_split(char *text, size_t first_line, char delimiter, struct cells *cells,
                        gpud_error *err)
{
    *cells = (struct cells){.delimiter = delimiter};
    if (!delimiter)
        cells->delimiter = find_delimiter(text);
    struct scanner s = {.at = text, .line = first_line, .delimiter = cells->delimiter};
    for (bool gap = false; *s.at; s.line++) {
        if (is_comment(s.at)) {
            s.at += strcspn(s.at, "\n");
            s.at += *s.at == '\n';
            continue;
        }
        if (strncmp(s.at, "\"\"", 2) == 0 && strcspn(s.at, "\n") == 2)
            cells->empty_cell_line = s.line;
        struct row row;
        gpud_status status = scan_row(&s, &cells->memory, &row, err);
        if (status != GPUD_OK)
            return status;
        row.after_gap = gap;
        if ((gap = row.count == 0))
            continue;
        row.empty_row_line = s.empty_row_line;
        s.empty_row_line = 0;
        cells->rows = region_grow(&cells->memory, cells->rows, cells->row_count, sizeof row);
        if (!cells->rows)
            return error_no_memory(err);
        cells->rows[cells->row_count++] = row;
    }
    cells->empty_row_line = s.empty_row_line;
    return GPUD_OK;
}
