#include "backend/cuda/source/threads.h"

#include <inttypes.h>
#include <stdlib.h>

#define WARP 32
#define SECTOR_BYTES 32
#define FEW_ROWS 32
#define MANY_THREADS 16384 /* For one unit. */

/* For one thread. */
#define FEW_PACKETS 4
#define MANY_PACKETS 16
#define MANY_ELEMENTS 64

static enum storage storage_of(const struct expression *e, const struct instruction *in)
{
    return e->program->buffers[in->buffer].storage;
}

static bool moves_activations(const struct expression *e, const struct instruction *in)
{
    return (instruction_reads(in) || in->kind == OP_STORE) && storage_of(e, in) != STORAGE_WEIGHT;
}

static bool is_port(const struct expression *e, const struct instruction *in)
{
    return storage_of(e, in) == STORAGE_INPUT || storage_of(e, in) == STORAGE_OUTPUT;
}

static int64_t last_stride(const struct instruction *in)
{
    return llabs(in->access->at.strides[in->access->loop_dims - 1]);
}

/* An input may lie in host memory, where only neighbouring threads' reads are merged. */
static bool reads_input_badly(const struct expression *e)
{
    for (int i = 0; i < e->kernel->instruction_count; i++) {
        const struct instruction *in = &e->kernel->instructions[i];
        if (in->kind == OP_LOAD && storage_of(e, in) == STORAGE_INPUT &&
            in->access->at.strides[in->access->loop_dims - 1] == 1 && !is_packet(e, in))
            return true;
    }
    return false;
}

/* Chooses the packet's width and its direction. */
static void choose_packets(struct expression *e, int tile_units)
{
    const struct kernel *kernel = e->kernel;
    size_t narrowest = 8, widest_port = 1;
    int64_t votes = 0; /* For running along. */
    for (const struct instruction *in = kernel->instructions;
         in < kernel->instructions + kernel->instruction_count; in++) {
        if (in->kind == OP_GATHER || moves_activations(e, in))
            narrowest = min_size(narrowest, dtype_size(in->dtype));
        if (!moves_activations(e, in))
            continue;
        if (is_port(e, in))
            widest_port = max_size(widest_port, dtype_size(in->dtype));
        if (!in->per_row)
            votes += last_stride(in) == 1 ? 2 : -1;
    }
    const bool along =
        kernel->row_length > 1 && (votes >= 0 || kernel->row_length == kernel->iterations);
    /* A wider packet takes two instructions, and each would send half-empty messages to the host.
     */
    e->width = (int)min_size(16 / max_size(narrowest, widest_port), 8);
    e->apart = along ? 1 : kernel->row_length;
    /* A chain's time is its longest thread's. */
    while (tile_units && e->width > 1 &&
           (along ? kernel->row_length < (int64_t)WARP * e->width
                  : kernel->iterations * tile_units < (int64_t)CHAIN_THREADS * e->width))
        e->width /= 2;
    while (e->width > 1 && (!kernel_allows(kernel, e->apart, e->width) ||
                            (along && kernel->row_length % e->width) || reads_input_badly(e)))
        e->width /= 2;
}

/* An access whose neighbours in memory are `apart` iterations apart, `count` in a line. */
struct transposition {
    int64_t apart, count;
    int run; /* How many packets fill a sector of the other accesses, or a message to the host. */
};

/* `apart` is 0 if the kernel has no such access. */
static struct transposition find_transposition(const struct expression *e)
{
    struct transposition t = {.run = 1};
    for (const struct instruction *in = e->kernel->instructions;
         in < e->kernel->instructions + e->kernel->instruction_count; in++) {
        if (!moves_activations(e, in) || (in->per_row && e->kernel->row_length > 1))
            continue;
        const int64_t size = (int64_t)dtype_size(in->dtype);
        const int64_t wanted = is_port(e, in) ? 4 * SECTOR_BYTES : SECTOR_BYTES;
        if (last_stride(in) == 1)
            t.run = (int)max_i64(t.run, min_i64(wanted / size / e->width, WARP));
        int64_t place = 1;
        for (int d = in->access->loop_dims; last_stride(in) * size >= SECTOR_BYTES && d-- > 0;
             place *= in->access->sizes[d]) {
            if (in->access->at.strides[d] == 1 && place % e->width == 0) {
                t.apart = place;
                t.count = in->access->sizes[d];
            }
        }
    }
    while (t.apart / e->width % t.run != 0)
        t.run /= 2;
    return t;
}

