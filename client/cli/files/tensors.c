#include "cli/files/tensors.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

gpud_status tensors_add(struct tensors *list, const char *name, gpud_dtype dtype,
                        const struct shape *shape, gpud_tensor **added, gpud_error *err)
{
    if (shape->rank > GPUD_MAX_RANK)
        return error_set(err, GPUD_INVALID, "%d axes are more than the %d that a tensor may have",
                         shape->rank, GPUD_MAX_RANK);
    gpud_tensor tensor = {.dtype = dtype, .rank = shape->rank};
    gpud_status status = shape_bytes(shape, dtype_size(dtype), &tensor.bytes, err);
    if (status != GPUD_OK)
        return status;
    memcpy(tensor.shape, shape->dims, (size_t)shape->rank * sizeof *tensor.shape);
    tensor.name = name ? region_strdup(&list->memory, name) : NULL;
    tensor.data = region_alloc(&list->memory, max_size(tensor.bytes, 1), 1);
    gpud_tensor *items = region_grow(&list->memory, list->items, list->count, sizeof *items);
    if ((name && !tensor.name) || !tensor.data || !items)
        return error_no_memory(err);
    list->items = items;
    *added = &items[list->count++];
    **added = tensor;
    return GPUD_OK;
}

const gpud_tensor *tensors_find(const struct tensors *list, const char *name)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].name && strcmp(list->items[i].name, name) == 0)
            return &list->items[i];
    return NULL;
}

void tensors_free(struct tensors *list)
{
    region_free(&list->memory);
    *list = (struct tensors){0};
}

struct shape tensor_shape(const gpud_tensor *tensor)
{
    struct shape shape = {.rank = tensor->rank};
    memcpy(shape.dims, tensor->shape, (size_t)tensor->rank * sizeof *tensor->shape);
    return shape;
}

size_t tensor_count(const gpud_tensor *tensor)
{
    struct shape shape = tensor_shape(tensor);
    return (size_t)shape_count(&shape);
}

static void format_float(struct label *label, gpud_dtype dtype, double value, int digits)
{
    for (int tried = digits == ALL_DIGITS ? 6 : digits; tried <= DBL_DECIMAL_DIG; tried++) {
        snprintf(label->chars, sizeof label->chars, "%.*g", tried, value);
        double element;
        element_set_float(dtype, &element, 0, strtod(label->chars, NULL));
        if (digits != ALL_DIGITS || element_get_float(dtype, &element, 0) == value)
            return;
    }
}

struct label element_label(const gpud_tensor *tensor, size_t index, int digits)
{
    struct label label = {"nan"};
    double value = element_get_float(tensor->dtype, tensor->data, index);
    int64_t integer = element_get_int(tensor->dtype, tensor->data, index);
    if (tensor->dtype == GPUD_BOOL)
        snprintf(label.chars, sizeof label.chars, "%s", integer ? "true" : "false");
    else if (tensor->dtype == GPUD_UINT64)
        snprintf(label.chars, sizeof label.chars, "%" PRIu64, (uint64_t)integer);
    else if (!dtype_is_float(tensor->dtype))
        snprintf(label.chars, sizeof label.chars, "%" PRId64, integer);
    else if (!isnan(value))
        format_float(&label, tensor->dtype, value, digits);
    return label;
}
