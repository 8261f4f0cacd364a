/* Reads the body of an inference request. */
#include <string.h>

#include "server/http/arrays.h"
#include "server/http/infer.h"
#include "server/oip/parameters.h"
#include "server/oip/strings.h"

#define PARSE_NS_PER_BYTE 20
#define MAX_OUTLINE_BYTES (256 * KIB)

struct body_reader {
    struct oip_call *call;
    const char *json;
    size_t json_bytes;
    char *binary; /* What no input has taken yet. */
    size_t binary_bytes;
    gpud_error *err;
};

static size_t json_bytes_of(const struct oip_call *call)
{
    return min_size(((const struct http_call *)call)->request_json_bytes, call->body.bytes);
}

uint64_t http_decode_effort_ns(const struct oip_call *call)
{
    return json_bytes_of(call) * PARSE_NS_PER_BYTE;
}

/* Leaves `*value` NULL if a member that is not required is missing or null. */
static gpud_status member(const json_t *object, const char *key, json_type type, bool required,
                          json_t **value, gpud_error *err)
{
    static const char *const kinds[] = {[JSON_OBJECT] = "an object",
                                        [JSON_ARRAY] = "an array",
                                        [JSON_STRING] = "a string",
                                        [JSON_INTEGER] = "an integer",
                                        [JSON_TRUE] = "true or false"};
    *value = json_object_get(object, key);
    if (json_is_null(*value))
        *value = NULL;
    bool fits = *value && (json_is_false(*value) ? JSON_TRUE : json_typeof(*value)) == type;
    if (fits || (!*value && !required))
        return GPUD_OK;
    return error_set(err, GPUD_INVALID, "expected %s as \"%s\"", kinds[type], key);
}

static gpud_status keep_string(struct body_reader *r, const json_t *object, const char *key,
                               bool required, const char **field)
{
    json_t *value;
    if (member(object, key, JSON_STRING, required, &value, r->err) != GPUD_OK)
        return GPUD_INVALID;
    const char *copy = call_keep(r->call, value ? json_string_value(value) : "", r->err);
    if (!copy)
        return r->err->status;
    *field = copy;
    return GPUD_OK;
}

/* Leaves `*flag` alone if it is not given. */
static gpud_status read_flag(const json_t *parameters, const char *key, bool *flag, gpud_error *err)
{
    json_t *value;
    gpud_status status = member(parameters, key, JSON_TRUE, false, &value, err);
    if (status == GPUD_OK && value)
        *flag = json_is_true(value);
    return status;
}

static struct parameter parameter_at(void *item)
{
    const json_t *value = json_object_iter_value(item);
    return (struct parameter){
        json_object_iter_key(item), json_is_integer(value) && json_integer_value(value) >= 0,
        json_is_boolean(value), json_is_true(value) ? 1 : (uint64_t)json_integer_value(value),
        json_string_value(value)};
}

static gpud_status tensor_parameters(const json_t *tensor, struct call_output *output,
                                     json_t **parameters, gpud_error *err)
{
    gpud_status status = member(tensor, "parameters", JSON_OBJECT, false, parameters, err);
    for (void *item = json_object_iter(*parameters); status == GPUD_OK && item;
         item = json_object_iter_next(*parameters, item))
        status = parameter_read_for_tensor(output, parameter_at(item), err);
    return status;
}

static gpud_status read_type_and_shape(struct body_reader *r, const json_t *tensor,
                                       struct call_input *input)
{
    json_t *datatype, *shape;
    if (member(tensor, "datatype", JSON_STRING, true, &datatype, r->err) != GPUD_OK ||
        member(tensor, "shape", JSON_ARRAY, true, &shape, r->err) != GPUD_OK)
        return GPUD_INVALID;
    int64_t dims[GPUD_MAX_RANK];
    for (size_t axis = 0; axis < min_size(json_array_size(shape), GPUD_MAX_RANK); axis++) {
        const json_t *size = json_array_get(shape, axis);
        if (!json_is_integer(size))
            return error_set(r->err, GPUD_INVALID, "expected integers in \"shape\"");
        dims[axis] = json_integer_value(size);
    }
    return call_describe_input(r->call, input, json_string_value(datatype), json_array_size(shape),
                               dims, r->err);
}

static gpud_status take_binary(struct body_reader *r, json_int_t bytes, struct call_input *input)
{
    if ((size_t)bytes > r->binary_bytes)
        return error_set(r->err, GPUD_INVALID,
                         "binary_data_size is %lld, and %zu bytes are left after the JSON", bytes,
                         r->binary_bytes);
    input->data = r->binary;
    input->bytes = (size_t)bytes;
    r->binary += bytes;
    r->binary_bytes -= (size_t)bytes;
    return input->is_string ? strings_read(r->call, input, r->err) : GPUD_OK;
}

static gpud_status take_array(struct body_reader *r, const json_t *stand_in,
                              struct call_input *input)
{
    size_t offset = (size_t)json_integer_value(json_object_get(stand_in, ARRAY_OFFSET_KEY));
    if (offset == 0 || offset >= r->json_bytes)
        return error_set(r->err, GPUD_INVALID, "expected an array as \"data\"");
    size_t count = (size_t)shape_count(&input->shape);
    if (count > r->json_bytes - offset)
        return error_set(r->err, GPUD_INVALID, "its shape has %zu elements, and its data far fewer",
                         count);
    input->data = call_alloc(r->call, input->bytes, 1, r->err);
    if (!input->data)
        return r->err->status;
    return array_read(r->json + offset, r->json + r->json_bytes,
                      input->is_string ? GPUD_NO_DTYPE : input->dtype, input->data, count, r->err);
}

