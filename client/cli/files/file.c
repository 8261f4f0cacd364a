#include "cli/files/file.h"

#include <string.h>
#include <strings.h>

#include "cli/files/encoding.h"
#include "cli/files/npy.h"
#include "cli/files/npz.h"
#include "cli/files/pieces.h"
#include "cli/files/save.h"
#include "common/utf16.h"

const char *file_title(const char *path)
{
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

static bool has_extension(const char *path, const char *extension)
{
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot + 1, extension) == 0;
}

/* An .npy is read where it lies, so its spool takes the store. */
static gpud_status take_npy(struct store *store, struct spools *list, gpud_error *err)
{
    struct spool *spool;
    gpud_status status = spools_add(list, NULL, &spool, err);
    if (status != GPUD_OK)
        return status;
    spool->store = *store;
    *store = (struct store){0};
    return npy_read_header(spool, err);
}

static gpud_status parse(const char *path, const struct table_options *options, struct store *store,
                         struct spooled_file *file, gpud_error *err)
{
    char start[8] = {0};
    size_t size = min_size(store->bytes, sizeof start);
    gpud_status status = store_read(store, 0, start, size, err);
    if (status != GPUD_OK)
        return status;
    if (npy_recognize(start, size))
        return take_npy(store, &file->spools, err);
    if (npz_recognize(start, size))
        return npz_read(store, &file->spools, err);
    if (utf16_has_mark(start, size) && (status = encoding_from_utf16(store, err)) != GPUD_OK)
        return status;
    const bool is_json = has_extension(path, "json") || has_extension(path, "jsonl") ||
                         has_extension(path, "ndjson");
    enum text_format format = is_json                      ? TEXT_JSON
                              : has_extension(path, "csv") ? TEXT_CSV
                                                           : TEXT_BY_CONTENT;
    return pieces_read(store, format, options, file, err);
}

gpud_status file_open(const char *path, const struct table_options *options,
                      struct spooled_file *file, gpud_error *err)
{
    *file = (struct spooled_file){0};
    struct store store;
    gpud_status status = store_open(path, &store, err);
    if (status == GPUD_OK)
        status = parse(path, options, &store, file, err);
    if (status == GPUD_OK && file->spools.count == 0)
        status = error_set(err, GPUD_INVALID, "it holds no tensors");
    if (status != GPUD_OK)
        error_prefix(err, "%s", file_title(path));
    store_close(&store);
    return status;
}

void file_close(struct spooled_file *file)
{
    spools_free(&file->spools);
    store_close(&file->table.ids);
}

gpud_status file_take(const struct spooled_file *file, struct rows rows, struct tensors *list,
                      gpud_error *err)
{
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < file->spools.count; i++)
        status = spool_read(&file->spools.items[i], rows, list, err);
    return status;
}

bool file_is_named_csv(const char *path)
{
    return has_extension(path, "csv");
}

bool file_is_named_numpy(const char *path)
{
    return has_extension(path, "npy") || has_extension(path, "npz");
}

gpud_status file_check_name(const char *path, size_t count, gpud_error *err)
{
    static const char *const text_extensions[] = {"csv", "tsv", "txt", "json", "jsonl"};
    for (size_t i = 0; i < ARRAY_LEN(text_extensions); i++)
        if (has_extension(path, text_extensions[i]))
            return error_set(err, GPUD_INVALID,
                             "cannot write %s: outputs are saved as .npz, .npy or .csv; for JSON, "
                             "print them with --json",
                             path);
    if (has_extension(path, "npy") && count != 1)
        return error_set(err, GPUD_INVALID,
                         "cannot write %s: an .npy holds one tensor, not %zu; use .npz", path,
                         count);
    return GPUD_OK;
}

gpud_status file_save(const char *path, const struct spools *spools, gpud_error *err)
{
    gpud_status status = file_check_name(path, spools->count, err);
    if (status != GPUD_OK)
        return status;
    struct store file = {0};
    status = has_extension(path, "npy") ? npy_write(spools->items, &file, err)
                                        : npz_write(spools, &file, err);
    if (status == GPUD_OK)
        status = save_store(&file, path, err);
    if (status != GPUD_OK)
        error_prefix(err, "cannot write %s", path);
    store_close(&file);
    return status;
}

gpud_status file_read(const char *path, struct tensors *list, gpud_error *err)
{
    struct spooled_file file;
    gpud_status status = file_open(path, &(struct table_options){0}, &file, err);
    if (status == GPUD_OK)
        status = file_take(&file, ALL_ROWS, list, err);
    file_close(&file);
    return status;
}

gpud_status file_write(const char *path, const gpud_tensor *tensors, size_t count, gpud_error *err)
{
    struct spools spools = {0};
    gpud_status status = spools_extend(&spools, tensors, count, err);
    if (status == GPUD_OK)
        status = file_save(path, &spools, err);
    spools_free(&spools);
    return status;
}
