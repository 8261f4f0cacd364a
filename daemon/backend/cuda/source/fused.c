/* fused.c: writes a fused kernel as a device function.
 *
 * Values that are the same along a row are computed once. Each reduction, and the store, is a loop
 * along the row that computes the other values anew; NVRTC merges the repeats in short rows.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/source/writer.h"

#define MAX_UNROLLED 8

/* How threads share a kernel's iterations. Each takes `width` iterations, `apart` from each other:
 * along a row that `lanes` threads share, or at one place in neighbouring rows. */
struct split {
    int width, lanes;
    int64_t apart;
};

struct fused_writer {
    struct text body;
    const struct program *program;
    const struct kernel *kernel;
    struct split split;
};

static bool is_memory(const struct instruction *in)
{
    return in->kind == OP_LOAD || in->kind == OP_GATHER;
}

/* The loop dimension in which `width` iterations that are `apart` differ, and by how much; or -1 if
 * they carry into another. */
static int dim_of(const struct access *a, int64_t apart, int width, int64_t *step)
{
    int64_t place = 1;
    int d = a->loop_dims - 1;
    for (; d > 0 && place * a->sizes[d] <= apart; d--)
        place *= a->sizes[d];
    *step = apart / place;
    return apart % place == 0 && place * a->sizes[d] % (apart * width) == 0 ? d : -1;
}

static bool allows(const struct kernel *kernel, int64_t apart, int width)
{
    int64_t step;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const struct access *a = kernel->instructions[i].access;
        if (a && dim_of(a, apart, width, &step) < 0)
            return false;
    }
    return dim_of(kernel->store, apart, width, &step) >= 0;
}

/* Are a thread's elements one aligned packet, all inside the guards or all outside? */
static bool is_packet(const struct buffer *buffer, const struct access *a, struct split split)
{
    int64_t step;
    int along = dim_of(a, split.apart, split.width, &step);
    int64_t aligned = min_i64(split.width, 16 / (int64_t)dtype_size(buffer->dtype));
    if (split.width == 1 || along < 0 || step != 1 || a->at.strides[along] != 1 ||
        a->at.offset % aligned != 0 || buffer_unit_stride(buffer) % aligned != 0)
        return false;
    for (int d = 0; d < a->loop_dims; d++) {
        if (d != along && a->at.strides[d] % aligned != 0)
            return false;
    }
    for (int g = 0; g < a->guard_count; g++) {
        if (a->guards[g].at.strides[along] != 0)
            return false;
    }
    return true;
}

/* An input may lie in host memory, where only neighbouring threads' reads are merged. */
static bool reads_input_badly(const struct program *program, const struct kernel *kernel,
                              struct split split)
{
    for (int i = 0; i < kernel->instruction_count; i++) {
        const struct instruction *in = &kernel->instructions[i];
        if (in->kind == OP_LOAD && program->buffers[in->buffer].storage == STORAGE_INPUT &&
            in->access->at.strides[in->access->loop_dims - 1] == 1 &&
            !is_packet(&program->buffers[in->buffer], in->access, split))
            return true;
    }
    return false;
}

static int lanes_for(int64_t packets)
{
    if (packets > 32 * 2 * MAX_UNROLLED)
        return BLOCK_THREADS;
    int lanes = 1;
    while (lanes < 32 && lanes < packets)
        lanes *= 2;
    return packets > lanes && packets % lanes == lanes / 2 && packets < 64 ? lanes / 2 : lanes;
}

static struct split choose_split(const struct program *program, const struct kernel *kernel)
{
    size_t narrowest = dtype_size(program->buffers[kernel->buffer].dtype);
    bool along = kernel->row_length > 64;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const struct instruction *in = &kernel->instructions[i];
        if (in->kind != OP_LOAD || program->buffers[in->buffer].storage == STORAGE_WEIGHT)
            continue;
        narrowest = min_size(narrowest, dtype_size(in->dtype));
        along |= !in->per_row && in->access->at.strides[in->access->loop_dims - 1] == 1;
    }
    struct split split = {(int)min_size(16 / narrowest, 8), 1, along ? 1 : kernel->row_length};
    /* A long row taken by one thread needs all the threads that there can be. */
    if (!along && kernel->row_length > 16)
        split.width = 1;
    while (split.width > 1 && (!allows(kernel, split.apart, split.width) ||
                               (along && kernel->row_length % split.width) ||
                               reads_input_badly(program, kernel, split)))
        split.width /= 2;
    if (along)
        split.lanes = lanes_for(kernel->row_length / split.width);
    return split;
}

static bool runs_along(const struct fused_writer *f)
{
    return f->split.apart < f->kernel->row_length;
}

/* An affine function of iteration `p + v * apart`, or with `each` unset, of `p`, less its offset.
 * Unsigned arithmetic wraps, which gives the right value wherever that is in range. */
