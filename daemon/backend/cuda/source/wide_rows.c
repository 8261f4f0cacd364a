/* wide_rows.c: writes a REGION_WIDE_ROWS as one kernel, as kernels/wide_rows.cuh describes. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/source/held_rows.h"
#include "backend/cuda/source/products.h"

#define SLOT_BYTES (16 * KIB)
#define LEAST_SLOTS 6

/* What a thread needs besides its sums and the rows that it holds. */
#define WORKING_REGISTERS 32

/* One instruction must fit in the registers that a thread has at its launch. */
#define MAX_COLUMNS_OF_THREE 192

struct wide_writer {
    struct rows_writer r;
    struct node *node;
    int workers;
    int64_t registers; /* For sums and held rows. */
    size_t operand_bytes;
    bool fits;
};

static struct box_map map_weights(const struct matmul *m, int columns, bool in_packets)
{
    const int depth = columns > 128 ? 32 : 64;
    const int64_t row = m->right.column_stride;
    const struct pointer start = {m->right.buffer, m->right.offset};
    if (!in_packets)
        return (struct box_map){start, {m->k, m->n, 1, 1, 1}, {1, row}, {depth, columns, 1, 1, 1}};
    return box_map_in_packets(start, (struct weights_shape){m->k, m->n, row, m->n % 32 != 0}, depth,
                              columns);
}

/* Declares the step's WideLayer, and returns its number, which is that of its map. */
static int declare_layer(struct wide_writer *ww, struct text *types, const struct step *step,
                         int columns, bool in_packets, enum wgmma_form form)
{
    struct rows_writer *r = &ww->r;
    const int number =
        writer_add_box_map(r->w, &r->launch, map_weights(&step->matmul, columns, in_packets));
    text_printf(types, "    using Layer%d = WideLayer<%s, %s, %d, %d, %d, %d>;\n", number,
                stored_type(r->dtype), write_wgmma(r->w, r->dtype, columns, form).chars,
                (int)step->matmul.n, (int)step->matmul.k, columns, in_packets);
    return number;
}

static void put_operand(struct wide_writer *ww, const struct step *step)
{
    const struct label left = rows_hold_left(&ww->r, step);
    text_printf(&ww->r.body, "    worker.put(%s);\n", left.chars);
    ww->operand_bytes = max_size(ww->operand_bytes, align_up((size_t)step->matmul.k, 64) * 128);
}

/* A chunk's columns, where a thread needs `others` registers beside it. */
static int choose_chunk(struct wide_writer *ww, const struct step *step, int64_t others)
{
    const int64_t room = ww->registers - others;
    ww->fits &= room >= 32;
    return room >= 72 && align_up((size_t)step->matmul.n, 128) - (size_t)step->matmul.n < 64 ? 128
                                                                                             : 64;
}

/* The kernel that follows a layer in its REGION_EPILOGUE, or NULL. */
static const struct kernel *kernel_after(const struct step *layer)
{
    return layer[-1].kind == STEP_REGION && layer[-1].region.kind == REGION_EPILOGUE
               ? &layer[1].kernel
               : NULL;
}

/* Returns an instance of the epilogue of a layer that comes in chunks. */
static struct label write_chunk_epilogue(struct wide_writer *ww, const struct step *layer,
                                         bool is_hidden)
{
    struct fused_product p;
    if (!product_describe(ww->r.w, ww->node, layer, kernel_after(layer), &p))
        return (struct label){""};
    struct epilogue_job job = product_epilogue(&p, is_hidden ? 2 : 8);
    if (is_hidden)
        job.result = stored_value(&p.epilogue, kernel_first_store(&p.epilogue));
    ww->fits &= can_write_epilogue(&job);
    return ww->fits ? write_epilogue(ww->r.w, &job, &ww->r.launch) : (struct label){""};
}

static void write_stored_layer(struct wide_writer *ww, struct text *types, const struct step *step)
{
    struct rows_writer *r = &ww->r;
    const int layer = declare_layer(ww, types, step, choose_chunk(ww, step, 0), true,
                                    WGMMA_LEFT_IN_SHARED_MEMORY);
    text_printf(&r->start, "    send_layer<Layer%d>(ring, maps.of[%d]);\n", layer, layer);
    put_operand(ww, step);
    text_printf(&r->body, "    worker.template store_layer<Layer%d>(pair, %s, checks);\n", layer,
                write_chunk_epilogue(ww, step, false).chars);
}

