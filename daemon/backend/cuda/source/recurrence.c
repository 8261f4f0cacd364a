/* recurrence.c: writes a recurrent layer's loop as kernels/recurrence.cuh describes.
 *
 * It takes a loop with one product, whose kernels work element by element on the state and its
 * gates. A buffer that passes between its steps becomes a *slot* in registers for each gate.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/source/writer.h"

#define MAX_GATES 4
#define LEAST_HIDDEN 8 /* Then a padded state is less than two gates. */
#define MAX_CLUSTER_BLOCKS 8
#define MAX_LOOPS 2 /* The directions of a layer. */
#define MAX_REGISTERS 224
#define WORKING_REGISTERS 64

struct recurrence {
    struct writer *w;
    const struct step *loop, *end;
    const struct matmul *layer;
    const struct buffer_flow *flows;
    int first; /* The number of the loop among the node's steps. */
    gpud_dtype dtype;
    int64_t hidden;
    int gates, lanes;

    /* Of the variant that is being written. The last two are a turn's start and its steps. */
    struct variant *variant;
    struct text ahead, turn;
};

struct variant {
    int units, kept_rounds, loops;
    struct text body;
    struct generated launch;
};

/* ---- Matching ---- */

/* How often a thread runs the kernel: once for each of its gates. */
static int calls_of(const struct recurrence *r, const struct kernel *kernel)
{
    return (int)max_i64(kernel->iterations / r->hidden, 1);
}

static bool runs_along_state(const struct access *a)
{
    return a->loop_dims == 1 && a->at.strides[0] == 1 && a->sizes[0] > 1;
}

static bool kernel_fits(const struct recurrence *r, const struct kernel *kernel)
{
    const bool by_gates = kernel->iterations % r->hidden == 0;
    if (kernel->row_length > 1 || calls_of(r, kernel) > r->gates ||
        !(by_gates || kernel->iterations == 1 || kernel->iterations == r->layer->k))
        return false;
    for (const struct instruction *in = kernel->instructions;
         in < kernel->instructions + kernel->instruction_count; in++) {
        if (!(instruction_reads(in) || in->kind == OP_STORE) || !r->flows[in->buffer].is_inner)
            continue;
        const struct affine *at = &in->access->at;
        const int64_t count = writer_buffer(r->w, in->buffer)->count;
        if (in->kind == OP_GATHER || in->turn_stride || count >= (r->gates + 1) * r->hidden)
            return false;
        if (count == 1 ? at->offset != 0 || in->access->guard_count > 0
                       : !runs_along_state(in->access) || at->offset < 0 ||
                             at->offset % r->hidden != 0 || (at->offset && !by_gates))
            return false;
    }
    return true;
}

static bool is_in_loop(const struct recurrence *r, int step)
{
    return step >= r->first && step < r->first + (r->end - r->loop);
}

static bool match(struct recurrence *r)
{
    r->hidden = INT32_MAX;
    for (const struct step *step = r->loop + 1; step < r->end; step++) {
        if (step->kind == STEP_MATMUL && r->layer)
            return false;
        if (step->kind == STEP_MATMUL)
            r->layer = &step->matmul;
        if (step->kind == STEP_KERNEL && step->kernel.iterations > 1)
            r->hidden = min_i64(r->hidden, step->kernel.iterations);
    }
    const struct matmul *m = r->layer;
    if (!m || r->hidden < LEAST_HIDDEN || m->k < r->hidden || m->k >= r->hidden + LEAST_HIDDEN ||
        m->n < r->hidden || m->n / r->hidden > MAX_GATES || m->epilogue.addend != NO_BUFFER ||
        m->epilogue.activation != MAP_NONE || !r->flows[m->left.buffer].is_inner ||
        writer_buffer(r->w, m->left.buffer)->count != m->k || !r->flows[m->epilogue.out].is_inner)
        return false;
    r->dtype = writer_buffer(r->w, m->left.buffer)->dtype;
    r->gates = (int)(m->n / r->hidden);
    for (const struct step *step = r->loop + 1; step < r->end; step++) {
        if (step->kind == STEP_KERNEL && !kernel_fits(r, &step->kernel))
            return false;
    }
    for (int i = 0; i < (int)r->w->plan->program.buffer_count; i++) {
        const int64_t count = writer_buffer(r->w, i)->count;
        const struct buffer_flow *flow = &r->flows[i];
        /* Loops that run side by side may share only what they read. */
        if (flow->is_written && is_in_loop(r, flow->first) != is_in_loop(r, flow->last))
            return false;
        if (flow->is_inner && is_in_loop(r, flow->first) && (flow->enters || flow->leaves) &&
            count != 1 && count != r->hidden)
            return false;
    }
    return true;
}

