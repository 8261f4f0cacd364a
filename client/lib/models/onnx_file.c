/* The file is copied field by field, and only the messages that can lead to a tensor are opened. */
#include "lib/models/onnx_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/onnx_files.h"
#include "common/text.h"
#include "proto/frame.h"

#define MAX_DEPTH 128
#define LENGTH_BYTES 5 /* A length is padded to this, so that it can be filled in afterwards. */

enum wire_type {
    VARINT = 0,
    FIXED64 = 1,
    DELIMITED = 2,
    FIXED32 = 5
};
enum message {
    OTHER,
    MODEL,
    GRAPH,
    FUNCTION,
    NODE,
    ATTRIBUTE,
    TENSOR
};
enum {
    TENSOR_RAW_DATA = 9,
    TENSOR_EXTERNAL_DATA = 13,
    TENSOR_DATA_LOCATION = 14
};
enum {
    TENSOR_DIMS = 1,
    TENSOR_DATA_TYPE = 2,
    ENTRY_KEY = 1,
    ENTRY_VALUE = 2
};

static const struct {
    enum message outer;
    uint32_t field;
    enum message inner;
} nestings[] = {
    {MODEL, 7, GRAPH},    {MODEL, 25, FUNCTION},  {GRAPH, 1, NODE},
    {GRAPH, 5, TENSOR},   {FUNCTION, 7, NODE},    {FUNCTION, 11, ATTRIBUTE},
    {NODE, 5, ATTRIBUTE}, {ATTRIBUTE, 5, TENSOR}, {ATTRIBUTE, 6, GRAPH},
};

struct bytes {
    const uint8_t *at, *end;
};

struct field {
    uint64_t number, value; /* The value is a varint's. */
    enum wire_type type;
    struct bytes whole, tag, content;
};

struct copy {
    struct files files;
    uint8_t *data;
    size_t bytes, capacity;
    gpud_status status;
    gpud_error *err;
};

/* ---- Reading ---- */

static bool read_varint(struct bytes *in, uint64_t *out)
{
    *out = 0;
    for (int shift = 0; shift < 64 && in->at < in->end; shift += 7) {
        *out |= (uint64_t)(*in->at & 0x7f) << shift;
        if (!(*in->at++ & 0x80))
            return true;
    }
    return false;
}

/* False, with `in` unchanged, at the end or at anything malformed. */
static bool read_field(struct bytes *in, struct field *out)
{
    struct bytes rest = *in;
    uint64_t tag;
    if (!read_varint(&rest, &tag))
        return false;
    *out = (struct field){tag >> 3, .type = (enum wire_type)(tag & 7), .tag = {in->at, rest.at}};
    uint64_t length = out->type == FIXED64 ? 8 : out->type == FIXED32 ? 4 : 0;
    bool is_known = length > 0 || (out->type == VARINT && read_varint(&rest, &out->value)) ||
                    (out->type == DELIMITED && read_varint(&rest, &length));
    if (!is_known || length > (size_t)(rest.end - rest.at))
        return false;
    out->content = (struct bytes){rest.at, rest.at + length};
    out->whole = (struct bytes){in->at, out->content.end};
    in->at = out->content.end;
    return true;
}

/* ---- Writing ---- */

static void put(struct copy *c, const void *data, size_t bytes)
{
    if (c->status != GPUD_OK || bytes == 0)
        return;
    if (c->bytes + bytes > c->capacity) {
        size_t capacity = max_size(2 * c->capacity, c->bytes + bytes);
        uint8_t *larger = realloc(c->data, capacity);
        if (!larger) {
            c->status = error_no_memory(c->err);
            return;
        }
        c->data = larger;
        c->capacity = capacity;
    }
    memcpy(c->data + c->bytes, data, bytes);
    c->bytes += bytes;
}

static void put_bytes(struct copy *c, struct bytes bytes)
{
    put(c, bytes.at, (size_t)(bytes.end - bytes.at));
}

/* Returns where the content starts. */
static size_t open_length(struct copy *c)
{
    put(c, (uint8_t[LENGTH_BYTES]){0}, LENGTH_BYTES);
    return c->bytes;
}

static void close_length(struct copy *c, size_t start)
{
    size_t length = c->bytes - start;
    for (size_t i = 0; c->status == GPUD_OK && i < LENGTH_BYTES; i++)
        c->data[start - LENGTH_BYTES + i] =
            (uint8_t)((length >> 7 * i & 0x7f) | (i + 1 < LENGTH_BYTES ? 0x80 : 0));
}

