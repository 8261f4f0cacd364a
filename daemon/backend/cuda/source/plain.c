/* plain.c: writes the calls of the functions in kernels/plain.cuh. */
#include <inttypes.h>
#include <stdio.h>

#include "backend/cuda/source/writer.h"

/* ONNX leaves repeated indices undefined unless there is a reduction. Long scatters without one
 * give each update a thread. */
#define MAX_ORDERED_UPDATES 256

static void set_pointers(struct step_call *call, const int *buffers, int count)
{
    call->pointer_count = count;
    for (int i = 0; i < count; i++)
        call->pointers[i] = (struct pointer){buffers[i], 0};
}

static void scatter_call(const struct scatter *s, struct step_call *call)
{
    int64_t run = s->op == MAP_NONE && s->count > MAX_ORDERED_UPDATES ? 1 : s->count;
    call->threads = s->outer * s->count / run * s->inner;
    snprintf(call->head, sizeof call->head,
             "scatter<%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64
             ">(call.header, unit, thread, %" PRIu32 ", COMBINER(%s)",
             s->size, s->count, s->inner, run, s->fault, map_ops[s->op].name);
    set_pointers(call, (int[]){s->indices, s->updates, s->out}, 3);
}

static void lines_call(const struct step *step, struct step_call *call)
{
    const struct lines *lines = &step->lines;
    if (step->kind == STEP_SORT)
        snprintf(call->head, sizeof call->head, "sort<%" PRId64 ", %d>(thread", lines->length,
                 lines->descending);
    else
        snprintf(call->head, sizeof call->head, "scan<%" PRId64 ">(thread", lines->length);
    call->threads = lines->lines * (step->kind == STEP_SORT ? BLOCK_THREADS : 32);
    set_pointers(call, (int[]){lines->in, lines->out}, 2);
}

static struct label axis_label(const struct conv *c, int i)
{
    struct label label;
    snprintf(label.chars, sizeof label.chars, "Axis<%d, %d, %d, %d, %d, %d>", (int)c->in_size[i],
             (int)c->filter_size[i], (int)c->out_size[i], (int)c->geometry.strides[i],
             (int)c->geometry.dilations[i], (int)c->geometry.pads[i]);
    return label;
}

static void conv_call(const struct program *program, const struct conv *c, struct step_call *call)
{
    call->threads = program->buffers[c->epilogue.out].count;
    snprintf(call->head, sizeof call->head, "convolve<%.80s, %.80s, %.80s, %d, %d, %d, %d>(thread",
             axis_label(c, 0).chars, axis_label(c, 1).chars, axis_label(c, 2).chars,
             (int)c->in_channels, (int)c->out_channels, (int)c->geometry.groups,
             c->epilogue.activation == MAP_RELU);
    set_pointers(
        call, (int[]){c->in, c->filters, c->epilogue.bias, c->epilogue.addend, c->epilogue.out}, 5);
}

void plain_call(struct writer *w, const struct step *step, struct step_call *call)
{
    *call = (struct step_call){0};
    if (step->kind == STEP_CONV)
        conv_call(&w->plan->program, &step->conv, call);
    else if (step->kind == STEP_SCATTER)
        scatter_call(&step->scatter, call);
    else
        lines_call(step, call);
}

void finish_call(struct writer *w, const struct conv *conv, struct step_call *call)
{
    const struct buffer *out = &w->plan->program.buffers[conv->epilogue.out];
    int width = 16 / (int)dtype_size(out->dtype);
    while (conv->out_channels % width != 0)
        width /= 2;
    *call = (struct step_call){.threads = out->count / width};
    snprintf(call->head, sizeof call->head, "finish_in_place<%d, %d, %d>(thread",
             (int)conv->out_channels, conv->epilogue.activation == MAP_RELU, width);
    set_pointers(call, (int[]){conv->epilogue.bias, conv->epilogue.addend, conv->epilogue.out}, 3);
}
