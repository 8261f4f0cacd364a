#include "cli/files/npy.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "\x93NUMPY"
#define MAGIC_BYTES 6
#define MAX_HEADER_BYTES 4096

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "'<' is taken as the host's byte order");

static const struct {
    const char *code;
    gpud_dtype dtype;
} types[] = {
    {"f2", GPUD_FLOAT16}, {"f4", GPUD_FLOAT32}, {"f8", GPUD_FLOAT64}, {"i1", GPUD_INT8},
    {"i2", GPUD_INT16},   {"i4", GPUD_INT32},   {"i8", GPUD_INT64},   {"u1", GPUD_UINT8},
    {"u2", GPUD_UINT16},  {"u4", GPUD_UINT32},  {"u8", GPUD_UINT64},  {"b1", GPUD_BOOL},
};

bool npy_recognize(const char *bytes, size_t size)
{
    return size >= MAGIC_BYTES && memcmp(bytes, MAGIC, MAGIC_BYTES) == 0;
}

/* The text after a key of the header, which is a Python dictionary; "" if the key is missing. */
static const char *value_of(const char *dictionary, const char *key)
{
    const char *found = strstr(dictionary, key);
    const char *colon = found ? strchr(found, ':') : NULL;
    return colon ? colon + 1 + strspn(colon + 1, " ") : "";
}

static gpud_status parse_type(const char *text, struct spool *spool, gpud_error *err)
{
    if (*text != '\'' && *text != '"')
        return error_set(err, GPUD_INVALID, "the array holds records, not plain numbers");
    const char *code = text + 1;
    spool->big_endian = *code == '>';
    code += strspn(code, "<>|=");
    size_t length = strcspn(code, "'\"");
    for (size_t i = 0; i < ARRAY_LEN(types); i++) {
        if (length == 2 && strncmp(code, types[i].code, length) == 0) {
            spool->dtype = types[i].dtype;
            return GPUD_OK;
        }
    }
    return error_set(err, GPUD_INVALID,
                     "the array's type is '%.*s', but only floats, integers and bool can be read",
                     (int)length, code);
}

static bool parse_shape(const char *text, struct shape *shape)
{
    if (*text++ != '(')
        return false;
    /* Python 2 wrote an L after each size. */
    for (text += strspn(text, " "); *text != ')'; text += strspn(text, "L, ")) {
        if (!isdigit((unsigned char)*text) || shape->rank == MAX_RANK)
            return false;
        char *end;
        shape->dims[shape->rank++] = strtoll(text, &end, 10);
        text = end;
    }
    return true;
}

/* `bytes` is the start of a file of `size`, and then zeros. */
static gpud_status parse_header(const char *bytes, size_t size, struct spool *spool,
                                gpud_error *err)
{
    if (!npy_recognize(bytes, size) || size < 12)
        return error_set(err, GPUD_INVALID, "this is not a whole .npy file");
    int version = (unsigned char)bytes[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return error_set(err, GPUD_INVALID, "the .npy version is %d, not 1, 2 or 3", version);
    size_t start = version == 1 ? 10 : 12;
    size_t length = (size_t)element_get_int(version == 1 ? GPUD_UINT16 : GPUD_UINT32, bytes + 8, 0);
    if (length > size - start)
        return error_set(err, GPUD_INVALID, "the file ends inside its .npy header");
    spool->offset = start + length;

    char dictionary[MAX_HEADER_BYTES + 1] = {0};
    memcpy(dictionary, bytes + start, min_size(length, MAX_HEADER_BYTES));
    const char *type = value_of(dictionary, "descr");
    const char *order = value_of(dictionary, "fortran_order");
    spool->column_major = strncmp(order, "True", 4) == 0;
    if (!*type || (!spool->column_major && strncmp(order, "False", 5) != 0) ||
        !parse_shape(value_of(dictionary, "shape"), &spool->shape))
        return error_set(err, GPUD_INVALID, "the .npy header is malformed");
    return parse_type(type, spool, err);
}

gpud_status npy_read_header(struct spool *spool, gpud_error *err)
{
    char start[12 + MAX_HEADER_BYTES] = {0};
    size_t size = spool->store.bytes, needed = 0;
    gpud_status status = store_read(&spool->store, 0, start, min_size(size, sizeof start), err);
    if (status == GPUD_OK)
        status = parse_header(start, size, spool, err);
    if (status == GPUD_OK)
        status = shape_bytes(&spool->shape, dtype_size(spool->dtype), &needed, err);
    if (status == GPUD_OK && needed != size - spool->offset)
        return error_set(err, GPUD_INVALID, "%s %s takes %zu bytes, but %zu follow the header",
                         dtype_name(spool->dtype), shape_label(&spool->shape).chars, needed,
                         size - spool->offset);
    return status;
}

static void format_dictionary(const struct shape *shape, gpud_dtype dtype, struct text *text)
{
    for (size_t i = 0; i < ARRAY_LEN(types); i++)
        if (types[i].dtype == dtype)
            text_printf(text, "{'descr': '%c%s', ", dtype_size(dtype) > 1 ? '<' : '|',
                        types[i].code);
    text_printf(text, "'fortran_order': False, 'shape': (");
    for (int axis = 0; axis < shape->rank; axis++)
        text_printf(text, "%" PRId64 ", ", shape->dims[axis]);
    text_printf(text, "), }");
}

static gpud_status write_header(const struct shape *shape, gpud_dtype dtype, struct store *file,
                                gpud_error *err)
{
    struct text dictionary = {0};
    format_dictionary(shape, dtype, &dictionary);
    char header[MAX_HEADER_BYTES];
    size_t bytes = align_up(10 + dictionary.length + 1, 64);
    memset(header, ' ', bytes);
    memcpy(header, MAGIC "\1", sizeof MAGIC "\1"); /* With the NUL, version 1.0. */
    element_set_int(GPUD_UINT16, header + 8, 0, (int64_t)bytes - 10);
    bool failed = dictionary.failed;
    if (!failed)
        memcpy(header + 10, dictionary.chars, dictionary.length);
    header[bytes - 1] = '\n';
    text_free(&dictionary);
    return failed ? error_no_memory(err) : store_write(file, 0, header, bytes, err);
}

gpud_status npy_write(const struct spool *spool, struct store *file, gpud_error *err)
{
    bool widens = spool->dtype == GPUD_BFLOAT16;
    gpud_status status =
        write_header(&spool->shape, widens ? GPUD_FLOAT32 : spool->dtype, file, err);
    uint16_t block[8192] = {0};
    float wide[ARRAY_LEN(block)];
    for (size_t at = 0; status == GPUD_OK && at < spool->store.bytes; at += sizeof block) {
        size_t bytes = min_size(sizeof block, spool->store.bytes - at);
        status = store_read(&spool->store, at, block, bytes, err);
        for (size_t i = 0; widens && i < bytes / sizeof *block; i++)
            wide[i] = (float)element_get_float(GPUD_BFLOAT16, block, i);
        if (status == GPUD_OK)
            status = widens ? store_write(file, file->bytes, wide, 2 * bytes, err)
                            : store_write(file, file->bytes, block, bytes, err);
    }
    return status;
}