/* ---- Writing ---- */

static void open_each(struct text *out, int64_t limit)
{
    text_printf(out, "    r.each<%" PRId64 ">([&](int i, uint32 unit) { ", limit);
}

/* A load along the state is read a turn early, or only once. Returns the name of its registers. */
static struct label write_early_load(struct recurrence *r, const struct step *step, int number)
{
    const struct kernel *kernel = &step->kernel;
    const struct instruction *in = &kernel->instructions[number];
    const int calls = calls_of(r, kernel);
    struct label name;
    snprintf(name.chars, sizeof name.chars, "l%d_%d", (int)(step - r->loop), number);
    text_printf(&r->variant->body,
                "    Packet<%s, 1> %s[r.OWN][%d] = {}, next_%s[r.OWN][%d] = {};\n",
                stored_type(in->dtype), name.chars, calls, name.chars, calls);
    for (int is_ahead = 0; is_ahead <= (in->turn_stride != 0); is_ahead++) {
        struct text *out = is_ahead ? &r->ahead : &r->variant->body;
        open_each(out, kernel->iterations / calls);
        text_printf(out, "UNROLL for (int gate = 0; gate < %d; gate++) { ", calls);
        if (is_ahead)
            text_printf(out, "%s[i][gate] = next_%s[i][gate]; ", name.chars, name.chars);
        text_printf(out, "%s%s[i][gate] = read_packet<1>(", in->turn_stride ? "next_" : "",
                    name.chars);
        r->w->turn = is_ahead ? "next_turn" : "0";
        writer_pointer(r->w, out, &r->variant->launch,
                       (struct pointer){in->buffer, in->access->at.offset, in->turn_stride},
                       GPUD_NO_DTYPE);
        text_printf(out, " + gate * %" PRId64 " + r.element, true); } });\n", r->hidden);
    }
    return name;
}

static void write_kernel(struct recurrence *r, const struct step *step)
{
    const struct kernel *kernel = &step->kernel;
    struct holding holding = {1, 1, 1, writer_alloc(r->w, (size_t)kernel->instruction_count, 1)};
    struct text held = {0};
    if (!holding.places)
        return;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const struct instruction *in = &kernel->instructions[i];
        if (in->kind != OP_LOAD && in->kind != OP_STORE)
            continue;
        if (r->flows[in->buffer].is_inner)
            text_printf(&held, ", &b%d[i][%" PRId64 "%s]", r->flows[in->buffer].number,
                        in->access->at.offset / r->hidden,
                        runs_along_state(in->access) ? " + gate" : "");
        else if (in->kind == OP_LOAD && runs_along_state(in->access) && !in->access->guard_count)
            text_printf(&held, ", &%s[i][gate]", write_early_load(r, step, i).chars);
        else
            continue;
        holding.places[i] = IN_REGISTERS;
    }
    struct step_call call;
    const bool is_scalar = kernel->iterations == 1;
    fused_call_holding(r->w, kernel, &holding, &call);
    open_each(&r->turn, is_scalar ? r->layer->k : kernel->iterations / calls_of(r, kernel));
    text_printf(&r->turn,
                "UNROLL for (int gate = 0; gate < %d; gate++) {\n"
                "        const uint32 thread = gate * %" PRId64 " + %s;\n        ",
                calls_of(r, kernel), r->hidden, is_scalar ? "0" : "r.element");
    r->w->turn = "turn";
    writer_call(r->w, &r->turn, &r->variant->launch, &call);
    text_printf(&r->turn, "%s, checks[i]);\n    } });\n", held.chars ? held.chars : "");
    r->w->failed |= held.failed;
    text_free(&held);
}

