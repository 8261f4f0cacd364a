#include "backend/cuda/source/expression.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* A tiny error in such an instruction's operand can be a large one in its result. */
static bool is_discontinuous(const struct kernel *kernel, const struct instruction *in)
{
    if (in->kind != OP_MAP || !dtype_is_float(kernel->instructions[in->operands[0]].dtype))
        return false;
    return in->op == MAP_FLOOR || in->op == MAP_CEIL || in->op == MAP_ROUND || in->op == MAP_REM ||
           in->op == MAP_EQ || (in->op == MAP_CAST && !dtype_is_float(in->dtype));
}

enum accuracy accuracy_of(const struct plan *plan, const struct kernel *kernel)
{
    if (plan->precision != PRECISION_FP16 && plan->precision != PRECISION_BF16)
        return ACCURACY_FULL;
    for (const struct instruction *in = kernel->instructions;
         in < kernel->instructions + kernel->instruction_count; in++) {
        if ((in->kind == OP_STORE && !dtype_is_half(in->dtype)) || is_discontinuous(kernel, in))
            return ACCURACY_QUICK;
    }
    return ACCURACY_ROUGH;
}

/* ---- Indices ---- */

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

bool kernel_allows(const struct kernel *kernel, int64_t apart, int width)
{
    int64_t step;
    for (int i = 0; i < kernel->instruction_count && width > 1; i++) {
        const struct access *a = kernel->instructions[i].access;
        if (a && dim_of(a, apart, width, &step) < 0)
            return false;
    }
    return true;
}

/* How much a sum grows from one of a thread's iterations to the next. */
static int64_t growth(const struct expression *e, const struct access *a, const struct affine *sum)
{
    int64_t step;
    int along = e->width > 1 ? dim_of(a, e->apart, e->width, &step) : -1;
    return along < 0 ? 0 : sum->strides[along] * step;
}

/* Does the guard begin and end between packets? */
static bool is_aligned(const struct expression *e, const struct access *a, const struct guard *g)
{
    int64_t step, edges = g->at.offset | g->limit;
    const int along = dim_of(a, e->apart, e->width, &step);
    for (int d = 0; d < a->loop_dims; d++)
        edges |= d == along ? 0 : g->at.strides[d];
    return along >= 0 && step == 1 && g->at.strides[along] == 1 && edges % e->width == 0;
}

static bool has_uniform_guards(const struct expression *e, const struct access *a)
{
    for (const struct guard *g = a->guards; g < a->guards + a->guard_count; g++) {
        if (growth(e, a, &g->at) != 0 && !is_aligned(e, a, g))
            return false;
    }
    return true;
}

bool is_packet(const struct expression *e, const struct instruction *in)
{
    const struct access *a = in->access;
    const struct buffer *buffer = &e->program->buffers[in->buffer];
    int64_t step, aligned = min_i64(e->width, 16 / (int64_t)dtype_size(buffer->dtype));
    int64_t starts = a->at.offset | buffer_unit_stride(buffer) | in->turn_stride |
                     (in->kind == OP_GATHER ? in->gather.stride : 0);
    if (e->width == 1)
        return true;
    int along = dim_of(a, e->apart, e->width, &step);
    for (int d = 0; d < a->loop_dims; d++)
        starts |= d == along ? 0 : a->at.strides[d];
    return along >= 0 && step == 1 && a->at.strides[along] == 1 && starts % aligned == 0 &&
           has_uniform_guards(e, a);
}

static int load_width(const struct expression *e, const struct instruction *load)
{
    return growth(e, load->access, &load->access->at) == 0 && has_uniform_guards(e, load->access)
               ? 1
               : e->width;
}

int packet_width(const struct expression *e, const struct instruction *in)
{
    return in->kind == OP_GATHER ? e->width : load_width(e, in);
}

/* Is it the same at all of a thread's iterations? */
static bool is_uniform(const struct expression *e, int number, int depth)
{
    const struct instruction *in = &e->kernel->instructions[number];
    bool uniform = depth > 0 && (in->access ? load_width(e, in) == 1 : in->kind != OP_REDUCE);
    for (int i = 0; i < instruction_operand_count(in) && uniform; i++)
        uniform = is_uniform(e, in->operands[i], depth - 1);
    return uniform;
}

static bool fits_32_bits(const struct access *a, const struct affine *at, int64_t limit)
{
    int64_t reach = llabs(at->offset) + limit;
    for (int d = 0; d < a->loop_dims; d++)
        reach += llabs(at->strides[d]) * (a->sizes[d] - 1);
    return reach <= INT32_MAX;
}

/* At iteration `v` with `each`, and else at the first. */
static void write_affine(struct expression *e, const struct access *a, const struct affine *sum,
                         int64_t unit_stride, const char *type, bool each)
{
    text_printf(&e->body, "(%s(0)", type);
    e->write_sum(e, a, sum, unit_stride, type);
    if (each && growth(e, a, sum) != 0)
        text_printf(&e->body, " + v * %s(%" PRId64 ")", type, growth(e, a, sum));
    text_printf(&e->body, ")");
}

