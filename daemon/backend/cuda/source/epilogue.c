/* epilogue.c: writes a kernel as a function of a row, a column and the sums there.
 *
 * It comes in two parts. fetch() only reads, so that a product can start it early. finish() does
 * the rest.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/source/expression.h"

/* A sum's term: `stride` times (the row or the column / place % size). A size of 0 has no bound. */
struct term {
    bool of_row;
    int64_t place, size, stride;
};

#define MAX_TERMS (MAX_LOOP_DIMS + 2)

/* Returns how many terms there are, or -1 if a loop dimension straddles the end of a
 * row unevenly. */
static int find_terms(const struct access *a, const struct affine *sum, int64_t unit_stride,
                      int64_t columns, struct term *terms)
{
    int count = 0;
    int64_t place = 1;
    bool of_row = columns == 1;
    for (int d = a->loop_dims - 1; d >= 0; d--) {
        for (int64_t size = a->sizes[d], stride = sum->strides[d]; size > 1;) {
            const int64_t part = of_row ? size : min_i64(size, columns / place);
            if (size % part != 0 || (!of_row && columns / place % part != 0))
                return -1;
            const bool ends_row = !of_row && place * part == columns;
            terms[count++] = (struct term){of_row, place, ends_row ? 0 : part, stride};
            place = ends_row ? 1 : place * part;
            of_row |= ends_row;
            size /= part;
            stride *= part;
        }
    }
    struct term *last = count > 0 && terms[count - 1].of_row ? &terms[count - 1] : NULL;
    if (last && last->stride * last->size == unit_stride)
        last->size = 0;
    else
        terms[count++] = (struct term){true, place, 0, unit_stride};
    return count;
}

struct epilogue_writer {
    struct expression e;
    const struct epilogue_job *job;
    int number_count;
};

/* Equal numbers are not shared, or the text would depend on the sizes. */
static int add_numbers(struct epilogue_writer *ew, const void *numbers, size_t bytes)
{
    int first = ew->number_count;
    ew->number_count += (int)(bytes / sizeof(int));
    if (ew->number_count <= MAX_INDEX_NUMBERS)
        memcpy(ew->job->numbers + first, numbers, bytes);
    return first;
}

/* Once the numbers have run out, the rest go into the text. */
static bool takes_number(const struct epilogue_writer *ew, int64_t value)
{
    return ew->job->numbers && ew->number_count + 3 <= MAX_INDEX_NUMBERS &&
           llabs(value) <= INT32_MAX;
}

static bool write_argument(struct expression *e, int64_t number)
{
    struct epilogue_writer *ew = CONTAINER_OF(e, struct epilogue_writer, e);
    if (!takes_number(ew, number))
        return false;
    text_printf(&e->body, "n[%d]", add_numbers(ew, &(int){(int)number}, sizeof(int)));
    return true;
}

static void write_division(struct epilogue_writer *ew, const char *function, char sign, int64_t by,
                           struct label *x)
{
    const struct label operand = *x;
    const struct divisor divisor = divisor_of(by);
    if (takes_number(ew, by))
        snprintf(x->chars, sizeof x->chars, "%s(%.60s, divisor_at(n + %d))", function,
                 operand.chars, add_numbers(ew, &divisor, sizeof divisor));
    else
        snprintf(x->chars, sizeof x->chars, "(%.60s %c %" PRId64 "u)", operand.chars, sign, by);
}

static void write_sum(struct expression *e, const struct access *a, const struct affine *sum,
                      int64_t unit_stride, const char *type)
{
    struct epilogue_writer *ew = CONTAINER_OF(e, struct epilogue_writer, e);
    struct term terms[MAX_TERMS];
    for (int i = find_terms(a, sum, unit_stride, ew->job->columns, terms); i-- > 0;) {
        const struct term *t = &terms[i];
        struct label x = t->of_row ? (struct label){"row"} : (struct label){"column"};
        if (t->stride == 0)
            continue;
        if (t->place > 1)
            write_division(ew, "quotient", '/', t->place, &x);
        if (t->size > 0)
            write_division(ew, "modulo", '%', t->size, &x);
        if (t->stride != 1 && takes_number(ew, t->stride))
            text_printf(&e->body, " + %s * %s(n[%d])", x.chars, type,
                        add_numbers(ew, &(int){(int)t->stride}, sizeof(int)));
        else
            text_printf(&e->body, " + %s * %s(%" PRId64 ")", x.chars, type, t->stride);
    }
}

