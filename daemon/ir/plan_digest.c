/* plan_digest.c: names what a plan does. Fields go in one by one, since padding and the unused
 * parts of arrays and unions may hold anything. */
#include <string.h>

#include "ir/plan.h"

#define ADD(d, ...) \
    digest_add(d, (const int64_t[]){__VA_ARGS__}, sizeof((const int64_t[]){__VA_ARGS__}))

static void add_sizes(struct digest *d, const int64_t *sizes, int count)
{
    digest_add(d, sizes, (size_t)count * sizeof *sizes);
}

static void add_affine(struct digest *d, const struct affine *at, int loop_dims)
{
    ADD(d, at->offset);
    add_sizes(d, at->strides, loop_dims);
}

static void add_access(struct digest *d, const struct access *access)
{
    ADD(d, access ? access->guard_count : -1);
    if (!access)
        return;
    add_sizes(d, access->sizes, access->loop_dims);
    add_affine(d, &access->at, access->loop_dims);
    for (int i = 0; i < access->guard_count; i++) {
        add_affine(d, &access->guards[i].at, access->loop_dims);
        ADD(d, access->guards[i].limit);
    }
}

static void add_instruction(struct digest *d, const struct instruction *in)
{
    ADD(d, in->kind, in->dtype, in->op, in->operands[0], in->operands[1], in->operands[2],
        in->buffer, in->per_row);
    add_access(d, in->access);
    if (in->kind == OP_LITERAL)
        digest_add_word(d, in->literal);
    else if (in->kind == OP_RANDOM)
        ADD(d, in->draw);
    else if (in->kind == OP_GATHER)
        ADD(d, in->gather.size, in->gather.stride, in->gather.fault);
}

static void add_kernel(struct digest *d, const struct kernel *k)
{
    ADD(d, k->iterations, k->row_length, k->instruction_count, k->buffer, k->store_per_row);
    add_access(d, k->store);
    for (int i = 0; i < k->instruction_count; i++)
        add_instruction(d, &k->instructions[i]);
}

static void add_epilogue(struct digest *d, const struct epilogue *epilogue)
{
    ADD(d, epilogue->out, epilogue->bias, epilogue->addend, epilogue->activation, epilogue->tf32);
}

static void add_matrix(struct digest *d, const struct matrix *m)
{
    ADD(d, m->buffer, m->offset, m->batch_stride, m->row_stride, m->column_stride);
}

static void add_matmul(struct digest *d, const struct matmul *m)
{
    ADD(d, m->batches, m->m, m->n, m->k);
    add_matrix(d, &m->left);
    add_matrix(d, &m->right);
    add_epilogue(d, &m->epilogue);
}

static void add_conv(struct digest *d, const struct conv *c)
{
    const struct conv_geometry *g = &c->geometry;
    ADD(d, c->in, c->filters, c->images, c->in_channels, c->out_channels, g->groups);
    for (int i = 0; i < CONV_AXES; i++)
        ADD(d, c->in_size[i], c->filter_size[i], c->out_size[i], g->strides[i], g->dilations[i],
            g->pads[i]);
    add_epilogue(d, &c->epilogue);
}

static void add_step(struct digest *d, const struct step *step)
{
    const struct scatter *s = &step->scatter;
    const struct lines *l = &step->lines;
    ADD(d, step->kind, step->joins_previous);
    switch (step->kind) {
    case STEP_KERNEL:
        add_kernel(d, &step->kernel);
        break;
    case STEP_MATMUL:
        add_matmul(d, &step->matmul);
        break;
    case STEP_CONV:
        add_conv(d, &step->conv);
        break;
    case STEP_SCATTER:
        ADD(d, s->out, s->indices, s->updates, s->outer, s->size, s->count, s->inner, s->op,
            s->fault);
        break;
    case STEP_SORT:
    case STEP_SCAN:
        ADD(d, l->in, l->out, l->lines, l->length, l->descending);
        break;
    }
}

static void add_program(struct digest *d, const struct program *p)
{
    ADD(d, (int64_t)p->buffer_count, (int64_t)p->step_count, (int64_t)p->arena_bytes,
        (int64_t)p->entry_count, (int64_t)p->exit_count);
    for (const struct buffer *b = p->buffers; b < p->buffers + p->buffer_count; b++)
        ADD(d, b->storage, b->dtype, b->count, (int64_t)b->index, (int64_t)b->offset);
    for (size_t i = 0; i < p->step_count; i++)
        add_step(d, &p->steps[i]);
}

static void add_ports(struct digest *d, const struct plan_port *ports, size_t count)
{
    digest_add_word(d, count);
    for (const struct plan_port *port = ports; port < ports + count; port++) {
        ADD(d, port->dtype, port->row_axis, port->outer, port->shared, port->key != NULL);
        add_sizes(d, port->shape.dims, port->shape.rank);
        if (port->key)
            digest_add(d, port->key, port->unit_bytes);
    }
}

struct digest plan_digest(const struct plan *plan)
{
    struct digest d = {0};
    ADD(&d, plan->batching, plan->precision, plan->max_units, (int64_t)plan->weight_count,
        (int64_t)plan->fault_count);
    add_ports(&d, plan->inputs, plan->signature->input_count);
    add_ports(&d, plan->outputs, plan->signature->output_count);
    add_program(&d, &plan->program);
    for (size_t i = 0; i < plan->weight_count; i++)
        digest_add_word(&d, plan->weights[i].bytes);
    for (size_t i = 0; i < plan->fault_count; i++)
        digest_add(&d, plan->faults[i], strlen(plan->faults[i]));
    return d;
}
