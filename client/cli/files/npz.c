#include "cli/files/npz.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zip.h>

#include "cli/files/npy.h"

#define SUFFIX ".npy"

bool npz_recognize(const char *bytes, size_t size)
{
    return size >= 4 && (memcmp(bytes, "PK\3\4", 4) == 0 || memcmp(bytes, "PK\5\6", 4) == 0);
}

/* Only a read that reaches the end verifies the checksum. */
static gpud_status extract(zip_t *archive, const zip_stat_t *member, struct store *store,
                           gpud_error *err)
{
    zip_file_t *file = zip_fopen_index(archive, member->index, 0);
    if (!file)
        return error_set(err, GPUD_INVALID, "%s", zip_strerror(archive));
    char block[64 * KIB];
    gpud_status status = GPUD_OK;
    for (zip_int64_t got; status == GPUD_OK && (got = zip_fread(file, block, sizeof block)) != 0;) {
        if (got < 0 || store->bytes + (size_t)got > member->size)
            status =
                error_set(err, GPUD_INVALID, "the data is damaged (%s)", zip_file_strerror(file));
        else
            status = store_write(store, store->bytes, block, (size_t)got, err);
    }
    zip_fclose(file);
    return status;
}

static gpud_status parse_member(zip_t *archive, zip_uint64_t index, struct spools *list,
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

    char *name = strndup(member.name, stem);
    struct spool *spool = NULL;
    gpud_status status = name ? spools_add(list, name, &spool, err) : error_no_memory(err);
    if (status == GPUD_OK)
        status = extract(archive, &member, &spool->store, err);
    if (status == GPUD_OK)
        status = npy_read_header(spool, err);
    if (status != GPUD_OK)
        error_prefix(err, "%s", member.name);
    free(name);
    return status;
}

/* NULL if memory or descriptors ran out. */
static zip_source_t *source_of(const struct store *store)
{
    int descriptor = dup(store->descriptor);
    bool rewound = descriptor >= 0 && lseek(descriptor, 0, SEEK_SET) == 0;
    FILE *stream = rewound ? fdopen(descriptor, "rb") : NULL;
    zip_source_t *source = stream ? zip_source_filep_create(stream, 0, -1, NULL) : NULL;
    if (!source && stream)
        fclose(stream);
    else if (!source && descriptor >= 0)
        close(descriptor);
    return source;
}

gpud_status npz_read(const struct store *file, struct spools *list, gpud_error *err)
{
    zip_source_t *source = source_of(file);
    if (!source)
        return error_no_memory(err);
    zip_error_t cause;
    zip_error_init(&cause);
    zip_t *archive = zip_open_from_source(source, ZIP_RDONLY, &cause);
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

static gpud_status add_member(zip_t *archive, const struct spool *spool, gpud_error *err)
{
    struct store npy = {0};
    gpud_status status = npy_write(spool, &npy, err);
    zip_source_t *source = status == GPUD_OK ? source_of(&npy) : NULL;
    store_close(&npy);
    if (!source)
        return status == GPUD_OK ? error_no_memory(err) : status;
    struct text name = {0};
    text_printf(&name, "%s" SUFFIX, spool->name);
    zip_int64_t index =
        name.failed ? -1 : zip_file_add(archive, name.chars, source, ZIP_FL_OVERWRITE);
    text_free(&name);
    if (index < 0)
        zip_source_free(source);
    if (index < 0 || zip_set_file_compression(archive, (zip_uint64_t)index, ZIP_CM_STORE, 0) != 0)
        return error_set(err, GPUD_INTERNAL, "'%s': %s", spool->name, zip_strerror(archive));
    return GPUD_OK;
}

static gpud_status write_archive(const struct spools *list, const char *path, gpud_error *err)
{
    zip_t *archive = zip_open(path, ZIP_CREATE | ZIP_TRUNCATE, NULL);
    if (!archive)
        return error_no_memory(err);
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < list->count; i++)
        status = add_member(archive, &list->items[i], err);
    if (status == GPUD_OK && zip_close(archive) != 0)
        status = error_set(err, GPUD_INTERNAL, "%s", zip_strerror(archive));
    if (status != GPUD_OK)
        zip_discard(archive);
    return status;
}

/* libzip replaces the file that it writes, which would destroy a device or a link. So it writes a
 * temporary file. */
gpud_status npz_write(const struct spools *list, struct store *file, gpud_error *err)
{
    char path[PATH_MAX];
    int descriptor;
    gpud_status status = store_make_temporary(path, &descriptor, err);
    if (status != GPUD_OK)
        return status;
    close(descriptor);
    status = write_archive(list, path, err);
    if (status == GPUD_OK)
        status = store_open(path, file, err);
    unlink(path);
    return status;
}
