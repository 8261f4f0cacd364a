#include "cli/results.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "cli/output.h"
#include "common/json.h"
#include "common/signature.h"

/* Text shows a larger tensor only by this many rows and columns at each edge. */
#define MAX_SHOWN_ELEMENTS 1000
#define EDGE 3
#define SHOWN_DIGITS 6

/* JSON gives back the pages that it has printed after this many elements. */
#define MAX_RESIDENT_ELEMENTS (256 * KIB)

/* Each output's data is its spool, mapped. */
struct mapped {
    const char *model;
    uint64_t version;
    size_t count;
    gpud_tensor outputs[MAX_PORTS];
};

/* ---- As text ---- */

/* A tensor, seen as the rows of its last axis. */
struct grid {
    const gpud_tensor *tensor;
    size_t rows, columns;
    bool abridged;
};

static size_t next_shown(const struct grid *grid, size_t index, size_t count)
{
    return grid->abridged && index + 1 == EDGE && count > 2 * EDGE ? count - EDGE : index + 1;
}

static int widest_element(const struct grid *grid)
{
    size_t width = 0;
    for (size_t r = 0; r < grid->rows; r = next_shown(grid, r, grid->rows))
        for (size_t c = 0; c < grid->columns; c = next_shown(grid, c, grid->columns))
            width = max_size(
                width,
                strlen(element_label(grid->tensor, r * grid->columns + c, SHOWN_DIGITS).chars));
    return (int)width;
}

static void print_row(const struct grid *grid, size_t row, int width)
{
    for (size_t c = 0, next; c < grid->columns; c = next) {
        next = next_shown(grid, c, grid->columns);
        printf("  %*s%s", width,
               element_label(grid->tensor, row * grid->columns + c, SHOWN_DIGITS).chars,
               next > c + 1 ? "  ..." : "");
    }
    putchar('\n');
}

/* Returns whether anything was left out. */
static bool print_values(const gpud_tensor *tensor)
{
    size_t count = tensor_count(tensor);
    if (count == 0)
        return false;
    size_t columns = tensor->rank > 0 ? (size_t)tensor->shape[tensor->rank - 1] : 1;
    struct grid grid = {tensor, count / columns, columns, count > MAX_SHOWN_ELEMENTS};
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

static void print_text(const struct mapped *results, bool with_values)
{
    bool abridged = false;
    for (const gpud_tensor *t = results->outputs; t < results->outputs + results->count; t++) {
        struct shape shape = tensor_shape(t);
        output_line(stdout, "%s: %s %s", t->name, dtype_name(t->dtype), shape_label(&shape).chars);
        abridged |= with_values && print_values(t);
    }
    if (abridged)
        puts("For every value, add --json or -o FILE.npz.");
}

/* ---- As JSON, written piece by piece, since a tree of it would be many times the tensors ---- */

static void print_json_string(const char *chars)
{
    json_t *string = text_of(chars);
    json_dumpf(string, stdout, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
    json_decref(string);
}

static void print_json_values(const gpud_tensor *tensor, int axis, size_t *next)
{
    if (axis < tensor->rank) {
        putchar('[');
        for (int64_t i = 0; i < tensor->shape[axis]; i++) {
            fputs(i ? ", " : "", stdout);
            print_json_values(tensor, axis + 1, next);
        }
        putchar(']');
        return;
    }
    double value = element_get_float(tensor->dtype, tensor->data, *next);
    if (isfinite(value))
        fputs(element_label(tensor, *next, ALL_DIGITS).chars, stdout);
    else
        print_json_string(isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity");
    if (++*next % MAX_RESIDENT_ELEMENTS == 0)
        madvise(tensor->data, tensor->bytes, MADV_DONTNEED);
}

static void print_json(const struct mapped *results, bool with_values)
{
    fputs("{\"model\": ", stdout);
    print_json_string(results->model);
    printf(", \"version\": %" PRIu64 ", \"outputs\": {", results->version);
    for (size_t i = 0; i < results->count; i++) {
        const gpud_tensor *t = &results->outputs[i];
        fputs(i ? ",\n  " : "\n  ", stdout);
        print_json_string(t->name);
        printf(": {\"dtype\": \"%s\", \"shape\": [", dtype_name(t->dtype));
        for (int axis = 0; axis < t->rank; axis++)
            printf("%s%" PRId64, axis ? ", " : "", t->shape[axis]);
        fputs(with_values ? "], \"data\": " : "]", stdout);
        if (with_values)
            print_json_values(t, 0, &(size_t){0});
        putchar('}');
    }
    puts("\n}}");
}

/* ---- Either ---- */

static bool map_spool(const struct spool *spool, bool with_values, gpud_tensor *tensor)
{
    *tensor = (gpud_tensor){spool->name, spool->dtype, spool->shape.rank};
    memcpy(tensor->shape, spool->shape.dims, sizeof tensor->shape);
    if (!with_values || spool->store.bytes == 0)
        return true;
    void *data = mmap(NULL, spool->store.bytes, PROT_READ, MAP_SHARED, spool->store.descriptor, 0);
    if (data == MAP_FAILED)
        return false;
    tensor->data = data;
    tensor->bytes = spool->store.bytes;
    return true;
}

gpud_status results_print(const struct results *results, bool json, bool with_values,
                          gpud_error *err)
{
    struct mapped mapped = {results->model, results->version, results->outputs.count};
    bool all = true;
    for (size_t i = 0; all && i < mapped.count; i++)
        all = map_spool(&results->outputs.items[i], with_values, &mapped.outputs[i]);
    if (all)
        (json ? print_json : print_text)(&mapped, with_values);
    for (size_t i = 0; i < mapped.count; i++) {
        if (mapped.outputs[i].data)
            munmap(mapped.outputs[i].data, mapped.outputs[i].bytes);
    }
    return all ? GPUD_OK : error_no_memory(err);
}
