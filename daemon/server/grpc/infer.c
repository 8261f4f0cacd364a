/* ModelInfer and ModelStreamInfer. */
#include <inttypes.h>

#include "oip.pb-c.h"
#include "server/grpc/methods.h"
#include "server/oip/datatype.h"
#include "server/oip/parameters.h"
#include "server/oip/strings.h"

#define UNPACK_NS_PER_BYTE 2

/* Unpacking makes eight bytes of a one-byte number, and more of an empty message. */
#define MAX_UNPACKED_FACTOR 16
#define UNPACKED_SLACK_BYTES (256 * KIB)

struct grpc_call {
    struct oip_call call;
    bool streams;
};

/* ---- Decoding ---- */

static void *allocate(void *argument, size_t bytes)
{
    struct oip_call *call = argument;
    gpud_error *err = &call->request.error;
    if (call->charged_bytes + bytes <=
        MAX_UNPACKED_FACTOR * call->body.bytes + UNPACKED_SLACK_BYTES)
        return call_alloc(call, bytes, 1, err);
    error_format(err, GPUD_INVALID, "a message of %zu bytes has too many parts", call->body.bytes);
    return NULL;
}

static void keep(void *argument, void *memory)
{
    (void)argument;
    (void)memory;
}

static struct parameter parameter_of(const Oip__Parameter *parameter)
{
    const Oip__Parameter__Value *value = parameter->value;
    switch (value ? value->kind_case : OIP__PARAMETER__VALUE__KIND__NOT_SET) {
    case OIP__PARAMETER__VALUE__KIND_FLAG:
        return (struct parameter){parameter->key, .is_flag = true, .value = value->flag != 0};
    case OIP__PARAMETER__VALUE__KIND_INTEGER:
        return (struct parameter){parameter->key, value->integer >= 0,
                                  .value = (uint64_t)value->integer};
    case OIP__PARAMETER__VALUE__KIND_COUNT:
        return (struct parameter){parameter->key, true, .value = value->count};
    case OIP__PARAMETER__VALUE__KIND_TEXT:
        return (struct parameter){parameter->key, .text = value->text};
    default:
        return (struct parameter){parameter->key};
    }
}

static gpud_status read_parameters(struct oip_call *call, const Oip__InferRequest *request,
                                   gpud_error *err)
{
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < request->n_parameters; i++)
        status = parameter_read(call, parameter_of(request->parameters[i]), err);
    return status;
}

static gpud_status read_tensor_parameters(struct call_output *output,
                                          Oip__Parameter *const *parameters, size_t count,
                                          gpud_error *err)
{
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < count; i++)
        status = parameter_read_for_tensor(output, parameter_of(parameters[i]), err);
    return status;
}

struct elements {
    const char *field;
    gpud_dtype dtype;
    void *items;
    size_t count;
};

static struct elements elements_for(const Oip__Contents *c, gpud_dtype dtype)
{
    bool is_wide = dtype_size(dtype) == 8;
    switch (dtype_kind(dtype)) {
    case KIND_BOOL:
        return (struct elements){"bool", GPUD_INT32, c->bools, c->n_bools};
    case KIND_SIGNED:
        return is_wide ? (struct elements){"int64", dtype, c->int64s, c->n_int64s}
                       : (struct elements){"int", GPUD_INT32, c->int32s, c->n_int32s};
    case KIND_UNSIGNED:
        return is_wide ? (struct elements){"uint64", dtype, c->uint64s, c->n_uint64s}
                       : (struct elements){"uint", GPUD_UINT32, c->uint32s, c->n_uint32s};
    default:
        return is_wide ? (struct elements){"fp64", dtype, c->doubles, c->n_doubles}
                       : (struct elements){"fp32", GPUD_FLOAT32, c->floats, c->n_floats};
    }
}

