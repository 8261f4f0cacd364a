#include "ir/step.h"

int step_writes(const struct step *step)
{
    switch (step->kind) {
    case STEP_KERNEL:
        return step->kernel.buffer;
    case STEP_MATMUL:
        return step->matmul.epilogue.out;
    case STEP_CONV:
        return step->conv.epilogue.out;
    case STEP_SCATTER:
        return step->scatter.out;
    default:
        return step->lines.out;
    }
}

static int add(int *buffers, int count, int buffer)
{
    for (int i = 0; i < count; i++) {
        if (buffers[i] == buffer)
            return count;
    }
    if (buffer != NO_BUFFER)
        buffers[count++] = buffer;
    return count;
}

static int add_product(int *buffers, int left, int right, const struct epilogue *epilogue)
{
    int count = add(buffers, add(buffers, 0, left), right);
    return add(buffers, add(buffers, count, epilogue->bias), epilogue->addend);
}

int step_reads(const struct step *step, int buffers[MAX_STEP_READS])
{
    int count = 0;
    switch (step->kind) {
    case STEP_KERNEL:
        for (int i = 0; i < step->kernel.instruction_count; i++) {
            const struct instruction *in = &step->kernel.instructions[i];
            if (in->kind == OP_LOAD || in->kind == OP_GATHER)
                count = add(buffers, count, in->buffer);
        }
        return count;
    case STEP_MATMUL:
        return add_product(buffers, step->matmul.left.buffer, step->matmul.right.buffer,
                           &step->matmul.epilogue);
    case STEP_CONV:
        return add_product(buffers, step->conv.in, step->conv.filters, &step->conv.epilogue);
    case STEP_SCATTER:
        count = add(buffers, add(buffers, 0, step->scatter.out), step->scatter.indices);
        return add(buffers, count, step->scatter.updates);
    default:
        return add(buffers, 0, step->lines.in);
    }
}

double step_flops(const struct step *step)
{
    const struct matmul *m = &step->matmul;
    const struct conv *c = &step->conv;
    double flops = 2;
    switch (step->kind) {
    case STEP_KERNEL:
        return (double)step->kernel.iterations * step->kernel.instruction_count;
    case STEP_MATMUL:
        return flops * (double)(m->batches * m->m * m->n) * (double)m->k;
    case STEP_CONV:
        for (int i = 0; i < CONV_AXES; i++)
            flops *= (double)(c->out_size[i] * c->filter_size[i]);
        return flops * (double)(c->images * c->out_channels) * (double)c->in_channels /
               (double)c->geometry.groups;
    default:
        return 0;
    }
}
