#include "device/scheduling/staging.h"

#include <string.h>

#include "common/splitmix.h"

/* The address at which the device can use a batch's port where it lies, or NULL. */
static void *direct_address(const struct stream *stream, const struct plan_port *port,
                            const struct span *span)
{
    const struct piece *piece = &stream->batch.pieces[0];
    if (stream->batch.piece_count > 1 || stream->uses_cache || !span->device || port->padded_axes ||
        !(piece_request(piece)->units == 1 || plan_port_is_dense(port)))
        return NULL;
    char *address = span->device + (size_t)piece->first * port->unit_bytes;
    return (uintptr_t)address % LAUNCH_ALIGNMENT == 0 ? address : NULL;
}

static bool is_on_device(const struct span *span)
{
    return span && span->device && !span->host;
}

/* NULL for an output that the request does not want. */
static const struct span *span_of(const struct request *request, bool is_output, size_t index)
{
    if (!is_output)
        return &request->inputs[index];
    return index < request_signature(request)->output_count && request->outputs_by_port[index]
               ? &request->outputs_by_port[index]->span
               : NULL;
}

/* The addresses of a port's units that lie on the device; or NULL if none does. */
static void *const *fill_table(const struct stream *stream, bool is_output, size_t index)
{
    const struct batch *batch = &stream->batch;
    bool any = false;
    for (size_t i = 0; !any && i < batch->piece_count; i++)
        any = is_on_device(span_of(piece_request(&batch->pieces[i]), is_output, index));
    if (!any)
        return NULL;

    const struct plan *plan = stream->runner->plan;
    const struct plan_port *port = is_output ? &plan->outputs[index] : &plan->inputs[index];
    size_t number = is_output ? plan->signature->input_count + index : index;
    void **table = (void **)(stream->staging.host + stream->runner->tables_offset) +
                   number * (size_t)plan->max_units;
    void **next = table;
    for (const struct piece *p = batch->pieces; p < batch->pieces + batch->piece_count; p++) {
        const struct span *span = span_of(piece_request(p), is_output, index);
        for (int64_t unit = p->first; unit < p->first + p->count; unit++) {
            /* All units read a port without rows, and the first writes it. */
            bool is_own = is_on_device(span) && !(port->shared && is_output && unit > 0);
            size_t offset = port->shared ? 0 : (size_t)unit * port->unit_bytes;
            *next++ = is_own ? span->device + offset : NULL;
        }
    }
    return table;
}

static void pack_padded_piece(struct stream *stream, const struct piece *piece, size_t index,
                              char *to)
{
    const struct plan_port *port = &stream->runner->plan->inputs[index];
    const struct request *request = piece_request(piece);
    const struct plan_port *actual = &request->fit.sizes->inputs[index];
    const char *from = request->inputs[index].host;
    if (stream->uses_cache || !plan_port_is_dense(actual))
        plan_port_pack_padded(port, actual, from, request->units, piece->first, piece->count, to);
    else
        copy_list_add_padded(&stream->copies, port, actual,
                             from + (size_t)piece->first * actual->unit_bytes, piece->count, to);
}

static void pack_piece(struct stream *stream, const struct piece *piece, size_t index, char *to)
{
    const struct plan_port *port = &stream->runner->plan->inputs[index];
    const struct request *request = piece_request(piece);
    const char *from = request->inputs[index].host;
    if (port->padded_axes)
        pack_padded_piece(stream, piece, index, to);
    else if (!from || (stream->uses_cache && request->lookup.is_hashed))
        return;
    else if (stream->uses_cache || !plan_port_is_dense(port)) /* The cache reads the rows next. */
        plan_port_pack(port, from, request->units, piece->first, piece->count, to);
    else
        copy_list_add(&stream->copies, to, from + (size_t)piece->first * port->unit_bytes,
                      (size_t)piece->count * port->unit_bytes);
}

