#include "ir/verify.h"

static const char *verify_map(const struct value *v)
{
    if (v->operand_count != map_ops[v->attr.op].operands)
        return "a map has the wrong number of operands";
    const struct value *last = v->operands[v->operand_count - 1];
    for (int i = 0; i < v->operand_count; i++) {
        if (!shape_equal(&v->operands[i]->shape, &v->shape))
            return "a map's operand has another shape";
        if (v->operands[i]->dtype != last->dtype && !(v->attr.op == MAP_WHERE && i == 0))
            return "a map's operands differ in type";
    }
    gpud_dtype result = map_ops[v->attr.op].applies == COMPARES ? GPUD_BOOL : last->dtype;
    return v->attr.op == MAP_CAST || v->dtype == result ? NULL : "a map has the wrong type";
}

static const char *verify_product(const struct value *v)
{
    struct value *const *x = v->operands;
    if (x[PRODUCT_LEFT]->dtype != x[PRODUCT_RIGHT]->dtype)
        return "a product's operands differ in type";
    for (int i = PRODUCT_BIAS; i < PRODUCT_OPERANDS; i++) {
        int64_t count = i == PRODUCT_BIAS ? v->shape.dims[v->shape.rank - 1] : value_count(v);
        if (x[i] && (x[i]->dtype != v->dtype || value_count(x[i]) != count))
            return "a bias or an addend does not fit its product";
    }
    if (v->prim == PRIM_MATMUL && x[PRODUCT_LEFT]->shape.dims[2] != x[PRODUCT_RIGHT]->shape.dims[1])
        return "a matmul's operands differ in depth";
    return NULL;
}

static const char *verify_value(const struct value *v)
{
    if (value_only_moves(v) && v->dtype != v->operands[0]->dtype)
        return "a movement changes the type";
    if (value_rearranges(v) && value_count(v) != value_count(v->operands[0]))
        return "a reshape or a permute changes the size";
    if (v->prim == PRIM_MAP)
        return verify_map(v);
    return value_is_product(v) ? verify_product(v) : NULL;
}

static const char *verify_order(const struct value *v)
{
    for (int i = 0; i < v->operand_count; i++) {
        if (v->operands[i] && v->operands[i]->id >= v->id)
            return "an operand comes after its user";
    }
    return NULL;
}

const char *graph_verify(const struct walk *walk)
{
    const char *problem = NULL;
    for (size_t at = 0; at < walk->count && !problem; at++)
        problem = walk->values[at]->data ? NULL : verify_value(walk->values[at]);
    for (size_t at = 0; at < walk->count && !problem; at++)
        problem = walk->values[at]->data ? NULL : verify_order(walk->values[at]);
    return problem;
}

/* Only an access without guards is known to stay within its buffer. */
static bool stays_inside(const struct instruction *in, const struct buffer *buffer, int64_t trips)
{
    const struct access *a = in->access;
    int64_t reach = in->turn_stride * (trips - 1);
    int64_t low = a->at.offset + min_i64(reach, 0), high = a->at.offset + max_i64(reach, 0);
    for (int d = 0; d < a->loop_dims; d++) {
        reach = a->at.strides[d] * (a->sizes[d] - 1);
        *(reach < 0 ? &low : &high) += reach;
    }
    return a->guard_count > 0 || (low >= 0 && high < buffer->count);
}

static const char *verify_kernel(const struct program *program, const struct kernel *kernel,
                                 int64_t trips)
{
    int stores = kernel->instruction_count - kernel_first_store(kernel);
    if (stores < 1 || stores > MAX_STORES || kernel->iterations % kernel->row_length != 0)
        return "a kernel has no store, too many, or a broken row";
    for (int i = 0; i < kernel->instruction_count; i++) {
        const struct instruction *in = &kernel->instructions[i];
        for (int j = 0; j < instruction_operand_count(in); j++) {
            if (in->operands[j] >= i)
                return "an instruction comes before its operand";
        }
        int64_t iterations = in->access ? 1 : kernel->iterations;
        for (int d = 0; in->access && d < in->access->loop_dims; d++)
            iterations *= in->access->sizes[d];
        if (iterations != kernel->iterations)
            return "an access does not cover its kernel";
        if (!in->access || (!instruction_reads(in) && in->kind != OP_STORE))
            continue;
        const struct buffer *buffer = &program->buffers[in->buffer];
        if (buffer->dtype != in->dtype || !stays_inside(in, buffer, trips))
            return "an access does not fit its buffer";
    }
    return NULL;
}

static const char *verify_steps(const struct program *program, const struct step *steps,
                                size_t count, int64_t trips)
{
    const char *problem = NULL;
    for (const struct step *s = steps; s < steps + count && !problem; s = step_after(s)) {
        if (step_after(s) > steps + count)
            return "a body runs past what holds it";
        problem = s->kind == STEP_KERNEL
                      ? verify_kernel(program, &s->kernel, trips)
                      : verify_steps(program, s + 1, s->body_count,
                                     s->kind == STEP_LOOP ? s->loop.trips : trips);
    }
    return problem;
}

const char *program_verify(const struct program *program)
{
    for (size_t at = program->entry_count; at < program->step_count - program->exit_count; at++) {
        int ids[MAX_STEP_BUFFERS];
        for (int i = step_buffers(&program->steps[at], ids); i-- > 0;) {
            enum storage storage = program->buffers[ids[i]].storage;
            if (storage == STORAGE_INPUT || storage == STORAGE_OUTPUT)
                return "a step in the middle touches an input or an output";
        }
    }
    return verify_steps(program, program->steps, program->step_count, 1);
}
