#include "backend/cuda/source/held_rows.h"

#include <inttypes.h>
#include <stdio.h>

/* The two rows share what they read of a weight, unless it would take too many registers. */
#define MAX_SHARED_COLUMNS 128

struct rows_writer rows_open(struct writer *w, const struct node *node)
{
    struct rows_writer r = {w, node->steps, node->steps + node->step_count,
                            node->steps->region.rows, .flows = find_flows(w, node)};
    for (const struct step *step = r.steps; step < r.end; step++) {
        if (step->kind == STEP_MATMUL)
            r.dtype = writer_buffer(w, step->matmul.left.buffer)->dtype;
    }
    return r;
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

struct label rows_hold_left(struct rows_writer *r, const struct step *layer)
{
    return hold_operand(r, "left", (int)(layer - r->steps), layer->matmul.left, layer->matmul.k);
}

struct label rows_hold_addend(struct rows_writer *r, const struct step *layer)
{
    const struct matmul *m = &layer->matmul;
    const struct matrix addend = {m->epilogue.addend, .row_stride = m->n};
    struct label pointer = {"nullptr"};
    if (addend.buffer != NO_BUFFER)
        snprintf(pointer.chars, sizeof pointer.chars, "&%.60s",
                 hold_operand(r, "addend", (int)(layer - r->steps), addend, m->n).chars);
    return pointer;
}

int rows_begin_result(struct rows_writer *r, const struct step *layer)
{
    const int number = r->flows[layer->matmul.epilogue.out].number;
    declare(r, "b", number, r->dtype, layer->matmul.n);
    return number;
}

void rows_end_result(struct rows_writer *r, const struct step *layer)
{
    const struct matrix out = {layer->matmul.epilogue.out, .row_stride = layer->matmul.n};
    if (r->flows[out.buffer].leaves)
        write_transfer(r, "write_row", "b", r->flows[out.buffer].number, out, layer->matmul.n);
}

static bool reads_rows(const struct rows_writer *r, const struct kernel *kernel,
                       const struct instruction *load)
{
    const struct buffer *buffer = writer_buffer(r->w, load->buffer);
    return access_is_identity(load->access) && buffer->storage == STORAGE_ARENA &&
           buffer->count == kernel->iterations && buffer->dtype == r->dtype;
}

void rows_write_kernel(struct rows_writer *r, const struct kernel *kernel)
{
    struct holding holding = {r->width, 4, kernel->iterations / r->rows,
                              writer_alloc(r->w, (size_t)kernel->instruction_count, 1)};
    holding.saves_registers = holding.row_length > MAX_SHARED_COLUMNS;
    struct text held = {0};
    for (int i = 0; holding.places && i < kernel->instruction_count; i++) {
        const struct instruction *in = &kernel->instructions[i];
        if (in->kind == OP_GATHER && !r->launch.first_fault)
            r->launch.first_fault = in->gather.fault;
        /* These are all on their way at once, where the kernel's stores would keep them apart. */
        if (in->kind == OP_LOAD && !r->flows[in->buffer].is_inner && reads_rows(r, kernel, in)) {
            const int number = r->launch.pointer_count;
            holding.places[i] = IN_REGISTERS;
            declare(r, "loaded", number, in->dtype, holding.row_length);
            write_transfer(r, "read_row", "loaded", number,
                           (struct matrix){in->buffer, .row_stride = holding.row_length},
                           holding.row_length);
            text_printf(&held, ", loaded%d[i]", number);
        }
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
        holding.first_fault = r->launch.first_fault;
        fused_call_holding(r->w, kernel, &holding, &call);
        text_printf(&r->body,
                    "    pair.each([&](int i, uint32 unit, uint32 row) {\n"
                    "        const uint32 thread = 4 * row + %s %% 4;\n        ",
                    holding.saves_registers ? "(i ? disguised(threadIdx.x) : threadIdx.x)"
                                            : "threadIdx.x");
        writer_call(r->w, &r->body, &r->launch, &call);
        text_printf(&r->body, "%s, checks[i]);\n    });\n", held.chars ? held.chars : "");
    }
    r->w->failed |= held.failed;
    text_free(&held);
}

void rows_write_scatter(struct rows_writer *r, const struct scatter *s)
{
    text_printf(
        &r->body,
        "    pair.each([&](int i, uint32 unit, uint32 row) {\n        add_row<%" PRId64 ", %" PRId64
        ">(b%d[i], pair.are_inside[i], call.header.first_fault + %d, checks[i], (",
        s->inner, s->size, r->flows[s->updates].number, (int)(s->fault - r->launch.first_fault));
    writer_pointer(r->w, &r->body, &r->launch,
                   (struct pointer){s->indices.buffer, s->indices.offset}, GPUD_NO_DTYPE);
    text_printf(&r->body, ")[row * %" PRId64 "u], ", s->indices.row_stride);
    writer_pointer(r->w, &r->body, &r->launch, (struct pointer){s->out}, GPUD_NO_DTYPE);
    text_printf(&r->body, ");\n    });\n");
}

/* Two rows are shared by four lanes. */
int64_t rows_count_waiting(const struct rows_writer *r, const struct step *step,
                           int64_t most_columns)
{
    const int at = (int)(step - r->steps);
    int64_t bytes = 0;
    for (int i = 0; i < (int)r->w->plan->program.buffer_count; i++) {
        const struct buffer *buffer = writer_buffer(r->w, i);
        if (r->flows[i].is_inner && r->flows[i].first < at &&
            r->flows[i].last > at - (step->kind == STEP_KERNEL) &&
            buffer->count / r->rows <= most_columns)
            bytes += (int64_t)buffer_bytes(buffer) / r->rows;
    }
    return bytes / 8;
}
