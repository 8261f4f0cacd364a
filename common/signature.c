#include "common/signature.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct label port_label(const struct port *port)
{
    struct label label;
    const size_t room = sizeof label.chars - 2;
    size_t length = (size_t)snprintf(label.chars, room, "%s %s", port_type_name(port),
                                     port->any_rank ? "[..." : "[");
    for (int axis = 0; !port->any_rank && axis < port->shape.rank && length < room; axis++) {
        char size[24];
        snprintf(size, sizeof size, "%" PRId64, port->shape.dims[axis]);
        const char *name = port->axis_names[axis] ? port->axis_names[axis] : "?";
        length += (size_t)snprintf(label.chars + length, room - length, "%s%.24s", axis ? ", " : "",
                                   port->shape.dims[axis] < 0 ? name : size);
    }
    memcpy(label.chars + min_size(length, room - 1), "]", 2);
    return label;
}

bool port_is_fixed(const struct port *port)
{
    for (int axis = 0; axis < port->shape.rank; axis++) {
        if (port->shape.dims[axis] < 0)
            return false;
    }
    return !port->any_rank;
}

static bool shape_fits(const struct port *port, const struct shape *shape, struct fit fit)
{
    if (port->any_rank)
        return true;
    int added = fit.stacking == STACK_NEW_AXIS;
    if (shape->rank != port->shape.rank + added)
        return false;
    if (fit.stacking != STACK_NONE && shape->dims[0] != fit.units)
        return false;
    for (int axis = fit.stacking == STACK_FIRST_AXIS; axis < port->shape.rank; axis++) {
        if (port->shape.dims[axis] >= 0 && port->shape.dims[axis] != shape->dims[axis + added])
            return false;
    }
    return true;
}

/* The stacking that the first input asks for, if the model allows it. */
static struct fit find_stacking(const struct signature *signature, const struct shape *first)
{
    const struct fit plain = {1, STACK_NONE};
    if (first->rank == 0 || first->dims[0] < 1 || shape_fits(&signature->inputs[0], first, plain))
        return plain;
    struct fit fit = {first->dims[0], first->rank > signature->inputs[0].shape.rank
                                          ? STACK_NEW_AXIS
                                          : STACK_FIRST_AXIS};
    for (size_t i = 0; i < signature->input_count; i++) {
        const struct port *port = &signature->inputs[i];
        if (!port_is_fixed(port))
            return plain;
        if (fit.stacking == STACK_FIRST_AXIS && (port->shape.rank == 0 || port->shape.dims[0] != 1))
            return plain;
    }
    return fit;
}

gpud_status signature_check(const struct signature *signature, const struct argument *arguments,
                            struct fit *fit, gpud_error *err)
{
    *fit = (struct fit){1, STACK_NONE};
    for (size_t i = 0; i < signature->input_count; i++) {
        const struct port *port = &signature->inputs[i];
        const struct argument *argument = &arguments[i];
        size_t bytes;
        if (shape_bytes(&argument->shape, 1, &bytes, err) != GPUD_OK) {
            error_prefix(err, "input '%s'", port->name);
            return GPUD_INVALID;
        }
        if (i == 0)
            *fit = find_stacking(signature, &argument->shape);
        if (argument->dtype == port->dtype && shape_fits(port, &argument->shape, *fit))
            continue;

        char stacked[64] = "";
        if (i > 0 && fit->stacking != STACK_NONE)
            snprintf(stacked, sizeof stacked, " stacked %" PRId64 " times like the first input",
                     fit->units);
        return error_set(err, GPUD_INVALID, "input '%s': expected %s%s, got %s %s", port->name,
                         port_label(port).chars, stacked, dtype_name(argument->dtype),
                         shape_label(&argument->shape).chars);
    }
    return GPUD_OK;
}
