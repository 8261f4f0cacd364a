#include "backend/cuda/transfers.h"

/* Beyond this, the copy engine's speed makes up for its start. */
#define MAX_KERNEL_BYTES (1 * MIB)

/* A kernel that waits for the bus keeps other batches from the multiprocessors. */
#define MAX_KERNEL_BYTES_IF_BUSY (256 * KIB)

/* The moves that wait for one launch. */
struct mover {
    struct launch_context *context;
    struct move_call call;
    int64_t blocks;
};

static gpud_status launch_moves(struct mover *m, gpud_error *err)
{
    const gpud_status status = launch_service(m->context, SERVICE_MOVE, max_i64(m->blocks, 1),
                                              (void *[3]){0}, &m->call, err);
    m->call.count = 0;
    m->blocks = 0;
    return status;
}

/* Without a table, the units lie one after another on both sides, and move as one. */
static gpud_status add_move(struct mover *m, void *const *table, void *port, void *copy,
                            size_t unit_bytes, gpud_error *err)
{
    const gpud_status status = m->call.count == MAX_MOVES ? launch_moves(m, err) : GPUD_OK;
    const int64_t units = m->context->header.facts.units;
    const size_t bytes = table ? unit_bytes : unit_bytes * (size_t)units;
    const int64_t parts = ceil_div((int64_t)bytes, MOVE_PART_BYTES);
    m->blocks += table ? units * parts : parts;
    m->call.moves[m->call.count++] = (struct move){
        (char *const *)table, port, copy, bytes, (unsigned)parts, (unsigned)m->blocks};
    return status;
}

static gpud_status copy(struct launch_context *context, void *to, const void *from, size_t bytes,
                        gpud_error *err)
{
    context->overlaps = false;
    return cuda_check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, context->stream),
                      "copying a tensor", err);
}

static void *const *table_of(void *const *const *tables, size_t port)
{
    return tables ? tables[port] : NULL;
}

static bool suits_a_kernel(const struct launch_context *context, size_t bytes)
{
    const struct gpu *gpu = context->executable->gpu;
    bool is_busy = false;
    for (const struct gpu_stream *s = gpu->streams;
         bytes > MAX_KERNEL_BYTES_IF_BUSY && s < gpu->streams + gpu->backend.streams; s++)
        is_busy |= !stream_is_done(s);
    return bytes <= MAX_KERNEL_BYTES && (!is_busy || context->header.gate);
}

static bool suit_kernels(const struct plan_port *ports, size_t count, int64_t units)
{
    for (size_t i = 0; i < count; i++) {
        if (ports[i].unit_bytes * (size_t)units > MAX_KERNEL_BYTES)
            return false;
    }
    return true;
}

bool transfers_can_wait(const struct plan *plan, int64_t units)
{
    return suit_kernels(plan->inputs, plan->signature->input_count, units) &&
           suit_kernels(plan->outputs, plan->signature->output_count, units);
}

gpud_status transfers_fetch_inputs(struct launch_context *context, const struct launch *launch,
                                   void **inputs, gpud_error *err)
{
    const struct executable *e = context->executable;
    const size_t units = (size_t)launch->units;
    struct mover mover = {context};
    gpud_status status = GPUD_OK;
    if (e->plan->is_mixed) {
        context->header.role = ROLE_SAVES_FACTS;
        status = add_move(&mover, NULL, (void *)launch->unit_weights, weight_table_of(context),
                          e->plan->weight_count * sizeof(void *), err);
    }
    for (size_t i = 0; i < e->plan->signature->input_count && status == GPUD_OK; i++) {
        void *const *table = table_of(launch->unit_inputs, i);
        const size_t unit_bytes = e->plan->inputs[i].unit_bytes;
        inputs[i] = launch->inputs[i];
        if (!table && e->input_read_bytes[i] * units <= MAX_DIRECT_READ_BYTES)
            continue;
        inputs[i] = context->arena + e->input_offsets[i];
        status = table || suits_a_kernel(context, unit_bytes * units)
                     ? add_move(&mover, table, launch->inputs[i], inputs[i], unit_bytes, err)
                     : copy(context, inputs[i], launch->inputs[i], unit_bytes * units, err);
    }
    if (status != GPUD_OK || mover.call.count == 0)
        return status;
    status = launch_moves(&mover, err);
    context->header.role = ROLE_PLAIN;
    /* Mixed kernels read the table and the facts before they wait for the kernel ahead. */
    context->overlaps = !e->plan->is_mixed;
    return status;
}

bool transfers_place_outputs(const struct launch_context *context, const struct launch *launch,
                             void **outputs)
{
    const struct executable *e = context->executable;
    bool any = false;
    for (size_t i = 0; i < e->plan->signature->output_count; i++) {
        const size_t bytes = e->plan->outputs[i].unit_bytes * (size_t)launch->units;
        const bool is_sent = table_of(launch->unit_outputs, i) || !suits_a_kernel(context, bytes);
        outputs[i] = is_sent ? context->arena + e->output_offsets[i] : launch->outputs[i];
        any |= is_sent;
    }
    return any;
}

gpud_status transfers_send_outputs(struct launch_context *context, const struct launch *launch,
                                   unsigned *done, gpud_error *err)
{
    const struct plan *plan = context->executable->plan;
    struct mover mover = {context, {.is_outwards = true}};
    gpud_status status = GPUD_OK;
    for (size_t i = 0; i < plan->signature->output_count && status == GPUD_OK; i++) {
        void *const *table = table_of(launch->unit_outputs, i);
        const size_t unit_bytes = plan->outputs[i].unit_bytes;
        if (table)
            status =
                add_move(&mover, table, launch->outputs[i], context->outputs[i], unit_bytes, err);
        else if (context->outputs[i] != launch->outputs[i])
            status = copy(context, launch->outputs[i], context->outputs[i],
                          unit_bytes * (size_t)launch->units, err);
    }
    /* A copy cannot set `done`, so the kernel runs even if it has nothing to move. */
    context->header.done = done;
    return status == GPUD_OK ? launch_moves(&mover, err) : status;
}
