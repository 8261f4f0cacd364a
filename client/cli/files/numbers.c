#include "cli/files/numbers.h"

#include <stdlib.h>
#include <string.h>

static gpud_dtype type_of(const struct numbers *numbers)
{
    return numbers->floats ? GPUD_FLOAT64 : GPUD_INT64;
}

static bool make_room(struct numbers *numbers)
{
    if (numbers->count == numbers->capacity && !numbers->failed) {
        size_t capacity = max_size(2 * numbers->capacity, 256);
        void *data = reallocarray(numbers->data, capacity, sizeof(int64_t));
        numbers->failed = !data;
        if (data) {
            numbers->data = data;
            numbers->capacity = capacity;
        }
    }
    return !numbers->failed;
}

void numbers_add_int(struct numbers *numbers, int64_t value)
{
    if (numbers->floats)
        numbers_add_float(numbers, (double)value);
    else if (make_room(numbers))
        element_set_int(GPUD_INT64, numbers->data, numbers->count++, value);
}

void numbers_add_float(struct numbers *numbers, double value)
{
    for (size_t i = 0; !numbers->floats && i < numbers->count; i++)
        element_set_float(GPUD_FLOAT64, numbers->data, i,
                          element_get_float(GPUD_INT64, numbers->data, i));
    numbers->floats = true;
    if (make_room(numbers))
        element_set_float(GPUD_FLOAT64, numbers->data, numbers->count++, value);
}

gpud_status numbers_to_tensor(const struct numbers *numbers, const char *name,
                              const struct shape *shape, struct tensors *list, gpud_error *err)
{
    if (numbers->failed)
        return error_no_memory(err);
    gpud_tensor *tensor;
    gpud_status status = tensors_add(list, name, type_of(numbers), shape, &tensor, err);
    if (status == GPUD_OK && numbers->count > 0)
        memcpy(tensor->data, numbers->data, tensor->bytes);
    return status;
}

void numbers_free(struct numbers *numbers)
{
    free(numbers->data);
    *numbers = (struct numbers){0};
}
