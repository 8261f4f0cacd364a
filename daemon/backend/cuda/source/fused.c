/* fused.c: writes a fused kernel as a device function.
 *
 * Values that are the same along a row are computed once. The reductions that do not depend on
 * each other share a pass along the row, and the stores have one. Each is a loop that computes the
 * other values anew; NVRTC merges the repeats in short rows.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/source/threads.h"

#define MAX_UNROLLED 8
#define MAX_LOADED_FIRST 96 /* Elements, for one thread. */

struct fused_writer {
    struct expression e;
    struct thread_layout threads;
    const char *places; /* NULL, or as in `struct holding`. */
    bool saves_registers;
    bool loads_first; /* Then no pass waits for memory after the first. */

    /* By instruction: how many passes along the row must be over before it is known. */
    int *passes;
};

static void write_sum(struct expression *e, const struct access *a, const struct affine *sum,
                      int64_t unit_stride, const char *type)
{
    (void)unit_stride; /* The pointers are the unit's already. */
    const int64_t length = e->kernel->row_length;
    int64_t place = e->kernel->iterations;
    for (int d = 0; d < a->loop_dims; d++) {
        const int64_t span = place;
        place /= a->sizes[d];
        if (sum->strides[d] == 0)
            continue;
        /* Most dimensions lie within the row's number or within the place along it. */
        const char *x = place % length == 0 ? "row" : length % span == 0 ? "j" : "(row + j)";
        text_printf(&e->body, " + %s / %" PRId64 "u", x, place);
        if (d > 0 && !(*x == 'j' && span == length))
            text_printf(&e->body, " %% %" PRId64 "u", a->sizes[d]);
        text_printf(&e->body, " * %s(%" PRId64 ")", type, sum->strides[d]);
    }
}

static enum place place_of(const struct fused_writer *f, int number)
{
    return f->places ? (enum place)f->places[number] : IN_MEMORY;
}

static struct label held_packet(int number)
{
    struct label packet;
    snprintf(packet.chars, sizeof packet.chars, "h%d[at]", number);
    return packet;
}

static bool is_loaded_first(const struct fused_writer *f, int number)
{
    const struct instruction *in = &f->e.kernel->instructions[number];
    return f->loads_first && in->kind == OP_LOAD && !in->per_row;
}

static void write_value(struct fused_writer *f, int number)
{
    const struct label packet = held_packet(number);
    if (f->saves_registers && place_of(f, number) != IN_MEMORY)
        text_printf(&f->e.body, "    disguise(%s);\n", packet.chars);
    write_instruction(
        &f->e, number,
        place_of(f, number) == IN_MEMORY && !is_loaded_first(f, number) ? NULL : packet.chars);
}

static void write_result(struct fused_writer *f, int number, const char *condition, bool once)
{
    if (place_of(f, number) != IN_MEMORY)
        text_printf(&f->e.body, "    hold(h%d[at], r%d, %s);\n", number,
                    stored_value(f->e.kernel, number), condition);

    if (place_of(f, number) == IN_REGISTERS)
        return;
    text_printf(&f->e.body, "    if (%s) ", condition);
    write_store(&f->e, number, once);
}

static bool is_in_pass(const struct fused_writer *f, int number, int pass)
{
    return f->e.kernel->instructions[number].kind == OP_REDUCE && f->passes[number] == pass;
}

static bool loops_for(const struct instruction *in)
{
    return in->kind == OP_STORE && !in->per_row;
}

static int64_t count_turns(const struct fused_writer *f)
{
    return ceil_div(f->e.kernel->row_length,
                    (int64_t)f->threads.lanes * (runs_along(&f->e) ? f->e.width : 1));
}

static void open_turns(struct fused_writer *f)
{
    struct expression *e = &f->e;
    const int each = runs_along(e) ? e->width : 1;
    const int64_t length = e->kernel->row_length, stride = (int64_t)f->threads.lanes * each,
                  turns = count_turns(f);
    text_printf(&e->body,
                "#pragma unroll %d\n    for (uint32 at = 0; at < %" PRId64 "u; at++) {\n"
                "    const uint32 place = at * %" PRId64 "u + lane * %d;\n",
                turns <= (f->threads.lanes == 1 ? 4 : 2) * MAX_UNROLLED || f->places ? (int)turns
                                                                                     : MAX_UNROLLED,
                turns, stride, each);
    /* Threads past the end repeat the last place, since a branch would keep the loads apart. */
    if (length % stride != 0)
        text_printf(&e->body,
                    "    const bool inside = place < %" PRId64
                    "u;\n    const uint32 j = min(place, %" PRId64 "u);\n",
                    length, length - each);
    else
        text_printf(&e->body, "    constexpr bool inside = true;\n    const uint32 j = place;\n");
}