static bool is_sums(const struct epilogue_job *job, const struct instruction *in)
{
    return in->kind == OP_LOAD && in->buffer == job->sums;
}

/* A gather is fetched too if its index comes straight from memory. */
static bool is_fetched(const struct epilogue_job *job, const struct instruction *in)
{
    if (in->kind == OP_GATHER)
        in = &job->kernel->instructions[in->operands[0]];
    return in->kind == OP_LOAD && !is_sums(job, in);
}

/* Marks the instructions that the result or the stores need. NULL if out of memory. */
static bool *find_needed(const struct epilogue_job *job)
{
    const struct kernel *kernel = job->kernel;
    bool *needed = calloc((size_t)kernel->instruction_count, sizeof *needed);
    for (int i = kernel->instruction_count; needed && i-- > 0;) {
        const struct instruction *in = &kernel->instructions[i];
        needed[i] |= job->result < 0 ? in->kind == OP_STORE : i == job->result;
        for (int j = 0; needed[i] && j < instruction_operand_count(in); j++)
            needed[in->operands[j]] = true;
    }
    return needed;
}

bool can_write_epilogue(const struct epilogue_job *job)
{
    for (int i = 0; i < job->kernel->instruction_count; i++) {
        const struct access *a = job->kernel->instructions[i].access;
        struct term terms[MAX_TERMS];
        if (a && find_terms(a, &a->at, 0, job->columns, terms) < 0)
            return false;
    }
    return job->columns % job->width == 0 && kernel_allows(job->kernel, 1, job->width);
}

static void write_pointer(struct writer *w, struct text *out, const struct instruction *in,
                          int number, struct generated *launch)
{
    text_printf(out, "    %s *m%d = (%s *)pointers[%d]", stored_type(in->dtype), number,
                stored_type(in->dtype),
                writer_add_pointer(w, launch, (struct pointer){in->buffer, in->access->at.offset}));
    if (in->turn_stride)
        text_printf(out, " + turn_of(call) * %" PRId64 "ll", in->turn_stride);
    text_printf(out, ";\n");
}

/* Runs of this many rows read the same elements. It is 0 if all rows do. */
static int64_t count_like_rows(const struct epilogue_writer *ew, const struct instruction *in)
{
    struct term terms[MAX_TERMS];
    const int count = find_terms(in->access, &in->access->at,
                                 buffer_unit_stride(&ew->e.program->buffers[in->buffer]),
                                 ew->job->columns, terms);
    if (in->kind == OP_GATHER || in->access->guard_count > 0)
        return 1;
    for (int i = 0; i < count; i++) {
        if (terms[i].of_row && terms[i].stride != 0)
            return terms[i].place;
    }
    return 0;
}

