/* chain.c: writes a run of small steps as one kernel, as kernels/chain.cuh describes.
 *
 * A small network's time goes on launches. Units are independent, so a block can take a few of
 * them through many steps alone, and through all the turns of a loop.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/source/writer.h"

#define MAX_CLUSTER_BLOCKS 8

/* A block reads weights at about 64 bytes a cycle. It can spend a launch's worth of time on a
 * layer, and sharing a layer among blocks costs as much as reading a small one. */
#define MAX_LAYER_BYTES_PER_BLOCK (320 * KIB)
#define SMALL_LAYER_BYTES (48 * KIB)

/* In a loop, one block's registers and L1 hold this much, and a cluster's barriers cost more. */
#define MAX_RESIDENT_BYTES (200 * KIB)

#define MAX_TOUCHED_BYTES (16 * KIB)
#define WARPS (CHAIN_THREADS / 32)

struct chain {
    struct writer *w;
    const struct program *program;
    const struct step *steps, *end;
    struct buffer_flow *flows; /* The inner buffers lie in shared memory. */
    struct lifetime *places;   /* In a unit's shared memory. */
    int pitch, cluster_blocks, loop_layers;
    bool tensor_cores, has_loop;

    /* Of the variant that is being written. */
    int tile_units;
    struct text body;
    struct generated launch;
    size_t sums_bytes; /* Of partial sums, for each unit. */
};

static size_t layer_bytes(const struct chain *c, const struct matmul *m)
{
    return buffer_bytes(&c->program->buffers[m->right.buffer]);
}

static bool ends_program(const struct chain *c)
{
    return c->end == c->program->steps + c->program->step_count;
}

/* ---- Layout ---- */

/* A layer's results go to shared memory even if nothing reads them there. */
static bool lay_out(struct chain *c)
{
    const size_t count = (size_t)(c->end - c->steps);
    for (const struct step *step = c->steps; step < c->end; step++) {
        if (step->kind == STEP_MATMUL)
            c->flows[step->matmul.epilogue.out].is_inner = true;
    }
    lifetimes_find(c->steps, count, false, c->places);
    for (size_t i = 0; i < c->program->buffer_count; i++) {
        const struct buffer_flow *b = &c->flows[i];
        if (!b->is_inner)
            continue;
        c->places[i].first = b->enters ? 1 : c->places[i].first;
        c->places[i].last = b->leaves ? count : c->places[i].last;
        c->places[i].bytes = align_up(buffer_bytes(&c->program->buffers[i]), 128);
    }
    size_t bytes = lifetimes_pack(c->places, c->program->buffer_count);
    /* Two units' rows then fall in different banks. */
    c->pitch = (int)min_size(bytes, GIB) + 64;
    return bytes != SIZE_MAX;
}

/* False if a layer is too large for the GPU. */
static bool size_cluster(struct chain *c)
{
    const int most = c->w->gpu->arch >= 90 ? MAX_CLUSTER_BLOCKS : 1;
    c->cluster_blocks = 1;
    c->tensor_cores = true;
    for (const struct step *step = c->steps; step < c->end; step++) {
        c->has_loop |= step->kind == STEP_LOOP;
        if (step->kind != STEP_MATMUL)
            continue;
        const struct matmul *m = &step->matmul;
        c->tensor_cores &=
            m->epilogue.tf32 || dtype_is_half(c->program->buffers[m->epilogue.out].dtype);
        size_t bytes = layer_bytes(c, m);
        if (bytes > MAX_LAYER_BYTES_PER_BLOCK * (size_t)most)
            return false;
        while (c->cluster_blocks < most &&
               bytes > (c->has_loop ? MAX_RESIDENT_BYTES : 2 * SMALL_LAYER_BYTES) &&
               bytes > SMALL_LAYER_BYTES * (size_t)c->cluster_blocks)
            c->cluster_blocks *= 2;
    }
    return true;
}

/* ---- Steps ---- */

