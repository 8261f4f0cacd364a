/* protobuf-c keeps the fields that our schema leaves out, so packing a model again
 * loses nothing. */
#include "lib/models/onnx_file.h"

#include <stdlib.h>
#include <string.h>

#include "common/onnx_files.h"
#include "common/text.h"
#include "onnx.pb-c.h"
#include "proto/frame.h"

#define MAX_GRAPH_DEPTH 40 /* Deeper than the daemon accepts. */
#define DATA_IS_EXTERNAL 1

struct embedding {
    struct files files;
    struct region memory; /* The decoded messages, and the external data. */
    size_t tensor_count;  /* How many have been given their data. */
    int depth;
    gpud_status status;
    gpud_error *err;
};

static void *allocate(void *embedding, size_t bytes)
{
    struct embedding *e = embedding;
    void *memory = region_alloc(&e->memory, bytes, 1);
    if (!memory)
        e->status = error_no_memory(e->err);
    return memory;
}

static void leave_in_region(void *embedding, void *memory)
{
    (void)embedding;
    (void)memory;
}

/* A size that wraps gives data of the wrong length, which the daemon refuses. */
static uint64_t declared_bytes(const Pb__Tensor *tensor)
{
    uint64_t bytes = gpud_dtype_size((gpud_dtype)tensor->data_type);
    for (size_t axis = 0; axis < tensor->n_dims; axis++)
        bytes *= (uint64_t)tensor->dims[axis];
    return bytes;
}

static void embed_in_tensor(struct embedding *e, Pb__Tensor *tensor)
{
    if (tensor->data_location != DATA_IS_EXTERNAL)
        return;
    const char *location = "";
    uint64_t offset = 0, length = 0;
    for (size_t i = 0; i < tensor->n_external_data; i++) {
        const Pb__Entry *entry = tensor->external_data[i];
        if (strcmp(entry->key, "location") == 0)
            location = entry->value;
        else if (strcmp(entry->key, "offset") == 0)
            offset = strtoull(entry->value, NULL, 10);
        else if (strcmp(entry->key, "length") == 0)
            length = strtoull(entry->value, NULL, 10);
    }
    length = length > 0 ? length : declared_bytes(tensor);
    if (length > MAX_PAYLOAD_BYTES - e->files.read_bytes) {
        e->status = error_set(e->err, GPUD_INVALID,
                              "a client may send %s; put a larger model in the model directory",
                              bytes_label(MAX_PAYLOAD_BYTES).chars);
        return;
    }
    void *data = NULL;
    e->status = files_read_data(&e->files, location, offset, length, &e->memory, &data, e->err);
    tensor->raw_data = (ProtobufCBinaryData){length, data};
    tensor->has_raw_data = true;
    tensor->has_data_location = false;
    tensor->n_external_data = 0;
    e->tensor_count++;
}

static ProtobufCMessage *embed_in_bytes(struct embedding *e, const ProtobufCMessageDescriptor *type,
                                        ProtobufCBinaryData bytes);

/* The schema declares a nested graph as bytes, so that decoding has a bounded depth. */
static void embed_in_graph(struct embedding *e, ProtobufCBinaryData *bytes)
{
    if (bytes->len == 0 || e->depth == MAX_GRAPH_DEPTH)
        return;
    e->depth++;
    ProtobufCMessage *graph = embed_in_bytes(e, &pb__graph__descriptor, *bytes);
    e->depth--;
    uint8_t *packed = graph ? allocate(e, protobuf_c_message_get_packed_size(graph)) : NULL;
    if (packed)
        *bytes = (ProtobufCBinaryData){protobuf_c_message_pack(graph, packed), packed};
}

/* Visits every tensor that the schema can reach from this message. */
static void embed_in_message(struct embedding *e, ProtobufCMessage *message)
{
    const ProtobufCMessageDescriptor *type = message->descriptor;
    if (type == &pb__tensor__descriptor)
        embed_in_tensor(e, (Pb__Tensor *)message);
    if (type == &pb__attribute__descriptor)
        embed_in_graph(e, &((Pb__Attribute *)message)->g);
    for (const ProtobufCFieldDescriptor *f = type->fields; f < type->fields + type->n_fields; f++) {
        if (f->type != PROTOBUF_C_TYPE_MESSAGE)
            continue;
        void *member = (char *)message + f->offset;
        void *quantifier = (char *)message + f->quantifier_offset;
        bool repeated = f->label == PROTOBUF_C_LABEL_REPEATED;
        ProtobufCMessage **parts = repeated ? *(ProtobufCMessage ***)member : member;
        size_t count = repeated ? *(size_t *)quantifier : *parts != NULL;
        for (size_t i = 0; e->status == GPUD_OK && i < count; i++)
            embed_in_message(e, parts[i]);
    }
}

/* Returns the decoded message if it has changed. NULL if it is malformed, if it has no external
 * data, or after a failure. */
static ProtobufCMessage *embed_in_bytes(struct embedding *e, const ProtobufCMessageDescriptor *type,
                                        ProtobufCBinaryData bytes)
{
    if (!memmem(bytes.data, bytes.len, "location", strlen("location")))
        return NULL;
    size_t count_before = e->tensor_count;
    ProtobufCAllocator allocator = {allocate, leave_in_region, e};
    ProtobufCMessage *message = protobuf_c_message_unpack(type, &allocator, bytes.len, bytes.data);
    if (message)
        embed_in_message(e, message);
    return e->status == GPUD_OK && e->tensor_count > count_before ? message : NULL;
}

gpud_status onnx_file_read(const char *path, uint8_t **data, size_t *bytes, gpud_error *err)
{
    struct embedding e = {.err = err};
    ProtobufCMessage *model = NULL;
    e.status = files_read_model(&e.files, path, data, bytes, err);
    if (e.status == GPUD_OK)
        model = embed_in_bytes(&e, &pb__model__descriptor, (ProtobufCBinaryData){*bytes, *data});
    if (model) {
        free(*data);
        if ((*data = malloc(protobuf_c_message_get_packed_size(model))))
            *bytes = protobuf_c_message_pack(model, *data);
        else
            e.status = error_no_memory(err);
    }
    region_free(&e.memory);
    files_free(&e.files);
    return e.status;
}