static gpud_status read_input(struct body_reader *r, const json_t *tensor, struct call_input *input)
{
    json_t *parameters, *size, *data = json_object_get(tensor, "data");
    gpud_status status = tensor_parameters(tensor, NULL, &parameters, r->err);
    if (status == GPUD_OK)
        status = read_type_and_shape(r, tensor, input);
    if (status == GPUD_OK)
        status = member(parameters, "binary_data_size", JSON_INTEGER, false, &size, r->err);
    if (status != GPUD_OK)
        return status;
    if (size && data && !json_is_null(data))
        return error_set(r->err, GPUD_INVALID, "it has both \"data\" and a binary_data_size");
    return size ? take_binary(r, json_integer_value(size), input) : take_array(r, data, input);
}

static gpud_status read_inputs(struct body_reader *r, const json_t *list)
{
    for (size_t i = 0; i < r->call->input_count; i++) {
        struct call_input *input = &r->call->inputs[i];
        const json_t *tensor = json_array_get(list, i);
        if (keep_string(r, tensor, "name", true, &input->name) != GPUD_OK)
            error_prefix(r->err, "input %zu", i);
        else if (read_input(r, tensor, input) != GPUD_OK)
            error_prefix(r->err, "input '%.128s'", input->name);
        else
            continue;
        return r->err->status;
    }
    if (r->binary_bytes > 0)
        return error_set(r->err, GPUD_INVALID, "%zu bytes after the JSON belong to no input",
                         r->binary_bytes);
    return GPUD_OK;
}

static gpud_status read_outputs(struct body_reader *r, const json_t *list)
{
    for (size_t i = 0; i < r->call->output_count; i++) {
        struct call_output *output = &r->call->outputs[i];
        json_t *parameters, *tensor = json_array_get(list, i);
        output->binary = r->call->binary_outputs;
        if (keep_string(r, tensor, "name", true, &output->name) != GPUD_OK ||
            tensor_parameters(tensor, output, &parameters, r->err) != GPUD_OK ||
            read_flag(parameters, "binary_data", &output->binary, r->err) != GPUD_OK) {
            error_prefix(r->err, "output %zu", i);
            return r->err->status;
        }
    }
    return GPUD_OK;
}

static gpud_status read_parameters(struct body_reader *r, json_t *parameters)
{
    gpud_status status =
        read_flag(parameters, "binary_data_output", &r->call->binary_outputs, r->err);
    for (void *item = json_object_iter(parameters); status == GPUD_OK && item;
         item = json_object_iter_next(parameters, item))
        status = parameter_read(r->call, parameter_at(item), r->err);
    return status;
}

static gpud_status read_request(struct body_reader *r, const json_t *request)
{
    json_t *inputs, *outputs, *parameters;
    if (member(request, "inputs", JSON_ARRAY, true, &inputs, r->err) != GPUD_OK ||
        member(request, "outputs", JSON_ARRAY, false, &outputs, r->err) != GPUD_OK ||
        member(request, "parameters", JSON_OBJECT, false, &parameters, r->err) != GPUD_OK ||
        keep_string(r, request, "id", false, &r->call->id) != GPUD_OK ||
        read_parameters(r, parameters) != GPUD_OK ||
        call_list_tensors(r->call, json_array_size(inputs), json_array_size(outputs), r->err) !=
            GPUD_OK ||
        read_outputs(r, outputs) != GPUD_OK)
        return r->err->status;
    return read_inputs(r, inputs);
}

static gpud_status read_json(struct body_reader *r)
{
    struct blob outline = {&r->call->client->budget, MAX_OUTLINE_BYTES};
    gpud_status status = arrays_set_aside(r->json, r->json_bytes, &outline, r->err);
    if (status != GPUD_OK) {
        error_prefix(r->err, "the JSON, without its tensors' data");
    } else {
        json_error_t failure;
        json_t *request = json_loadb(outline.data, outline.bytes, JSON_REJECT_DUPLICATES, &failure);
        status = request
                     ? read_request(r, request)
                     : error_set(r->err, GPUD_INVALID, "the body is not JSON: %s", failure.text);
        json_decref(request);
    }
    blob_free(&outline);
    return status;
}

gpud_status http_decode(struct oip_call *call, gpud_error *err)
{
    size_t declared = CONTAINER_OF(call, struct http_call, call)->request_json_bytes;
    struct blob *body = &call->body;
    if (declared != WHOLE_BODY && declared > body->bytes)
        return error_set(err, GPUD_INVALID, "%s is %zu, and the body has %zu bytes",
                         JSON_LENGTH_HEADER, declared, body->bytes);
    gpud_status status = blob_reserve(body, 0, err);
    if (status != GPUD_OK)
        return status;
    size_t json_bytes = json_bytes_of(call);
    struct body_reader reader = {
        call, body->data, json_bytes, body->data + json_bytes, body->bytes - json_bytes, err};
    if (declared != 0)
        return read_json(&reader);

    call->binary_outputs = true;
    status = call_list_tensors(call, 1, 0, err);
    return status == GPUD_OK ? take_binary(&reader, (json_int_t)body->bytes, call->inputs) : status;
}