/* Declares the slots and fills those that are carried, or stores those. */
static void write_transfers(struct recurrence *r, bool inwards)
{
    for (int i = 0; i < (int)r->w->plan->program.buffer_count; i++) {
        const struct buffer_flow *flow = &r->flows[i];
        const struct buffer *buffer = writer_buffer(r->w, i);
        if (!flow->is_inner || !is_in_loop(r, flow->first))
            continue;
        if (inwards)
            text_printf(&r->variant->body, "    Packet<%s, 1> b%d[r.OWN][%" PRId64 "] = {};\n",
                        stored_type(buffer->dtype), flow->number,
                        ceil_div(buffer->count, r->hidden));
        if (!(inwards ? flow->enters : flow->leaves))
            continue;
        open_each(&r->variant->body, inwards && buffer->count == 1 ? r->layer->k : buffer->count);
        text_printf(&r->variant->body, "auto &held = b%d[i][0].elements[0], &stored = (",
                    flow->number);
        writer_pointer(r->w, &r->variant->body, &r->variant->launch, (struct pointer){i},
                       GPUD_NO_DTYPE);
        text_printf(&r->variant->body, ")[%s]; %s; });\n", buffer->count == 1 ? "0" : "r.element",
                    inwards ? "held = stored" : "stored = held");
    }
}

static void write_loop(struct recurrence *r)
{
    const struct matmul *m = r->layer;
    const char *outer_turn = r->w->turn;
    writer_include(r->w, "recurrence.cuh");
    text_printf(&r->variant->body,
                "    const Recurrence<%s, %d, %d, %d, %d, %d, %d, %d, %d> r(call.header, ",
                stored_type(r->dtype), (int)r->hidden, r->gates, (int)m->k, r->lanes,
                r->variant->kept_rounds, r->variant->units, r->variant->launch.cluster_blocks,
                r->variant->loops);
    writer_pointer(r->w, &r->variant->body, &r->variant->launch, (struct pointer){m->right.buffer},
                   r->dtype);
    text_printf(&r->variant->body, ", ");
    writer_pointer(r->w, &r->variant->body, &r->variant->launch, (struct pointer){m->epilogue.bias},
                   r->dtype);
    text_printf(&r->variant->body, ");\n    begin(call.header);\n    if (r.is_spare()) return;\n"
                                   "    Faults checks[r.OWN];\n");
    write_transfers(r, true);
    text_printf(&r->ahead, "    const int next_turn = min(turn + 1, %d);\n",
                (int)r->loop->loop.trips - 1);
    for (const struct step *step = r->loop + 1; step < r->end; step++) {
        if (step->kind == STEP_KERNEL)
            write_kernel(r, step);
        else if (step->kind == STEP_MATMUL)
            text_printf(&r->turn, "    r.multiply(turn, b%d, b%d);\n",
                        r->flows[m->left.buffer].number, r->flows[m->epilogue.out].number);
    }
    r->w->turn = outer_turn;
    r->w->failed |= r->ahead.failed || r->turn.failed;
    if (!r->w->failed)
        text_printf(&r->variant->body,
                    "#pragma unroll 1\n    for (int turn = 0; turn < %d; turn++) {\n%s%s    }\n",
                    (int)r->loop->loop.trips, r->ahead.chars, r->turn.chars);
    write_transfers(r, false);
    open_each(&r->variant->body, m->k);
    text_printf(&r->variant->body, "checks[i].report(call.header, unit); });\n");
    text_free(&r->ahead);
    text_free(&r->turn);
}

/* ---- Variants ---- */

static int64_t rounds_of(const struct recurrence *r)
{
    return ceil_div(r->layer->k * (int64_t)dtype_size(r->dtype), INT64_C(16) * r->lanes);
}

/* 0 if there would be too many, or the last block would be empty. */
static int block_threads(const struct recurrence *r, int cluster_blocks)
{
    const int64_t all = r->layer->k * r->lanes,
                  threads = 32 * ceil_div(all, INT64_C(32) * cluster_blocks);
    return threads <= 1024 && (cluster_blocks - 1) * threads < all ? (int)threads : 0;
}