static void write_address(struct expression *e, int number, bool each)
{
    const struct instruction *in = &e->kernel->instructions[number];
    bool narrow = fits_32_bits(in->access, &in->access->at, 0);
    text_printf(&e->body, "m%d + %s", number, narrow ? "int32" : "int64");
    write_affine(e, in->access, &in->access->at,
                 buffer_unit_stride(&e->program->buffers[in->buffer]), narrow ? "uint32" : "uint64",
                 each);
}

static void write_guards(struct expression *e, const struct access *a, bool each)
{
    text_printf(&e->body, "true");
    for (const struct guard *g = a->guards; g < a->guards + a->guard_count; g++) {
        const char *type = fits_32_bits(a, &g->at, g->limit) ? "uint32" : "uint64";
        text_printf(&e->body, " && ");
        write_affine(e, a, &g->at, 0, type, each);
        text_printf(&e->body, " + %s(%" PRId64 ") < %" PRId64 "u", type, g->at.offset, g->limit);
    }
}

/* ---- Memory ---- */

static void write_number(struct expression *e, int64_t number)
{
    if (!e->write_argument || !e->write_argument(e, number))
        text_printf(&e->body, "%" PRId64, number);
}

/* How many of a packet's elements one instruction reads. Rows of 36 allow 4, for example. */
static int read_width(const struct expression *e, const struct instruction *in)
{
    if (in->kind == OP_GATHER ? !is_uniform(e, in->operands[0], 6) : load_width(e, in) == 1)
        return 1;
    struct expression narrower = *e;
    while (!is_packet(&narrower, in))
        narrower.width /= 2;
    return narrower.width;
}

void write_read(struct expression *e, int number, const char *packet)
{
    const struct instruction *in = &e->kernel->instructions[number];
    const int width = read_width(e, in);
    const bool whole = width == packet_width(e, in);
    if (whole)
        text_printf(&e->body, "%s = ", packet);
    else
        text_printf(&e->body, "UNROLL for (int v = 0; v < V; v += %d) set_part(%s, v, ", width,
                    packet);
    if (in->kind == OP_GATHER) {
        text_printf(&e->body, "gather<%d>(check, ", width);
        if (e->first_fault)
            text_printf(&e->body, "call.first_fault + %d",
                        (int)(in->gather.fault - e->first_fault));
        else
            write_number(e, in->gather.fault);
        text_printf(&e->body, ", r%d[%s], ", in->operands[0], whole ? "0" : "v");
        write_number(e, in->gather.size);
        text_printf(&e->body, ", %" PRId64 ", ", in->gather.stride);
    } else {
        text_printf(&e->body, "read_packet<%d>(", width);
    }
    write_address(e, number, !whole);
    text_printf(&e->body, ", ");
    write_guards(e, in->access, !whole);
    text_printf(&e->body, whole ? "); " : ")); ");
}

static void write_load(struct expression *e, int number, const char *packet)
{
    const struct instruction *in = &e->kernel->instructions[number];
    const int width = packet_width(e, in);
    char own[16];
    if (!packet) {
        snprintf(own, sizeof own, "l%d", number);
        text_printf(&e->body, "Packet<%s, %d> %s; ", stored_type(in->dtype), width, own);
        write_read(e, number, packet = own);
    }
    text_printf(&e->body, "EACH r%d[v] = widen(%s.elements[%s]);", number, packet,
                width == 1 ? "0" : "v");
    if (e->program->overflow_fault && in->dtype == GPUD_FLOAT16 &&
        e->program->buffers[in->buffer].storage == STORAGE_ARENA)
        text_printf(&e->body, " check_range(check, %s);", packet);
    text_printf(&e->body, "\n");
}

static bool computes_as_float(gpud_dtype dtype)
{
    return dtype == GPUD_FLOAT32 || dtype_is_half(dtype);
}

int stored_value(const struct kernel *kernel, int store)
{
    const struct instruction *list = kernel->instructions, *value = &list[list[store].operands[0]];
    const bool only_rounds = value->kind == OP_MAP && value->op == MAP_CAST &&
                             dtype_is_half(value->dtype) &&
                             computes_as_float(list[value->operands[0]].dtype);
    return only_rounds ? value->operands[0] : list[store].operands[0];
}

void write_store(struct expression *e, int number, bool once)
{
    const struct instruction *list = e->kernel->instructions;
    const bool packet = !once && is_packet(e, &list[number]);
    text_printf(&e->body, "%s(", packet ? "store_packet" : once ? "store" : "EACH store");
    write_address(e, number, !packet && !once);
    text_printf(&e->body, ", r%d%s);\n", stored_value(e->kernel, number),
                packet ? ""
                : once ? "[0]"
                       : "[v]");
}

