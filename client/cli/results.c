#include "cli/results.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cli/files/save.h"
#include "cli/output.h"
#include "cli/results_csv.h"
#include "common/json.h"

/* Text shows a larger tensor only by this many rows and columns at each edge. */
#define MAX_SHOWN_ELEMENTS 1000
#define EDGE 3
#define SHOWN_DIGITS 6

/* JSON gives back the pages that it has printed after this many elements. */
#define MAX_RESIDENT_ELEMENTS (256 * KIB)

static bool holds_strings(const struct mapped_results *results, const gpud_tensor *output)
{
    const gpud_port *port = gpud_model_output(results->source, (size_t)(output - results->outputs));
    return port && port->is_string;
}

const char *results_type_name(const struct mapped_results *results, const gpud_tensor *output)
{
    return holds_strings(results, output) ? "string" : dtype_name(output->dtype);
}

const char *results_string(const struct mapped_results *results, const gpud_tensor *output,
                           size_t index)
{
    if (!holds_strings(results, output))
        return NULL;
    return gpud_model_string(results->source, element_get_int(output->dtype, output->data, index));
}

/* ---- As text ---- */

/* A tensor, seen as the rows of its last axis. */
struct grid {
    const struct mapped_results *results;
    const gpud_tensor *tensor;
    size_t rows, columns;
    bool abridged;
};

static size_t next_shown(const struct grid *grid, size_t index, size_t count)
{
    return grid->abridged && index + 1 == EDGE && count > 2 * EDGE ? count - EDGE : index + 1;
}

static struct label shown_element(const struct grid *grid, size_t row, size_t column)
{
    const size_t index = row * grid->columns + column;
    const char *text = results_string(grid->results, grid->tensor, index);
    struct label label = element_label(grid->tensor, index, SHOWN_DIGITS);
    if (text) {
        snprintf(label.chars, sizeof label.chars, "%s", text);
        text_mend_for_terminal(label.chars);
    }
    return label;
}

static int widest_element(const struct grid *grid)
{
    size_t width = 0;
    for (size_t r = 0; r < grid->rows; r = next_shown(grid, r, grid->rows))
        for (size_t c = 0; c < grid->columns; c = next_shown(grid, c, grid->columns))
            width = max_size(width, strlen(shown_element(grid, r, c).chars));
    return (int)width;
}

static void print_row(const struct grid *grid, size_t row, int width)
{
    for (size_t c = 0, next; c < grid->columns; c = next) {
        next = next_shown(grid, c, grid->columns);
        printf("  %*s%s", width, shown_element(grid, row, c).chars, next > c + 1 ? "  ..." : "");
    }
    putchar('\n');
}

/* Returns whether anything was left out. */
static bool print_values(const struct mapped_results *results, const gpud_tensor *tensor)
{
    size_t count = tensor_count(tensor);
    if (count == 0)
        return false;
    size_t columns = tensor->rank > 0 ? (size_t)tensor->shape[tensor->rank - 1] : 1;
    struct grid grid = {results, tensor, count / columns, columns, count > MAX_SHOWN_ELEMENTS};
    size_t matrix_rows = tensor->rank > 2 ? (size_t)tensor->shape[tensor->rank - 2] : 1;
    int width = widest_element(&grid);
    for (size_t r = 0, next; r < grid.rows; r = next) {
        print_row(&grid, r, width);
        next = next_shown(&grid, r, grid.rows);
        if (next > r + 1)
            puts("  ...");
        else if (matrix_rows > 1 && next % matrix_rows == 0 && next < grid.rows)
            putchar('\n');
    }
    return grid.abridged;
}

static void print_text(const struct mapped_results *results, bool with_values)
{
    bool abridged = false;
    for (const gpud_tensor *t = results->outputs; t < results->outputs + results->count; t++) {
        struct shape shape = tensor_shape(t);
        output_line(stdout, "%s: %s %s", t->name, results_type_name(results, t),
                    shape_label(&shape).chars);
        abridged |= with_values && print_values(results, t);
    }
    if (abridged)
        puts("For every value, add --csv, --json or -o FILE.");
}

/* ---- As JSON, written piece by piece, since a tree of it would be many times the tensors ---- */

