/* chain.c: writes the last steps of a program as one kernel, as kernels/chain.cuh describes.
 *
 * A small network's time goes on launches. Units are independent, so a block can take a few of
 * them through many steps alone. Only a program's end is chained: blocks are then at different
 * steps, which the arena's reuse of memory would not allow if they wrote to it.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "backend/cuda/source/writer.h"

#define MAX_CHAIN_STEPS 96
#define MAX_KERNEL_ITERATIONS 8192
#define MAX_CLUSTER_BLOCKS 8

/* A block reads weights at about 64 bytes a cycle. It can spend a launch's worth of time on a
 * layer, and sharing a layer among blocks costs as much as reading a small one. */
#define MAX_LAYER_BYTES_PER_BLOCK (320 * KIB)
#define SMALL_LAYER_BYTES (48 * KIB)

#define SMALL_TILE_UNITS 8
#define WARPS (CHAIN_THREADS / 32)

struct chain {
    struct writer *w;
    const struct program *program;
    const struct step *steps, *end;
    int *local_offsets; /* By buffer: its place in a unit's shared memory, or -1. */
    int pitch, cluster_blocks;
    bool tensor_cores;
};

static size_t layer_bytes(const struct program *program, const struct matmul *m)
{
    return buffer_bytes(&program->buffers[m->right.buffer]);
}

static int most_blocks(const struct gpu_traits *gpu)
{
    return gpu->arch >= 90 ? MAX_CLUSTER_BLOCKS : 1;
}

static bool is_dense_layer(const struct writer *w, const struct matmul *m)
{
    const struct program *program = &w->plan->program;
    const struct buffer *left = &program->buffers[m->left.buffer];
    int64_t packet = 16 / (int64_t)dtype_size(left->dtype);
    return m->batches == 1 && m->m == 1 && left->dtype != GPUD_FLOAT64 &&
           left->storage == STORAGE_ARENA &&
           program->buffers[m->right.buffer].storage == STORAGE_WEIGHT &&
           m->left.column_stride == 1 &&
           (m->n | m->k | m->left.offset | left->count) % packet == 0 &&
           m->n <= CHAIN_THREADS * packet &&
           layer_bytes(program, m) <= MAX_LAYER_BYTES_PER_BLOCK * (size_t)most_blocks(w->gpu);
}

/* How many pointers the step needs, or -1 if it cannot be chained. */
static int chain_cost(struct writer *w, const struct step *step)
{
    if (step->kind == STEP_MATMUL)
        return is_dense_layer(w, &step->matmul) ? 4 : -1;
    if (step->kind != STEP_KERNEL || step->kernel.iterations > MAX_KERNEL_ITERATIONS)
        return -1;
    struct step_call call;
    fused_call(w, &step->kernel, &call);
    return call.needs_block ? -1 : call.pointer_count;
}

/* A buffer that several steps fill must not be begun outside the chain and ended inside. */
static bool may_start_at(const struct writer *w, size_t stage)
{
    const struct program *program = &w->plan->program;
    const struct step *start = w->schedule->stages[stage].steps;
    for (const struct step *in = start; in < program->steps + program->step_count; in++) {
        for (const struct step *before = program->steps; before < start; before++) {
            if (step_writes(before) == step_writes(in))
                return false;
        }
    }
    return stage == 0 || stage >= w->schedule->entry_count;
}

/* The earliest stage from which a chain with a layer in it can run, or the count of stages. */
static size_t find_start(struct writer *w)
{
    const struct schedule *s = w->schedule;
    size_t start = s->stage_count, steps = 0;
    int pointers = 0;
    bool has_layer = false;
    for (size_t at = s->stage_count; at-- > 0;) {
        for (size_t i = 0; i < s->stages[at].step_count; i++) {
            int cost = s->stages[at].is_attention ? -1 : chain_cost(w, &s->stages[at].steps[i]);
            pointers += cost;
            if (cost < 0 || pointers > MAX_POINTERS || ++steps > MAX_CHAIN_STEPS)
                return start;
            has_layer |= s->stages[at].steps[i].kind == STEP_MATMUL;
        }
        if (has_layer && may_start_at(w, at))
            start = at;
    }
    return start;
}

