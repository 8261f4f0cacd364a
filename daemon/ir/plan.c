#include "ir/plan.h"

#include <string.h>

/* `*rows` is 0 until an input has set it. */
static bool shape_matches(const struct plan_port *port, const struct shape *shape, int64_t *rows)
{
    if (shape->rank != port->shape.rank)
        return false;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t size = shape->dims[axis];
        if (axis == port->row_axis && *rows == 0)
            *rows = max_i64(size, 1);
        if (size != (axis == port->row_axis ? *rows : port->shape.dims[axis]))
            return false;
    }
    return true;
}

bool plan_match(const struct plan *plan, const struct argument *arguments, struct fit *fit)
{
    bool stacked = fit->stacking != STACK_NONE;
    int64_t rows = 0;
    for (size_t i = 0; i < plan->signature->input_count; i++) {
        const struct plan_port *port = &plan->inputs[i];
        /* A stacked call's shapes are the declared ones, which every plan of its model has. */
        if (!stacked && !shape_matches(port, &arguments[i].shape, &rows))
            return false;
        if (port->key && stacked && fit->units > 1)
            return false;
        if (port->key &&
            (!arguments[i].data || memcmp(port->key, arguments[i].data, port->unit_bytes) != 0))
            return false;
    }
    if (!stacked)
        fit->units = max_i64(rows, 1);
    return true;
}

struct shape plan_output_shape(const struct plan *plan, size_t output, struct fit fit)
{
    const struct plan_port *port = &plan->outputs[output];
    struct shape shape = port->shape;
    if (port->row_axis >= 0) {
        shape.dims[port->row_axis] *= fit.units;
    } else if (port->shared || fit.stacking == STACK_NONE) {
        return shape;
    } else if (fit.stacking == STACK_FIRST_AXIS && shape.rank > 0 && shape.dims[0] == 1) {
        shape.dims[0] = fit.units;
    } else {
        memmove(shape.dims + 1, shape.dims, (size_t)shape.rank++ * sizeof(int64_t));
        shape.dims[0] = fit.units;
    }
    return shape;
}

size_t plan_port_bytes(const struct plan_port *port, int64_t units)
{
    size_t bytes;
    if (port->shared)
        return port->unit_bytes;
    return __builtin_mul_overflow(port->unit_bytes, units, &bytes) ? SIZE_MAX : bytes;
}

bool plan_port_is_dense(const struct plan_port *port)
{
    return port->outer == 1 && !port->shared;
}

static void copy_units(const struct plan_port *port, char *tensor, char *batch, int64_t units,
                       int64_t first, int64_t count, bool packing)
{
    if (port->unit_bytes == 0)
        return;
    size_t piece_bytes = port->unit_bytes / (size_t)port->outer;
    int64_t pieces = count * port->outer;
    if (plan_port_is_dense(port)) {
        tensor += (size_t)first * piece_bytes;
        memcpy(packing ? batch : tensor, packing ? tensor : batch, (size_t)count * piece_bytes);
        return;
    }
    for (int64_t piece = 0; piece < pieces; piece++, batch += piece_bytes) {
        int64_t unit = first + piece / port->outer;
        int64_t place = port->shared ? 0 : piece % port->outer * units + unit;
        char *at = tensor + (size_t)place * piece_bytes;
        if (packing)
            memcpy(batch, at, piece_bytes);
        else if (!port->shared || unit == 0)
            memcpy(at, batch, piece_bytes);
    }
}

void plan_port_pack(const struct plan_port *port, const void *tensor, int64_t units, int64_t first,
                    int64_t count, void *batch)
{
    copy_units(port, (char *)tensor, batch, units, first, count, true);
}

void plan_port_unpack(const struct plan_port *port, const void *batch, int64_t units, int64_t first,
                      int64_t count, void *tensor)
{
    copy_units(port, tensor, (char *)batch, units, first, count, false);
}