static void write_pointer(struct chain *c, struct pointer pointer, gpud_dtype dtype_if_null)
{
    if (pointer.buffer == NO_BUFFER || !c->flows[pointer.buffer].is_inner) {
        writer_pointer(c->w, &c->body, &c->launch, pointer, dtype_if_null);
        return;
    }
    text_printf(&c->body, "tile.local<%s>(%zu, unit) + %" PRId64,
                stored_type(c->program->buffers[pointer.buffer].dtype),
                c->places[pointer.buffer].offset, pointer.offset);
    if (pointer.turn_stride)
        text_printf(&c->body, " + %s * %" PRId64, c->w->turn, pointer.turn_stride);
}

static void write_kernel(struct chain *c, const struct kernel *kernel, bool once)
{
    struct step_call call;
    fused_call(c->w, kernel, (struct thread_goal){c->tile_units}, &call);
    text_printf(&c->body, "    tile.%s<%" PRId64 ">([&](uint32 unit, uint32 thread) {\n        %s",
                once ? "run_once" : "run", call.threads, call.head);
    for (int i = 0; i < call.pointer_count; i++) {
        text_printf(&c->body, ", ");
        write_pointer(c, call.pointers[i], GPUD_NO_DTYPE);
    }
    text_printf(&c->body, ");\n    });\n");
}

/* Declares a layer, and starts to fetch its weights. */
static void write_fetch(struct chain *c, const struct step *step, bool keeps)
{
    const struct matmul *m = &step->matmul;
    gpud_dtype dtype = c->program->buffers[m->epilogue.out].dtype;
    int64_t blocks = layer_bytes(c, m) > SMALL_LAYER_BYTES ? c->cluster_blocks : 1;
    int64_t strips = ceil_div(ceil_div(m->n, 16), blocks);
    int64_t rounds = ceil_div(m->k * (int64_t)dtype_size(dtype), 64);
    int64_t splits = max_i64(min_i64(WARPS / strips, rounds / 2), 1);
    int number = (int)(step - c->steps);
    text_printf(&c->body,
                "    using Layer%d = Dense<%s, %d, %d, %d, %d, %d, %d, %d>;\n"
                "    const auto start%d = Layer%d::fetch(tile.rank, ",
                number, stored_type(dtype), dtype != GPUD_FLOAT32 || m->epilogue.tf32, (int)m->n,
                (int)m->k, (int)blocks, (int)splits, m->epilogue.activation == MAP_RELU, keeps,
                number, number);
    writer_pointer(c->w, &c->body, &c->launch, (struct pointer){m->right.buffer}, dtype);
    text_printf(&c->body, ", ");
    writer_pointer(c->w, &c->body, &c->launch, (struct pointer){m->epilogue.bias}, dtype);
    text_printf(&c->body, ");\n");
    c->sums_bytes = max_size(c->sums_bytes, (size_t)(splits * (16 * strips + 4)) * sizeof(float));
}

/* Fetches for the first layer from `step` on, unless a loop comes first. */
static void fetch_next(struct chain *c, const struct step *step)
{
    while (step < c->end && step->kind != STEP_MATMUL && step->kind != STEP_LOOP)
        step++;
    if (step < c->end && step->kind == STEP_MATMUL)
        write_fetch(c, step, false);
}

static void write_by_unit(struct chain *c, struct pointer pointer, gpud_dtype dtype_if_null,
                          bool is_global)
{
    text_printf(&c->body, ",\n        [&](uint32 unit) { return ");
    if (is_global)
        writer_pointer(c->w, &c->body, &c->launch, pointer, dtype_if_null);
    else
        write_pointer(c, pointer, dtype_if_null);
    text_printf(&c->body, "; }");
}

