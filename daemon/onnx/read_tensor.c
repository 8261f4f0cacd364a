#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "onnx/reader.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "raw tensor data is used as it is");

#define LOCATION_EXTERNAL 1
#define MAX_LITERAL_BYTES 256

const char *reader_lacks_dtype(int64_t number)
{
    static const char *const types[] = {
        [14] = "the type complex64",
        [15] = "the type complex128",
        [27] = "the type float6e2m3",
        [28] = "the type float6e3m2",
    };
    if (number <= 0 || number >= (int64_t)ARRAY_LEN(types))
        return "an unknown element type";
    return types[number];
}

static bool parse_size(const char *text, uint64_t *out)
{
    char *end;
    errno = 0;
    *out = strtoull(text, &end, 10);
    return text[0] >= '0' && text[0] <= '9' && !*end && !errno;
}

static gpud_status lend(struct onnx_reader *r, const void *data)
{
    struct source *source = &r->model->source;
    const void **lent =
        region_grow(&r->model->region, source->lent, source->lent_count, sizeof data);
    if (!lent)
        return error_no_memory(r->err);
    source->lent = lent;
    lent[source->lent_count++] = data;
    return GPUD_OK;
}

static gpud_status read_external(struct onnx_reader *r, const Pb__Tensor *proto, size_t bytes,
                                 void **out)
{
    const char *location = "";
    uint64_t offset = 0, length = bytes;
    for (size_t i = 0; i < proto->n_external_data; i++) {
        const Pb__Entry *entry = proto->external_data[i];
        int key = word_position("location offset length", entry->key);
        if (key == 0)
            location = entry->value;
        else if (key > 0 && !parse_size(entry->value, key == 1 ? &offset : &length))
            return error_set(r->err, GPUD_INVALID, "the external data's %s is '%s'", entry->key,
                             entry->value);
    }
    if (!*location)
        return error_set(r->err, GPUD_INVALID, "the external data has no location");
    if (length != bytes)
        return error_set(r->err, GPUD_INVALID,
                         "the external data has %" PRIu64 " bytes; expected %zu", length, bytes);
    gpud_status status =
        files_read_data(&r->files, location, offset, bytes, &r->model->region, out, r->err);
    return status == GPUD_OK && bytes >= LEAST_LENT_BYTES ? lend(r, *out) : status;
}

/* A repeated field that holds a tensor's elements. */
struct field {
    void *data;
    size_t count, element_bytes;
};

static struct field typed_field(const Pb__Tensor *proto, gpud_dtype dtype)
{
    switch (dtype) {
    case GPUD_FLOAT32:
        return (struct field){proto->float_data, proto->n_float_data, sizeof(float)};
    case GPUD_FLOAT64:
        return (struct field){proto->double_data, proto->n_double_data, sizeof(double)};
    case GPUD_INT64:
        return (struct field){proto->int64_data, proto->n_int64_data, sizeof(int64_t)};
    case GPUD_UINT32:
    case GPUD_UINT64:
        return (struct field){proto->uint64_data, proto->n_uint64_data, sizeof(uint64_t)};
    default:
        return (struct field){proto->int32_data, proto->n_int32_data, sizeof(int32_t)};
    }
}

static gpud_status read_typed(struct onnx_reader *r, const Pb__Tensor *proto, gpud_dtype dtype,
                              size_t count, void **out)
{
    struct field field = typed_field(proto, dtype);
    size_t size = dtype_size(dtype);
    if (field.count != count)
        return error_set(r->err, GPUD_INVALID, "it has %zu elements; expected %zu", field.count,
                         count);
    if (count && field.element_bytes == size) {
        *out = decoder_keep(&r->model->decoder, field.data);
        return GPUD_OK;
    }

    /* A narrow element is in the low bytes of a wide one. */
    char *narrow = *out = region_alloc(&r->model->region, count, size);
    if (!narrow)
        return error_no_memory(r->err);
    for (size_t i = 0; i < count; i++)
        memcpy(narrow + i * size, (const char *)field.data + i * field.element_bytes, size);
    return GPUD_OK;
}

static gpud_status read_elements(struct onnx_reader *r, const Pb__Tensor *proto, gpud_dtype dtype,
                                 size_t bytes, void **out)
{
    if (proto->data_location == LOCATION_EXTERNAL)
        return read_external(r, proto, bytes, out);
    if (proto->raw_data.len == 0)
        return read_typed(r, proto, dtype, bytes / dtype_size(dtype), out);
    if (proto->raw_data.len != bytes)
        return error_set(r->err, GPUD_INVALID, "it has %zu bytes; expected %zu",
                         proto->raw_data.len, bytes);
    *out = decoder_keep(&r->model->decoder, proto->raw_data.data);
    return GPUD_OK;
}