static void write_affine(struct fused_writer *f, const struct access *a, const struct affine *at,
                         const char *type, bool each)
{
    int64_t place = f->kernel->iterations, step;
    text_printf(&f->body, "(%s(0)", type);
    for (int d = 0; d < a->loop_dims; d++) {
        place /= a->sizes[d];
        if (at->strides[d] == 0)
            continue;
        text_printf(&f->body, " + p / %" PRId64 "u", place);
        if (d > 0)
            text_printf(&f->body, " %% %" PRId64 "u", a->sizes[d]);
        text_printf(&f->body, " * %s(%" PRId64 ")", type, at->strides[d]);
    }
    int along = dim_of(a, f->split.apart, f->split.width, &step);
    if (each && f->split.width > 1 && at->strides[along] != 0)
        text_printf(&f->body, " + v * %s(%" PRId64 ")", type, at->strides[along] * step);
    text_printf(&f->body, ")");
}

static bool fits_32_bits(const struct access *a, const struct affine *at, int64_t limit)
{
    int64_t reach = llabs(at->offset) + limit;
    for (int d = 0; d < a->loop_dims; d++)
        reach += llabs(at->strides[d]) * (a->sizes[d] - 1);
    return reach <= INT32_MAX;
}

static void write_address(struct fused_writer *f, const char *pointer, const struct access *a,
                          bool each)
{
    bool narrow = fits_32_bits(a, &a->at, 0);
    text_printf(&f->body, "%s + %s", pointer, narrow ? "int32" : "int64");
    write_affine(f, a, &a->at, narrow ? "uint32" : "uint64", each);
}

static void write_guards(struct fused_writer *f, const struct access *a, bool each)
{
    text_printf(&f->body, "true");
    for (const struct guard *g = a->guards; g < a->guards + a->guard_count; g++) {
        const char *type = fits_32_bits(a, &g->at, g->limit) ? "uint32" : "uint64";
        text_printf(&f->body, " && ");
        write_affine(f, a, &g->at, type, each);
        text_printf(&f->body, " + %s(%" PRId64 ") < %" PRId64 "u", type, g->at.offset, g->limit);
    }
}

static void write_place(struct fused_writer *f, int number, bool each)
{
    char pointer[16];
    snprintf(pointer, sizeof pointer, "m%d", number);
    write_address(f, pointer, f->kernel->instructions[number].access, each);
    text_printf(&f->body, ", ");
    write_guards(f, f->kernel->instructions[number].access, each);
}

/* The instruction's value at one of the thread's iterations. */
static void write_expression(struct fused_writer *f, int number)
{
    const struct instruction *in = &f->kernel->instructions[number];
    struct text *out = &f->body;
    switch (in->kind) {
    case OP_LITERAL:
        text_printf(out, "literal<%s>(0x%" PRIx64 "u", stored_type(in->dtype), in->literal);
        break;
    case OP_INDEX:
    case OP_RANDOM:
        if (in->kind == OP_RANDOM)
            text_printf(out, "draw_uniform(call, unit, %" PRId64 ", ", in->draw);
        else
            text_printf(out, "int64(");
        write_affine(f, in->access, &in->access->at, "uint64", true);
        text_printf(out, " + uint64(%" PRId64 ")", in->access->at.offset);
        break;
    case OP_GUARD:
        text_printf(out, "(");
        write_guards(f, in->access, true);
        break;
    case OP_LOAD:
        text_printf(out, "load(");
        write_place(f, number, true);
        break;
    case OP_GATHER:
        text_printf(out, "gather(call, unit, %" PRIu32 ", r%d[v], %" PRId64 ", %" PRId64 ", ",
                    in->gather.fault, in->operands[0], in->gather.size, in->gather.stride);
        write_place(f, number, true);
        break;
    case OP_REDUCE:
        text_printf(out, "literal<%s>(0x%" PRIx64 "u", stored_type(in->dtype),
                    map_identity(in->op, in->dtype));
        break;
    case OP_MAP:
        text_printf(out, "op_%s", map_ops[in->op].name);
        if (in->op == MAP_CAST)
            text_printf(out, "<%s>", stored_type(in->dtype));
        for (int i = 0; i < map_ops[in->op].operands; i++)
            text_printf(out, "%sr%d[v]", i ? ", " : "(", in->operands[i]);
    }
    text_printf(out, ")");
}

static void write_instruction(struct fused_writer *f, int number)
{
    const struct instruction *in = &f->kernel->instructions[number];
    text_printf(&f->body, "    Wide<%s> r%d[V]; ", stored_type(in->dtype), number);
    if (in->kind == OP_LOAD && is_packet(&f->program->buffers[in->buffer], in->access, f->split)) {
        text_printf(&f->body, "load_packet(r%d, ", number);
        write_place(f, number, false);
        text_printf(&f->body, ");\n");
    } else {
        text_printf(&f->body, "EACH r%d[v] = ", number);
        write_expression(f, number);
        text_printf(&f->body, ";\n");
    }
}