/* ---- Tensors ---- */

struct external {
    bool is_external;
    uint64_t dtype, count, offset, length;
    char location[1024];
};

static void read_entry(struct bytes in, struct external *out)
{
    char key[16] = "", value[sizeof out->location] = "";
    for (struct field f; read_field(&in, &f);) {
        int length = (int)min_size((size_t)(f.content.end - f.content.at), sizeof value - 1);
        if (f.number == ENTRY_KEY)
            snprintf(key, sizeof key, "%.*s", (int)min_i64(length, sizeof key - 1), f.content.at);
        else if (f.number == ENTRY_VALUE)
            snprintf(value, sizeof value, "%.*s", length, f.content.at);
    }
    if (strcmp(key, "location") == 0)
        memcpy(out->location, value, sizeof value);
    else if (strcmp(key, "offset") == 0)
        out->offset = strtoull(value, NULL, 10);
    else if (strcmp(key, "length") == 0)
        out->length = strtoull(value, NULL, 10);
}

/* A size that wraps gives data of the wrong length, which the daemon refuses. */
static struct external describe_tensor(struct bytes in)
{
    struct external t = {.count = 1};
    for (struct field f; read_field(&in, &f);) {
        if (f.number == TENSOR_DATA_LOCATION)
            t.is_external = f.value == 1;
        else if (f.number == TENSOR_EXTERNAL_DATA)
            read_entry(f.content, &t);
        else if (f.number == TENSOR_DATA_TYPE)
            t.dtype = f.value;
        else if (f.number == TENSOR_DIMS && f.type == VARINT)
            t.count *= f.value;
        for (uint64_t size; f.number == TENSOR_DIMS && read_varint(&f.content, &size);)
            t.count *= size;
    }
    if (t.length == 0)
        t.length = t.count * gpud_dtype_size((gpud_dtype)t.dtype);
    return t;
}

static void copy_tensor(struct copy *c, struct bytes in)
{
    struct external t = describe_tensor(in);
    if (!t.is_external) {
        put_bytes(c, in);
        return;
    }
    for (struct field f; read_field(&in, &f);) {
        if (f.number != TENSOR_DATA_LOCATION && f.number != TENSOR_EXTERNAL_DATA)
            put_bytes(c, f.whole);
    }
    if (c->status == GPUD_OK && (t.length > MAX_PAYLOAD_BYTES || c->bytes > MAX_PAYLOAD_BYTES))
        c->status = error_set(c->err, GPUD_INVALID,
                              "a client may send %s; put a larger model in the model directory",
                              bytes_label(MAX_PAYLOAD_BYTES).chars);
    struct region memory = {0};
    void *data = NULL;
    if (c->status == GPUD_OK)
        c->status =
            files_read_data(&c->files, t.location, t.offset, t.length, &memory, &data, c->err);
    put(c, &(uint8_t){TENSOR_RAW_DATA << 3 | DELIMITED}, 1);
    size_t start = open_length(c);
    put(c, data, t.length);
    close_length(c, start);
    put_bytes(c, in);
    region_free(&memory);
}

/* ---- Messages ---- */

static enum message inner_message(enum message outer, const struct field *f)
{
    for (size_t i = 0; f->type == DELIMITED && i < ARRAY_LEN(nestings); i++) {
        if (nestings[i].outer == outer && nestings[i].field == f->number)
            return nestings[i].inner;
    }
    return OTHER;
}

static void copy_message(struct copy *c, struct bytes in, enum message kind, int depth)
{
    for (struct field f; depth < MAX_DEPTH && read_field(&in, &f);) {
        enum message inner = inner_message(kind, &f);
        if (inner == OTHER) {
            put_bytes(c, f.whole);
            continue;
        }
        put_bytes(c, f.tag);
        size_t start = open_length(c);
        if (inner == TENSOR)
            copy_tensor(c, f.content);
        else
            copy_message(c, f.content, inner, depth + 1);
        close_length(c, start);
    }
    put_bytes(c, in);
}

gpud_status onnx_file_read(const char *path, uint8_t **data, size_t *bytes, gpud_error *err)
{
    struct copy c = {.err = err};
    c.status = files_read_model(&c.files, path, data, bytes, err);
    if (c.status == GPUD_OK && memmem(*data, *bytes, "location", strlen("location"))) {
        copy_message(&c, (struct bytes){*data, *data + *bytes}, MODEL, 0);
        free(*data);
        *data = c.data;
        *bytes = c.bytes;
    }
    files_free(&c.files);
    return c.status;
}