/* `hidden` is the layer before, if the two are a pair, or else NULL. */
static void write_held_layer(struct wide_writer *ww, struct text *types, const struct step *hidden,
                             const struct step *step)
{
    struct rows_writer *r = &ww->r;
    const struct matmul *m = &step->matmul;
    const int columns = (int)align_up((size_t)m->n, 32);
    const int layer = declare_layer(ww, types, step, columns, true,
                                    hidden ? WGMMA_LEFT_IN_REGISTERS : WGMMA_LEFT_IN_SHARED_MEMORY);
    const int64_t waiting = rows_count_waiting(r, step, MAX_HELD_COLUMNS);
    ww->fits &= columns / 2 + waiting <= ww->registers &&
                (ww->workers == 2 || columns <= MAX_COLUMNS_OF_THREE);
    put_operand(ww, hidden ? hidden : step);
    const struct label addend = rows_hold_addend(r, step);
    text_printf(&r->body,
                "    Layer%d::Sums sums%d;\n    worker.template start_sums<Layer%d>(sums%d, ",
                layer, layer, layer, layer);
    writer_pointer(r->w, &r->body, &r->launch, (struct pointer){m->epilogue.bias}, r->dtype);
    text_printf(&r->body, ", %s);\n", addend.chars);
    if (hidden) {
        const int first =
            declare_layer(ww, types, hidden, choose_chunk(ww, hidden, columns / 2 + waiting), false,
                          WGMMA_LEFT_IN_SHARED_MEMORY);
        text_printf(&r->start, "    send_pair<Layer%d, Layer%d>(ring, maps.of[%d], maps.of[%d]);\n",
                    first, layer, first, layer);
        text_printf(&r->body,
                    "    worker.template add_pair<Layer%d, Layer%d>(sums%d, pair, %s, checks);\n",
                    first, layer, layer, write_chunk_epilogue(ww, hidden, true).chars);
    } else {
        text_printf(&r->start, "    send_layer<Layer%d>(ring, maps.of[%d]);\n", layer, layer);
        text_printf(&r->body, "    worker.template multiply<Layer%d>(sums%d, true);\n", layer,
                    layer);
    }

    const int out = rows_begin_result(r, step);
    text_printf(&r->body, "    worker.template hold_sums<Layer%d, %d>(sums%d, b%d, checks);\n",
                layer, m->epilogue.activation == MAP_RELU, layer, out);
    rows_end_result(r, step);
}

static void write_steps(struct wide_writer *ww, struct text *types)
{
    const struct step *wide = NULL;
    for (const struct step *step = ww->r.steps; step < ww->r.end; step++) {
        if (step->kind == STEP_KERNEL && !wide) {
            rows_write_kernel(&ww->r, &step->kernel);
        } else if (step->kind == STEP_SCATTER) {
            rows_write_scatter(&ww->r, &step->scatter);
        } else if (step->kind == STEP_MATMUL && step->matmul.n > MAX_HELD_COLUMNS) {
            wide = step;
        } else if (step->kind == STEP_MATMUL) {
            write_held_layer(ww, types, wide, step);
            wide = NULL;
        }
    }
    if (wide)
        write_stored_layer(ww, types, wide);
}

static void write_variant(struct rows_writer rows, struct node *node, int workers)
{
    const struct gpu_traits *gpu = rows.w->gpu;
    struct wide_writer ww = {rows, node, workers, WORKER_REGISTERS(workers) - WORKING_REGISTERS,
                             .fits = true};
    struct rows_writer *r = &ww.r;
    const int64_t tile_rows = INT64_C(64) * workers;
    r->launch = (struct generated){
        .tiling = {r->rows, tile_rows, 1},
        .max_blocks = gpu->multiprocessors,
        .block_threads = 128 * (1 + workers),
        .min_units = ceil_div((tile_rows - 64) * gpu->multiprocessors, r->rows),
        .max_units = INT32_MAX / 8 / r->rows,
    };

    snprintf(r->launch.name, sizeof r->launch.name, "wide_rows_%" PRId64, tile_rows);
    writer_include(r->w, "wide_rows.cuh");
    struct text kernel = {0};
    write_steps(&ww, &kernel);
    const size_t other_bytes = (size_t)workers * ww.operand_bytes + KIB,
                 slots = max_size(LEAST_SLOTS, (gpu->shared_bytes - other_bytes) / SLOT_BYTES);
    r->launch.shared_bytes = other_bytes + slots * SLOT_BYTES;
    r->w->failed |= r->start.failed || r->body.failed;
    if (ww.fits && !r->w->failed) {
        text_printf(
            &kernel,
            "    take_tiles<%s, %" PRId64 ", %d, %zu, %zu>(call.header, [&](auto &ring) {\n%s"
            "    }, [&](auto &worker, const auto &pair, Faults (&checks)[2]) {\n%s    });\n",
            stored_type(r->dtype), r->rows, workers, slots, ww.operand_bytes, r->start.chars,
            r->body.chars);
        writer_end_variant(r->w, node, 1, &kernel, &r->launch);
    }
    text_free(&r->w->prelude);
    text_free(&kernel);
    text_free(&r->start);
    text_free(&r->body);
}

void write_wide_rows(struct writer *w, struct node *node)
{
    struct rows_writer r = rows_open(w, node);
    r.width = 8;
    for (int workers = 2; r.flows && workers <= 3; workers++)
        write_variant(r, node, workers);
    free(r.flows);
}
