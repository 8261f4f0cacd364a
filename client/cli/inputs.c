#include "cli/inputs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/adapt.h"
#include "cli/output.h"
#include "common/suggest.h"

/* A tensor on its way to an input. */
struct offer {
    gpud_tensor tensor;
    bool table;
    const char *path; /* NULL while there is none. */
};

/* Finds a tensor of the files for each of the model's inputs. */
struct gathering {
    const struct signature *model;
    struct tensors *taken; /* What was read of each file. The offers point into it. */
    struct offer named[MAX_PORTS], unnamed[MAX_PORTS];
    size_t unnamed_count;
    gpud_error *err;
};

/* The index of the input with that name, or the input count if there is none. */
static size_t find_input(const struct signature *model, const char *name)
{
    size_t index = 0;
    while (index < model->input_count && strcmp(model->inputs[index].name, name) != 0)
        index++;
    return index;
}

/* Ends a message by naming the model's inputs. */
static gpud_status add_input_names(const struct gathering *g)
{
    struct text names = {0};
    for (size_t i = 0; i < g->model->input_count; i++)
        text_printf(&names, "%s'%s'", i ? ", " : "", g->model->inputs[i].name);
    gpud_error start = *g->err;
    error_format(g->err, start.status, "%s; the model takes %s", start.message,
                 names.chars ? names.chars : "no inputs");
    text_free(&names);
    return start.status;
}

static gpud_status refuse_name(const struct gathering *g, const char *name, const char *path)
{
    struct suggestion nearest = {.typed = name};
    for (size_t i = 0; i < g->model->input_count; i++)
        suggestion_offer(&nearest, g->model->inputs[i].name);
    if (g->model->input_count > 1 && suggestion_is_close(&nearest))
        error_format(g->err, GPUD_INVALID, "%s: no input is named '%s' (did you mean '%s'?)",
                     file_title(path), name, nearest.best);
    else
        error_format(g->err, GPUD_INVALID, "%s: no input is named '%s'", file_title(path), name);
    return add_input_names(g);
}

static gpud_status take(struct gathering *g, const char *name, struct offer offer)
{
    size_t index = name ? find_input(g->model, name) : 0;
    /* numpy.savez() calls the arrays that it is given no names for arr_0, arr_1 and so on. */
    if (!name || (index == g->model->input_count && strncmp(name, "arr_", 4) == 0)) {
        if (g->unnamed_count < MAX_PORTS)
            g->unnamed[g->unnamed_count] = offer;
        g->unnamed_count++;
        return GPUD_OK;
    }
    if (index == g->model->input_count)
        return refuse_name(g, name, offer.path);
    if (g->named[index].path)
        return error_set(g->err, GPUD_INVALID, "input '%s' is given twice, by %s and by %s", name,
                         file_title(g->named[index].path), file_title(offer.path));
    g->named[index] = offer;
    return GPUD_OK;
}

/* The first name in the file's header that is no input's, or NULL. */
static const char *stray_column(const struct signature *model, const struct spooled_file *file)
{
    const struct layout *layout = &file->table.layout;
    for (size_t i = 0; layout->has_header && i < layout->inputs.count; i++)
        if (find_input(model, layout->inputs.names[i]) == model->input_count)
            return layout->inputs.names[i];
    return NULL;
}

static bool has_a_column_for_each_input(const struct signature *model,
                                        const struct input_file *file)
{
    return !file->name && file->content.table.layout.has_header &&
           !stray_column(model, &file->content);
}

static gpud_status take_columns(struct gathering *g, const struct input_file *file,
                                struct tensors *all)
{
    const gpud_tensor table = all->items[0];
    size_t rows = (size_t)table.shape[0], columns = (size_t)table.shape[1];
    size_t width = dtype_size(table.dtype);
    gpud_status status = GPUD_OK;
    for (size_t c = 0; status == GPUD_OK && c < columns; c++) {
        gpud_tensor *column;
        status = tensors_add(all, NULL, table.dtype, &SHAPE(table.shape[0], 1), &column, g->err);
        if (status != GPUD_OK)
            break;
        for (size_t r = 0; r < rows; r++)
            memcpy((char *)column->data + r * width, (char *)table.data + (r * columns + c) * width,
                   width);
        status = take(g, file->content.table.layout.inputs.names[c],
                      (struct offer){*column, true, file->path});
    }
    return status;
}

/* `all` holds what was read of the file. */
static gpud_status take_file(struct gathering *g, const struct input_file *file,
                             struct tensors *all)
{
    const char *name = file->name, *path = file->path;
    if (name) {
        const gpud_tensor *chosen = all->count == 1 ? all->items : tensors_find(all, name);
        if (!chosen)
            return error_set(g->err, GPUD_INVALID, "%s: none of its %zu tensors is named '%s'",
                             file_title(path), all->count, name);
        return take(g, name, (struct offer){*chosen, file->content.is_table, path});
    }
    if (has_a_column_for_each_input(g->model, file))
        return take_columns(g, file, all);
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < all->count; i++)
        status = take(g, all->items[i].name,
                      (struct offer){all->items[i], file->content.is_table, path});
    return status;
}