static void write_first_loads(struct fused_writer *f)
{
    struct expression *e = &f->e;
    const struct instruction *list = e->kernel->instructions;
    for (int i = 0; i < e->kernel->instruction_count; i++) {
        if (is_loaded_first(f, i))
            text_printf(&e->body, "    Packet<%s, %d> h%d[%" PRId64 "];\n",
                        stored_type(list[i].dtype), packet_width(e, &list[i]), i, count_turns(f));
    }
    open_turns(f);
    for (int i = 0; i < e->kernel->instruction_count; i++) {
        if (is_loaded_first(f, i))
            write_read(e, i, held_packet(i).chars);
    }
    text_printf(&e->body, "}\n");
    for (int i = 0; i < e->kernel->instruction_count; i++) {
        if (is_loaded_first(f, i))
            text_printf(&e->body, "    load_here(h%d);\n", i);
    }
}

/* Opens a loop along the row, and computes what a pass's reductions need; or with 0, what the
 * stores need. */
static void open_row_loop(struct fused_writer *f, int pass)
{
    struct expression *e = &f->e;
    const struct instruction *list = e->kernel->instructions;
    const int count = e->kernel->instruction_count;
    open_turns(f);
    bool *needed = calloc((size_t)count, sizeof *needed);
    e->body.failed |= !needed;
    for (int i = count; needed && i-- > 0;) {
        bool is_root = pass == 0 ? loops_for(&list[i]) : is_in_pass(f, i, pass);
        needed[i] &= !list[i].per_row;
        for (int j = 0; (is_root || needed[i]) && j < instruction_operand_count(&list[i]); j++)
            needed[list[i].operands[j]] = true;
    }
    for (int i = 0; needed && i < count; i++) {
        if (needed[i])
            write_value(f, i);
    }
    free(needed);
}

static void write_pass(struct fused_writer *f, int pass)
{
    const struct instruction *list = f->e.kernel->instructions;
    const int count = f->e.kernel->instruction_count;
    struct text *out = &f->e.body;
    for (int i = 0; i < count; i++) {
        if (is_in_pass(f, i, pass))
            write_instruction(&f->e, i, NULL);
    }
    open_row_loop(f, pass);
    for (int i = 0; i < count; i++) {
        if (is_in_pass(f, i, pass))
            text_printf(out, "    EACH r%d[v] = inside ? op_%s(r%d[v], r%d[v]) : r%d[v];\n", i,
                        map_ops[list[i].op].name, i, list[i].operands[0], i);
    }
    text_printf(out, "    }\n");
    for (int i = 0; i < count; i++) {
        if (is_in_pass(f, i, pass))
            text_printf(out, "    Threads::combine_%s(r%d, COMBINER(%s));\n",
                        runs_along(&f->e) ? "row" : "columns", i, map_ops[list[i].op].name);
    }
}

/* Writes the reductions, and the values that are the same along a row as each becomes known. */
static void write_passes(struct fused_writer *f)
{
    const struct kernel *kernel = f->e.kernel;
    int last = 0;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const struct instruction *in = &kernel->instructions[i];
        for (int j = 0; j < instruction_operand_count(in); j++)
            f->passes[i] =
                (int)max_i64(f->passes[i], f->passes[in->operands[j]] + (in->kind == OP_REDUCE));
        last = (int)max_i64(last, f->passes[i]);
    }
    for (int pass = 0; pass <= last; pass++) {
        if (pass > 0)
            write_pass(f, pass);
        for (int i = 0; i < kernel_first_store(kernel); i++) {
            if (kernel->instructions[i].per_row && kernel->instructions[i].kind != OP_REDUCE &&
                f->passes[i] == pass)
                write_value(f, i);
        }
        if (pass == 0 && f->loads_first)
            write_first_loads(f);
    }
}

static void write_stores(struct fused_writer *f)
{
    const struct kernel *kernel = f->e.kernel;
    bool loops = false;
    for (int i = kernel_first_store(kernel); i < kernel->instruction_count; i++) {
        loops |= loops_for(&kernel->instructions[i]);
        if (!loops_for(&kernel->instructions[i]))
            write_result(f, i, "lane == 0", runs_along(&f->e));
    }
    if (!loops)
        return;
    open_row_loop(f, 0);
    for (int i = kernel_first_store(kernel); i < kernel->instruction_count; i++) {
        if (loops_for(&kernel->instructions[i]))
            write_result(f, i, "inside", false);
    }
    text_printf(&f->e.body, "    }\n");
}

