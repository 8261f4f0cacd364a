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
#define FEW_ELEMENTS 4
#define MANY_ELEMENTS 64
#define SHORT_ROW 12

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

/* Up to how many units a load reads host memory, or 0. */
static int64_t units_in_host(const struct expression *e, const struct instruction *in)
{
    if (in->kind != OP_LOAD || storage_of(e, in) != STORAGE_INPUT)
        return 0;
    return (int64_t)(MAX_DIRECT_READ_BYTES / dtype_size(in->dtype)) / e->kernel->iterations;
}

/* In host memory, only neighbouring threads' reads are merged. Returns up to how many units an
 * input lies there that is not read so, or 0. */
static int64_t count_host_units(const struct expression *e)
{
    int64_t units = 0;
    for (int i = 0; i < e->kernel->instruction_count; i++) {
        const struct instruction *in = &e->kernel->instructions[i];
        if (in->kind == OP_LOAD && in->access->at.strides[in->access->loop_dims - 1] == 1 &&
            !is_packet(e, in))
            units = max_i64(units, units_in_host(e, in));
    }
    return units;
}

/* Do the rows overlap, as the windows of a moving average do? */
static bool slides(const struct instruction *in, int64_t row_length)
{
    const struct access *a = in->access;
    return a->loop_dims > 1 && a->sizes[a->loop_dims - 1] == row_length &&
           a->at.strides[a->loop_dims - 2] == 1;
}

/* Chooses the packet's width and its direction. Returns the layout's `host_units`. */
static int64_t choose_packets(struct expression *e, struct thread_goal goal)
{
    const int tile_units = goal.tile_units;
    const bool may_read_host = goal.tile_units || goal.is_few;
    const struct kernel *kernel = e->kernel;
    size_t narrowest = 8, widest_port = 1;
    int64_t votes = 0; /* For running along. */
    for (const struct instruction *in = kernel->instructions;
         in < kernel->instructions + kernel->instruction_count; in++) {
        if (in->kind == OP_GATHER || moves_activations(e, in))
            narrowest = min_size(narrowest, dtype_size(in->dtype));
        if (!moves_activations(e, in))
            continue;
        if (is_port(e, in) && (last_stride(in) != 0 || in->kind == OP_STORE))
            widest_port = max_size(widest_port, dtype_size(in->dtype));
        /* A short row that is no whole packet is not worth sharing, unless it is stored. */
        const bool is_short = !may_read_host && in->kind != OP_STORE &&
                              kernel->row_length <= SHORT_ROW && kernel->row_length % 4 != 0;
        if (!in->per_row)
            votes += last_stride(in) == 1 && !is_short && !slides(in, kernel->row_length) ? 2 : -1;
    }
    const bool along =
        kernel->row_length > 1 && (votes >= 0 || kernel->row_length == kernel->iterations);
    /* A wider packet takes two instructions, and each would send half-empty messages to
     * the host. */
    e->width = (int)min_size(16 / max_size(narrowest, widest_port), 8);
    e->apart = along ? 1 : kernel->row_length;
    /* A chain's time is its longest thread's. */
    while (tile_units && e->width > 1 &&
           (along ? kernel->row_length < (int64_t)WARP * e->width
                  : kernel->iterations * tile_units < (int64_t)CHAIN_THREADS * e->width))
        e->width /= 2;
    while (e->width > 1 &&
           (!kernel_allows(kernel, e->apart, e->width) || (along && kernel->row_length % e->width)))
        e->width /= 2;

    const int64_t host_units = may_read_host ? count_host_units(e) : 0;
    while (host_units && e->width > 1 && count_host_units(e))
        e->width /= 2;
    return host_units;
}

/* An access whose neighbours in memory are `apart` iterations apart, `count` in a line. */
struct transposition {
    int64_t apart, count;
    int64_t host_units; /* The access's. */
    int run; /* How many packets fill a sector of the other accesses, or a message to the host. */
};

