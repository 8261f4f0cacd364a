/* Operations are first written with one value for each instruction, in the passes along the row
 * that fused.c describes. Then values whose lives do not overlap share registers. */
#include "backend/cuda/source/bytecode.h"

#include <limits.h>

/* Values are numbered in a byte. The last takes what no later instruction names. */
#define TEMPORARY UCHAR_MAX
#define WARP_THREADS 32

struct encoder {
    struct writer *w;
    const struct kernel *kernel;
    struct generated *launch;
    struct bytecode *out;
    int products; /* The buffer that stands for an attention's products, or NO_BUFFER. */
    unsigned number_count;
    bool is_full;
    struct operation encoded[TEMPORARY]; /* By instruction, so that passes share the numbers. */
    int passes[TEMPORARY];               /* How many must be over before it is known. */
};

struct value_type value_type_of(gpud_dtype dtype)
{
    enum value_kind kind = VALUE_BOOL;
    if (dtype_is_half(dtype))
        kind = dtype == GPUD_FLOAT16 ? VALUE_FLOAT16 : VALUE_BFLOAT16;
    else if (dtype_is_float(dtype))
        kind = dtype == GPUD_FLOAT32 ? VALUE_FLOAT32 : VALUE_FLOAT64;
    else if (dtype != GPUD_BOOL)
        kind = dtype_kind(dtype) == KIND_SIGNED ? VALUE_SIGNED : VALUE_UNSIGNED;
    return (struct value_type){(unsigned char)kind, (unsigned char)dtype_size(dtype)};
}

/* ---- Instructions ---- */

static void add_number(struct encoder *e, int64_t number)
{
    e->is_full |= e->number_count == MAX_BYTECODE_NUMBERS;
    if (!e->is_full)
        e->out->numbers[e->number_count++] = number;
}

static void add_divisor(struct encoder *e, int64_t value)
{
    const struct divisor d = divisor_of(value);
    add_number(e, (int64_t)((uint64_t)d.multiplier << 32 | d.value));
}

static void add_sum(struct encoder *e, const struct access *a, const struct affine *sum)
{
    int64_t terms = 0, place = 1;
    for (int d = 0; d < a->loop_dims; d++)
        terms += sum->strides[d] != 0;
    add_number(e, sum->offset);
    add_number(e, terms);
    for (int d = a->loop_dims; d-- > 0; place *= a->sizes[d]) {
        if (sum->strides[d] == 0)
            continue;
        add_divisor(e, place);
        add_divisor(e, a->sizes[d]);
        add_number(e, sum->strides[d]);
    }
}

static void add_access(struct encoder *e, const struct access *a)
{
    add_sum(e, a, &a->at);
    add_number(e, a->guard_count);
    for (const struct guard *g = a->guards; g < a->guards + a->guard_count; g++) {
        add_sum(e, a, &g->at);
        add_number(e, g->limit);
    }
}

static void encode_memory(struct encoder *e, const struct instruction *in, struct operation *o)
{
    const struct buffer *buffer = writer_buffer(e->w, in->buffer);
    o->detail = (unsigned char)writer_add_pointer(e->w, e->launch, (struct pointer){in->buffer});
    add_number(e, buffer_unit_stride(buffer));
    add_number(e, in->turn_stride);
    if (in->kind == OP_GATHER) {
        add_number(e, in->gather.size);
        add_number(e, in->gather.stride);
        add_number(e, in->gather.fault);
    }
    if (in->kind == OP_STORE)
        o->flags = FLAG_ONCE_INSIDE;
    else if (e->w->plan->program.overflow_fault && in->dtype == GPUD_FLOAT16 &&
             buffer->storage == STORAGE_ARENA)
        o->flags = FLAG_CHECKS_RANGE;
}