/* Text does not show which row is a header, so by default the inputs' names choose the columns. */
static gpud_status open_file(const struct gathering *g, struct table_options options,
                             struct input_file *file)
{
    struct text names = {0};
    options.all_strings = true;
    for (const struct port *p = g->model->inputs; p < g->model->inputs + g->model->input_count;
         p++) {
        if (file->name && file->name != p->name)
            continue;
        options.all_strings &= p->is_string;
        options.string_model = p->is_string ? g->model : options.string_model;
        text_printf(&names, "%s%s", names.length ? "," : "", p->name);
    }
    options.all_strings &= options.string_model != NULL;
    if (options.string_model && !options.columns && options.header != HEADER_NO)
        options.columns = names.chars;
    gpud_status status = names.failed ? error_no_memory(g->err)
                                      : file_open(file->path, &options, &file->content, g->err);
    text_free(&names);
    return status;
}

/* Both names and paths may hold '='. */
static gpud_status open_word(const struct gathering *g, const char *word,
                             const struct table_options *options, struct input_file *file)
{
    const char *name = NULL, *path = word;
    for (size_t i = 0; i < g->model->input_count; i++) {
        const char *candidate = g->model->inputs[i].name;
        size_t length = strlen(candidate);
        if (strncmp(word, candidate, length) == 0 && word[length] == '=') {
            name = candidate;
            path = word + length + 1;
        }
    }
    const char *equals = strchr(word, '=');
    if (!name && equals && access(word, F_OK) != 0) {
        char *typed = strndup(word, (size_t)(equals - word));
        gpud_status status = typed ? refuse_name(g, typed, word) : error_no_memory(g->err);
        free(typed);
        return status;
    }
    *file = (struct input_file){name, path};
    return open_file(g, *options, file);
}

static gpud_status refuse_missing(const struct gathering *g, const struct input_files *files,
                                  const char *name)
{
    const struct input_file *only = files->count == 1 && !files->items->name ? files->items : NULL;
    const char *stray = only ? stray_column(g->model, &only->content) : NULL;
    if (stray)
        error_format(g->err, GPUD_INVALID,
                     "input '%s' is missing: %s is one table, since its column '%s' names no input",
                     name, file_title(only->path), stray);
    else
        error_format(g->err, GPUD_INVALID, "input '%s' is missing", name);
    return add_input_names(g);
}

static gpud_status place_unnamed(struct gathering *g, const struct input_files *files)
{
    size_t used = 0;
    for (size_t i = 0; i < g->model->input_count; i++) {
        if (!g->named[i].path)
            g->named[i] = g->unnamed[used++];
        if (!g->named[i].path)
            return refuse_missing(g, files, g->model->inputs[i].name);
    }
    if (used == g->unnamed_count)
        return GPUD_OK;
    error_format(g->err, GPUD_INVALID, "%zu tensors were given",
                 g->model->input_count + g->unnamed_count - used);
    return add_input_names(g);
}

/* Leaves an offer for each input in `g->named`. Call end_gathering() even after a failure. */
static gpud_status gather(struct gathering *g, const struct input_files *files, struct rows rows)
{
    if (!(g->taken = calloc(files->count + 1, sizeof *g->taken)))
        return error_no_memory(g->err);
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < files->count; i++) {
        status = file_take(&files->items[i].content, rows, &g->taken[i], g->err);
        if (status == GPUD_OK)
            status = take_file(g, &files->items[i], &g->taken[i]);
        else
            error_prefix(g->err, "%s", file_title(files->items[i].path));
    }
    return status == GPUD_OK ? place_unnamed(g, files) : status;
}

static void end_gathering(struct gathering *g, const struct input_files *files)
{
    for (size_t i = 0; g->taken && i < files->count; i++)
        tensors_free(&g->taken[i]);
    free(g->taken);
}

/* Rows of several tables are paired by their order, so their ids must agree. */
static gpud_status find_ids(struct input_files *files, const struct table_options *options,
                            gpud_error *err)
{
    const struct input_file *first = NULL;
    for (const struct input_file *file = files->items; file < files->items + files->count; file++) {
        if (!file->content.is_table)
            continue;
        first = first ? first : file;
        if (!digest_equal(first->content.table.id_digest, file->content.table.id_digest))
            return error_set(err, GPUD_INVALID,
                             "%s and %s do not have the same ids in the same order",
                             file_title(first->path), file_title(file->path));
    }
    if (!first && csv_keeps_text(options))
        return error_set(err, GPUD_INVALID,
                         "--columns and --id choose from a CSV file, and none was given");
    files->with_ids = options->ids ? &first->content : NULL;
    return GPUD_OK;
}

