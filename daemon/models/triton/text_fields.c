/* text_fields.c: looks into a parsed tree, and turns it into JSON. */
#include <inttypes.h>
#include <string.h>

#include "common/json.h"
#include "models/triton/text_format.h"

const struct text_field *field_get(const struct text_field *message, const char *name)
{
    const struct text_field *field = message ? message->children : NULL;
    while (field && strcmp(field->type->name, name) != 0)
        field = field->next;
    return field;
}

const struct text_field *field_next(const struct text_field *field)
{
    const struct text_field *next = field->next;
    while (next && next->type != field->type)
        next = next->next;
    return next;
}

int64_t field_integer(const struct text_field *message, const char *name)
{
    const struct text_field *field = field_get(message, name);
    return field ? field->integer : 0;
}

const char *field_text(const struct text_field *message, const char *name)
{
    const struct text_field *field = field_get(message, name);
    return field ? field->text : "";
}

size_t field_count(const struct text_field *message, const char *name)
{
    size_t count = 0;
    FIELD_EACH (field, message, name)
        count++;
    return count;
}

const struct text_field *field_find(const struct text_field *message, const char *name,
                                    const char *key, const char *text)
{
    const struct text_field *found = NULL;
    FIELD_EACH (field, message, name)
        found = strcmp(field_text(field, key), text) == 0 ? field : found;
    return found;
}

bool field_is_map(const ProtobufCFieldDescriptor *type)
{
    return type->type == PROTOBUF_C_TYPE_MESSAGE &&
           protobuf_c_message_descriptor_get_field_by_name(type->descriptor, "key");
}

/* ---- JSON ---- */

/* NULL is the default. */
static json_t *value_to_json(const struct text_field *field, const ProtobufCFieldDescriptor *type)
{
    static const struct text_field zero = {.text = ""};
    field = field ? field : &zero;
    switch (type->type) {
    case PROTOBUF_C_TYPE_MESSAGE:
        return text_format_to_json(field, type->descriptor);
    case PROTOBUF_C_TYPE_STRING:
        return json_string(field->text);
    case PROTOBUF_C_TYPE_ENUM:
        return json_string(
            protobuf_c_enum_descriptor_get_value(type->descriptor, (int)field->integer)->name);
    case PROTOBUF_C_TYPE_BOOL:
        return json_boolean(field->integer);
    case PROTOBUF_C_TYPE_FLOAT:
        return json_real(field->real);
    default:
        return json_integer(field->integer);
    }
}

static json_t *map_to_json(const struct text_field *message, const ProtobufCFieldDescriptor *type)
{
    const ProtobufCFieldDescriptor *parts =
        ((const ProtobufCMessageDescriptor *)type->descriptor)->fields;
    json_t *map = json_object();
    FIELD_EACH (entry, message, type->name) {
        struct label number;
        snprintf(number.chars, sizeof number.chars, "%" PRId64, field_integer(entry, "key"));
        const char *key =
            parts[0].type == PROTOBUF_C_TYPE_STRING ? field_text(entry, "key") : number.chars;
        map =
            merge(map, json_pack("{so}", key, value_to_json(field_get(entry, "value"), &parts[1])));
    }
    return map;
}

static json_t *list_to_json(const struct text_field *message, const ProtobufCFieldDescriptor *type)
{
    json_t *list = json_array();
    FIELD_EACH (field, message, type->name)
        list = append(list, value_to_json(field, type));
    return list;
}

json_t *text_format_to_json(const struct text_field *message,
                            const ProtobufCMessageDescriptor *type)
{
    json_t *object = json_object();
    for (unsigned i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *part = &type->fields[i];
        const struct text_field *field = field_get(message, part->name);
        bool is_repeated = part->label == PROTOBUF_C_LABEL_REPEATED;
        if (part->type == PROTOBUF_C_TYPE_MESSAGE &&
            (message_is_opaque(part->descriptor) || (!field && !is_repeated)))
            continue;
        json_t *value = field_is_map(part) ? map_to_json(message, part)
                        : is_repeated      ? list_to_json(message, part)
                                           : value_to_json(field, part);
        object = merge(object, json_pack("{so}", part->name, value));
    }
    return object;
}

bool message_is_opaque(const ProtobufCMessageDescriptor *type)
{
    return strcmp(type->short_name, "Opaque") == 0;
}