static void write_layer(struct chain *c, const struct step *step)
{
    const struct matmul *m = &step->matmul;
    const struct pointer by_unit[] = {
        {m->left.buffer, m->left.offset}, {m->epilogue.addend}, {m->epilogue.out}};
    text_printf(&c->body, "    Layer%d::run(tile, start%d", (int)(step - c->steps),
                (int)(step - c->steps));
    for (size_t i = 0; i < ARRAY_LEN(by_unit); i++)
        write_by_unit(c, by_unit[i], c->program->buffers[m->epilogue.out].dtype, false);
    text_printf(&c->body, ");\n");
}

/* What a kernel reads of a sequence is requested one turn ahead. */
static void write_touches(struct chain *c, const struct kernel *kernel)
{
    for (const struct instruction *in = kernel->instructions;
         in < kernel->instructions + kernel->instruction_count; in++) {
        if (in->kind != OP_LOAD || !in->turn_stride || c->flows[in->buffer].is_inner ||
            in->access->loop_dims > 1 || in->access->at.strides[0] != 1)
            continue;
        size_t bytes = (size_t)kernel->iterations * dtype_size(in->dtype);
        text_printf(&c->body, "    touch<%zu>(tile", min_size(bytes, MAX_TOUCHED_BYTES));
        write_by_unit(
            c,
            (struct pointer){in->buffer, in->access->at.offset + in->turn_stride, in->turn_stride},
            GPUD_NO_DTYPE, true);
        text_printf(&c->body, ");\n");
    }
}

static void write_steps(struct chain *c, const struct step *step, const struct step *end,
                        bool in_loop);

/* A loop's only layer keeps its weights in registers. */
static void write_loop(struct chain *c, const struct step *loop)
{
    const char *outer_turn = c->w->turn;
    const struct step *end = step_after(loop), *layer = NULL;
    c->loop_layers = 0;
    for (const struct step *step = loop + 1; step < end; step++) {
        c->loop_layers += step->kind == STEP_MATMUL;
        layer = step->kind == STEP_MATMUL ? step : layer;
    }
    if (c->loop_layers == 1)
        write_fetch(c, layer, true);
    c->w->turn = "turn";
    text_printf(
        &c->body,
        "#pragma unroll 1\n    for (int turn = 0; turn < %d; turn++) {\n    if (turn + 1 < %d) {\n",
        (int)loop->loop.trips, (int)loop->loop.trips);
    for (const struct step *step = loop + 1; step < end; step++) {
        if (step->kind == STEP_KERNEL)
            write_touches(c, &step->kernel);
    }
    text_printf(&c->body, "    }\n");
    write_steps(c, loop + 1, end, true);
    text_printf(&c->body, "    }\n");
    c->w->turn = outer_turn;
    fetch_next(c, end);
}

static void write_steps(struct chain *c, const struct step *step, const struct step *end,
                        bool in_loop)
{
    const struct step *exit = c->program->steps + c->program->step_count - c->program->exit_count;
    while (step < end) {
        if (step == exit)
            text_printf(&c->body, "    if (tile.rank != 0) return;\n");
        if (step->kind == STEP_MATMUL && in_loop && c->loop_layers > 1)
            write_fetch(c, step, false);
        if (step->kind == STEP_MATMUL && !in_loop)
            fetch_next(c, step + 1);
        if (step > c->steps && !step->joins_previous &&
            (step->kind == STEP_KERNEL || step->kind == STEP_MATMUL))
            text_printf(&c->body, "    __syncthreads();\n");
        if (step->kind == STEP_KERNEL)
            write_kernel(c, &step->kernel, false);
        else if (step->kind == STEP_MATMUL)
            write_layer(c, step);
        else if (step->kind == STEP_LOOP)
            write_loop(c, step);
        step = step->kind == STEP_LOOP ? step_after(step) : step + 1;
    }
}

