#include "cli/files/npz.h"

#include <stdlib.h>
#include <string.h>
#include <zip.h>

#include "cli/files/npy.h"

#define SUFFIX ".npy"

bool npz_recognize(const char *bytes, size_t size)
{
    return size >= 4 && (memcmp(bytes, "PK\3\4", 4) == 0 || memcmp(bytes, "PK\5\6", 4) == 0);
}

/* `*bytes` is to be freed, even after a failure. */
static gpud_status extract(zip_t *archive, const zip_stat_t *member, char **bytes, gpud_error *err)
{
    zip_file_t *file = zip_fopen_index(archive, member->index, 0);
    if (!file)
        return error_set(err, GPUD_INVALID, "%s", zip_strerror(archive));
    gpud_status status = GPUD_OK;
    *bytes = member->size < PTRDIFF_MAX ? malloc(member->size + 1) : NULL;
    /* Only a read that reaches the end verifies the checksum. */
    if (!*bytes)
        status = error_no_memory(err);
    else if (zip_fread(file, *bytes, member->size) != (zip_int64_t)member->size ||
             zip_fread(file, *bytes + member->size, 1) != 0)
        status = error_set(err, GPUD_INVALID, "the data is damaged (%s)", zip_file_strerror(file));
    zip_fclose(file);
    return status;
}

static gpud_status parse_member(zip_t *archive, zip_uint64_t index, struct tensors *list,
                                gpud_error *err)
{
    zip_stat_t member;
    if (zip_stat_index(archive, index, 0, &member) != 0)
        return error_set(err, GPUD_INVALID, "%s", zip_strerror(archive));
    size_t length = strlen(member.name), stem = length - min_size(length, strlen(SUFFIX));
    if (strcmp(member.name + stem, SUFFIX) != 0)
        return error_set(err, GPUD_INVALID,
                         "this zip archive is not an .npz, since it holds '%s'; save a spreadsheet "
                         "as CSV, and tensors with numpy.savez",
                         member.name);

    char *bytes = NULL, *name = strndup(member.name, stem);
    gpud_status status = name ? extract(archive, &member, &bytes, err) : error_no_memory(err);
    if (status == GPUD_OK)
        status = npy_parse(bytes, member.size, name, list, err);
    if (status != GPUD_OK)
        error_prefix(err, "%s", member.name);
    free(name);
    free(bytes);
    return status;
}

gpud_status npz_parse(const char *bytes, size_t size, struct tensors *list, gpud_error *err)
{
    zip_error_t cause;
    zip_error_init(&cause);
    zip_source_t *source = zip_source_buffer_create(bytes, size, 0, &cause);
    zip_t *archive = source ? zip_open_from_source(source, ZIP_RDONLY, &cause) : NULL;
    if (!archive) {
        error_format(err, GPUD_INVALID, "the .npz is damaged or cut short (%s)",
                     zip_error_strerror(&cause));
        zip_error_fini(&cause);
        zip_source_free(source);
        return GPUD_INVALID;
    }
    gpud_status status = GPUD_OK;
    for (zip_int64_t i = 0; status == GPUD_OK && i < zip_get_num_entries(archive, 0); i++)
        status = parse_member(archive, (zip_uint64_t)i, list, err);
    zip_discard(archive);
    return status;
}

static gpud_status add_member(zip_t *archive, const gpud_tensor *tensor, gpud_error *err)
{
    char *bytes;
    size_t size;
    gpud_status status = npy_format(tensor, &bytes, &size, err);
    if (status != GPUD_OK)
        return status;
    zip_source_t *source = zip_source_buffer(archive, bytes, size, 1);
    if (!source) {
        free(bytes);
        return error_no_memory(err);
    }
    struct text name = {0};
    text_printf(&name, "%s" SUFFIX, tensor->name);
    zip_int64_t index =
        name.failed ? -1 : zip_file_add(archive, name.chars, source, ZIP_FL_OVERWRITE);
    text_free(&name);
    if (index < 0)
        zip_source_free(source);
    if (index < 0 || zip_set_file_compression(archive, (zip_uint64_t)index, ZIP_CM_STORE, 0) != 0)
        return error_set(err, GPUD_INTERNAL, "'%s': %s", tensor->name, zip_strerror(archive));
    return GPUD_OK;
}

static gpud_status copy_out(zip_source_t *source, char **bytes, size_t *size, gpud_error *err)
{
    zip_stat_t whole;
    if (zip_source_stat(source, &whole) != 0 || zip_source_open(source) != 0)
        return error_no_memory(err);
    *size = whole.size;
    *bytes = malloc(max_size(*size, 1));
    bool copied = *bytes && zip_source_read(source, *bytes, *size) == (zip_int64_t)*size;
    zip_source_close(source);
    if (copied)
        return GPUD_OK;
    free(*bytes);
    *bytes = NULL;
    return error_no_memory(err);
}

gpud_status npz_format(const gpud_tensor *tensors, size_t count, char **bytes, size_t *size,
                       gpud_error *err)
{
    zip_source_t *source = zip_source_buffer_create(NULL, 0, 0, NULL);
    zip_t *archive = source ? zip_open_from_source(source, ZIP_TRUNCATE, NULL) : NULL;
    if (!archive) {
        zip_source_free(source);
        return error_no_memory(err);
    }
    zip_source_keep(source);
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < count; i++)
        status = add_member(archive, &tensors[i], err);
    if (status == GPUD_OK && zip_close(archive) != 0)
        status = error_set(err, GPUD_INTERNAL, "%s", zip_strerror(archive));
    if (status == GPUD_OK)
        status = copy_out(source, bytes, size, err);
    else
        zip_discard(archive);
    zip_source_free(source);
    return status;
}