/* A reduction becomes its identity. */
static struct operation encode(struct encoder *e, int number)
{
    static const unsigned char codes[] = {
        [OP_LITERAL] = CODE_LITERAL, [OP_INDEX] = CODE_INDEX,    [OP_GUARD] = CODE_GUARD,
        [OP_LOAD] = CODE_LOAD,       [OP_GATHER] = CODE_GATHER,  [OP_RANDOM] = CODE_RANDOM,
        [OP_MAP] = CODE_MAP,         [OP_REDUCE] = CODE_LITERAL, [OP_STORE] = CODE_STORE};
    const struct instruction *list = e->kernel->instructions, *in = &list[number];
    struct operation o = {codes[in->kind], .result = (unsigned char)number,
                          .type = value_type_of(in->dtype),
                          .numbers = (unsigned short)e->number_count};
    for (int i = 0; i < (int)ARRAY_LEN(o.operands); i++)
        o.operands[i] = in->kind != OP_REDUCE && i < instruction_operand_count(in)
                            ? (unsigned char)in->operands[i]
                            : TEMPORARY;
    if (in->kind == OP_MAP) {
        o.code = in->op == MAP_CAST ? CODE_CAST : in->op == MAP_WHERE ? CODE_WHERE : CODE_MAP;
        o.detail = (unsigned char)in->op;
        o.operand_type = value_type_of(list[in->operands[0]].dtype);
    } else if (o.code == CODE_LITERAL) {
        add_number(
            e, (int64_t)(in->kind == OP_REDUCE ? map_identity(in->op, in->dtype) : in->literal));
    } else if (in->kind == OP_LOAD && in->buffer == e->products) {
        o.code = CODE_PRODUCT;
    } else {
        add_access(e, in->access);
        if (in->kind == OP_RANDOM)
            add_number(e, in->draw);
        else if (instruction_reads(in) || in->kind == OP_STORE)
            encode_memory(e, in, &o);
    }
    return o;
}

static void emit(struct encoder *e, struct operation o)
{
    e->is_full |= e->out->operation_count == MAX_BYTECODE_OPERATIONS;
    if (!e->is_full)
        e->out->operations[e->out->operation_count++] = o;
}

static void emit_instruction(struct encoder *e, int number)
{
    if (e->encoded[number].type.bytes == 0)
        e->encoded[number] = encode(e, number);
    emit(e, e->encoded[number]);
}

/* An operation with one operand, or with TEMPORARY for none. */
static struct operation temporary_of(enum opcode code, int operand)
{
    return (struct operation){(unsigned char)code, .result = TEMPORARY,
                              .operands = {(unsigned char)operand, TEMPORARY, TEMPORARY}};
}

/* ---- Passes ---- */

/* Emits the instructions that the `needed` ones depend on, and those themselves unless they are
 * reductions. With `in_loop`, values that are the same along the row are known already. */
static void emit_needed(struct encoder *e, bool *needed, bool in_loop)
{
    const struct instruction *list = e->kernel->instructions;
    for (int i = e->kernel->instruction_count; i-- > 0;) {
        for (int j = 0; needed[i] && j < instruction_operand_count(&list[i]); j++)
            needed[list[i].operands[j]] |= !in_loop || !list[list[i].operands[j]].per_row;
    }
    for (int i = 0; i < e->kernel->instruction_count; i++) {
        if (needed[i] && list[i].kind != OP_REDUCE)
            emit_instruction(e, i);
    }
}

static void emit_combining(struct encoder *e, int reduction, int other, unsigned char flags)
{
    const struct instruction *in = &e->kernel->instructions[reduction];
    const unsigned char own = (unsigned char)reduction;
    emit(e, (struct operation){CODE_MAP, flags, (unsigned char)in->op, own,
                               .operands = {own, (unsigned char)other, TEMPORARY},
                               .operand_type = value_type_of(in->dtype)});
}

static void emit_pass(struct encoder *e, int pass)
{
    const struct instruction *list = e->kernel->instructions;
    int reductions[TEMPORARY], count = 0;
    bool needed[TEMPORARY] = {0};
    for (int i = 0; i < e->kernel->instruction_count; i++) {
        if (list[i].kind != OP_REDUCE || e->passes[i] != pass)
            continue;
        reductions[count++] = i;
        needed[i] = true;
        emit_instruction(e, i);
    }
    emit(e, temporary_of(CODE_ROW_START, TEMPORARY));
    emit_needed(e, needed, true);
    for (int i = 0; i < count; i++)
        emit_combining(e, reductions[i], list[reductions[i]].operands[0], FLAG_ONCE_INSIDE);
    emit(e, temporary_of(CODE_ROW_END, TEMPORARY));
    for (int i = 0; i < count; i++) {
        for (unsigned apart = e->out->lanes / 2; apart > 0; apart /= 2) {
            struct operation shuffle = temporary_of(CODE_SHUFFLE, reductions[i]);
            shuffle.detail = (unsigned char)apart;
            emit(e, shuffle);
            emit_combining(e, reductions[i], TEMPORARY, 0);
        }
    }
}

