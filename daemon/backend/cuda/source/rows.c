/* rows.c: writes a REGION_ROWS as one kernel, as kernels/rows.cuh describes. */
#include <inttypes.h>

#include <stdlib.h>

#include "backend/cuda/source/held_rows.h"

/* Fewer rows leave most of the GPU idle while each warp goes through every layer alone. */
#define LEAST_ROWS 256

/* What a thread needs besides the rows that it holds. */
#define WORKING_REGISTERS 56

/* Half types get short packets where long ones would leave many lanes without columns. */
static int choose_width(const struct rows_writer *r)
{
    size_t with_short = 0, with_long = 0;
    for (const struct step *step = r->steps; step < r->end; step++) {
        with_short += step->kind == STEP_MATMUL ? align_up((size_t)step->matmul.n, 16) : 0;
        with_long += step->kind == STEP_MATMUL ? align_up((size_t)step->matmul.n, 32) : 0;
    }
    return dtype_is_half(r->dtype) && with_long * 5 <= with_short * 6 ? 8 : 4;
}

static void write_layer(struct rows_writer *r, const struct step *step)
{
    const struct matmul *m = &step->matmul;
    const struct epilogue *epilogue = &m->epilogue;
    const int layer = (int)(step - r->steps);
    const size_t span = 4 * (size_t)r->width, size = dtype_size(r->dtype);
    text_printf(
        &r->start,
        "    using Layer%d = RowLayer<%s, uint%zu, %d, %d, %d, %d, %zu>;\n    Layer%d::fetch(",
        layer, stored_type(r->dtype), (size_t)r->width * size / 4,
        r->dtype == GPUD_FLOAT32 && !epilogue->tf32, (int)m->n, (int)m->k,
        epilogue->activation == MAP_RELU, r->launch.shared_bytes, layer);
    writer_pointer(r->w, &r->start, &r->launch, (struct pointer){m->right.buffer}, r->dtype);
    text_printf(&r->start, ", ");
    writer_pointer(r->w, &r->start, &r->launch, (struct pointer){epilogue->bias}, r->dtype);
    text_printf(&r->start, ");\n");
    r->launch.shared_bytes +=
        align_up((size_t)m->n, span) * (align_up((size_t)m->k, span) + 1) * size;

    const struct label left = rows_hold_left(r, step), addend = rows_hold_addend(r, step);
    const int out = rows_begin_result(r, step);
    text_printf(&r->body, "    Layer%d::run(%s, %s, b%d, checks);\n", layer, left.chars,
                addend.chars, out);
    rows_end_result(r, step);
}

/* The most that a thread holds at once: two rows, shared by four lanes. */
static int64_t count_registers(const struct rows_writer *r)
{
    int64_t most = 0;
    for (const struct step *step = r->steps; step < r->end; step++) {
        int64_t bytes = 0;
        if (step->kind == STEP_MATMUL)
            bytes = (step->matmul.n + step->matmul.k) * (int64_t)dtype_size(r->dtype);
        else if (step->kind == STEP_KERNEL)
            bytes = step->kernel.row_length * 4;
        most = max_i64(most, bytes / 8 + rows_count_waiting(r, step, INT64_MAX));
    }
    return most + WORKING_REGISTERS;
}

static void write_variant(struct rows_writer *r, struct node *node)
{
    const struct gpu_traits *gpu = r->w->gpu;
    r->launch = (struct generated){.tiling = {r->rows, 64, 1},
                                   .spreads_tiles = true,
                                   .name = "rows",
                                   .min_units = ceil_div(LEAST_ROWS, r->rows),
                                   .max_units = INT32_MAX / 8 / r->rows};
    writer_include(r->w, "rows.cuh");
    for (const struct step *step = r->steps; step < r->end; step++) {
        if (step->kind == STEP_MATMUL)
            write_layer(r, step);
        else if (step->kind == STEP_KERNEL)
            rows_write_kernel(r, &step->kernel);
        else if (step->kind == STEP_SCATTER)
            rows_write_scatter(r, &step->scatter);
    }
    text_printf(&r->start,
                "    take_rows<%" PRId64
                ">(call.header, [&](const auto &pair, Faults (&checks)[2]) {\n%s    });\n",
                r->rows, r->body.chars);
    r->w->failed |= r->body.failed;

    const int64_t registers = count_registers(r);
    const int blocks =
        registers <= 128 && 2 * (r->launch.shared_bytes + KIB) <= gpu->shared_bytes ? 2 : 1;
    r->launch.block_threads = (registers <= 128 ? 512 : registers <= 168 ? 384 : 256) / blocks;
    r->launch.max_blocks = (int64_t)blocks * gpu->multiprocessors;
    writer_end_variant(r->w, node, blocks, &r->start, &r->launch);
}

void write_rows(struct writer *w, struct node *node)
{
    struct rows_writer r = rows_open(w, node);
    r.width = choose_width(&r);
    if (r.flows && (w->gpu->arch >= 80 || r.dtype == GPUD_FLOAT16))
        write_variant(&r, node);
    text_free(&r.body);
    free(r.flows);
}
