/* plan_digest.c: names what a plan does. Fields go in one by one, since padding and the unused
 * parts of arrays and unions may hold anything. */
#include <stdlib.h>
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

/* Buffers are numbered as they are first met. */
struct steps_hash {
    struct digest *d;
    const struct buffer *buffers;
    int *numbers, count;
};

static void add_buffer(struct steps_hash *h, int id)
{
    if (id != NO_BUFFER && h->numbers[id] == 0) {
        h->numbers[id] = ++h->count;
        ADD(h->d, h->buffers[id].storage, h->buffers[id].dtype, h->buffers[id].count);
    }
    ADD(h->d, id == NO_BUFFER ? 0 : h->numbers[id]);
}

static void add_instruction(struct steps_hash *h, const struct instruction *in)
{
    ADD(h->d, in->kind, in->dtype, in->op, in->operands[0], in->operands[1], in->operands[2],
        in->per_row, in->turn_stride);
    add_access(h->d, in->access);
    if (instruction_reads(in) || in->kind == OP_STORE)
        add_buffer(h, in->buffer);
    if (in->kind == OP_LITERAL)
        digest_add_word(h->d, in->literal);
    else if (in->kind == OP_GATHER)
        ADD(h->d, in->gather.size, in->gather.stride);
}

static void add_epilogue(struct steps_hash *h, const struct epilogue *epilogue)
{
    add_buffer(h, epilogue->out);
    add_buffer(h, epilogue->bias);
    add_buffer(h, epilogue->addend);
    ADD(h->d, epilogue->activation, epilogue->tf32);
}

static void add_matrix(struct steps_hash *h, const struct matrix *m)
{
    add_buffer(h, m->buffer);
    ADD(h->d, m->offset, m->batch_stride, m->row_stride, m->column_stride);
}

static void add_conv(struct steps_hash *h, const struct conv *c)
{
    const struct conv_geometry *g = &c->geometry;
    add_buffer(h, c->in);
    add_buffer(h, c->filters);
    ADD(h->d, c->images, c->in_channels, c->out_channels, g->groups);
    for (int i = 0; i < CONV_AXES; i++)
        ADD(h->d, c->in_size[i], c->filter_size[i], c->out_size[i], g->strides[i], g->dilations[i],
            g->pads[i], g->more_after[i]);
}

static void add_step(struct steps_hash *h, const struct step *step)
{
    const struct matmul *m = &step->matmul;
    const struct scatter *s = &step->scatter;
    const struct lines *l = &step->lines;
    ADD(h->d, step->kind, (int64_t)step->body_count);
    switch (step->kind) {
    case STEP_KERNEL:
        ADD(h->d, step->kernel.iterations, step->kernel.row_length, step->kernel.instruction_count);
        for (int i = 0; i < step->kernel.instruction_count; i++)
            add_instruction(h, &step->kernel.instructions[i]);
        break;
    case STEP_MATMUL:
        ADD(h->d, m->batches, m->m, m->n, m->k);
        add_matrix(h, &m->left);
        add_matrix(h, &m->right);
        break;
    case STEP_CONV:
        add_conv(h, &step->conv);
        break;
    case STEP_SCATTER:
        add_buffer(h, s->out);
        add_matrix(h, &s->indices);
        add_buffer(h, s->updates);
        ADD(h->d, s->outer, s->size, s->count, s->inner, s->op);
        break;
    case STEP_SORT:
    case STEP_SCAN:
        add_buffer(h, l->in);
        add_buffer(h, l->out);
        ADD(h->d, l->lines, l->length, l->descending);
        break;
    case STEP_LOOP:
        add_buffer(h, step->loop.active);
        ADD(h->d, step->loop.trips);
        break;
    case STEP_REGION:
        ADD(h->d, step->region.kind);
        break;
    }
    if (step_epilogue(step))
        add_epilogue(h, step_epilogue(step));
}

bool steps_digest(const struct program *program, const struct step *steps, size_t count,
                  struct digest *d)
{
    struct steps_hash h = {d, program->buffers, calloc(program->buffer_count + 1, sizeof(int))};
    if (!h.numbers)
        return false;
    for (size_t i = 0; i < count; i++)
        add_step(&h, &steps[i]);
    free(h.numbers);
    return true;
}

/* What steps_digest() leaves out: which buffers, draws and faults a step has. */
static void add_identities(struct digest *d, const struct step *step)
{
    int ids[MAX_STEP_BUFFERS];
    digest_add(d, ids, (size_t)step_buffers(step, ids) * sizeof *ids);
    ADD(d, step->joins_previous, step->kind == STEP_SCATTER ? step->scatter.fault : 0);
    for (int i = 0; step->kind == STEP_KERNEL && i < step->kernel.instruction_count; i++) {
        const struct instruction *in = &step->kernel.instructions[i];
        if (in->kind == OP_RANDOM || in->kind == OP_GATHER)
            ADD(d, in->kind == OP_RANDOM ? in->draw : in->gather.fault);
    }
}

static void add_program(struct digest *d, const struct program *p)
{
    ADD(d, (int64_t)p->buffer_count, (int64_t)p->step_count, (int64_t)p->arena_bytes,
        (int64_t)p->entry_count, (int64_t)p->exit_count, p->overflow_fault, p->loop_fault,
        p->bound_fault);
    for (const struct buffer *b = p->buffers; b < p->buffers + p->buffer_count; b++)
        ADD(d, b->storage, b->dtype, b->count, (int64_t)b->index, (int64_t)b->offset);
    for (size_t i = 0; i < p->step_count; i++)
        add_identities(d, &p->steps[i]);
    /* Without memory, the plan is like no other. */
    if (!steps_digest(p, p->steps, p->step_count, d))
        digest_add_word(d, (uintptr_t)p);
}

static void add_ports(struct digest *d, const struct plan_port *ports, size_t count)
{
    digest_add_word(d, count);
    for (const struct plan_port *port = ports; port < ports + count; port++) {
        ADD(d, port->dtype, port->row_axis, port->outer, port->shared, port->key != NULL,
            port->padded_axes);
        add_sizes(d, port->shape.dims, port->shape.rank);
        if (port->key)
            digest_add(d, port->key, port->unit_bytes);
    }
}

struct digest plan_digest(const struct plan *plan)
{
    struct digest d = {0};
    ADD(&d, plan->batching, plan->precision, plan->max_units, (int64_t)plan->weight_count,
        (int64_t)plan->fault_count, plan->reproducible, plan->zeroes_padding, plan->is_mixed);
    add_ports(&d, plan->inputs, plan->signature->input_count);
    add_ports(&d, plan->outputs, plan->signature->output_count);
    add_program(&d, &plan->program);
    for (size_t i = 0; i < plan->weight_count; i++)
        digest_add_word(&d, plan->weights[i].bytes);
    for (size_t i = 0; i < plan->fault_count; i++)
        digest_add(&d, plan->faults[i], strlen(plan->faults[i]));
    return d;
}