gpud_status inputs_open(const struct signature *model, char *const *words, size_t word_count,
                        const struct table_options *options, struct input_files *files,
                        gpud_error *err)
{
    *files = (struct input_files){model, .items = calloc(word_count + 1, sizeof *files->items)};
    struct gathering g = {.model = model, .err = err};
    gpud_status status = files->items ? GPUD_OK : error_no_memory(err);
    for (; status == GPUD_OK && files->count < word_count; files->count++)
        status = open_word(&g, words[files->count], options, &files->items[files->count]);
    return status == GPUD_OK ? find_ids(files, options, err) : status;
}

void inputs_close(struct input_files *files)
{
    for (size_t i = 0; i < files->count; i++)
        file_close(&files->items[i].content);
    free(files->items);
}

void inputs_warn(const struct input_files *files)
{
    for (const struct input_file *file = files->items; file < files->items + files->count; file++) {
        const struct table *table = &file->content.table;
        const char *title = file_title(file->path);
        if (table->counting_line)
            output_warning(
                "%s: line %zu is read as data, but counts from 0 as pandas's header does; "
                "say which it is with infer's --header yes or --header no",
                title, table->counting_line);
        if (table->skipped_line)
            output_warning(
                "%s: rows of empty cells are skipped, as on line %zu; if they are missing "
                "values, write nan or use infer's --empty-as-nan",
                title, table->skipped_line);
        if (table->layout.empty_column_line)
            output_warning(
                "%s: line %zu names a column that is empty, and is left out; to keep it, "
                "use infer's --empty-as-nan",
                title, table->layout.empty_column_line);
        if (table->hash_line)
            output_warning(
                "%s: lines that start with '#' and have every column are read as rows, as "
                "on line %zu; delete any that are comments",
                title, table->hash_line);
        if (table->id_like && !has_a_column_for_each_input(files->model, file))
            output_warning(
                "%s: line %zu: column '%s' looks like an id, but goes to the model; pass "
                "it through with infer's --id, or choose the inputs with --columns",
                title, table->layout.first_line, table->id_like);
    }
}

int64_t inputs_count_rows(const struct input_files *files, size_t *bytes)
{
    int64_t rows = -1;
    *bytes = 0;
    for (size_t i = 0; i < files->count; i++) {
        const struct spools *spools = &files->items[i].content.spools;
        for (const struct spool *s = spools->items; s < spools->items + spools->count; s++) {
            int64_t own = s->shape.rank > 0 ? s->shape.dims[0] : 0;
            rows = rows < 0 || rows == own ? own : 0;
            *bytes += s->store.bytes;
        }
    }
    return max_i64(rows, 0);
}

gpud_status inputs_check_rows(const struct input_files *files, int64_t rows, bool *kept,
                              gpud_error *err)
{
    struct gathering g = {.model = files->model, .err = err};
    struct argument arguments[MAX_PORTS];
    gpud_status status = gather(&g, files, (struct rows){.count = 0});
    *kept = true;
    for (size_t i = 0; status == GPUD_OK && i < g.model->input_count; i++) {
        const struct port *port = &g.model->inputs[i];
        struct shape given = tensor_shape(&g.named[i].tensor);
        given.dims[0] = rows;
        arguments[i] = (struct argument){port->dtype, adapt_shape(given, g.named[i].table, port)};
        *kept &= arguments[i].shape.dims[0] == rows;
    }
    end_gathering(&g, files);
    return status == GPUD_OK ? signature_check(g.model, arguments, &(struct fit){0}, err) : status;
}

gpud_status inputs_take(const struct input_files *files, struct rows rows, struct tensors *inputs,
                        gpud_error *err)
{
    struct gathering g = {.model = files->model, .err = err};
    gpud_status status = gather(&g, files, rows);
    for (size_t i = 0; status == GPUD_OK && i < g.model->input_count; i++) {
        const struct offer *offer = &g.named[i];
        status = adapt_input(&offer->tensor, offer->table, &g.model->inputs[i], inputs, err);
        if (status != GPUD_OK)
            error_prefix(err, "%s", file_title(offer->path));
    }
    end_gathering(&g, files);
    return status;
}

gpud_status inputs_read(const struct signature *model, char *const *words, size_t word_count,
                        struct tensors *inputs, gpud_error *err)
{
    struct input_files files;
    gpud_status status =
        inputs_open(model, words, word_count, &(struct table_options){0}, &files, err);
    if (status == GPUD_OK) {
        inputs_warn(&files);
        status = inputs_take(&files, ALL_ROWS, inputs, err);
    }
    inputs_close(&files);
    return status;
}
