#include "server/oip/classify.h"

#include <endian.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "device/plans/model.h"
#include "server/oip/strings.h"

#define SORT_NS_PER_ELEMENT 300

struct class_row {
    gpud_dtype dtype;
    const char *elements;
};

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* Highest first, with NaN last and ties in their order. */
static int compare_classes(const void *first, const void *second, void *context)
{
    const struct class_row *row = context;
    size_t i = *(const size_t *)first, k = *(const size_t *)second;
    int order;
    if (dtype_is_float(row->dtype)) {
        double a = element_get_float(row->dtype, row->elements, i);
        double b = element_get_float(row->dtype, row->elements, k);
        order = isnan(a) || isnan(b) ? !isnan(b) - !isnan(a) : COMPARE(b, a);
    } else {
        int64_t a = element_get_int(row->dtype, row->elements, i);
        int64_t b = element_get_int(row->dtype, row->elements, k);
        order = row->dtype == GPUD_UINT64 ? COMPARE((uint64_t)b, (uint64_t)a) : COMPARE(b, a);
    }
    return order ? order : COMPARE(i, k);
}

static gpud_status put_class(struct blob *out, const struct class_row *row, size_t index,
                             const json_t *labels, gpud_error *err)
{
    char text[DBL_MAX_10_EXP + 64];
    const json_t *label = json_array_get(labels, index);
    size_t label_bytes = json_string_length(label);
    const char *colon = label_bytes ? ":" : "";
    int64_t whole = element_get_int(row->dtype, row->elements, index);
    int bytes =
        dtype_is_float(row->dtype)
            ? snprintf(text, sizeof text, "%f:%zu%s",
                       element_get_float(row->dtype, row->elements, index), index, colon)
        : row->dtype == GPUD_UINT64
            ? snprintf(text, sizeof text, "%" PRIu64 ":%zu%s", (uint64_t)whole, index, colon)
            : snprintf(text, sizeof text, "%" PRId64 ":%zu%s", whole, index, colon);
    uint32_t length = htole32((uint32_t)((size_t)bytes + label_bytes));
    gpud_status status = blob_append(out, &length, sizeof length, err);
    if (status == GPUD_OK)
        status = blob_append(out, text, (size_t)bytes, err);
    if (status == GPUD_OK && label_bytes)
        status = blob_append(out, json_string_value(label), label_bytes, err);
    return status;
}

static gpud_status classify_output(struct oip_call *call, const struct call_output *wanted,
                                   struct request_output *output, gpud_error *err)
{
    bool has_rows = call->has_batch_axis && output->shape.rank > 0;
    size_t rows = has_rows ? (size_t)output->shape.dims[0] : 1;
    size_t width = (size_t)shape_span(&output->shape, has_rows, output->shape.rank);
    size_t count = min_size(wanted->class_count, width), start = call->classes.bytes;
    size_t *order = call_alloc(call, rows ? width : 0, sizeof *order, err);
    gpud_status status = order ? blob_reserve(&call->classes, 0, err) : err->status;
    for (size_t r = 0; order && status == GPUD_OK && count > 0 && r < rows; r++) {
        struct class_row row = {output->dtype,
                                output->span.host + r * width * dtype_size(output->dtype)};
        for (size_t i = 0; i < width; i++)
            order[i] = i;
        qsort_r(order, width, sizeof *order, compare_classes, &row);
        for (size_t i = 0; status == GPUD_OK && i < count; i++)
            status = put_class(&call->classes, &row, order[i], wanted->labels, err);
    }
    output->shape = has_rows ? SHAPE((int64_t)rows, (int64_t)count) : SHAPE((int64_t)count);
    output->span.bytes = call->classes.bytes - start;
    return status;
}

static gpud_status classify(struct oip_call *call, gpud_error *err)
{
    for (size_t i = 0; i < call->output_count; i++) {
        const struct call_output *wanted = &call->outputs[i];
        struct request_output *output = &call->request.outputs[i];
        gpud_status status = GPUD_OK;
        if (wanted->is_string)
            status =
                strings_write(call, &call->string_source->source->signature.strings, output, err);
        else if (wanted->class_count)
            status = classify_output(call, wanted, output, err);
        if (status != GPUD_OK) {
            error_prefix(err, "the %s of output '%s'", wanted->is_string ? "strings" : "classes",
                         wanted->name);
            return status;
        }
    }
    /* The blob has stopped moving. */
    for (size_t i = 0, offset = 0; i < call->output_count; i++) {
        if (call_output_is_text(&call->outputs[i])) {
            call->request.outputs[i].span.host = call->classes.data + offset;
            offset += call->request.outputs[i].span.bytes;
        }
    }
    return GPUD_OK;
}

static uint64_t effort_ns(const struct oip_call *call)
{
    uint64_t elements = 0;
    for (size_t i = 0; i < call->output_count; i++)
        elements += call_output_is_text(&call->outputs[i])
                        ? (uint64_t)shape_count(&call->request.outputs[i].shape)
                        : 0;
    return elements * SORT_NS_PER_ELEMENT;
}

const struct call_step classification = {effort_ns, classify};
