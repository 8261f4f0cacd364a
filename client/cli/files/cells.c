#include "cli/files/cells.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "cli/files/encoding.h"

#define DELIMITERS ";|\t,"

struct scanner {
    char *at;
    size_t line;
    char delimiter;
    struct region *verbatim; /* Where cells are copied before they are tidied, or NULL. */
};

/* Does the text start with a spreadsheet's #N/A, #DIV/0! or the like? That is no comment. */
static bool is_error_code(const char *text)
{
    size_t length = *text == '#' ? strspn(text + 1, "ABCDEFGHIJKLMNOPQRSTUVWXYZ/0") : 0;
    return length >= 3 &&
           (text[1 + length] == '!' || text[1 + length] == '?' || strncmp(text, "#N/A", 4) == 0);
}

bool cells_is_missing(const char *cell)
{
    static const char *const words[] = {"", "na", "n/a", "#n/a", "<na>", "null", "none"};
    for (size_t i = 0; i < ARRAY_LEN(words); i++) {
        if (strcasecmp(cell, words[i]) == 0)
            return true;
    }
    return false;
}

bool cells_is_value(const char *cell)
{
    static const char *const words[] = {"nan", "inf", "infinity", "true", "false"};
    cell += strspn(cell, "+-.,");
    for (size_t i = 0; i < ARRAY_LEN(words); i++) {
        if (strcasecmp(cell, words[i]) == 0)
            return true;
    }
    return isdigit((unsigned char)*cell) || is_error_code(cell) ||
           (*cell && cells_is_missing(cell));
}

size_t cells_leading_empty(const struct row *row)
{
    size_t count = 0;
    while (!*row->cells[count])
        count++;
    return count;
}

static bool is_comment(const char *line)
{
    line += strspn(line, " \t");
    return *line == '#' && !is_error_code(line);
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
    for (const char *candidate = DELIMITERS " "; *candidate; candidate++)
        if (has_unquoted(sample, length, *candidate))
            return *candidate;
    return ',';
}

char cells_delimiter_beside(const char *text, const char *name)
{
    for (const char *at = text; (at = strcasestr(at, name)); at++) {
        const char *before = at, *after = at + strlen(name);
        while (before > text && strchr("\" ", before[-1]))
            before--;
        after += strspn(after, "\" ");
        bool is_first = before == text || before[-1] == '\n', is_last = !*after || *after == '\n';
        if (!is_first && strchr(DELIMITERS, before[-1]) && (is_last || *after == before[-1]))
            return before[-1];
        if (is_first && !is_last && strchr(DELIMITERS, *after))
            return *after;
    }
    return 0;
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

static char *trim(char *cell)
{
    char *end = cell + strlen(cell);
    while (end > cell && isspace((unsigned char)end[-1]))
        *--end = '\0';
    return cell + strspn(cell, " \t");
}

/* Adds a cell to the row. `*more` says whether the row goes on. */
static gpud_status scan_cell(struct scanner *s, struct row *row, bool *more, gpud_error *err)
{
    while (is_padding(s, *s->at))
        s->at++;
    char *cell = s->at, *out = cell;
    bool is_quoted = *s->at == '"';
    if (is_quoted && scan_quoted(s, &out, err) != GPUD_OK)
        return GPUD_INVALID;
    while (*s->at && *s->at != '\n' && *s->at != s->delimiter)
        *out++ = *s->at++;
    *more = *s->at == s->delimiter;
    s->at += *s->at != '\0';
    *out = '\0';
    if (s->verbatim) {
        row->verbatim = region_grow(s->verbatim, row->verbatim, row->width, sizeof cell);
        char *copy = region_strdup(s->verbatim, is_quoted ? cell : trim(cell));
        if (!row->verbatim || !copy)
            return error_no_memory(err);
        row->verbatim[row->width] = copy;
        encoding_replace_typography(cell);
    }
    row->cells[row->width++] = cell = trim(cell);
    row->count = *cell ? row->width : row->count;
    return GPUD_OK;
}

static gpud_status scan_row(struct scanner *s, struct region *memory, struct row *row,
                            gpud_error *err)
{
    gpud_status status = GPUD_OK;
    for (bool more = true; status == GPUD_OK && more;) {
        row->cells = region_grow(memory, row->cells, row->width, sizeof *row->cells);
        status = row->cells ? scan_cell(s, row, &more, err) : error_no_memory(err);
    }
    return status;
}

gpud_status cells_split(char *text, size_t first_line, struct cells *cells, gpud_error *err)
{
    if (!cells->delimiter)
        cells->delimiter = find_delimiter(text);
    struct scanner s = {text, first_line, cells->delimiter,
                        cells->keeps_text ? &cells->memory : NULL};
    /* Callers do arithmetic on the pointer, so a table without rows has one too. */
    if (!(cells->rows = region_grow(&cells->memory, NULL, 0, sizeof *cells->rows)))
        return error_no_memory(err);
    for (bool gap = false; *s.at; s.line++) {
        size_t length = strcspn(s.at, "\n");
        struct row row = {s.line, .after_gap = gap, .is_comment = is_comment(s.at)};
        if (row.is_comment && !(cells->keeps_text && memchr(s.at, s.delimiter, length))) {
            s.at += length + (s.at[length] == '\n');
            continue;
        }
        /* That is how pandas writes a missing value in a single column. */
        bool is_one_empty_cell = length == 2 && strncmp(s.at, "\"\"", 2) == 0;
        gpud_status status = scan_row(&s, &cells->memory, &row, err);
        if (status != GPUD_OK)
            return status;
        gap = row.count == 0;
        if (gap && row.width == 1 && !is_one_empty_cell)
            continue;
        cells->rows = region_grow(&cells->memory, cells->rows, cells->row_count, sizeof row);
        if (!cells->rows)
            return error_no_memory(err);
        cells->rows[cells->row_count++] = row;
    }
    return GPUD_OK;
}
