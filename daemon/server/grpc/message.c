#include "server/grpc/message.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "common/region.h"
#include "models/triton/text_format.h"

size_t prefix_length(const unsigned char prefix[PREFIX_BYTES])
{
    uint32_t length;
    memcpy(&length, prefix + 1, sizeof length);
    return be32toh(length);
}

gpud_status message_pack(const ProtobufCMessage *message, struct blob *out, gpud_error *err)
{
    size_t bytes = protobuf_c_message_get_packed_size(message);
    if (bytes > INT32_MAX)
        return error_set(err, GPUD_NO_MEMORY, "a reply of %zu bytes is too large for gRPC", bytes);
    gpud_status status = blob_reserve(out, PREFIX_BYTES + bytes, err);
    if (status != GPUD_OK) {
        error_prefix(err, "a reply of %zu bytes", bytes);
        return status;
    }
    uint8_t *prefix = (uint8_t *)out->data + out->bytes;
    uint32_t length = htobe32((uint32_t)bytes);
    prefix[0] = 0;
    memcpy(prefix + 1, &length, sizeof length);
    out->bytes += PREFIX_BYTES + protobuf_c_message_pack(message, prefix + PREFIX_BYTES);
    return GPUD_OK;
}

/* ---- From JSON. Strings are borrowed. A failure means that there is no memory. ---- */

static ProtobufCMessage *message_of(struct region *memory, const ProtobufCMessageDescriptor *type,
                                    json_t *object);

/* Writes item `index` of an array of the field's type. */
static bool set_item(struct region *memory, const ProtobufCFieldDescriptor *field, void *items,
                     size_t index, json_t *value)
{
    const ProtobufCEnumValue *choice;
    switch (field->type) {
    case PROTOBUF_C_TYPE_MESSAGE:
        ((ProtobufCMessage **)items)[index] = message_of(memory, field->descriptor, value);
        return ((ProtobufCMessage **)items)[index] != NULL;
    case PROTOBUF_C_TYPE_STRING:
        ((const char **)items)[index] = json_string_value(value);
        return true;
    case PROTOBUF_C_TYPE_BOOL:
        ((protobuf_c_boolean *)items)[index] = json_is_true(value);
        return true;
    case PROTOBUF_C_TYPE_ENUM:
        choice = protobuf_c_enum_descriptor_get_value_by_name(field->descriptor,
                                                              json_string_value(value));
        ((int *)items)[index] = choice ? choice->value : 0;
        return true;
    case PROTOBUF_C_TYPE_FLOAT:
        ((float *)items)[index] = (float)json_number_value(value);
        return true;
    case PROTOBUF_C_TYPE_INT32:
    case PROTOBUF_C_TYPE_UINT32:
        ((int32_t *)items)[index] = (int32_t)json_integer_value(value);
        return true;
    default: /* The other numbers in the answers all have 64 bits. */
        ((int64_t *)items)[index] = json_integer_value(value);
        return true;
    }
}

/* A key is a string or a uint64. */
static bool set_entries(struct region *memory, const ProtobufCMessageDescriptor *type,
                        ProtobufCMessage **entries, json_t *map)
{
    const ProtobufCFieldDescriptor *key_field = &type->fields[0], *value_field = &type->fields[1];
    const char *key;
    json_t *value;
    json_object_foreach (map, key, value) {
        char *entry = (char *)(*entries++ = message_of(memory, type, NULL));
        if (!entry || !set_item(memory, value_field, entry + value_field->offset, 0, value))
            return false;
        if (key_field->type == PROTOBUF_C_TYPE_STRING)
            *(const char **)(entry + key_field->offset) = key;
        else
            *(uint64_t *)(entry + key_field->offset) = strtoull(key, NULL, 10);
    }
    return true;
}

static bool set_field(struct region *memory, const ProtobufCFieldDescriptor *field, char *message,
                      json_t *value)
{
    if (field->label != PROTOBUF_C_LABEL_REPEATED)
        return set_item(memory, field, message + field->offset, 0, value);
    size_t count = field_is_map(field) ? json_object_size(value) : json_array_size(value);
    void *items = region_alloc(memory, count, sizeof(int64_t));
    *(void **)(message + field->offset) = items;
    *(size_t *)(message + field->quantifier_offset) = count;
    bool ok = items != NULL;
    if (field_is_map(field))
        return ok && set_entries(memory, field->descriptor, items, value);
    for (size_t i = 0; ok && i < count; i++)
        ok = set_item(memory, field, items, i, json_array_get(value, i));
    return ok;
}

static ProtobufCMessage *message_of(struct region *memory, const ProtobufCMessageDescriptor *type,
                                    json_t *object)
{
    ProtobufCMessage *message = region_alloc(memory, 1, type->sizeof_message);
    if (!message)
        return NULL;
    protobuf_c_message_init(type, message);
    for (unsigned i = 0; i < type->n_fields; i++) {
        json_t *value = json_object_get(object, type->fields[i].name);
        if (value && !set_field(memory, &type->fields[i], (char *)message, value))
            return NULL;
    }
    return message;
}

gpud_status message_pack_json(const ProtobufCMessageDescriptor *type, json_t *object,
                              struct blob *out, gpud_error *err)
{
    struct region memory = {0};
    const ProtobufCMessage *message = message_of(&memory, type, object);
    gpud_status status = message ? message_pack(message, out, err) : error_no_memory(err);
    region_free(&memory);
    return status;
}