static int operand_count(const struct instruction *in)
{
    return in->kind == OP_MAP ? map_ops[in->op].operands : in->kind == OP_GATHER;
}

/* Opens a loop along the row, in which instruction `wanted` is computed. */
static void open_row_loop(struct fused_writer *f, int wanted)
{
    const struct instruction *list = f->kernel->instructions;
    int64_t length = f->kernel->row_length;
    int64_t stride = runs_along(f) ? (int64_t)f->split.lanes * f->split.width : 1;
    int64_t turns = ceil_div(length, stride);
    text_printf(&f->body,
                "#pragma unroll %d\n    for (uint32 turn = 0; turn < %" PRId64 "u; turn++) {\n"
                "    const uint32 j = turn * %" PRId64 "u + lane * V, p = row + j;\n",
                turns <= 2 * MAX_UNROLLED ? (int)turns : MAX_UNROLLED, turns, stride);
    if (length % stride != 0)
        text_printf(&f->body, "    if (j >= %" PRId64 "u) break;\n", length);

    bool *needed = calloc((size_t)wanted + 1, sizeof *needed);
    f->body.failed |= !needed;
    for (int i = wanted; needed && i >= 0; i--) {
        needed[i] = (needed[i] || i == wanted) && !list[i].per_row;
        for (int j = 0; needed[i] && j < operand_count(&list[i]); j++)
            needed[list[i].operands[j]] = true;
    }
    for (int i = 0; needed && i <= wanted; i++) {
        if (needed[i])
            write_instruction(f, i);
    }
    free(needed);
}

static void write_reduction(struct fused_writer *f, int number)
{
    const struct instruction *in = &f->kernel->instructions[number];
    const char *op = map_ops[in->op].name;
    open_row_loop(f, in->operands[0]);
    text_printf(&f->body, "    EACH r%d[v] = op_%s(r%d[v], r%d[v]);\n    }\n", number, op, number,
                in->operands[0]);
    if (runs_along(f))
        text_printf(&f->body, "    combine_row<%d>(r%d, COMBINER(%s));\n", f->split.lanes, number,
                    op);
}

static void write_store(struct fused_writer *f)
{
    const struct kernel *kernel = f->kernel;
    int last = kernel->instruction_count - 1;
    bool loops = kernel->row_length > 1 && !kernel->store_per_row;
    bool once = runs_along(f) && kernel->store_per_row;
    if (loops)
        open_row_loop(f, last);
    bool packet = is_packet(&f->program->buffers[kernel->buffer], kernel->store, f->split);
    text_printf(&f->body, "    %s(",
                packet ? "store_packet"
                : once ? "if (lane == 0) store"
                       : "EACH store");
    write_address(f, "out", kernel->store, !packet && !once);
    text_printf(&f->body, ", r%d%s);\n%s", last,
                packet ? ""
                : once ? "[0]"
                       : "[v]",
                loops ? "    }\n" : "");
}

void fused_call(struct writer *w, const struct kernel *kernel, struct step_call *call)
{
    const struct program *program = &w->plan->program;
    struct fused_writer f = {{0}, program, kernel, choose_split(program, kernel)};
    int64_t rows_each = runs_along(&f) ? 1 : f.split.width;
    *call = (struct step_call){
        .threads = kernel->iterations / kernel->row_length / rows_each * f.split.lanes,
        .needs_block = f.split.lanes > 32,
    };

    text_printf(&f.body, "(const call_header &call, uint32 unit, uint32 thread");
    for (int i = 0; i < kernel->instruction_count; i++) {
        const struct instruction *in = &kernel->instructions[i];
        if (!is_memory(in))
            continue;
        text_printf(&f.body, ", const %s *__restrict__ m%d", stored_type(in->dtype), i);
        call->pointers[call->pointer_count++] = (struct pointer){in->buffer, in->access->at.offset};
    }
    call->pointers[call->pointer_count++] =
        (struct pointer){kernel->buffer, kernel->store->at.offset};
    text_printf(&f.body,
                ", %s *__restrict__ out)\n{\n    constexpr int V = %d;\n"
                "    const uint32 lane = thread %% %d, row = thread / %d * %" PRId64
                "u, p = row;\n",
                stored_type(program->buffers[kernel->buffer].dtype), f.split.width, f.split.lanes,
                f.split.lanes, rows_each * kernel->row_length);

    for (int i = 0; i < kernel->instruction_count; i++) {
        if (kernel->instructions[i].per_row)
            write_instruction(&f, i);
        if (kernel->instructions[i].kind == OP_REDUCE)
            write_reduction(&f, i);
    }
    write_store(&f);
    text_printf(&f.body, "}\n");
    snprintf(call->head, sizeof call->head, "%s(call.header, unit, thread",
             writer_add_function(w, &f.body).chars);
}
