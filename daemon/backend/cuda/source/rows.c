/* rows.c: writes a REGION_ROWS as one kernel, as kernels/rows.cuh describes. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/source/expression.h"

/* Fewer rows leave most of the GPU idle while each warp goes through every layer alone. */
#define LEAST_ROWS 256

/* What a thread needs besides the rows that it holds. */
#define WORKING_REGISTERS 56

struct rows_writer {
    struct writer *w;
    const struct step *steps, *end;
    int64_t rows;
    gpud_dtype dtype;
    int width; /* Of a packet. */
    struct buffer_flow *flows;
    struct text start, body; /* What a block does once, and a warp for each 16 rows. */
    struct generated launch;
};

static int64_t columns_of(const struct rows_writer *r, int buffer)
{
    return writer_buffer(r->w, buffer)->count / r->rows;
}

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

static void declare(struct rows_writer *r, const char *name, int number, gpud_dtype dtype,
                    int64_t columns)
{
    text_printf(&r->body, "    Held<%s, %d, %" PRId64 "> %s%d;\n", stored_type(dtype), r->width,
                columns, name, number);
}

/* Copies between registers and memory. */
static void write_transfer(struct rows_writer *r, const char *function, const char *name,
                           int number, struct matrix m, int64_t columns)
{
    text_printf(&r->body,
                "    pair.each([&](int i, uint32 unit, uint32 row) { %s<%" PRId64 ">(%s%d[i], ",
                function, columns, name, number);
    writer_pointer(r->w, &r->body, &r->launch, (struct pointer){m.buffer, m.offset}, GPUD_NO_DTYPE);
    text_printf(&r->body, " + row * %" PRId64 "u); });\n", m.row_stride);
}

/* Returns the name of the registers that hold the operand. */
static struct label hold_operand(struct rows_writer *r, const char *name, int layer,
                                 struct matrix m, int64_t columns)
{
    const bool is_held = r->flows[m.buffer].is_inner;
    struct label label;
    snprintf(label.chars, sizeof label.chars, "%s%d", is_held ? "b" : name,
             is_held ? r->flows[m.buffer].number : layer);
    if (!is_held) {
        declare(r, name, layer, r->dtype, columns);
        write_transfer(r, "read_row", name, layer, m, columns);
    }
    return label;
}

static void write_layer(struct rows_writer *r, const struct step *step)
{
    const struct matmul *m = &step->matmul;
    const struct epilogue *epilogue = &m->epilogue;
    const int layer = (int)(step - r->steps), out = r->flows[epilogue->out].number;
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

    const bool adds = epilogue->addend != NO_BUFFER;
    const struct label left = hold_operand(r, "left", layer, m->left, m->k);
    const struct label addend =
        adds ? hold_operand(r, "addend", layer,
                            (struct matrix){epilogue->addend, .row_stride = m->n}, m->n)
             : (struct label){"nullptr"};
    declare(r, "b", out, r->dtype, m->n);
    text_printf(&r->body, "    Layer%d::run(%s, %s%s, b%d, checks);\n", layer, left.chars,
                adds ? "&" : "", addend.chars, out);
    if (r->flows[epilogue->out].leaves)
        write_transfer(r, "write_row", "b", out, (struct matrix){epilogue->out, .row_stride = m->n},
                       m->n);
}

static void write_kernel(struct rows_writer *r, const struct kernel *kernel)
{
    struct holding holding = {r->width, 4, kernel->iterations / r->rows,
                              writer_alloc(r->w, (size_t)kernel->instruction_count, 1)};
    struct text held = {0};
    for (int i = 0; holding.places && i < kernel->instruction_count; i++) {
        const struct instruction *in = &kernel->instructions[i];
        if ((in->kind != OP_LOAD && in->kind != OP_STORE) || !r->flows[in->buffer].is_inner)
            continue;
        const struct buffer_flow *flow = &r->flows[in->buffer];
        holding.places[i] = in->kind == OP_STORE && flow->leaves ? IN_BOTH : IN_REGISTERS;
        if (in->kind == OP_STORE)
            declare(r, "b", flow->number, in->dtype, holding.row_length);
        text_printf(&held, ", b%d[i]", flow->number);
    }
    struct step_call call;
    if (holding.places) {
        fused_call_holding(r->w, kernel, &holding, &call);
        text_printf(&r->body,
                    "    pair.each([&](int i, uint32 unit, uint32 row) {\n"
                    "        const uint32 thread = 4 * row + threadIdx.x %% 4;\n        ");
        writer_call(r->w, &r->body, &r->launch, &call);
        text_printf(&r->body, "%s, checks[i]);\n    });\n", held.chars ? held.chars : "");
    }
    r->w->failed |= held.failed;
    text_free(&held);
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
        const int at = (int)(step - r->steps);
        for (int i = 0; i < (int)r->w->plan->program.buffer_count; i++) {
            if (r->flows[i].is_inner && r->flows[i].first < at &&
                r->flows[i].last > at - (step->kind == STEP_KERNEL))
                bytes += columns_of(r, i) * (int64_t)dtype_size(writer_buffer(r->w, i)->dtype);
        }
        most = max_i64(most, bytes / 8);
    }
    return most + WORKING_REGISTERS;
}

static void write_variant(struct rows_writer *r, struct node *node)
{
    const struct gpu_traits *gpu = r->w->gpu;
    r->launch = (struct generated){.tiling = {r->rows, 64, 1},
                                   .name = "rows",
                                   .min_units = ceil_div(LEAST_ROWS, r->rows),
                                   .max_units = INT32_MAX / 8 / r->rows};
    writer_include(r->w, "rows.cuh");
    for (const struct step *step = r->steps; step < r->end; step++) {
        if (step->kind == STEP_MATMUL)
            write_layer(r, step);
        else if (step->kind == STEP_KERNEL)
            write_kernel(r, &step->kernel);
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
    struct rows_writer r = {w, node->steps, node->steps + node->step_count,
                            node->steps->region.rows};
    for (const struct step *step = r.steps; step < r.end; step++) {
        if (step->kind == STEP_MATMUL)
            r.dtype = writer_buffer(w, step->matmul.left.buffer)->dtype;
    }
    r.width = choose_width(&r);
    r.flows = find_flows(w, node);
    if (r.flows && (w->gpu->arch >= 80 || r.dtype == GPUD_FLOAT16))
        write_variant(&r, node);
    text_free(&r.body);
    free(r.flows);
}