static void print_json_string(const char *chars)
{
    json_t *string = text_of(chars);
    json_dumpf(string, stdout, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
    json_decref(string);
}

static void print_json_values(const struct mapped_results *results, const gpud_tensor *tensor,
                              int axis, size_t *next)
{
    if (axis < tensor->rank) {
        putchar('[');
        for (int64_t i = 0; i < tensor->shape[axis]; i++) {
            fputs(i ? ", " : "", stdout);
            print_json_values(results, tensor, axis + 1, next);
        }
        putchar(']');
        return;
    }
    double value = element_get_float(tensor->dtype, tensor->data, *next);
    const char *text = results_string(results, tensor, *next);
    if (text)
        print_json_string(text);
    else if (isfinite(value))
        fputs(element_label(tensor, *next, ALL_DIGITS).chars, stdout);
    else
        print_json_string(isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity");
    if (++*next % MAX_RESIDENT_ELEMENTS == 0)
        madvise(tensor->data, tensor->bytes, MADV_DONTNEED);
}

static void print_json_ids(const struct mapped_results *results)
{
    size_t columns = results->ids.count, cells = columns * (size_t)results->ids.row_count;
    fputs(", \"ids\": {", stdout);
    for (size_t column = 0; column < columns; column++) {
        fputs(column ? ",\n  " : "\n  ", stdout);
        print_json_string(results->ids.names[column]);
        fputs(": [", stdout);
        const char *cell = results->ids.cells;
        for (size_t i = 0; i < cells; i++, cell += strlen(cell) + 1) {
            if (i % MAX_RESIDENT_ELEMENTS == 0)
                results_release_pages(results);
            if (i % columns != column)
                continue;
            fputs(i >= columns ? ", " : "", stdout);
            print_json_string(cell);
        }
        putchar(']');
    }
    fputs("\n}", stdout);
}

static void print_json(const struct mapped_results *results, bool with_values)
{
    fputs("{\"model\": ", stdout);
    print_json_string(results->model);
    printf(", \"version\": %" PRIu64, results->version);
    if (with_values && results->ids.count > 0)
        print_json_ids(results);
    fputs(", \"outputs\": {", stdout);
    for (size_t i = 0; i < results->count; i++) {
        const gpud_tensor *t = &results->outputs[i];
        fputs(i ? ",\n  " : "\n  ", stdout);
        print_json_string(t->name);
        printf(": {\"dtype\": \"%s\", \"shape\": [", results_type_name(results, t));
        for (int axis = 0; axis < t->rank; axis++)
            printf("%s%" PRId64, axis ? ", " : "", t->shape[axis]);
        fputs(with_values ? "], \"data\": " : "]", stdout);
        if (with_values)
            print_json_values(results, t, 0, &(size_t){0});
        putchar('}');
    }
    puts("\n}}");
}

/* ---- Mapping ---- */

/* An empty store gives NULL. */
static bool map_store(const struct store *store, void **data, size_t *bytes)
{
    if (store->bytes == 0)
        return true;
    void *mapping = mmap(NULL, store->bytes, PROT_READ, MAP_SHARED, store->descriptor, 0);
    if (mapping == MAP_FAILED)
        return false;
    *data = mapping;
    *bytes = store->bytes;
    return true;
}

/* Unmap them even after a failure. */
static gpud_status map_results(const struct results *results, struct mapped_results *mapped,
                               gpud_error *err)
{
    *mapped = (struct mapped_results){results->model, results->version, results->outputs.count,
                                      .source = results->source};
    bool all = true;
    for (size_t i = 0; i < mapped->count; i++) {
        const struct spool *spool = &results->outputs.items[i];
        gpud_tensor *tensor = &mapped->outputs[i];
        *tensor = (gpud_tensor){spool->name, spool->dtype, spool->shape.rank};
        memcpy(tensor->shape, spool->shape.dims, sizeof tensor->shape);
        all &= map_store(&spool->store, &tensor->data, &tensor->bytes);
    }
    if (results->table) {
        const struct table *table = &results->table->table;
        void *cells = NULL;
        all &= map_store(&table->ids, &cells, &mapped->ids.bytes);
        mapped->ids.cells = cells;
        mapped->ids.count = table->layout.ids.count;
        mapped->ids.names = table->layout.ids.names;
        mapped->ids.row_count = results->table->spools.items->shape.dims[0];
    }
    return all ? GPUD_OK : error_no_memory(err);
}

static void unmap_results(const struct mapped_results *results)
{
    for (const gpud_tensor *t = results->outputs; t < results->outputs + results->count; t++) {
        if (t->data)
            munmap(t->data, t->bytes);
    }
    if (results->ids.cells)
        munmap(results->ids.cells, results->ids.bytes);
}

void results_release_pages(const struct mapped_results *results)
{
    for (const gpud_tensor *t = results->outputs; t < results->outputs + results->count; t++)
        madvise(t->data, t->bytes, MADV_DONTNEED);
    madvise(results->ids.cells, results->ids.bytes, MADV_DONTNEED);
}

gpud_status results_print(const struct results *results, bool json, bool with_values,
                          gpud_error *err)
{
    struct mapped_results mapped;
    gpud_status status = map_results(results, &mapped, err);
    if (status == GPUD_OK)
        (json ? print_json : print_text)(&mapped, with_values);
    unmap_results(&mapped);
    return status;
}

gpud_status results_save_csv(const struct results *results, const char *path, gpud_error *err)
{
    struct mapped_results mapped;
    struct store file = {0};
    bool is_printed = strcmp(path, "-") == 0;
    gpud_status status = map_results(results, &mapped, err);
    if (status == GPUD_OK)
        status = results_write_csv(&mapped, is_printed && isatty(STDOUT_FILENO), &file, err);
    if (status == GPUD_OK)
        status = save_store(&file, path, err);
    if (status != GPUD_OK)
        error_prefix(err, "cannot write %s", is_printed ? "the table" : path);
    store_close(&file);
    unmap_results(&mapped);
    return status;
}