static void write_fetch(struct writer *w, struct epilogue_writer *ew, const bool *needed,
                        struct generated *launch)
{
    struct expression *e = &ew->e;
    const struct instruction *list = e->kernel->instructions;
    text_printf(&e->body, "struct Operands {\n    uint32 bad_index;\n");
    size_t bytes[2] = {0}; /* Those that all rows share, and the others. */
    int64_t like_rows = 0;
    for (int i = 0; i < e->kernel->instruction_count; i++) {
        if (!needed[i] || !is_fetched(ew->job, &list[i]))
            continue;
        text_printf(&e->body, "    Packet<%s, %d> l%d;\n", stored_type(list[i].dtype),
                    packet_width(e, &list[i]), i);
        const int64_t run = count_like_rows(ew, &list[i]);
        like_rows = gcd(like_rows, run);
        bytes[run > 0] += dtype_size(list[i].dtype) * (size_t)packet_width(e, &list[i]);
    }
    text_printf(&e->body, "};\n");
    if (!ew->job->numbers)
        text_printf(&e->body, "static constexpr int LIKE_ROWS = %d;\n", (int)like_rows);
    text_printf(&e->body,
                "static constexpr int COLUMN_BYTES = %zu, ROW_BYTES = %zu;\n"
                "__device__ __forceinline__ Operands fetch(uint32 row, uint32 column) const\n{\n"
                "    Operands o;\n    Faults check;\n",
                bytes[0], bytes[1]);
    for (int i = 0; i < e->kernel->instruction_count; i++) {
        if (!needed[i] || !is_fetched(ew->job, &list[i]))
            continue;
        char packet[16];
        snprintf(packet, sizeof packet, "o.l%d", i);
        write_pointer(w, &e->body, &list[i], i, launch);
        write_read(e, i, packet);
        if (!dtype_is_float(list[i].dtype))
            write_instruction(e, i, packet);
        text_printf(&e->body, "\n");
    }
    text_printf(&e->body, "    o.bad_index = check.bad_index;\n    return o;\n}\n");
}

static void write_finish(struct writer *w, struct epilogue_writer *ew, const bool *needed,
                         struct generated *launch)
{
    struct expression *e = &ew->e;
    struct label unit = {"row"};
    write_division(ew, "quotient", '/', e->kernel->iterations / ew->job->columns, &unit);
    text_printf(&e->body,
                "__device__ __forceinline__ void finish(uint32 row, uint32 column, bool inside, "
                "const Operands &o, "
                "float (&sums)[V], Faults &check) const\n{\n    const uint32 unit = %s;\n"
                "    check.bad_index = max(check.bad_index, o.bad_index);\n",
                unit.chars);
    for (int i = 0; i < e->kernel->instruction_count; i++) {
        const struct instruction *in = &e->kernel->instructions[i];
        char packet[16];
        snprintf(packet, sizeof packet, "o.l%d", i);
        if (!needed[i])
            continue;
        if ((in->kind == OP_GATHER && !is_fetched(ew->job, in)) || in->kind == OP_STORE)
            write_pointer(w, &e->body, in, i, launch);
        if (is_sums(ew->job, in)) {
            text_printf(&e->body, "    float r%d[V]; EACH r%d[v] = sums[v];\n", i, i);
        } else if (in->kind == OP_STORE) {
            text_printf(&e->body, "    if (inside) ");
            write_store(e, i, false);
        } else {
            write_instruction(e, i, is_fetched(ew->job, in) ? packet : NULL);
        }
    }
    if (ew->job->result >= 0)
        text_printf(&e->body, "    EACH sums[v] = r%d[v];\n", ew->job->result);
    text_printf(&e->body, "}\n");
}

struct label write_epilogue(struct writer *w, const struct epilogue_job *job,
                            struct generated *launch)
{
    struct epilogue_writer ew = {{{0},
                                  &w->plan->program,
                                  job->kernel,
                                  accuracy_of(w->plan, job->kernel),
                                  job->width,
                                  1,
                                  write_sum,
                                  write_argument,
                                  .is_computed_once = job->result >= 0},
                                 job};
    bool *needed = find_needed(job);
    w->failed |= !needed;
    if (!needed)
        return (struct label){""};
    text_printf(&ew.e.body,
                " {\nstatic constexpr int V = %d;\nconst call_header &call;\nvoid *const "
                "*pointers;\nconst int *n;\n",
                job->width);
    write_fetch(w, &ew, needed, launch);
    write_finish(w, &ew, needed, launch);
    text_printf(&ew.e.body, "};\n");
    free(needed);
    struct label instance;
    snprintf(instance.chars, sizeof instance.chars, "%.40s{call.header, call.pointers, %s}",
             writer_define(w, "struct", &ew.e.body).chars, job->numbers ? "p.numbers" : "nullptr");
    return instance;
}
