#include <string.h>

#include "onnx/reader.h"

enum attribute_type reader_attribute_type(const Pb__Attribute *proto)
{
    if (proto->type)
        return (enum attribute_type)proto->type;

    /* The oldest files leave the type to be seen from the field that is set. */
    const bool is_set[] = {
        [ATTR_FLOAT] = proto->has_f,           [ATTR_INT] = proto->has_i,
        [ATTR_STRING] = proto->has_s,          [ATTR_TENSOR] = proto->t != NULL,
        [ATTR_GRAPH] = proto->has_g,           [ATTR_FLOATS] = proto->n_floats > 0,
        [ATTR_STRINGS] = proto->n_strings > 0,
    };
    for (size_t type = 0; type < ARRAY_LEN(is_set); type++)
        if (is_set[type])
            return (enum attribute_type)type;
    return ATTR_INTS;
}

const char *reader_lacks_attribute(const char *name, const Pb__Attribute *proto)
{
    enum attribute_type type = reader_attribute_type(proto);
    if (type == ATTR_TYPE)
        return NULL;
    if (type < ATTR_FLOAT || type > ATTR_STRINGS)
        return "an attribute that holds a sparse tensor or a list of tensors";
    if (type == ATTR_TENSOR)
        return reader_lacks_dtype(proto->t ? proto->t->data_type : 0);
    if (type == ATTR_INT && proto->i && word_position("to dtype output_dtype", name) >= 0)
        return reader_lacks_dtype(proto->i);
    return NULL;
}

const char **reader_copy_strings(struct region *region, const ProtobufCBinaryData *strings,
                                 size_t count)
{
    const char **copies = region_alloc(region, count, sizeof *copies);
    for (size_t i = 0; copies && i < count; i++) {
        char *copy = region_alloc(region, strings[i].len + 1, 1);
        if (!copy)
            return NULL;
        if (strings[i].len)
            memcpy(copy, strings[i].data, strings[i].len);
        copies[i] = copy;
    }
    return copies;
}

gpud_status read_attribute(struct onnx_reader *r, const Pb__Attribute *proto, struct attribute *out)
{
    struct region *region = &r->model->region;
    out->type = reader_attribute_type(proto);
    out->count = 1;
    switch (out->type) {
    case ATTR_FLOAT:
        out->floats = region_copy(region, &proto->f, sizeof proto->f);
        return out->floats ? GPUD_OK : error_no_memory(r->err);
    case ATTR_INT:
        out->ints = region_copy(region, &proto->i, sizeof proto->i);
        return out->ints ? GPUD_OK : error_no_memory(r->err);
    case ATTR_STRING:
        out->strings = reader_copy_strings(region, &proto->s, 1);
        return out->strings ? GPUD_OK : error_no_memory(r->err);
    case ATTR_STRINGS:
        out->count = proto->n_strings;
        out->strings = reader_copy_strings(region, proto->strings, out->count);
        return out->strings ? GPUD_OK : error_no_memory(r->err);
    case ATTR_FLOATS:
        out->count = proto->n_floats;
        out->floats = decoder_keep(&r->model->decoder, proto->floats);
        return GPUD_OK;
    case ATTR_TYPE:
        return GPUD_OK;
    case ATTR_INTS:
        out->count = proto->n_ints;
        out->ints = decoder_keep(&r->model->decoder, proto->ints);
        return GPUD_OK;
    default:
        return read_tensor(r, proto->t, false, &out->tensor);
    }
}