/* How many rounds of weights each of so many threads has registers for. */
static int kept_rounds(const struct recurrence *r, int threads)
{
    const int64_t registers =
        min_i64(65536 / (int64_t)align_up((size_t)threads, 128), MAX_REGISTERS);
    return (int)min_i64((registers - WORKING_REGISTERS) / 4 / r->gates, rounds_of(r));
}

static void write_variant(struct recurrence *loops, struct node *node, struct variant *v)
{
    for (int i = 0; i < v->loops; i++) {
        text_printf(&v->body, "    if (blockIdx.x / %d %% %d == %d) {\n", v->launch.cluster_blocks,
                    v->loops, i);
        loops[i].variant = v;
        write_loop(&loops[i]);
        text_printf(&v->body, "    }\n");
    }
    writer_end_variant(loops->w, node, 1, &v->body, &v->launch);
}

/* Each size of tile is timed from where the one before fills the GPU. */
static void write_variants(struct recurrence *r, int loops, struct node *node, int cluster_blocks)
{
    const bool is_first = node->variant_count == 0, is_half = dtype_is_half(r->dtype);
    const int least = is_half ? 4 : 1, most = !is_first ? 2 * least : is_half ? 16 : 8;
    const int threads = block_threads(r, cluster_blocks), kept = kept_rounds(r, threads);
    const int64_t clusters = r->w->gpu->multiprocessors / cluster_blocks / loops;
    const size_t pitch = align_up((size_t)(rounds_of(r) * r->lanes) * 16, 128) + 64,
                 spilled_bytes = (size_t)((rounds_of(r) - kept) * r->gates * threads) * 16;
    for (int units = least; units <= most && kept > 0; units *= 2) {
        struct variant v = {units, kept, loops};
        v.launch = (struct generated){
            .tiling = {1, units, (int64_t)cluster_blocks * loops},
            .block_threads = threads,
            .cluster_blocks = cluster_blocks,
            .shared_bytes = 2 * (size_t)units * pitch + 128 + spilled_bytes,
            .min_units = units == least ? 1 : clusters * units * 3 / 8,
            .max_units = is_first && 2 * units >= most ? INT32_MAX : clusters * units * 2,
        };
        snprintf(v.launch.name, sizeof v.launch.name, "recurrence_%dx%d", units, cluster_blocks);
        write_variant(r, node, &v);
    }
}

/* Returns how many loops the node has, or 0 unless they can all run side by side. */
static int match_loops(struct writer *w, const struct node *node, const struct buffer_flow *flows,
                       struct recurrence loops[MAX_LOOPS])
{
    int count = 0;
    for (const struct step *step = node->steps + 1; step < node->steps + node->step_count;
         step = step_after(step), count++) {
        if (step->kind != STEP_LOOP || count == MAX_LOOPS)
            return 0;
        struct recurrence *r = &loops[count];
        *r = (struct recurrence){
            w,         step, step_after(step), .flows = flows, .first = (int)(step - node->steps),
            .lanes = 4};
        if (!match(r) || r->layer->k != loops->layer->k || r->gates != loops->gates ||
            r->dtype != loops->dtype)
            return 0;
        while (r->dtype == GPUD_FLOAT32 && r->lanes < 8 && rounds_of(r) * 4 * r->gates > 128)
            r->lanes *= 2;
    }
    return count;
}

void write_recurrences(struct writer *w, struct node *node)
{
    struct recurrence loops[MAX_LOOPS];
    struct buffer_flow *flows = find_flows(w, node);
    const int count = flows ? match_loops(w, node, flows, loops) : 0,
              most = w->gpu->arch >= 90 ? MAX_CLUSTER_BLOCKS : 1;
    for (int blocks = 1; count > 0 && blocks <= most; blocks *= 2) {
        /* More blocks gain nothing once each of a multiprocessor's four schedulers has one warp.
         * Shared memory is slower than registers, and so is the last resort. */
        const int threads = block_threads(loops, blocks);
        if (threads >= (node->variant_count ? 128 : 1) &&
            (kept_rounds(loops, threads) == rounds_of(loops) || blocks == most))
            write_variants(loops, count, node, blocks);
    }
    free(flows);
}
