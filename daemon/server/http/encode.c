/* Writes the body of an inference's response. */
#include <endian.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/json.h"
#include "server/http/arrays.h"
#include "server/http/infer.h"

#define PRINT_NS_PER_ELEMENT 200
#define PRINTED_BYTES_PER_ELEMENT 12
#define COMPRESS_NS_PER_BYTE 30

/* Many clients accept gzip unasked, and a reply that fits in a packet gains nothing by it. */
#define MIN_COMPRESSED_BYTES KIB

uint64_t http_encode_effort_ns(const struct oip_call *call)
{
    uint64_t elements = 0, bytes = 0;
    for (size_t i = 0; i < call->output_count; i++) {
        const struct request_output *output = &call->request.outputs[i];
        if (call->outputs[i].binary)
            bytes += output->span.bytes;
        else
            elements += (uint64_t)shape_count(&output->shape);
    }
    bytes += elements * PRINTED_BYTES_PER_ELEMENT;
    bool compresses = ((const struct http_call *)call)->reply_encoding != ENCODING_IDENTITY;
    return elements * PRINT_NS_PER_ELEMENT + bytes * (compresses ? COMPRESS_NS_PER_BYTE : 1);
}

/* After a failure, it writes nothing more. */
struct writer {
    struct blob *out;
    gpud_error *err;
};

static int put_bytes(const char *data, size_t bytes, void *writer)
{
    struct writer *w = writer;
    return w->err->status == GPUD_OK && blob_append(w->out, data, bytes, w->err) == GPUD_OK ? 0
                                                                                            : -1;
}

/* For a few words and numbers. */
PRINTF_LIKE(2, 3) static void put(struct writer *w, const char *format, ...)
{
    struct label text;
    va_list args;
    va_start(args, format);
    vsnprintf(text.chars, sizeof text.chars, format, args);
    va_end(args);
    put_bytes(text.chars, strlen(text.chars), w);
}

static void put_string(struct writer *w, const char *before, const char *text)
{
    put_bytes(before, strlen(before), w);
    json_t *string = text_of(text);
    if (json_dump_callback(string, put_bytes, w, JSON_ENCODE_ANY) != 0 && w->err->status == GPUD_OK)
        error_format(w->err, GPUD_NO_MEMORY, "out of host memory");
    json_decref(string);
}

static void put_strings(struct writer *w, struct span strings)
{
    put(w, "[");
    for (size_t at = 0; at < strings.bytes && w->err->status == GPUD_OK;) {
        uint32_t length;
        memcpy(&length, strings.host + at, sizeof length);
        char *text = strndup(strings.host + at + sizeof length, le32toh(length));
        if (text)
            put_string(w, at ? "," : "", text);
        else
            error_format(w->err, GPUD_NO_MEMORY, "out of host memory");
        free(text);
        at += sizeof length + le32toh(length);
    }
    put(w, "]");
}

static void put_output(struct writer *w, const struct oip_call *call, size_t index)
{
    const struct call_output *wanted = &call->outputs[index];
    const struct request_output *output = &call->request.outputs[index];
    put_string(w, "{\"name\":", wanted->name);
    put(w, ",\"datatype\":\"%s\",\"shape\":[", call_output_datatype(call, index));
    for (int axis = 0; axis < output->shape.rank; axis++)
        put(w, "%s%" PRId64, axis ? "," : "", output->shape.dims[axis]);
    if (wanted->binary) {
        put(w, "],\"parameters\":{\"binary_data_size\":%zu}}", output->span.bytes);
        return;
    }
    put(w, "],\"data\":");
    if (call_output_is_text(wanted))
        put_strings(w, output->span);
    else if (w->err->status == GPUD_OK)
        array_write(w->out, output->dtype, output->span.host, (size_t)shape_count(&output->shape),
                    w->err);
    put(w, "}");
}

static void put_json(struct writer *w, const struct oip_call *call)
{
    put_string(w, "{\"model_name\":", call->model);
    if (call->id[0])
        put_string(w, ",\"id\":", call->id);
    put(w, ",\"model_version\":\"%s\",\"outputs\":[", call->answering_version);
    for (size_t i = 0; i < call->output_count; i++) {
        put_bytes(",", i > 0, w);
        put_output(w, call, i);
    }
    put(w, "]}");
}

gpud_status http_encode(struct oip_call *call, gpud_error *err)
{
    struct http_call *own = CONTAINER_OF(call, struct http_call, call);
    struct writer writer = {&call->reply, err};
    put_json(&writer, call);
    size_t json_bytes = call->reply.bytes;
    for (size_t i = 0; i < call->output_count; i++) {
        struct span data = call->request.outputs[i].span;
        if (call->outputs[i].binary) {
            own->reply_json_bytes = json_bytes;
            put_bytes(data.host, data.bytes, &writer);
        }
    }
    blob_free(&call->output_data);
    if (call->reply.bytes < MIN_COMPRESSED_BYTES)
        own->reply_encoding = ENCODING_IDENTITY;
    if (err->status == GPUD_OK && own->reply_encoding != ENCODING_IDENTITY)
        blob_compress(&call->reply, own->reply_encoding, err);
    if (err->status != GPUD_OK)
        error_prefix(err, "the reply");
    return err->status;
}
