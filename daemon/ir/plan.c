#include "ir/plan.h"

#include <string.h>

#include "common/uncached_copy.h"

/* `*rows` is 0 until an input has set it. */
static bool shape_matches(const struct plan_port *port, const struct shape *shape, int64_t *rows)
{
    if (shape->rank != port->shape.rank)
        return false;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t size = shape->dims[axis];
        if (axis == port->row_axis && *rows == 0)
            *rows = max_i64(size, 1);
        if (port->padded_axes >> axis & 1
                ? size < 1 || size > port->shape.dims[axis]
                : size != (axis == port->row_axis ? *rows : port->shape.dims[axis]))
            return false;
    }
    return true;
}

size_t plan_input_bytes(const struct plan *plan)
{
    size_t bytes = 0;
    for (size_t i = 0; i < plan_input_count(plan); i++)
        bytes += plan->inputs[i].unit_bytes;
    return bytes;
}

bool plan_match(const struct plan *plan, const struct argument *arguments, struct fit *fit)
{
    bool stacked = fit->stacking != STACK_NONE;
    if (stacked && plan->size_template)
        return false;
    int64_t rows = 0;
    for (size_t i = 0; i < plan_input_count(plan); i++) {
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

struct plan_port plan_counted_output(const struct plan *plan, size_t output, const void *sizes)
{
    struct plan_port port = plan->outputs[output];
    size_t at = 0;
    for (size_t i = 0; i < output; i++)
        at += (size_t)__builtin_popcount(plan->outputs[i].padded_axes);
    for (int axis = 0; axis < port.shape.rank; axis++) {
        int64_t *size = &port.shape.dims[axis];
        if (port.padded_axes >> axis & 1)
            *size = max_i64(min_i64(element_get_int(GPUD_INT64, sizes, at++), *size), 0);
    }
    port.unit_bytes = (size_t)shape_count(&port.shape) * dtype_size(port.dtype);
    port.padded_axes = 0;
    return port;
}

void plan_output_shape(const struct plan *plan, size_t output, struct fit fit, struct shape *out)
{
    const struct plan_port *port = plan_output(plan, output, fit);
    *out = port->shape;
    if (port->row_axis >= 0) {
        out->dims[port->row_axis] *= fit.units;
    } else if (!port->shared && fit.stacking != STACK_NONE) {
        if (fit.stacking != STACK_FIRST_AXIS || out->rank == 0 || out->dims[0] != 1)
            memmove(out->dims + 1, out->dims, (size_t)out->rank++ * sizeof(int64_t));
        out->dims[0] = fit.units;
    }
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
    return port->outer == 1 && !port->shared && !port->padded_axes;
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

/* Steps through the runs of true elements in a padded unit. */
struct padded_runs {
    const struct shape *shape, *capacity;
    int axis; /* The outermost of a run. */
    int64_t at[MAX_RANK];
    size_t bytes, stride_bytes, offset;
};

static struct padded_runs first_run(const struct plan_port *port, const struct plan_port *actual)
{
    struct padded_runs r = {&actual->shape, &port->shape, actual->shape.rank - 1};
    while (r.axis > 0 && r.shape->dims[r.axis] == r.capacity->dims[r.axis])
        r.axis--;
    r.bytes = (size_t)shape_span(r.shape, r.axis, r.shape->rank) * dtype_size(port->dtype);
    r.stride_bytes =
        (size_t)shape_span(r.capacity, r.axis, r.shape->rank) * dtype_size(port->dtype);
    return r;
}

static void next_run(struct padded_runs *r)
{
    size_t stride = r->stride_bytes;
    for (int axis = r->axis - 1; axis >= 0; stride *= (size_t)r->capacity->dims[axis--]) {
        r->offset += stride;
        if (++r->at[axis] < r->shape->dims[axis])
            return;
        r->offset -= (size_t)r->at[axis] * stride;
        r->at[axis] = 0;
    }
}

/* Copies one unit, in parts that are contiguous both in the batch and in the call's tensor. With a
 * `packer`, they go to the batch, with the gaps between them filled. Otherwise they come from
 * `batch`. */
static void copy_padded_unit(const struct plan_port *port, const struct plan_port *actual,
                             char *tensor, const char *batch, int64_t units, int64_t unit,
                             struct uncached_writer *packer)
{
    struct padded_runs run = first_run(port, actual);
    const size_t piece_bytes = actual->unit_bytes / (size_t)actual->outer;
    size_t in_run = 0, in_piece = 0, filled = 0;
    tensor += actual->shared ? 0 : (size_t)unit * piece_bytes;
    for (size_t done = 0, bytes; done < actual->unit_bytes; done += bytes) {
        bytes = min_size(run.bytes - in_run, piece_bytes - in_piece);
        const size_t offset = run.offset + in_run;
        if (packer) {
            uncached_write(packer, NULL, port->padding, offset - filled);
            uncached_write(packer, tensor + in_piece, 0, bytes);
        } else {
            memcpy(tensor + in_piece, batch + offset, bytes);
        }
        filled = offset + bytes;
        if ((in_run += bytes) == run.bytes) {
            in_run = 0;
            next_run(&run);
        }
        if ((in_piece += bytes) == piece_bytes) {
            in_piece = 0;
            tensor += actual->shared ? 0 : (size_t)units * piece_bytes;
        }
    }
    if (packer)
        uncached_write(packer, NULL, port->padding, port->unit_bytes - filled);
}

void plan_port_pack_padded(const struct plan_port *port, const struct plan_port *actual,
                           const void *tensor, int64_t units, int64_t first, int64_t count,
                           void *batch)
{
    struct uncached_writer packer;
    packer.to = batch;
    packer.used = 0;
    for (int64_t i = 0; i < count; i++)
        copy_padded_unit(port, actual, (char *)tensor, NULL, units, first + i, &packer);
    uncached_flush(&packer);
}

void plan_port_unpack_padded(const struct plan_port *port, const struct plan_port *actual,
                             const void *batch, int64_t units, int64_t first, int64_t count,
                             void *tensor)
{
    for (int64_t i = 0; i < count && (!actual->shared || first + i == 0); i++)
        copy_padded_unit(port, actual, tensor, (const char *)batch + (size_t)i * port->unit_bytes,
                         units, first + i, NULL);
}