/* ---- Arithmetic ---- */

static bool comes_from_reduction(const struct kernel *kernel, int number, int depth)
{
    const struct instruction *in = &kernel->instructions[number];
    bool found = in->kind == OP_REDUCE;
    for (int i = 0; in->kind == OP_MAP && depth > 0 && !found && i < instruction_operand_count(in);
         i++)
        found = comes_from_reduction(kernel, in->operands[i], depth - 1);
    return found;
}

static const char *prefix_of(const struct expression *e, const struct instruction *in)
{
    if (e->accuracy == ACCURACY_FULL || !computes_as_float(in->dtype))
        return "op";
    const bool rough = e->accuracy == ACCURACY_ROUGH;
    switch (in->op) {
    case MAP_EXP:
    case MAP_SIGMOID:
        return "quick";
    case MAP_TANH:
        return rough ? "rough" : "quick";
    case MAP_DIV: /* No one counts on a quotient being whole after a norm or a softmax. */
        return rough || (e->kernel->instructions[in->operands[1]].per_row &&
                         comes_from_reduction(e->kernel, in->operands[1], 4))
                   ? "rough"
                   : "op";
    case MAP_SQRT:
    case MAP_EXPM1:
    case MAP_LOG1P:
    case MAP_ERF:
    case MAP_SIN:
    case MAP_COS:
        return rough ? "rough" : "op";
    default:
        return "op";
    }
}

static bool is_one(const struct instruction *in)
{
    return in->kind == OP_LITERAL && element_get_float(in->dtype, &in->literal, 0) == 1;
}

/* Writes the map together with that of one of its operands, if that saves an instruction. */
static bool write_contracted(struct expression *e, const struct instruction *in, int operand)
{
    const struct instruction *list = e->kernel->instructions, *inner = &list[in->operands[operand]];
    const int x = inner->operands[0], y = inner->operands[1], other = in->operands[1 - operand];
    if (inner->kind != OP_MAP)
        return false;
    if (in->op == MAP_ADD && inner->op == MAP_MUL)
        text_printf(&e->body, "fmaf(r%d[v], r%d[v], r%d[v]", x, y, other);
    else if (in->op == MAP_MUL && inner->op == MAP_ADD && list[x].kind == OP_MAP &&
             (list[x].op == MAP_ERF || list[x].op == MAP_TANH) && is_one(&list[y]))
        text_printf(&e->body, "fmaf(r%d[v], r%d[v], r%d[v]", x, other, other);
    else if (in->op == MAP_ERF && e->accuracy == ACCURACY_ROUGH &&
             (inner->op == MAP_MUL || inner->op == MAP_DIV) && list[y].kind == OP_LITERAL)
        text_printf(&e->body, "rough_erf(r%d[v], %sr%d[v]", x, inner->op == MAP_DIV ? "1 / " : "",
                    y);
    else
        return false;
    return true;
}

static void write_map(struct expression *e, const struct instruction *in)
{
    const bool contracts =
        (e->accuracy == ACCURACY_ROUGH || e->is_computed_once) && computes_as_float(in->dtype);
    for (int i = 0; contracts && i < min_i64(2, map_ops[in->op].operands); i++) {
        if (write_contracted(e, in, i))
            return;
    }
    text_printf(&e->body, "%s_%s", prefix_of(e, in), map_ops[in->op].name);
    if (in->op == MAP_CAST)
        text_printf(&e->body, "<%s>", stored_type(in->dtype));
    for (int i = 0; i < map_ops[in->op].operands; i++)
        text_printf(&e->body, "%sr%d[v]", i ? ", " : "(", in->operands[i]);
}

void write_instruction(struct expression *e, int number, const char *packet)
{
    const struct instruction *in = &e->kernel->instructions[number];
    struct text *out = &e->body;
    text_printf(out, "    Wide<%s> r%d[V]; ", stored_type(in->dtype), number);
    if (instruction_reads(in)) {
        write_load(e, number, packet);
        return;
    }
    text_printf(out, "EACH r%d[v] = ", number);
    if (in->kind == OP_MAP) {
        write_map(e, in);
    } else if (in->kind == OP_GUARD) {
        text_printf(out, "(");
        write_guards(e, in->access, true);
    } else if (in->access) {
        if (in->kind == OP_RANDOM)
            text_printf(out, "draw_uniform(call, unit, %" PRId64 ", ", in->draw);
        else
            text_printf(out, "int64(");
        write_affine(e, in->access, &in->access->at, 0, "uint64", true);
        text_printf(out, " + uint64(%" PRId64 ")", in->access->at.offset);
    } else {
        text_printf(out, "literal<%s>(0x%" PRIx64 "u", stored_type(in->dtype),
                    in->kind == OP_REDUCE ? map_identity(in->op, in->dtype) : in->literal);
    }
    text_printf(out, ");\n");
}
