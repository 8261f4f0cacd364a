#include "ir/print.h"

#include <inttypes.h>
#include <string.h>

static const char *const prim_names[] = {
    [PRIM_INPUT] = "input",     [PRIM_CONSTANT] = "constant", [PRIM_IOTA] = "iota",
    [PRIM_RANDOM] = "random",   [PRIM_MAP] = "map",           [PRIM_REDUCE] = "reduce",
    [PRIM_GATHER] = "gather",   [PRIM_RESHAPE] = "reshape",   [PRIM_PERMUTE] = "permute",
    [PRIM_EXPAND] = "expand",   [PRIM_SLICE] = "slice",       [PRIM_WINDOW] = "window",
    [PRIM_PAD] = "pad",         [PRIM_CONCAT] = "concat",     [PRIM_SCATTER] = "scatter",
    [PRIM_SORT] = "sort",       [PRIM_SCAN] = "scan",         [PRIM_MATMUL] = "matmul",
    [PRIM_CONV] = "conv",       [PRIM_TURN] = "turn",         [PRIM_CARRIED] = "carried",
    [PRIM_AT_TURN] = "at_turn", [PRIM_LOOP] = "loop",         [PRIM_RESULT] = "result",
};

/* Names come from a file, and a newline in one must not start a line. */
static void print_names(const char *names, struct text *out)
{
    const size_t start = out->length;
    text_printf(out, "%s", names);
    if (out->failed)
        return;
    text_mend_for_terminal(out->chars + start);
    out->length = start + strlen(out->chars + start);
}

void graph_print(const struct walk *walk, struct text *out)
{
    for (size_t at = 0; at < walk->count; at++) {
        const struct value *v = walk->values[at];
        text_printf(out, "%%%zu = %s", at,
                    v->data && v->is_weight ? "weight" : prim_names[v->prim]);
        if (v->attr.op != MAP_NONE)
            text_printf(out, ".%s", map_ops[v->attr.op].name);
        for (int i = 0; i < v->operand_count && !v->data; i++) {
            if (v->operands[i])
                text_printf(out, " %%%zu", v->operands[i]->position);
        }
        if (v->data && value_count(v) == 1)
            text_printf(out, " %g", element_get_float(v->dtype, v->data, 0));
        text_printf(out, " : %s %s%s", dtype_name(v->dtype), shape_label(&v->shape).chars,
                    v->origin ? "  from " : "");
        print_names(v->origin ? v->origin : "", out);
        text_printf(out, "\n");
    }
}

static void print_kernel(const struct kernel *kernel, struct text *out)
{
    text_printf(out, "kernel %" PRId64, kernel->iterations / kernel->row_length);
    if (kernel->row_length > 1)
        text_printf(out, "x%" PRId64, kernel->row_length);
    bool named[MAP_OP_COUNT][2] = {[MAP_CAST] = {true}};
    for (int i = 0; i < kernel->instruction_count; i++) {
        const struct instruction *in = &kernel->instructions[i];
        bool reduces = in->kind == OP_REDUCE;
        if (in->kind == OP_GATHER || in->kind == OP_RANDOM)
            text_printf(out, in->kind == OP_GATHER ? " gather" : " random");
        if ((in->kind != OP_MAP && !reduces) || named[in->op][reduces])
            continue;
        named[in->op][reduces] = true;
        text_printf(out, " %s%s", reduces ? "reduce_" : "", map_ops[in->op].name);
    }
}

static void print_conv(const struct conv *c, struct text *out)
{
    const int64_t *const lists[] = {c->out_size, c->filter_size, c->geometry.strides};
    static const char *const labels[] = {"at", "filter", "stride"};
    text_printf(out, "conv %" PRId64 ">%" PRId64, c->in_channels, c->out_channels);
    for (size_t i = 0; i < ARRAY_LEN(lists); i++) {
        text_printf(out, " %s ", labels[i]);
        for (int axis = conv_is_flat(c); axis < CONV_AXES; axis++)
            text_printf(out, "%" PRId64 "%s", lists[i][axis], axis + 1 < CONV_AXES ? "x" : "");
    }
    if (c->geometry.groups > 1)
        text_printf(out, " groups %" PRId64, c->geometry.groups);
}

void step_print(const struct step *step, struct text *out)
{
    static const char *const regions[] = {"epilogue", "attention", "tower",
                                          "rows",     "wide rows", "chain"};
    const struct matmul *m = &step->matmul;
    switch (step->kind) {
    case STEP_KERNEL:
        print_kernel(&step->kernel, out);
        break;
    case STEP_MATMUL:
        text_printf(out, "matmul ");
        if (m->batches > 1)
            text_printf(out, "%" PRId64 " of ", m->batches);
        text_printf(out, "%" PRId64 "x%" PRId64 "x%" PRId64, m->m, m->n, m->k);
        break;
    case STEP_CONV:
        print_conv(&step->conv, out);
        break;
    case STEP_SCATTER:
        text_printf(out, "scatter %" PRId64 " into %" PRId64, step->scatter.count,
                    step->scatter.size);
        break;
    case STEP_SORT:
    case STEP_SCAN:
        text_printf(out, "%s %" PRId64 "x%" PRId64, step->kind == STEP_SORT ? "sort" : "scan",
                    step->lines.lines, step->lines.length);
        break;
    case STEP_LOOP:
        text_printf(out, "loop of %s%" PRId64, step->loop.active == NO_BUFFER ? "" : "up to ",
                    step->loop.trips);
        break;
    case STEP_REGION:
        text_printf(out, "%s", regions[step->region.kind]);
        break;
    }
    const struct epilogue *e = step_epilogue(step);
    if (e)
        text_printf(out, "%s%s%s", e->bias != NO_BUFFER ? " bias" : "",
                    e->addend != NO_BUFFER ? " addend" : "", e->activation ? " relu" : "");
}

static void print_buffers(const struct program *program, const char *label, const int *ids,
                          int count, int indent, struct text *out)
{
    static const char *const storages[] = {"input", "output", "arena", "weight", "chip"};
    for (int i = 0; i < count; i++) {
        const struct buffer *b = &program->buffers[ids[i]];
        text_printf(out, "%*s%-6s b%d %s %s in %s", indent, "", i ? "" : label, ids[i],
                    dtype_name(b->dtype), shape_label(&b->shape).chars, storages[b->storage]);
        if (b->storage != STORAGE_NONE)
            text_printf(out, " %zu", b->storage == STORAGE_ARENA ? b->offset : b->index);
        text_printf(out, "\n");
    }
}

static void print_steps(const struct program *program, const struct step *steps, size_t count,
                        int indent, struct text *out)
{
    for (const struct step *s = steps; s < steps + count; s = step_after(s)) {
        text_printf(out, "%*s%td: ", indent, "", s - program->steps);
        step_print(s, out);
        if (s->nodes) {
            text_printf(out, "\n%*sfrom   ", indent + 4, "");
            print_names(s->nodes, out);
        }
        text_printf(out, "\n");
        int ids[MAX_STEP_READS];
        print_buffers(program, "reads", ids, step_reads(s, ids), indent + 4, out);
        print_buffers(program, "writes", ids, step_writes(s, ids), indent + 4, out);
        print_steps(program, s + 1, s->body_count, indent + 2, out);
    }
}

void program_print(const struct program *program, struct text *out)
{
    print_steps(program, program->steps, program->step_count, 0, out);
}
