#include "cli/adapt.h"

#include <math.h>
#include <string.h>

/* Beyond this, a float64 may not be the integer that was meant. */
#define MAX_EXACT_FLOAT 0x1p53

static bool fits(const struct shape *shape, const struct shape *declared)
{
    if (shape->rank != declared->rank)
        return false;
    for (int axis = 0; axis < shape->rank; axis++)
        if (declared->dims[axis] >= 0 && declared->dims[axis] != shape->dims[axis])
            return false;
    return true;
}

static struct shape with_batch_axis(const struct shape *shape, const struct shape *declared)
{
    for (int axis = 0; shape->rank + 1 == declared->rank && axis < declared->rank; axis++) {
        struct shape longer = {.rank = declared->rank};
        for (int i = 0; i < longer.rank; i++)
            longer.dims[i] = i == axis ? 1 : shape->dims[i - (i > axis)];
        if (fits(&longer, declared))
            return longer;
    }
    return *shape;
}

/* Makes the axes from `from` on hold `count` elements, where at most one of them is dynamic. */
static bool spread(struct shape *shape, int from, int64_t count)
{
    int64_t fixed = 1, *dynamic = NULL;
    for (int axis = from; axis < shape->rank; axis++) {
        int64_t *size = &shape->dims[axis];
        if (*size < 0 ? dynamic != NULL : __builtin_mul_overflow(fixed, *size, &fixed))
            return false;
        dynamic = *size < 0 ? size : dynamic;
    }
    if (fixed == 0 || count % fixed != 0)
        return false;
    if (dynamic)
        *dynamic = count / fixed;
    return dynamic || count == fixed;
}

static struct shape shape_for_table(const struct shape *table, const struct shape *declared)
{
    int64_t rows = table->dims[0], columns = table->dims[1];
    if (fits(table, declared))
        return *table;

    /* Each row is an example. */
    struct shape shape = *declared;
    bool batched = declared->rank > 1 && (declared->dims[0] < 0 || declared->dims[0] == 1);
    if (batched && spread(&shape, 1, columns)) {
        shape.dims[0] = rows;
        return shape;
    }

    /* The table is one example: a list of its elements, or the picture of its last two axes. */
    shape = *declared;
    if (batched)
        shape.dims[0] = 1;
    bool picture = shape.rank >= 2 && shape.dims[shape.rank - 1] == columns &&
                   shape.dims[shape.rank - 2] == rows;
    if ((rows == 1 || columns == 1 || picture) && spread(&shape, 0, rows * columns))
        return shape;
    return *table;
}

struct shape adapt_shape(struct shape given, bool table, const struct port *port)
{
    if (port->any_rank)
        return given;
    return table ? shape_for_table(&given, &port->shape) : with_batch_axis(&given, &port->shape);
}

/* Returns false if the value does not survive. */
static bool convert(const gpud_tensor *from, gpud_tensor *to, size_t i)
{
    double value = element_get_float(from->dtype, from->data, i);
    if (dtype_is_float(to->dtype)) {
        element_set_float(to->dtype, to->data, i, value);
        return !isfinite(value) || isfinite(element_get_float(to->dtype, to->data, i));
    }
    if (dtype_is_float(from->dtype) && !(fabs(value) < MAX_EXACT_FLOAT))
        return false;
    element_set_int(to->dtype, to->data, i, element_get_int(from->dtype, from->data, i));
    return element_get_float(to->dtype, to->data, i) == value;
}

gpud_status adapt_input(const gpud_tensor *given, bool table, const struct port *port,
                        struct tensors *inputs, gpud_error *err)
{
    struct shape shape = adapt_shape(tensor_shape(given), table, port);
    gpud_tensor *input;
    gpud_status status = tensors_add(inputs, port->name, port->dtype, &shape, &input, err);
    if (status != GPUD_OK)
        return status;
    if (given->dtype == port->dtype) {
        memcpy(input->data, given->data, input->bytes);
        return GPUD_OK;
    }
    for (size_t i = 0, count = tensor_count(input); i < count; i++)
        if (!convert(given, input, i))
            return error_set(err, GPUD_INVALID,
                             "input '%s': expected %s, got %s, and element %zu is %s, which does "
                             "not convert exactly",
                             port->name, dtype_name(port->dtype), dtype_name(given->dtype), i,
                             element_label(given, i, ALL_DIGITS).chars);
    return GPUD_OK;
}