static void gather_input(struct stream *stream, size_t index, struct staged_launch *out)
{
    const struct batch *batch = &stream->batch;
    const struct plan_port *port = &stream->runner->plan->inputs[index];
    out->unit_inputs[index] = NULL;
    out->inputs[index] =
        direct_address(stream, port, &piece_request(&batch->pieces[0])->inputs[index]);
    if (out->inputs[index])
        return;
    size_t offset = stream->runner->input_offsets[index];
    char *next = stream->staging.host + offset;
    for (size_t i = 0; i < batch->piece_count; i++) {
        pack_piece(stream, &batch->pieces[i], index, next);
        next += (size_t)batch->pieces[i].count * port->unit_bytes;
    }
    out->inputs[index] = stream->staging.device + offset;
    if (stream->has_device_operands && (out->unit_inputs[index] = fill_table(stream, false, index)))
        out->work.unit_inputs = out->unit_inputs;
}

static void gather_hidden_input(struct stream *stream, size_t index, struct staged_launch *out)
{
    const struct plan *plan = stream->runner->plan;
    size_t offset = stream->runner->input_offsets[index];
    char *next = stream->staging.host + offset;
    for (size_t i = 0; i < stream->batch.piece_count; i++) {
        const struct piece *piece = &stream->batch.pieces[i];
        const void *hidden =
            piece_request(piece)->fit.sizes->hidden[index - plan_input_count(plan)];
        plan_port_pack(&plan->inputs[index], hidden, 1, 0, piece->count, next);
        next += (size_t)piece->count * plan->inputs[index].unit_bytes;
    }
    out->inputs[index] = stream->staging.device + offset;
    out->unit_inputs[index] = NULL;
}

static void aim_output(struct stream *stream, size_t index, struct staged_launch *out)
{
    const struct batch *batch = &stream->batch;
    const struct span *span = span_of(piece_request(&batch->pieces[0]), true, index);
    void *direct =
        span ? direct_address(stream, &stream->runner->plan->outputs[index], span) : NULL;
    stream->staged_outputs[index] = !direct;
    out->outputs[index] =
        direct ? direct : stream->staging.device + stream->runner->output_offsets[index];
    out->unit_outputs[index] =
        !direct && stream->has_device_operands ? fill_table(stream, true, index) : NULL;
    if (out->unit_outputs[index])
        out->work.unit_outputs = out->unit_outputs;
}

/* A unit's seed comes from its request's, and from its place in that request. */
static const uint64_t *fill_seeds(const struct stream *stream, uint64_t seed)
{
    const struct batch *batch = &stream->batch;
    uint64_t *seeds = (uint64_t *)(stream->staging.host + stream->runner->seeds_offset);
    uint64_t *next = seeds;
    for (size_t i = 0; i < batch->piece_count; i++) {
        const struct piece *piece = &batch->pieces[i];
        const struct request *request = piece_request(piece);
        uint64_t first = splitmix(request->is_seeded ? request->seed : splitmix(seed) + i);
        for (int64_t unit = piece->first; unit < piece->first + piece->count; unit++)
            *next++ = splitmix(first + (uint64_t)unit * SPLITMIX_STEP);
    }
    return seeds;
}

static void *const *fill_weights(const struct stream *stream)
{
    const size_t bytes = stream->runner->plan->weight_count * sizeof(void *);
    int64_t unit = 0;
    for (size_t i = 0; i < stream->batch.share_count; i++) {
        const struct share *share = &stream->batch.shares[i];
        for (const int64_t end = unit + share->units; unit < end; unit++)
            memcpy((void *)staged_weights(stream, unit),
                   (const void *)share_runner(share)->weight_addresses, bytes);
    }
    return staged_weights(stream, 0);
}

void staging_fill(struct stream *stream, uint64_t seed, struct staged_launch *out)
{
    const struct runner *runner = stream->runner;
    const struct signature *signature = runner->plan->signature;
    const struct batch *batch = &stream->batch;
    out->work = (struct launch){batch->units, out->inputs, out->outputs,
                                (uint32_t *)(stream->staging.device + runner->faults_offset), seed};
    bool is_seeded = false;
    stream->has_device_operands = false;
    for (size_t i = 0; i < batch->piece_count; i++) {
        is_seeded |= piece_request(&batch->pieces[i])->is_seeded;
        stream->has_device_operands |= piece_request(&batch->pieces[i])->device_operand_count > 0;
    }
    for (size_t i = 0; i < signature->input_count; i++)
        (i < plan_input_count(runner->plan) ? gather_input : gather_hidden_input)(stream, i, out);
    for (size_t i = 0; i < signature->output_count; i++)
        aim_output(stream, i, out);
    if (stream->mixer)
        out->work.unit_weights = fill_weights(stream);
    if (is_seeded)
        out->work.unit_seeds = fill_seeds(stream, seed);
    if (runner->plan->fault_count > 0 || out->work.unit_outputs)
        memset(stream->staging.host + runner->faults_offset, 0,
               (size_t)batch->units * sizeof(uint32_t));
}

