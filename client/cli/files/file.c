#include "cli/files/file.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli/files/csv.h"
#include "cli/files/encoding.h"
#include "cli/files/json.h"
#include "cli/files/npy.h"
#include "cli/files/npz.h"

static bool is_standard_stream(const char *path)
{
    return strcmp(path, "-") == 0;
}

const char *file_title(const char *path)
{
    return is_standard_stream(path) ? "standard input" : path;
}

static bool has_extension(const char *path, const char *extension)
{
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot + 1, extension) == 0;
}

static gpud_status system_error(gpud_error *err)
{
    gpud_status status = errno == ENOENT   ? GPUD_NOT_FOUND
                         : errno == EACCES ? GPUD_DENIED
                         : errno == EISDIR ? GPUD_INVALID
                                           : GPUD_INTERNAL;
    return error_set(err, status, "%s", strerror(errno));
}

static gpud_status read_stream(FILE *stream, char **bytes, size_t *size, gpud_error *err)
{
    for (size_t capacity = 64 * KIB;; capacity *= 2) {
        char *grown = realloc(*bytes, capacity);
        if (!grown)
            return error_no_memory(err);
        *bytes = grown;
        *size += fread(grown + *size, 1, capacity - *size, stream);
        if (*size < capacity)
            return ferror(stream) ? system_error(err) : GPUD_OK;
    }
}

/* `*bytes` is to be freed, even after a failure. */
static gpud_status read_whole(const char *path, char **bytes, size_t *size, gpud_error *err)
{
    if (is_standard_stream(path))
        return read_stream(stdin, bytes, size, err);
    FILE *stream = fopen(path, "rbe");
    if (!stream)
        return system_error(err);
    gpud_status status = read_stream(stream, bytes, size, err);
    fclose(stream);
    return status;
}

static gpud_status parse_text(const char *path, char *text, struct tensor_file *file,
                              gpud_error *err)
{
    char first = text[strspn(text, " \t\n")];
    if (!first)
        return error_set(err, GPUD_INVALID, "it is empty");
    bool bracketed = first == '[' || first == '{';
    if (has_extension(path, "json") || (bracketed && !has_extension(path, "csv")))
        return json_parse_tensors(text, &file->tensors, err);
    file->table = true;
    return csv_parse(text, &file->tensors, &file->column_names, err);
}

static gpud_status parse(const char *path, const char *bytes, size_t size, struct tensor_file *file,
                         gpud_error *err)
{
    if (npy_recognize(bytes, size))
        return npy_parse(bytes, size, NULL, &file->tensors, err);
    if (npz_recognize(bytes, size))
        return npz_parse(bytes, size, &file->tensors, err);
    char *text = NULL;
    gpud_status status = encoding_to_plain_text(bytes, size, &text, err);
    if (status == GPUD_OK)
        status = parse_text(path, text, file, err);
    free(text);
    return status;
}

gpud_status file_read(const char *path, struct tensor_file *file, gpud_error *err)
{
    *file = (struct tensor_file){0};
    char *bytes = NULL;
    size_t size = 0;
    gpud_status status = read_whole(path, &bytes, &size, err);
    if (status == GPUD_OK)
        status = parse(path, bytes, size, file, err);
    if (status == GPUD_OK && file->tensors.count == 0)
        status = error_set(err, GPUD_INVALID, "it holds no tensors");
    if (status != GPUD_OK)
        error_prefix(err, "%s", file_title(path));
    free(bytes);
    return status;
}

static gpud_status write_whole(const char *path, const char *bytes, size_t size, gpud_error *err)
{
    FILE *stream = is_standard_stream(path) ? stdout : fopen(path, "wbe");
    if (!stream)
        return system_error(err);
    bool written = fwrite(bytes, 1, size, stream) == size;
    written &= (stream == stdout ? fflush(stream) : fclose(stream)) == 0;
    return written ? GPUD_OK : system_error(err);
}

gpud_status file_write(const char *path, const gpud_tensor *tensors, size_t count, gpud_error *err)
{
    char *bytes = NULL;
    size_t size = 0;
    gpud_status status;
    if (!has_extension(path, "npy"))
        status = npz_format(tensors, count, &bytes, &size, err);
    else if (count == 1)
        status = npy_format(tensors, &bytes, &size, err);
    else
        status = error_set(err, GPUD_INVALID, "an .npy holds one tensor, not %zu; use .npz", count);
    if (status == GPUD_OK)
        status = write_whole(path, bytes, size, err);
    if (status != GPUD_OK)
        error_prefix(err, "cannot write %s", path);
    free(bytes);
    return status;
}
