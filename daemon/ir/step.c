#include "ir/step.h"

#include "common/macros.h"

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

static int add_writes(const struct step *step, int *buffers, int count)
{
    switch (step->kind) {
    case STEP_KERNEL:
        for (int i = kernel_first_store(&step->kernel); i < step->kernel.instruction_count; i++)
            count = add(buffers, count, step->kernel.instructions[i].buffer);
        return count;
    case STEP_MATMUL:
    case STEP_CONV:
        return add(buffers, count, step_epilogue(step)->out);
    case STEP_SCATTER:
        return add(buffers, count, step->scatter.out);
    case STEP_SORT:
    case STEP_SCAN:
        return add(buffers, count, step->lines.out);
    default:
        return count;
    }
}

int step_writes(const struct step *step, int buffers[MAX_STORES])
{
    return add_writes(step, buffers, 0);
}

int step_buffers(const struct step *step, int buffers[MAX_STEP_BUFFERS])
{
    return add_writes(step, buffers, step_reads(step, buffers));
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
            if (instruction_reads(in))
                count = add(buffers, count, in->buffer);
        }
        return count;
    case STEP_MATMUL:
        return add_product(buffers, step->matmul.left.buffer, step->matmul.right.buffer,
                           &step->matmul.epilogue);
    case STEP_CONV:
        return add_product(buffers, step->conv.in, step->conv.filters, &step->conv.epilogue);
    case STEP_SCATTER:
        count = add(buffers, add(buffers, 0, step->scatter.out), step->scatter.indices.buffer);
        return add(buffers, count, step->scatter.updates);
    case STEP_LOOP:
        return add(buffers, 0, step->loop.active);
    case STEP_REGION:
        return 0;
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
        flops = 0;
        for (const struct step *s = step + 1; s < step_after(step); s = step_after(s))
            flops += step_flops(s);
        /* A loop that can end early is taken to be short. */
        if (step->kind == STEP_LOOP)
            flops *= (double)(step->loop.active == NO_BUFFER ? step->loop.trips
                                                             : min_i64(step->loop.trips, 16));
        return flops;
    }
}