/* Small integers come as 32 bits, and are narrowed where they lie. */
static gpud_status read_contents(const Oip__Contents *contents, struct call_input *input,
                                 gpud_error *err)
{
    static const Oip__Contents nothing = OIP__CONTENTS__INIT;
    struct elements given = elements_for(contents ? contents : &nothing, input->dtype);
    size_t count = (size_t)shape_count(&input->shape);
    if (dtype_is_half(input->dtype) && count > 0)
        return error_set(err, GPUD_INVALID, "%s can come only in raw_input_contents",
                         datatype_name(input->dtype));
    if (given.count != count)
        return error_set(err, GPUD_INVALID, "its shape has %zu elements, and its %s_contents %zu",
                         count, given.field, given.count);
    input->data = given.items;
    for (size_t i = 0; given.dtype != input->dtype && i < count; i++) {
        int64_t value = element_get_int(given.dtype, given.items, i);
        element_set_int(input->dtype, input->data, i, value);
        if (element_get_int(input->dtype, input->data, i) != value)
            return error_set(err, GPUD_INVALID, "element %zu: expected %s, got %" PRId64, i,
                             datatype_name(input->dtype), value);
    }
    return GPUD_OK;
}

static gpud_status read_strings(struct oip_call *call, const Oip__Contents *contents,
                                struct call_input *input, gpud_error *err)
{
    const size_t count = (size_t)shape_count(&input->shape),
                 given = contents ? contents->n_strings : 0;
    if (given != count)
        return error_set(err, GPUD_INVALID,
                         "its shape has %zu elements, and its bytes_contents %zu", count, given);
    int64_t *codes = input->data = call_alloc(call, count, sizeof *codes, err);
    for (size_t i = 0; codes && i < given; i++)
        codes[i] = string_code((const char *)contents->strings[i].data, contents->strings[i].len);
    return codes ? GPUD_OK : err->status;
}

static gpud_status read_input(struct oip_call *call, const Oip__InferRequest *request, size_t index,
                              gpud_error *err)
{
    const Oip__Tensor *tensor = request->inputs[index];
    struct call_input *input = &call->inputs[index];
    input->name = tensor->name;
    gpud_status status =
        read_tensor_parameters(NULL, tensor->parameters, tensor->n_parameters, err);
    if (status == GPUD_OK)
        status =
            call_describe_input(call, input, tensor->datatype, tensor->n_shape, tensor->shape, err);
    if (status == GPUD_OK && index < request->n_raw_input_contents) {
        input->data = request->raw_input_contents[index].data;
        input->bytes = request->raw_input_contents[index].len;
        status = input->is_string ? strings_read(call, input, err) : GPUD_OK;
    } else if (status == GPUD_OK) {
        status = input->is_string ? read_strings(call, tensor->contents, input, err)
                                  : read_contents(tensor->contents, input, err);
    }
    if (status != GPUD_OK)
        error_prefix(err, "input '%.128s'", input->name);
    if (input->bytes == 0)
        input->data = input; /* Not read, but not NULL. */
    return status;
}

static gpud_status read_request(struct oip_call *call, const Oip__InferRequest *request,
                                gpud_error *err)
{
    call->model = request->model_name;
    call->version = request->model_version;
    call->id = request->id;
    gpud_status status = read_parameters(call, request, err);
    if (status == GPUD_OK)
        status = call_list_tensors(call, request->n_inputs, request->n_outputs, err);
    for (size_t i = 0; status == GPUD_OK && i < call->output_count; i++) {
        const Oip__InferRequest__Output *output = request->outputs[i];
        call->outputs[i].name = output->name;
        status = read_tensor_parameters(&call->outputs[i], output->parameters, output->n_parameters,
                                        err);
    }
    for (size_t i = 0; status == GPUD_OK && i < call->input_count; i++)
        status = read_input(call, request, i, err);
    size_t raw_count = request->n_raw_input_contents;
    if (status == GPUD_OK && raw_count > 0 && raw_count != call->input_count)
        return error_set(err, GPUD_INVALID, "%zu inputs have %zu raw_input_contents",
                         call->input_count, raw_count);
    return status;
}

static uint64_t decode_effort_ns(const struct oip_call *call)
{
    return call->body.bytes * UNPACK_NS_PER_BYTE;
}