static void emit_kernel(struct encoder *e)
{
    const struct instruction *list = e->kernel->instructions;
    const int first_store = kernel_first_store(e->kernel);
    int last = 0;
    for (int i = 0; i < first_store; i++) {
        for (int j = 0; j < instruction_operand_count(&list[i]); j++)
            e->passes[i] = (int)max_i64(e->passes[i], e->passes[list[i].operands[j]] +
                                                          (list[i].kind == OP_REDUCE));
        last = (int)max_i64(last, e->passes[i]);
    }
    for (int pass = 0; pass <= last; pass++) {
        if (pass > 0)
            emit_pass(e, pass);
        for (int i = 0; i < first_store; i++) {
            if (list[i].per_row && list[i].kind != OP_REDUCE && e->passes[i] == pass)
                emit_instruction(e, i);
        }
    }
    bool needed[TEMPORARY] = {0}, loops = false;
    for (int i = first_store; i < e->kernel->instruction_count; i++) {
        loops |= needed[i] = !list[i].per_row;
        if (list[i].per_row)
            emit_instruction(e, i);
    }
    if (!loops)
        return;
    emit(e, temporary_of(CODE_ROW_START, TEMPORARY));
    emit_needed(e, needed, true);
    emit(e, temporary_of(CODE_ROW_END, TEMPORARY));
}

/* ---- Registers ---- */

/* A value that a loop takes from outside must last to the loop's end. */
static void find_last_uses(const struct bytecode *code, unsigned *last_uses)
{
    unsigned defined[TEMPORARY + 1] = {0}, loop_start = 0;
    for (unsigned at = 0; at < code->operation_count; at++) {
        const struct operation *o = &code->operations[at];
        if (o->code == CODE_ROW_START)
            loop_start = at;
        for (int value = 0; o->code == CODE_ROW_END && value < TEMPORARY; value++) {
            if (defined[value] < loop_start && last_uses[value] > loop_start)
                last_uses[value] = at;
        }
        for (size_t i = 0; i < ARRAY_LEN(o->operands); i++)
            last_uses[o->operands[i]] = at;
        last_uses[o->result] = defined[o->result] = at;
    }
}

/* Register 0 is the temporary. */
static bool assign_registers(struct bytecode *code)
{
    unsigned last_uses[TEMPORARY + 1] = {0}, free_from[MAX_REGISTERS] = {0};
    unsigned char registers[TEMPORARY + 1] = {0};
    find_last_uses(code, last_uses);
    for (unsigned at = 0; at < code->operation_count; at++) {
        struct operation *o = &code->operations[at];
        if (o->result != TEMPORARY && registers[o->result] == 0) {
            unsigned char spare = 1;
            while (spare < MAX_REGISTERS && free_from[spare] > at)
                spare++;
            if (spare == MAX_REGISTERS)
                return false;
            registers[o->result] = spare;
            free_from[spare] = last_uses[o->result] + 1;
        }
        o->result = registers[o->result];
        for (size_t i = 0; i < ARRAY_LEN(o->operands); i++)
            o->operands[i] = registers[o->operands[i]];
    }
    return true;
}

bool bytecode_of_kernel(struct writer *w, const struct kernel *kernel, struct generated *launch,
                        struct bytecode *out)
{
    if (kernel->instruction_count > TEMPORARY)
        return false;
    out->rows = (unsigned)(kernel->iterations / kernel->row_length);
    out->row_length = (unsigned)kernel->row_length;
    for (out->lanes = 1; out->lanes < WARP_THREADS && 4 * out->lanes < out->row_length;)
        out->lanes *= 2;
    struct encoder e = {w, kernel, launch, out, NO_BUFFER};
    emit_kernel(&e);
    return !e.is_full && assign_registers(out);
}

bool bytecode_of_score(struct writer *w, const struct attention *attention,
                       struct generated *launch, struct bytecode *out)
{
    if (attention->softmax.instruction_count > TEMPORARY)
        return false;
    out->lanes = 1;
    struct encoder e = {w, &attention->softmax, launch, out, attention->products};
    bool needed[TEMPORARY] = {0};
    needed[attention->score] = true;
    emit_needed(&e, needed, false);
    struct operation cast = temporary_of(CODE_CAST, attention->score);
    cast.type = value_type_of(GPUD_FLOAT32);
    cast.operand_type = value_type_of(attention->softmax.instructions[attention->score].dtype);
    emit(&e, cast);
    return !e.is_full && assign_registers(out);
}