/* Makes a tensor that has no data yet. */
static gpud_status begin_tensor(struct onnx_reader *r, const Pb__Tensor *proto, gpud_dtype dtype,
                                struct tensor **out, size_t *bytes)
{
    if (proto->n_dims > MAX_RANK)
        return error_set(r->err, GPUD_INVALID, "it has %zu axes; the limit is %d", proto->n_dims,
                         MAX_RANK);
    struct tensor *tensor = *out = region_alloc(&r->model->region, 1, sizeof *tensor);
    if (!tensor)
        return error_no_memory(r->err);
    tensor->dtype = dtype;
    for (size_t i = 0; i < proto->n_dims; i++)
        tensor->shape.dims[tensor->shape.rank++] = proto->dims[i];
    return shape_bytes(&tensor->shape, dtype_size(dtype), bytes, r->err);
}

static gpud_status read_narrow_elements(struct onnx_reader *r, const Pb__Tensor *proto,
                                        const struct tensor *tensor, void **out)
{
    const size_t count = (size_t)shape_count(&tensor->shape);
    const size_t each = (size_t)(CHAR_BIT / tensor->narrow->bits);
    void *packed;
    gpud_status status = read_elements(r, proto, GPUD_UINT8, (count + each - 1) / each, &packed);
    if (status != GPUD_OK)
        return status;
    *out = region_alloc(&r->model->region, count, dtype_size(tensor->dtype));
    if (!*out)
        return error_no_memory(r->err);
    narrow_unpack(tensor->narrow, packed, count, *out);
    return GPUD_OK;
}

static gpud_status read_string_tensor(struct onnx_reader *r, const Pb__Tensor *proto,
                                      const struct tensor **out)
{
    struct tensor *tensor;
    size_t bytes;
    gpud_status status = begin_tensor(r, proto, GPUD_INT64, &tensor, &bytes);
    if (status != GPUD_OK)
        return status;
    const size_t count = proto->n_string_data;
    if (count != bytes / sizeof(int64_t))
        return error_set(r->err, GPUD_INVALID, "it has %zu elements; expected %zu", count,
                         bytes / sizeof(int64_t));
    int64_t *codes = region_alloc(&r->model->region, count, sizeof *codes);
    const char **strings = reader_copy_strings(&r->model->region, proto->string_data, count);
    if (!codes || !strings)
        return error_no_memory(r->err);
    for (size_t i = 0; status == GPUD_OK && i < count; i++) {
        codes[i] = string_code(strings[i], strlen(strings[i]));
        status = reader_note_string(r, strings[i]);
    }
    tensor->data = codes;
    tensor->is_string = true;
    *out = tensor;
    return status;
}

gpud_status read_tensor(struct onnx_reader *r, const Pb__Tensor *proto, bool is_initializer,
                        const struct tensor **out)
{
    if (proto->data_type == STRING_TYPE)
        return read_string_tensor(r, proto, out);
    struct tensor *tensor;
    size_t bytes;
    void *data;
    const struct narrow_type *narrow = narrow_find(proto->data_type);
    gpud_status status = begin_tensor(
        r, proto, narrow ? narrow->dtype : (gpud_dtype)proto->data_type, &tensor, &bytes);
    if (status != GPUD_OK)
        return status;
    tensor->narrow = narrow;
    status = narrow ? read_narrow_elements(r, proto, tensor, &data)
                    : read_elements(r, proto, tensor->dtype, bytes, &data);
    if (status != GPUD_OK)
        return status;
    for (size_t i = 0; tensor->dtype == GPUD_BOOL && i < bytes; i++)
        ((uint8_t *)data)[i] = ((uint8_t *)data)[i] != 0;

    tensor->data = data;
    tensor->is_weight =
        bytes > MAX_LITERAL_BYTES || (bytes && is_initializer && dtype_is_float(tensor->dtype));
    if (tensor->is_weight) {
        r->model->summary.parameter_count += (size_t)shape_count(&tensor->shape);
        r->model->summary.parameter_bytes += bytes;
        tensor->magnitude = region_alloc(&r->model->region, 1, sizeof *tensor->magnitude);
        if (!tensor->magnitude)
            return error_no_memory(r->err);
        *tensor->magnitude = -1;
    }
    *out = tensor;
    return GPUD_OK;
}