static void note_faults(const struct stream *stream)
{
    const uint32_t *faults =
        (const uint32_t *)(stream->staging.host + stream->runner->faults_offset);
    for (size_t i = 0; i < stream->batch.piece_count; i++) {
        const struct piece *piece = &stream->batch.pieces[i];
        /* Looking at narrow rows one by one would take longer than the GPU took for them. */
        const size_t bytes = (size_t)piece->count * sizeof *faults;
        if (bytes > 0 &&
            (faults[0] != 0 || memcmp(faults, faults + 1, bytes - sizeof *faults) != 0)) {
            const uint32_t *first = faults;
            while (*first == 0)
                first++;
            request_fault(piece_request(piece), *first);
        }
        faults += piece->count;
    }
}

/* An output whose size depends on data was placed at its bound, and now shrinks. */
static void scatter_counted(const struct stream *stream, size_t index, struct request *request,
                            const char *unit_data, size_t unit)
{
    const struct plan *plan = stream->runner->plan;
    const size_t sizes = plan_output_count(plan);
    const struct plan_port actual =
        plan_counted_output(plan, index,
                            stream->staging.host + stream->runner->output_offsets[sizes] +
                                unit * plan->outputs[sizes].unit_bytes);
    struct request_output *output = request->outputs_by_port[index];
    /* The rest may still be sent, and must not hold another client's bytes. */
    memset(output->span.host + actual.unit_bytes, 0, output->span.bytes - actual.unit_bytes);
    output->shape = actual.shape;
    output->span.bytes = actual.unit_bytes;
    plan_port_unpack_padded(&plan->outputs[index], &actual, unit_data, 1, 0, 1, output->span.host);
}

static void unpack_piece(struct stream *stream, const struct piece *piece, size_t index,
                         const char *from)
{
    const struct plan_port *port = &stream->runner->plan->outputs[index];
    const struct request *request = piece_request(piece);
    const struct plan_port *own = port->padded_axes ? &request->fit.sizes->outputs[index] : port;
    char *to = span_of(request, true, index)->host;
    if (plan_port_is_dense(own))
        copy_list_add_output(&stream->copies, port, port->padded_axes ? own : NULL, from,
                             piece->count, to + (size_t)piece->first * own->unit_bytes);
    else if (port->padded_axes)
        plan_port_unpack_padded(port, own, from, request->units, piece->first, piece->count, to);
    else
        plan_port_unpack(port, from, request->units, piece->first, piece->count, to);
}

static void scatter_output(struct stream *stream, size_t index)
{
    const struct plan_port *port = &stream->runner->plan->outputs[index];
    const char *next = stream->staging.host + stream->runner->output_offsets[index];
    for (size_t i = 0; i < stream->batch.piece_count; i++) {
        const struct piece *piece = &stream->batch.pieces[i];
        const struct request *request = piece_request(piece);
        const struct span *span = span_of(request, true, index);
        /* After a fault, the staging may still hold an earlier batch's bytes. */
        bool is_due =
            span && span->host && request->error.status == GPUD_OK && !request->overflowed;
        if (is_due && port->padded_axes && !request->fit.sizes)
            scatter_counted(stream, index, piece_request(piece), next, i);
        else if (is_due)
            unpack_piece(stream, piece, index, next);
        next += (size_t)piece->count * port->unit_bytes;
    }
}

void staging_empty(struct stream *stream)
{
    const struct plan *plan = stream->runner->plan;
    if (plan->fault_count > 0)
        note_faults(stream);
    for (size_t i = 0; i < plan->signature->output_count; i++) {
        if (stream->staged_outputs[i])
            scatter_output(stream, i);
    }
}
