/* initializers.c: takes a model apart into its main graph's initializers and the rest, its
 * *skeleton*, and puts them together again. Fields that gpud does not read stay in the skeleton. */
#include <stdlib.h>
#include <string.h>

#include "common/suggest.h"
#include "onnx/reader.h"

static size_t tensor_bytes(const struct tensor *tensor)
{
    return (size_t)shape_count(&tensor->shape) * dtype_size(tensor->dtype);
}

gpud_status read_skeleton(struct onnx_reader *r, const Pb__Model *proto)
{
    struct onnx_model *model = r->model;
    Pb__Graph graph = *proto->graph;
    Pb__Model skeleton = *proto;
    skeleton.graph = &graph;
    graph.initializer = region_alloc(&r->temporary, graph.n_initializer, sizeof(Pb__Tensor *));
    Pb__Tensor *empty = region_alloc(&r->temporary, graph.n_initializer, sizeof *empty);
    if (!graph.initializer || !empty)
        return error_no_memory(r->err);
    for (size_t i = 0; i < graph.n_initializer; i++) {
        Pb__Tensor *full = proto->graph->initializer[i];
        pb__tensor__init(&empty[i]);
        empty[i].name = full->name;
        empty[i].has_data_type = true;
        empty[i].data_type = full->data_type;
        empty[i].n_dims = full->n_dims;
        empty[i].dims = full->dims;
        graph.initializer[i] = model->initializers[i].tensor ? &empty[i] : full;
    }
    model->skeleton.len = pb__model__get_packed_size(&skeleton);
    model->skeleton.data = region_alloc(&model->region, model->skeleton.len, 1);
    if (!model->skeleton.data)
        return error_no_memory(r->err);
    pb__model__pack(&skeleton, model->skeleton.data);
    return GPUD_OK;
}

/* Gives initializer i a copy of `values[i]` or, if either is NULL, of the model's own value. */
static gpud_status flesh_out(const struct onnx_model *model, const void *const *values,
                             struct decoder *decoder, Pb__Model **out, gpud_error *err)
{
    void *proto = NULL;
    gpud_status status =
        decoder_unpack(decoder, &pb__model__descriptor, model->skeleton, &proto, err);
    *out = proto;
    for (size_t i = 0; status == GPUD_OK && i < model->initializer_count; i++) {
        const struct tensor *tensor = model->initializers[i].tensor;
        size_t bytes = tensor ? tensor_bytes(tensor) : 0;
        if (bytes == 0)
            continue;
        uint8_t *copy = decoder_alloc(decoder, bytes);
        if (!copy)
            return error_no_memory(err);
        memcpy(copy, values && values[i] ? values[i] : tensor->data, bytes);
        (*out)->graph->initializer[i]->has_raw_data = true;
        (*out)->graph->initializer[i]->raw_data = (ProtobufCBinaryData){bytes, copy};
    }
    return status;
}

gpud_status onnx_write(const struct onnx_model *model, void **data, size_t *bytes, gpud_error *err)
{
    struct decoder decoder = {.budget_bytes = SIZE_MAX};
    Pb__Model *proto;
    gpud_status status = flesh_out(model, NULL, &decoder, &proto, err);
    *bytes = status == GPUD_OK ? pb__model__get_packed_size(proto) : 0;
    if (*bytes > MAX_MODEL_BYTES)
        status = error_set(err, GPUD_UNSUPPORTED, "one ONNX file cannot hold %s",
                           bytes_label(*bytes).chars);
    *data = status == GPUD_OK ? malloc(*bytes + 1) : NULL;
    if (*data)
        pb__model__pack(proto, *data);
    else if (status == GPUD_OK)
        status = error_no_memory(err);
    decoder_release(&decoder, proto);
    return status;
}

static gpud_status refuse_name(const struct onnx_model *model, const char *name, gpud_error *err)
{
    struct suggestion nearest = {.typed = name};
    for (size_t i = 0; i < model->initializer_count; i++)
        suggestion_offer(&nearest, model->initializers[i].name);
    if (!nearest.best)
        return error_set(err, GPUD_INVALID, "no initializer is named '%.200s'", name);
    return error_set(err, GPUD_INVALID,
                     "no initializer is named '%.200s'; the nearest of %zu is '%.200s'", name,
                     model->initializer_count, nearest.best);
}

static gpud_status check_weight(const struct tensor *tensor, const struct named_tensor *given,
                                gpud_error *err)
{
    if (!tensor)
        return error_set(err, GPUD_UNSUPPORTED, "initializer '%.200s' has a type that gpud lacks",
                         given->name);
    if (tensor->dtype == given->dtype && shape_equal(&tensor->shape, &given->shape))
        return GPUD_OK;
    return error_set(err, GPUD_INVALID, "initializer '%.200s': expected %s %s, got %s %s",
                     given->name, dtype_name(tensor->dtype), shape_label(&tensor->shape).chars,
                     dtype_name(given->dtype), shape_label(&given->shape).chars);
}

static gpud_status check_complete(const struct onnx_model *model, const void *const *values,
                                  gpud_error *err)
{
    const struct initializer *first = NULL;
    size_t missing = 0;
    for (size_t i = model->initializer_count; i-- > 0;) {
        const struct tensor *tensor = model->initializers[i].tensor;
        if (!values[i] && tensor && dtype_is_float(tensor->dtype)) {
            first = &model->initializers[i];
            missing++;
        }
    }
    if (!first)
        return GPUD_OK;
    return error_set(err, GPUD_INVALID, "initializer '%.200s' (%s %s) is missing, of %zu in all",
                     first->name, dtype_name(first->tensor->dtype),
                     shape_label(&first->tensor->shape).chars, missing);
}

/* Fills `values`, which has a place for each initializer. */
static gpud_status match_weights(const struct onnx_model *model, const struct named_tensor *weights,
                                 size_t count, const void **values, gpud_error *err)
{
    struct names places = {0};
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < model->initializer_count; i++) {
        if (!names_set(&places, model->initializers[i].name, &values[i]))
            status = error_no_memory(err);
    }
    for (size_t i = 0; status == GPUD_OK && i < count; i++) {
        const void **place = names_find(&places, weights[i].name);
        if (!place)
            status = refuse_name(model, weights[i].name, err);
        else if (*place)
            status = error_set(err, GPUD_INVALID, "initializer '%.200s' is given twice",
                               weights[i].name);
        else
            status = check_weight(model->initializers[place - values].tensor, &weights[i], err);
        if (status == GPUD_OK)
            *place = weights[i].data;
    }
    names_free(&places);
    return status == GPUD_OK ? check_complete(model, values, err) : status;
}

gpud_status onnx_replace_weights(const struct onnx_model *model, const struct named_tensor *weights,
                                 size_t count, struct onnx_model **out, gpud_error *err)
{
    const void **values = calloc(model->initializer_count + 1, sizeof *values);
    if (!values)
        return error_no_memory(err);
    struct onnx_reader r = {.err = err};
    Pb__Model *proto = NULL;
    gpud_status status = match_weights(model, weights, count, values, err);
    if (status == GPUD_OK)
        status = reader_begin(&r, model->content_bytes);
    if (status == GPUD_OK)
        status = flesh_out(model, values, &r.model->decoder, &proto, err);
    free((void *)values);
    return reader_end(&r, status, proto, out);
}
