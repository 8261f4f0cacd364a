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

struct header {
    gpud_dtype dtype;
    bool big_endian, column_major;
    struct shape shape;
    size_t bytes; /* Up to the data. */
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

static gpud_status parse_type(const char *text, struct header *header, gpud_error *err)
{
    if (*text != '\'' && *text != '"')
        return error_set(err, GPUD_INVALID, "the array holds records, not plain numbers");
    const char *code = text + 1;
    header->big_endian = *code == '>';
    code += strspn(code, "<>|=");
    size_t length = strcspn(code, "'\"");
    for (size_t i = 0; i < ARRAY_LEN(types); i++) {
        if (length == 2 && strncmp(code, types[i].code, length) == 0) {
            header->dtype = types[i].dtype;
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

static gpud_status parse_header(const char *bytes, size_t size, struct header *header,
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
    header->bytes = start + length;

    char dictionary[MAX_HEADER_BYTES + 1] = {0};
    memcpy(dictionary, bytes + start, min_size(length, MAX_HEADER_BYTES));
    const char *type = value_of(dictionary, "descr");
    const char *order = value_of(dictionary, "fortran_order");
    header->column_major = strncmp(order, "True", 4) == 0;
    if (!*type || (!header->column_major && strncmp(order, "False", 5) != 0) ||
        !parse_shape(value_of(dictionary, "shape"), &header->shape))
        return error_set(err, GPUD_INVALID, "the .npy header is malformed");
    return parse_type(type, header, err);
}

static void copy_from_column_major(gpud_tensor *tensor, const char *data)
{
    struct shape shape = tensor_shape(tensor);
    size_t count = tensor_count(tensor), width = dtype_size(tensor->dtype);
    for (size_t from = 0; from < count; from++) {
        size_t to = 0, rest = from;
        for (int axis = 0; axis < shape.rank; axis++) {
            size_t size = (size_t)shape.dims[axis];
            to = to * size + rest % size;
            rest /= size;
        }
        memcpy((char *)tensor->data + to * width, data + from * width, width);
    }
}

static void swap_bytes(gpud_tensor *tensor)
{
    size_t width = dtype_size(tensor->dtype);
    for (size_t offset = 0; offset < tensor->bytes; offset += width) {
        char *low = (char *)tensor->data + offset, *high = low + width - 1;
        for (; low < high; low++, high--) {
            char byte = *low;
            *low = *high;
            *high = byte;
        }
    }
}

gpud_status npy_parse(const char *bytes, size_t size, const char *name, struct tensors *list,
                      gpud_error *err)
{
    struct header header = {0};
    size_t needed = 0;
    gpud_status status = parse_header(bytes, size, &header, err);
    if (status == GPUD_OK)
        status = shape_bytes(&header.shape, dtype_size(header.dtype), &needed, err);
    if (status != GPUD_OK)
        return status;
    if (needed != size - header.bytes)
        return error_set(err, GPUD_INVALID, "%s %s takes %zu bytes, but %zu follow the header",
                         dtype_name(header.dtype), shape_label(&header.shape).chars, needed,
                         size - header.bytes);

    gpud_tensor *tensor;
    status = tensors_add(list, name, header.dtype, &header.shape, &tensor, err);
    if (status != GPUD_OK)
        return status;
    if (header.column_major)
        copy_from_column_major(tensor, bytes + header.bytes);
    else
        memcpy(tensor->data, bytes + header.bytes, needed);
    if (header.big_endian)
        swap_bytes(tensor);
    return GPUD_OK;
}

static void format_dictionary(const gpud_tensor *tensor, gpud_dtype dtype, struct text *text)
{
    for (size_t i = 0; i < ARRAY_LEN(types); i++)
        if (types[i].dtype == dtype)
            text_printf(text, "{'descr': '%c%s', ", dtype_size(dtype) > 1 ? '<' : '|',
                        types[i].code);
    text_printf(text, "'fortran_order': False, 'shape': (");
    for (int axis = 0; axis < tensor->rank; axis++)
        text_printf(text, "%" PRId64 ", ", tensor->shape[axis]);
    text_printf(text, "), }");
}

gpud_status npy_format(const gpud_tensor *tensor, char **bytes, size_t *size, gpud_error *err)
{
    gpud_dtype dtype = tensor->dtype == GPUD_BFLOAT16 ? GPUD_FLOAT32 : tensor->dtype;
    struct text dictionary = {0};
    format_dictionary(tensor, dtype, &dictionary);
    size_t count = tensor_count(tensor), start = align_up(10 + dictionary.length + 1, 64);
    *size = start + count * dtype_size(dtype);
    char *file = *bytes = dictionary.failed ? NULL : malloc(*size);
    if (file) {
        memset(file, ' ', start);
        memcpy(file, MAGIC "\1", sizeof MAGIC "\1"); /* With the NUL, version 1.0. */
        element_set_int(GPUD_UINT16, file + 8, 0, (int64_t)start - 10);
        memcpy(file + 10, dictionary.chars, dictionary.length);
        file[start - 1] = '\n';
        if (dtype == tensor->dtype && count > 0)
            memcpy(file + start, tensor->data, *size - start);
        for (size_t i = 0; dtype != tensor->dtype && i < count; i++)
            element_set_float(dtype, file + start, i,
                              element_get_float(tensor->dtype, tensor->data, i));
    }
    text_free(&dictionary);
    return file ? GPUD_OK : error_no_memory(err);
}