/* A warp then fills whole sectors both ways. */
static struct thread_layout tile_elements(const struct expression *e)
{
    const struct transposition t = find_transposition(e);
    const int64_t packets = t.apart / e->width;
    if (packets <= t.run || t.run == WARP)
        return (struct thread_layout){1, 1, 1};
    int64_t lines = min_i64(t.count, WARP / t.run);
    while (t.count % lines != 0)
        lines++;
    return (struct thread_layout){1, 1, t.run, lines, packets};
}

static struct thread_layout share_rows(const struct expression *e, int most_threads)
{
    const int64_t packets = e->kernel->row_length / e->width,
                  rows = e->kernel->iterations / e->kernel->row_length;
    const struct transposition t = find_transposition(e);
    struct thread_layout l = {1, 1, 1};
    if (t.apart == e->kernel->row_length && most_threads > WARP) {
        l.lanes = l.run = t.run;
        while (l.rows * l.run < WARP && l.rows < 16 && t.count % (INT64_C(2) * l.rows) == 0)
            l.rows *= 2;
        while (l.rows * l.lanes < most_threads && packets > (int64_t)FEW_PACKETS * l.lanes)
            l.lanes *= 2;
        if (l.rows >= 4 && packets <= (int64_t)MANY_PACKETS * l.lanes)
            return l;
        l = (struct thread_layout){1, 1, 1};
    }
    while (l.lanes < WARP && l.lanes < packets)
        l.lanes *= 2;
    if (packets > l.lanes && packets % l.lanes == l.lanes / 2 && packets < 64)
        l.lanes /= 2;
    /* A unit's few rows would leave a small batch waiting for a few warps. */
    const int64_t most_packets = rows <= FEW_ROWS && packets > 128 ? 1 : FEW_PACKETS;
    while (l.lanes < most_threads && packets > most_packets * l.lanes)
        l.lanes *= 2;
    return l;
}

/* Neighbours in memory go to neighbouring threads, as far as a warp has them to spare. Long columns
 * take several warps. */
static struct thread_layout share_columns(const struct expression *e, int most_threads)
{
    const int64_t length = e->kernel->row_length,
                  groups = e->kernel->iterations / length / e->width;
    struct thread_layout l = {1, 1, 1};
    if (length <= MANY_PACKETS)
        return l;
    while (l.rows < 4 && groups % (INT64_C(2) * l.rows) == 0)
        l.rows *= 2;
    while (l.lanes * l.rows < WARP && length > (int64_t)FEW_PACKETS * l.lanes)
        l.lanes *= 2;
    while (l.lanes * l.rows < most_threads &&
           length > (int64_t)l.lanes *
                        (groups * l.lanes < MANY_THREADS ? 2 * FEW_PACKETS : MANY_PACKETS))
        l.lanes *= 2;
    return l;
}

struct thread_layout lay_out_threads(struct expression *e, int tile_units)
{
    const struct kernel *kernel = e->kernel;
    const int most_threads = tile_units ? WARP : BLOCK_THREADS;
    choose_packets(e, tile_units);
    if (kernel->row_length == 1)
        return tile_units ? (struct thread_layout){1, 1, 1} : tile_elements(e);
    if (runs_along(e))
        return share_rows(e, most_threads);
    struct thread_layout l = share_columns(e, most_threads);
    /* A few long columns go to more threads, each with a narrower packet. */
    while (e->width > 2 && kernel->row_length / l.lanes * e->width > MANY_ELEMENTS &&
           kernel->iterations / kernel->row_length / e->width * l.lanes <
               (tile_units ? BLOCK_THREADS : MANY_THREADS / 8)) {
        e->width /= 2;
        l = share_columns(e, most_threads);
    }
    return l;
}

int64_t write_thread_place(struct expression *e, const struct thread_layout *l)
{
    const int64_t step = (runs_along(e) ? 1 : e->width) * e->kernel->row_length;
    if (l->tile_lines)
        text_printf(&e->body,
                    "    const uint32 lane = 0, row = place_in_tiles<%d, %" PRId64 ", %" PRId64
                    ">(thread) * %" PRId64 "u;\n",
                    l->run, l->tile_lines, l->line_packets, step);
    else
        text_printf(&e->body,
                    "    using Threads = Team<%d, %d, %d>;\n    const uint32 lane = "
                    "Threads::lane(thread), row = Threads::row(thread) * %" PRId64 "u;\n",
                    l->lanes, l->rows, l->run, step);
    return e->kernel->iterations / step * l->lanes;
}