static gpud_status decode(struct oip_call *call, gpud_error *err)
{
    ProtobufCAllocator allocator = {allocate, keep, call};
    size_t bytes = call->body.bytes;
    const Oip__InferRequest *request =
        oip__infer_request__unpack(&allocator, bytes, (uint8_t *)call->body.data);
    blob_free(&call->body);
    if (request)
        return read_request(call, request, err);
    if (err->status != GPUD_OK)
        return err->status;
    return error_set(err, GPUD_INVALID, "a message of %zu bytes is not a ModelInferRequest", bytes);
}

/* ---- Encoding ---- */

/* `failure` is NULL or UTF-8, and only for a streaming call. */
static gpud_status pack(struct oip_call *call, Oip__InferResponse response, const char *failure,
                        gpud_error *err)
{
    const struct grpc_call *own = CONTAINER_OF(call, struct grpc_call, call);
    response.id = (char *)call->id;
    if (!own->streams)
        return message_pack(&response.base, &call->reply, err);

    Oip__Parameter__Value yes = OIP__PARAMETER__VALUE__INIT;
    yes.kind_case = OIP__PARAMETER__VALUE__KIND_FLAG;
    yes.flag = true;
    Oip__Parameter is_final = OIP__PARAMETER__INIT, *parameters[] = {&is_final};
    is_final.key = "triton_final_response";
    is_final.value = &yes;
    response.parameters = parameters;
    response.n_parameters = ARRAY_LEN(parameters);
    Oip__StreamResponse wrapped = OIP__STREAM_RESPONSE__INIT;
    wrapped.error_message = (char *)failure;
    wrapped.infer_response = &response;
    return message_pack(&wrapped.base, &call->reply, err);
}

static uint64_t encode_effort_ns(const struct oip_call *call)
{
    return call->output_data.bytes;
}

static gpud_status encode(struct oip_call *call, gpud_error *err)
{
    Oip__Tensor tensors[MAX_PORTS], *pointers[MAX_PORTS];
    ProtobufCBinaryData contents[MAX_PORTS];
    for (size_t i = 0; i < call->output_count; i++) {
        struct request_output *output = &call->request.outputs[i];
        Oip__Tensor *tensor = pointers[i] = &tensors[i];
        oip__tensor__init(tensor);
        tensor->name = (char *)call->outputs[i].name;
        tensor->datatype = (char *)call_output_datatype(call, i);
        tensor->n_shape = (size_t)output->shape.rank;
        tensor->shape = output->shape.dims;
        contents[i] = (ProtobufCBinaryData){output->span.bytes, (uint8_t *)output->span.host};
    }
    Oip__InferResponse response = OIP__INFER_RESPONSE__INIT;
    response.model_name = (char *)call->model;
    response.model_version = call->answering_version;
    response.n_outputs = response.n_raw_output_contents = call->output_count;
    response.outputs = pointers;
    response.raw_output_contents = contents;
    gpud_status status = pack(call, response, NULL, err);
    blob_free(&call->output_data);
    return status;
}

/* ---- Starting and ending ---- */

static bool pack_failure(struct oip_call *call)
{
    static const Oip__InferResponse empty = OIP__INFER_RESPONSE__INIT;
    text_mend_utf8(call->request.error.message);
    return pack(call, empty, call->request.error.message, NULL) == GPUD_OK;
}

static void deliver(struct oip_call *call)
{
    struct turn *turn = call->owner;
    bool carries_errors = turn->stream->method->streams && !turn->stream->ends_on_error;
    if (call->request.error.status == GPUD_OK || (carries_errors && pack_failure(call)))
        turn_reply(turn, &call->reply);
    else
        turn_fail(turn, &call->request.error);
}

void method_infer(struct turn *turn, struct blob *message, enum encoding encoding)
{
    static const struct call_ops ops = {
        sizeof(struct grpc_call), {decode_effort_ns, decode}, {encode_effort_ns, encode}, deliver};
    const struct stream *stream = turn->stream;
    gpud_error err;
    if (call_new(&ops, stream->session->client, &turn->call, &err) != GPUD_OK) {
        turn_fail(turn, &err);
        return;
    }
    struct oip_call *call = turn->call;
    CONTAINER_OF(call, struct grpc_call, call)->streams = stream->method->streams;
    call->owner = turn;
    call->body = blob_move(message);
    call->encoding = encoding;
    call->deadline_ns = stream->deadline_ns;
    call_start(call);
}