/* A cluster divides the reading of the inputs among its blocks. Returns the first step left. */
static const struct step *write_entry(struct chain *c)
{
    if (c->cluster_blocks == 1 || c->steps != c->program->steps)
        return c->steps;
    const struct step *end = c->steps + c->program->entry_count;
    size_t bytes = 0;
    text_printf(&c->body, "    cluster_arrive<tile.CLUSTER>();\n");
    for (const struct step *step = c->steps; step < end; step++) {
        int ids[MAX_STORES];
        write_kernel(c, &step->kernel, true);
        for (int i = step_writes(step, ids); i-- > 0;)
            bytes = max_size(bytes,
                             c->places[ids[i]].offset + buffer_bytes(&c->program->buffers[ids[i]]));
    }
    text_printf(&c->body, "    tile.share<%zu>();\n", align_up(max_size(bytes, 1), 16));
    return end;
}

static void write_transfers(struct chain *c, bool inwards)
{
    for (int i = 0; i < (int)c->program->buffer_count; i++) {
        if (!c->flows[i].is_inner || !(inwards ? c->flows[i].enters : c->flows[i].leaves))
            continue;
        text_printf(&c->body, "    transfer<%" PRId64 ">(tile", c->program->buffers[i].count);
        write_by_unit(c, (struct pointer){i}, GPUD_NO_DTYPE, !inwards);
        write_by_unit(c, (struct pointer){i}, GPUD_NO_DTYPE, inwards);
        text_printf(&c->body, ");\n");
    }
}

/* A variant is timed from where the one before it fills the GPU, up to a few waves of blocks:
 * every tile reads all the weights. Returns the units of its first wave, or 0 if it does
 * not fit. */
static int64_t write_chain(struct chain *c, struct node *node, int tile_units, int64_t min_units)
{
    /* A cluster lies within one group of multiprocessors, which leaves some of them over. */
    const int64_t wave = (int64_t)(c->cluster_blocks > 1 ? c->w->gpu->multiprocessors * 7 / 8
                                                         : c->w->gpu->multiprocessors) /
                         c->cluster_blocks * tile_units;
    c->tile_units = tile_units;
    c->sums_bytes = 0;
    c->launch = (struct generated){
        .tiling = {1, tile_units, c->cluster_blocks},
        .block_threads = CHAIN_THREADS,
        .cluster_blocks = c->cluster_blocks,
        .min_units = min_units,
        .max_units =
            c->has_loop && tile_units >= 8 ? INT32_MAX : wave * (c->cluster_blocks > 1 ? 2 : 4),
    };
    snprintf(c->launch.name, sizeof c->launch.name, "chain_%d", tile_units);
    writer_include(c->w, "chain.cuh");
    text_printf(&c->body, "    const Tile<%d, %d, %d> tile(call.header);\n", tile_units,
                c->cluster_blocks, c->pitch);
    fetch_next(c, c->steps);
    writer_begin(c->w, &c->body);
    write_transfers(c, true);
    write_steps(c, write_entry(c), c->end, false);
    if (!ends_program(c))
        text_printf(&c->body, "    __syncthreads();\n    if (tile.rank != 0) return;\n");
    write_transfers(c, false);
    text_printf(&c->body, "    end(call.header, gridDim.x / tile.CLUSTER);\n");

    c->launch.shared_bytes = (size_t)tile_units * ((size_t)c->pitch + c->sums_bytes);
    return writer_end_variant(c->w, node, 0, &c->body, &c->launch) ? wave : 0;
}

void write_chains(struct writer *w, struct node *node)
{
    const struct program *program = &w->plan->program;
    struct chain c = {w,
                      program,
                      node->steps,
                      node->steps + node->step_count,
                      find_flows(w, node),
                      calloc(program->buffer_count, sizeof *c.places)};
    w->failed |= !c.flows || !c.places || !lay_out(&c);
    if (!w->failed && w->gpu->arch >= 80 && size_cluster(&c)) {
        int64_t wave = write_chain(&c, node, 2, 1);
        if (wave)
            wave = write_chain(&c, node, 8, wave + 1);
        if (wave && c.tensor_cores && !write_chain(&c, node, 32, wave + 1))
            write_chain(&c, node, 16, wave + 1);
    }
    free(c.flows);
    free(c.places);
}
