#include "cli/results_csv.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define FLUSH_BYTES (256 * KIB)

struct csv_writer {
    const struct mapped_results *results;
    bool for_terminal, starts_row;
    struct text pending;
    struct store *file;
};

static void begin_cell(struct csv_writer *w)
{
    if (!w->starts_row)
        text_printf(&w->pending, ",");
    w->starts_row = false;
}

static bool looks_like_formula(const char *text)
{
    if (*text == '\t' || *text == '\r')
        return true;
    text += strspn(text, " \n");
    if (!*text || !strchr("=+-@", *text))
        return false;
    char *end;
    strtod(text, &end);
    bool is_number = !*end && !text[strspn(text, "+-.0123456789eE")];
    return !is_number;
}

static void put_text(struct csv_writer *w, const char *text)
{
    char *mended = w->for_terminal ? strdup(text) : NULL;
    w->pending.failed |= w->for_terminal && !mended;
    if (mended) {
        text_mend_for_terminal(mended);
        text = mended;
    }
    /* Other readers split at the other delimiters, trim spaces, or take '#' for a comment. */
    bool is_quoted = text[strcspn(text, "\",;|\t\r\n #")] != '\0';
    begin_cell(w);
    text_printf(&w->pending, "%s%s", is_quoted ? "\"" : "", looks_like_formula(text) ? "'" : "");
    for (const char *quote; (quote = strchr(text, '"')); text = quote + 1)
        text_printf(&w->pending, "%.*s\"\"", (int)(quote - text), text);
    text_printf(&w->pending, "%s%s", text, is_quoted ? "\"" : "");
    free(mended);
}

static gpud_status flush(struct csv_writer *w, gpud_error *err)
{
    if (w->pending.failed)
        return error_no_memory(err);
    gpud_status status =
        store_write(w->file, w->file->bytes, w->pending.chars, w->pending.length, err);
    w->pending.length = 0;
    results_release_pages(w->results);
    return status;
}

static void end_row(struct csv_writer *w)
{
    text_printf(&w->pending, "\n");
    w->starts_row = true;
}

/* The outputs' first axis, if they share it. Otherwise they are of one example, and make
 * one row. */
static gpud_status count_rows(const struct mapped_results *results, size_t *rows, gpud_error *err)
{
    const gpud_tensor *first = results->outputs, *end = first + results->count;
    int64_t wanted = results->ids.row_count;
    if (!results->ids.count)
        wanted = first < end && first->rank > 0 ? first->shape[0] : 1;
    *rows = (size_t)wanted;
    for (const gpud_tensor *t = first; wanted != 1 && t < end; t++) {
        if (t->rank > 0 && t->shape[0] == wanted)
            continue;
        struct shape shape = tensor_shape(t);
        if (results->ids.count)
            return error_set(err, GPUD_INVALID,
                             "output '%s' is %s, so it has no row for each of the %" PRId64 " ids",
                             t->name, shape_label(&shape).chars, wanted);
        *rows = 1;
    }
    return GPUD_OK;
}

static size_t count_columns(const gpud_tensor *output, size_t rows)
{
    struct shape row = tensor_shape(output);
    if (rows != 1)
        row.dims[0] = 1;
    return (size_t)shape_count(&row);
}

static void put_header(struct csv_writer *w, size_t rows)
{
    const struct mapped_results *results = w->results;
    for (size_t i = 0; i < results->ids.count; i++)
        put_text(w, results->ids.names[i]);
    for (const gpud_tensor *t = results->outputs; t < results->outputs + results->count; t++) {
        for (size_t c = 0, columns = count_columns(t, rows); c < columns; c++) {
            struct text name = {0};
            text_printf(&name, "%s", t->name);
            if (columns > 1)
                text_printf(&name, "_%zu", c);
            w->pending.failed |= name.failed;
            put_text(w, name.failed ? "" : name.chars);
            text_free(&name);
        }
    }
    end_row(w);
}

static void put_row(struct csv_writer *w, size_t row, size_t rows, const char **id)
{
    const struct mapped_results *results = w->results;
    for (size_t i = 0; i < results->ids.count; i++, *id += strlen(*id) + 1)
        put_text(w, *id);
    for (const gpud_tensor *t = results->outputs; t < results->outputs + results->count; t++) {
        for (size_t c = 0, columns = count_columns(t, rows); c < columns; c++) {
            const char *text = results_string(results, t, row * columns + c);
            if (text) {
                put_text(w, text);
                continue;
            }
            begin_cell(w);
            text_printf(&w->pending, "%s", element_label(t, row * columns + c, ALL_DIGITS).chars);
        }
    }
    end_row(w);
}

gpud_status results_write_csv(const struct mapped_results *results, bool for_terminal,
                              struct store *file, gpud_error *err)
{
    struct csv_writer w = {results, for_terminal, .starts_row = true, .file = file};
    size_t rows;
    gpud_status status = count_rows(results, &rows, err);
    if (status == GPUD_OK)
        put_header(&w, rows);
    const char *id = results->ids.cells;
    for (size_t row = 0; status == GPUD_OK && row < rows; row++) {
        put_row(&w, row, rows, &id);
        if (w.pending.length >= FLUSH_BYTES || w.pending.failed)
            status = flush(&w, err);
    }
    if (status == GPUD_OK)
        status = flush(&w, err);
    text_free(&w.pending);
    return status;
}