static bool is_updated_in_place(const struct kernel *kernel, int buffer)
{
    bool reads = false, stores = false;
    for (const struct instruction *in = kernel->instructions;
         in < kernel->instructions + kernel->instruction_count; in++) {
        reads |= instruction_reads(in) && in->buffer == buffer;
        stores |= in->kind == OP_STORE && in->buffer == buffer;
    }
    return reads && stores;
}

static void write_parameters(struct fused_writer *f, struct step_call *call)
{
    const struct kernel *kernel = f->e.kernel;
    struct text *out = &f->e.body;
    text_printf(out, "(const call_header &call, uint32 unit, uint32 thread");
    for (int i = 0; i < kernel->instruction_count; i++) {
        const struct instruction *in = &kernel->instructions[i];
        if ((!instruction_reads(in) && in->kind != OP_STORE) || place_of(f, i) == IN_REGISTERS)
            continue;
        text_printf(out, ", %s%s *%sm%d", in->kind == OP_STORE ? "" : "const ",
                    stored_type(in->dtype),
                    is_updated_in_place(kernel, in->buffer) ? "" : "__restrict__ ", i);
        call->pointers[call->pointer_count++] =
            (struct pointer){in->buffer, in->access->at.offset, in->turn_stride};
    }
    for (int i = 0; i < kernel->instruction_count; i++) {
        if (place_of(f, i) != IN_MEMORY)
            text_printf(out, ", Packet<%s, %d> *h%d", stored_type(kernel->instructions[i].dtype),
                        f->e.width, i);
    }
    text_printf(out, f->places ? ", Faults &check)\n{\n" : ")\n{\n    Faults check;\n");
}

static void write_function(struct writer *w, struct fused_writer *f, struct step_call *call)
{
    const struct kernel *kernel = f->e.kernel;
    struct text *out = &f->e.body;
    *call = (struct step_call){.host_units = f->threads.host_units};
    write_parameters(f, call);
    text_printf(out, "    constexpr int V = %d, at = 0;\n    constexpr uint32 j = 0;\n",
                f->e.width);
    call->threads = write_thread_place(&f->e, &f->threads);

    f->passes = calloc((size_t)kernel->instruction_count, sizeof *f->passes);
    out->failed |= !f->passes;
    if (f->passes) {
        write_passes(f);
        write_stores(f);
    }
    free(f->passes);
    text_printf(out, f->places ? "}\n" : "    check.report(call, unit);\n}\n");
    writer_include(w, "instructions.cuh");
    snprintf(call->head, sizeof call->head, "%s(call.header, unit, thread",
             writer_define(w, "DEVICE void", out).chars);
}

static struct fused_writer start_writing(const struct writer *w, const struct kernel *kernel)
{
    return (struct fused_writer){
        {{0}, &w->plan->program, kernel, accuracy_of(w->plan, kernel), .write_sum = write_sum}};
}

void fused_call(struct writer *w, const struct kernel *kernel, struct thread_goal goal,
                struct step_call *call)
{
    struct fused_writer f = start_writing(w, kernel);
    f.threads = lay_out_threads(&f.e, goal);
    int64_t loads = 0;
    for (int i = 0; i < kernel->instruction_count; i++)
        loads += kernel->instructions[i].kind == OP_LOAD && !kernel->instructions[i].per_row;
    f.loads_first = goal.is_few && kernel->row_length > 1 &&
                    loads * count_turns(&f) * f.e.width <= MAX_LOADED_FIRST;
    write_function(w, &f, call);
}

void fused_call_holding(struct writer *w, const struct kernel *kernel,
                        const struct holding *holding, struct step_call *call)
{
    struct kernel in_rows = *kernel;
    if (holding->row_length != kernel->row_length) {
        struct instruction *list = region_copy(&w->schedule->sources, kernel->instructions,
                                               (size_t)kernel->instruction_count * sizeof *list);
        w->failed |= !list;
        for (int i = 0; list && i < kernel->instruction_count; i++)
            list[i].per_row = false;
        if (list)
            in_rows = (struct kernel){kernel->iterations, holding->row_length,
                                      kernel->instruction_count, list};
    }
    struct fused_writer f = start_writing(w, &in_rows);
    f.e.width = holding->width;
    f.e.apart = 1;
    f.threads = (struct thread_layout){holding->lanes, 1, 1};
    f.e.first_fault = holding->first_fault;
    f.places = holding->places;
    f.saves_registers = holding->saves_registers;
    write_function(w, &f, call);
}
