#include "cli/inputs.h"

#include <math.h>
#include <stdlib.h>

/* For a dynamic axis other than the rows'. Image networks want multiples of 32. */
#define MADE_UP_SIZE 64

/* The first dynamic axis is taken for the rows. A port whose first axis is 1 has none. */
static int row_axis(const struct port *port)
{
    for (int axis = 0; axis < port->shape.rank && port->shape.dims[0] != 1; axis++)
        if (port->shape.dims[axis] < 0)
            return axis;
    return -1;
}

static enum stacking choose_stacking(const struct signature *model, int64_t rows)
{
    enum stacking stacking = STACK_FIRST_AXIS;
    for (size_t i = 0; i < model->input_count; i++) {
        const struct port *port = &model->inputs[i];
        if (rows == 1 || row_axis(port) >= 0)
            return STACK_NONE;
        if (port->shape.rank == 0 || port->shape.dims[0] != 1)
            stacking = STACK_NEW_AXIS;
    }
    return stacking;
}

static struct shape made_up_shape(const struct port *port, enum stacking stacking, int64_t rows)
{
    struct shape shape = {.rank = stacking == STACK_NEW_AXIS};
    for (int axis = 0; axis < port->shape.rank; axis++) {
        int64_t size = port->shape.dims[axis];
        shape.dims[shape.rank++] = axis == row_axis(port) ? rows : size < 0 ? MADE_UP_SIZE : size;
    }
    if (stacking != STACK_NONE)
        shape.dims[0] = rows;
    return shape;
}

gpud_status inputs_make_up(const struct signature *model, int64_t rows, struct tensors *inputs,
                           gpud_error *err)
{
    unsigned short seed[3] = {1, 2, 3};
    enum stacking stacking = choose_stacking(model, rows);
    for (size_t i = 0; i < model->input_count; i++) {
        const struct port *port = &model->inputs[i];
        if (port->any_rank)
            return error_set(err, GPUD_INVALID, "input '%s' declares no shape; give it a file",
                             port->name);
        struct shape shape = made_up_shape(port, stacking, rows);
        gpud_tensor *input;
        gpud_status status = tensors_add(inputs, port->name, port->dtype, &shape, &input, err);
        if (status != GPUD_OK)
            return status;
        for (size_t e = 0, count = tensor_count(input); e < count; e++) {
            double radius = sqrt(-2 * log(1 - erand48(seed)));
            double normal = radius * cos(2 * M_PI * erand48(seed));
            element_set_float(port->dtype, input->data, e,
                              dtype_is_float(port->dtype) ? normal : normal > 0);
        }
    }
    return GPUD_OK;
}