/* `apart` is 0 if the kernel has no such access. */
static struct transposition find_transposition(const struct expression *e)
{
    struct transposition t = {.run = 1};
    bool sends = false;
    for (const struct instruction *in = e->kernel->instructions;
         in < e->kernel->instructions + e->kernel->instruction_count; in++) {
        if (!moves_activations(e, in) || (in->per_row && e->kernel->row_length > 1))
            continue;
        const int64_t size = (int64_t)dtype_size(in->dtype);
        const int64_t wanted = is_port(e, in) ? 4 * SECTOR_BYTES : SECTOR_BYTES;
        sends |= in->kind == OP_STORE && is_port(e, in) && last_stride(in) == 1;
        if (last_stride(in) == 1)
            t.run = (int)max_i64(t.run, min_i64(wanted / size / e->width, WARP));
        int64_t place = 1;
        for (int d = in->access->loop_dims; last_stride(in) * size >= SECTOR_BYTES && d-- > 0;
             place *= in->access->sizes[d]) {
            if (in->access->at.strides[d] == 1 && place % e->width == 0) {
                t.apart = place;
                t.count = in->access->sizes[d];
                t.host_units = units_in_host(e, in);
            }
        }
    }
    /* Runs are shortened until they divide a line, unless that would leave single elements, as on
     * a 19 x 19 board, or short messages. A line then ends in a shorter run. */
    const bool is_ragged = sends || (e->width == 1 && e->kernel->row_length == 1);
    while (t.apart / e->width % t.run != 0 && !is_ragged)
        t.run /= 2;
    return t;
}

/* A warp then fills whole sectors both ways, or reads host memory in one long message. */
static struct thread_layout tile_elements(const struct expression *e, struct thread_goal goal)
{
    struct transposition t = find_transposition(e);
    const int64_t host_units = goal.is_few && t.run < WARP ? t.host_units : 0;
    t.run = host_units ? 1 : t.run;
    const int64_t packets = t.apart / e->width;
    if (packets <= t.run || t.run == WARP)
        return (struct thread_layout){1, 1, 1};
    int64_t lines = min_i64(t.count, WARP / t.run);
    while (t.count % lines != 0)
        lines++;
    return (struct thread_layout){1, 1, t.run, lines, packets, host_units};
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
    /* Among many short rows, a thread's few elements would not be worth its place and
     * its shuffles. */
    while (l.lanes > 1 && rows * l.lanes >= 4 * MANY_THREADS &&
           e->kernel->row_length <= (int64_t)FEW_ELEMENTS * l.lanes)
        l.lanes /= 2;
    /* A unit's few rows would leave a small batch waiting for a few warps. */
    const int64_t most_packets = rows <= FEW_ROWS && packets > 128 ? 1 : FEW_PACKETS;
    while (l.lanes >= 16 && l.lanes < most_threads && packets > most_packets * l.lanes)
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
    if (length <= (groups < MANY_THREADS / 2 ? MANY_PACKETS : MANY_ELEMENTS))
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

/* Gives each thread as little as a team allows. */
static struct thread_layout spread(struct expression *e)
{
    const int64_t length = e->kernel->row_length, rows = e->kernel->iterations / length;
    struct thread_layout l = {1, 1, 1};
    if (runs_along(e)) {
        if (e->width > FEW_ELEMENTS && length <= (int64_t)BLOCK_THREADS * FEW_ELEMENTS &&
            e->kernel->iterations <= 8 * MANY_THREADS)
            e->width = FEW_ELEMENTS;
        while (l.lanes < BLOCK_THREADS &&
               length >
                   (int64_t)l.lanes * (l.lanes < WARP ? e->width : max_i64(e->width, FEW_ELEMENTS)))
            l.lanes *= 2;
        return l;
    }
    while (e->width > 2 && e->kernel->iterations / e->width < 4 * MANY_THREADS)
        e->width /= 2;
    while (l.lanes < BLOCK_THREADS && length * e->width > (int64_t)l.lanes * 2 * FEW_ELEMENTS &&
           length > 2 * l.lanes && rows / e->width * l.lanes < 2 * MANY_THREADS)
        l.lanes *= 2;
    while (l.lanes > 1 && l.rows < 4 && l.lanes * l.rows < BLOCK_THREADS &&
           rows / e->width % (INT64_C(2) * l.rows) == 0)
        l.rows *= 2;
    return l;
}

static struct thread_layout share(struct expression *e, struct thread_goal goal)
{
    const int tile_units = goal.tile_units;
    const struct kernel *kernel = e->kernel;
    const int most_threads = tile_units ? WARP : BLOCK_THREADS;
    if (kernel->row_length == 1)
        return tile_units ? (struct thread_layout){1, 1, 1} : tile_elements(e, goal);
    if (goal.is_few)
        return spread(e);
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

struct thread_layout lay_out_threads(struct expression *e, struct thread_goal goal)
{
    const int64_t host_units = choose_packets(e, goal);
    struct thread_layout layout = share(e, goal);
    layout.host_units = max_i64(layout.host_units, host_units);
    return layout;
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
