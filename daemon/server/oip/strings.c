#include "server/oip/strings.h"

#include <endian.h>
#include <string.h>

#include "server/oip/datatype.h"

gpud_status strings_read(struct oip_call *call, struct call_input *input, gpud_error *err)
{
    const size_t count = (size_t)shape_count(&input->shape);
    const char *at = input->data;
    size_t left = input->bytes;
    if (count > left / sizeof(uint32_t))
        return error_set(err, GPUD_INVALID, "its shape has %zu strings, and its data %zu bytes",
                         count, left);
    int64_t *codes = call_alloc(call, count, sizeof *codes, err);
    if (!codes)
        return err->status;
    for (size_t i = 0; i < count; i++) {
        uint32_t length = 0;
        if (left >= sizeof length)
            memcpy(&length, at, sizeof length);
        const size_t bytes = le32toh(length);
        if (left < sizeof length + bytes)
            return error_set(err, GPUD_INVALID, "its data ends within string %zu", i);
        codes[i] = string_code(at + sizeof length, bytes);
        at += sizeof length + bytes;
        left -= sizeof length + bytes;
    }
    if (left > 0)
        return error_set(err, GPUD_INVALID, "%zu bytes follow its %zu strings", left, count);
    input->data = codes;
    input->bytes = count * sizeof *codes;
    return GPUD_OK;
}

gpud_status strings_write(struct oip_call *call, const struct string_table *table,
                          struct request_output *output, gpud_error *err)
{
    const size_t start = call->classes.bytes;
    gpud_status status = blob_reserve(&call->classes, 0, err);
    for (size_t i = 0; status == GPUD_OK && i < (size_t)shape_count(&output->shape); i++) {
        const char *text =
            string_table_find(table, element_get_int(GPUD_INT64, output->span.host, i));
        if (!text)
            return error_set(err, GPUD_UNSUPPORTED,
                             "element %zu is a string that the model does not hold", i);
        const uint32_t length = htole32((uint32_t)strlen(text));
        status = blob_append(&call->classes, &length, sizeof length, err);
        if (status == GPUD_OK)
            status = blob_append(&call->classes, text, strlen(text), err);
    }
    output->span.bytes = call->classes.bytes - start;
    return status;
}

const char *port_datatype(const struct port *port)
{
    return port->is_string ? STRING_DATATYPE : datatype_name(port->dtype);
}