/* The buffers that the chain writes keep their places in the arena, with the gaps closed. */
static void lay_out(struct chain *c)
{
    const struct buffer *buffers = c->program->buffers;
    for (size_t i = 0; i < c->program->buffer_count; i++)
        c->local_offsets[i] = -1;
    size_t covered = 0, removed = 0;
    for (;;) {
        int next = NO_BUFFER;
        for (const struct step *step = c->steps; step < c->end; step++) {
            int id = step_writes(step);
            if (buffers[id].storage == STORAGE_ARENA && c->local_offsets[id] < 0 &&
                (next == NO_BUFFER || buffers[id].offset < buffers[next].offset))
                next = id;
        }
        if (next == NO_BUFFER)
            break;
        removed += buffers[next].offset - min_size(covered, buffers[next].offset);
        c->local_offsets[next] = (int)min_size(buffers[next].offset - removed, GIB);
        covered =
            max_size(covered, buffers[next].offset + align_up(buffer_bytes(&buffers[next]), 128));
    }
    /* Two units' rows then fall in different banks. */
    c->pitch = (int)min_size(covered - removed, GIB) + 64;
}

static void write_pointer(struct chain *c, struct text *out, struct generated *launch,
                          struct pointer pointer, gpud_dtype dtype)
{
    if (pointer.buffer == NO_BUFFER || c->local_offsets[pointer.buffer] < 0) {
        writer_pointer(c->w, out, launch, pointer, dtype);
        return;
    }
    text_printf(out, "tile.local<%s>(%d, unit) + %" PRId64,
                stored_type(c->program->buffers[pointer.buffer].dtype),
                c->local_offsets[pointer.buffer], pointer.offset);
}

static void write_kernel(struct chain *c, struct text *out, struct generated *launch,
                         const struct kernel *kernel, bool once)
{
    struct step_call call;
    fused_call(c->w, kernel, &call);
    text_printf(out, "    tile.%s<%" PRId64 ">([&](uint32 unit, uint32 thread) {\n        %s",
                once ? "run_once" : "run", call.threads, call.head);
    for (int i = 0; i < call.pointer_count; i++) {
        text_printf(out, ", ");
        write_pointer(c, out, launch, call.pointers[i], GPUD_NO_DTYPE);
    }
    text_printf(out, ");\n    });\n");
}

/* Declares the first layer from `step` on, if there is one, and starts to fetch its weights.
 * Returns the bytes of partial sums that it needs for each unit. */
static size_t write_fetch(struct chain *c, struct text *out, struct generated *launch,
                          const struct step *step)
{
    while (step < c->end && step->kind != STEP_MATMUL)
        step++;
    if (step == c->end)
        return 0;
    const struct matmul *m = &step->matmul;
    gpud_dtype dtype = c->program->buffers[m->epilogue.out].dtype;
    int64_t blocks = layer_bytes(c->program, m) > SMALL_LAYER_BYTES ? c->cluster_blocks : 1;
    int64_t strips = ceil_div(ceil_div(m->n, 16), blocks);
    int64_t rounds = ceil_div(m->k * (int64_t)dtype_size(dtype), 64);
    int64_t splits = max_i64(min_i64(WARPS / strips, rounds / 2), 1);
    int number = (int)(step - c->steps);
    text_printf(out,
                "    using Layer%d = Dense<%s, %d, %d, %d, %d, %d, %d>;\n"
                "    const auto start%d = Layer%d::fetch(tile.rank, ",
                number, stored_type(dtype), dtype != GPUD_FLOAT32 || m->epilogue.tf32, (int)m->n,
                (int)m->k, (int)blocks, (int)splits, m->epilogue.activation == MAP_RELU, number,
                number);
    writer_pointer(c->w, out, launch, (struct pointer){m->right.buffer, 0}, dtype);
    text_printf(out, ", ");
    writer_pointer(c->w, out, launch, (struct pointer){m->epilogue.bias, 0}, dtype);
    text_printf(out, ");\n");
    return (size_t)(splits * (16 * strips + 4)) * sizeof(float);
}

static void write_layer(struct chain *c, struct text *out, struct generated *launch,
                        const struct step *step)
{
    const struct matmul *m = &step->matmul;
    const struct pointer by_unit[] = {
        {m->left.buffer, m->left.offset}, {m->epilogue.addend, 0}, {m->epilogue.out, 0}};
    text_printf(out, "    Layer%d::run(tile, start%d", (int)(step - c->steps),
                (int)(step - c->steps));
    for (size_t i = 0; i < ARRAY_LEN(by_unit); i++) {
        text_printf(out, ",\n        [&](uint32 unit) { return ");
        write_pointer(c, out, launch, by_unit[i], c->program->buffers[m->epilogue.out].dtype);
        text_printf(out, "; }");
    }
    text_printf(out, ");\n");
}

/* A cluster divides the reading of the inputs among its blocks. Returns the first step left. */
static const struct step *write_entry(struct chain *c, struct text *out, struct generated *launch)
{
    if (c->cluster_blocks == 1 || c->steps != c->program->steps)
        return c->steps;
    const struct step *end = c->steps + c->program->entry_count;
    size_t bytes = 0;
    text_printf(out, "    cluster_arrive<tile.CLUSTER>();\n");
    for (const struct step *step = c->steps; step < end; step++) {
        int buffer = step->kernel.buffer;
        write_kernel(c, out, launch, &step->kernel, true);
        bytes = max_size(bytes, (size_t)c->local_offsets[buffer] +
                                    buffer_bytes(&c->program->buffers[buffer]));
    }
    text_printf(out, "    tile.share<%zu>();\n", align_up(max_size(bytes, 1), 16));
    return end;
}

static bool write_chain(struct chain *c, int tile_units)
{
    struct generated launch = {
        .tiling = {1, tile_units, c->cluster_blocks},
        .block_threads = CHAIN_THREADS,
        .cluster_blocks = c->cluster_blocks,
    };
    struct text body = {0};
    text_printf(&body, "    const Tile<%d, %d, %d> tile(call.header);\n", tile_units,
                c->cluster_blocks, c->pitch);
    size_t sums_bytes = write_fetch(c, &body, &launch, c->steps);
    text_printf(&body, "    begin(call.header);\n");
    for (const struct step *step = write_entry(c, &body, &launch); step < c->end; step++) {
        if (step == c->end - c->program->exit_count)
            text_printf(&body, "    if (tile.rank != 0) return;\n");
        if (step > c->steps && !step->joins_previous)
            text_printf(&body, "    __syncthreads();\n");
        if (step->kind == STEP_KERNEL) {
            write_kernel(c, &body, &launch, &step->kernel, false);
            continue;
        }
        sums_bytes = max_size(sums_bytes, write_fetch(c, &body, &launch, step + 1));
        write_layer(c, &body, &launch, step);
    }
    text_printf(&body, "    end(call.header, gridDim.x / tile.CLUSTER);\n");

    launch.shared_bytes = (size_t)tile_units * ((size_t)c->pitch + sums_bytes);
    struct generated *kept = launch.shared_bytes <= c->w->gpu->shared_bytes
                                 ? writer_add_variant(c->w, &c->w->schedule->chains)
                                 : NULL;
    if (kept) {
        *kept = launch;
        writer_include(c->w, "chain.cuh");
        writer_add_kernel(c->w, &body, kept);
    }
    text_free(&body);
    return kept != NULL;
}

static void size_cluster(struct chain *c)
{
    c->cluster_blocks = 1;
    c->tensor_cores = true;
    for (const struct step *step = c->steps; step < c->end; step++) {
        if (step->kind != STEP_MATMUL)
            continue;
        const struct matmul *m = &step->matmul;
        c->tensor_cores &=
            m->epilogue.tf32 || dtype_is_half(c->program->buffers[m->epilogue.out].dtype);
        size_t bytes = layer_bytes(c->program, m);
        while (c->cluster_blocks < most_blocks(c->w->gpu) && bytes > 2 * SMALL_LAYER_BYTES &&
               bytes > SMALL_LAYER_BYTES * (size_t)c->cluster_blocks)
            c->cluster_blocks *= 2;
    }
}

void write_chains(struct writer *w)
{
    struct schedule *s = w->schedule;
    const struct program *program = &w->plan->program;
    s->chain_start = w->gpu->arch >= 80 && program->exit_count ? find_start(w) : s->stage_count;
    if (s->chain_start == s->stage_count)
        return;
    struct chain c = {w, program, s->stages[s->chain_start].steps,
                      program->steps + program->step_count,
                      calloc(program->buffer_count, sizeof(int))};
    w->failed |= !c.local_offsets;
    if (!c.local_offsets)
        return;
    lay_out(&c);
    size_cluster(&c);
    bool outgrown = write_chain(&c, SMALL_TILE_UNITS) &&
                    generated_blocks(s->chains.list, w->plan->max_units) > w->gpu->multiprocessors;
    if (outgrown && c.tensor_cores && !write_chain(&c, 4 * SMALL_TILE_UNITS))
        write_chain(&c, 2 * SMALL_TILE_UNITS);
    free(c.local_offsets);
}

const struct generated *schedule_chain(const struct schedule *schedule,
                                       const struct gpu_traits *gpu, int64_t units)
{
    /* Every tile reads all the weights, so past a few waves of blocks the libraries win. */
    for (int i = 0; i < schedule->chains.count; i++) {
        const struct generated *chain = &schedule->chains.list[i];
        int64_t most = (int64_t)gpu->multiprocessors * (i + 1 < schedule->chains.count ? 1 : 4);
        /* A cluster lies within one group of multiprocessors, which leaves some of them over. */
        if (chain->cluster_blocks > 1)
            most = gpu->multiprocessors * 7 / 8;
        if (generated_blocks(chain, units) <= most)
            return chain;
    }
    return NULL;
}
