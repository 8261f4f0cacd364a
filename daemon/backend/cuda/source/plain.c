/* plain.c: writes the calls of the functions in kernels/plain.cuh. */
#include <inttypes.h>
#include <stdio.h>

#include "backend/cuda/source/writer.h"

#define MOST_HELD 16 /* Of a sort's items, by one thread. */
#define MANY_LINES 64

static void scatter_call(const struct writer *w, const struct scatter *s, struct step_call *call)
{
    const struct matrix *indices = &s->indices;
    struct label shape;
    snprintf(shape.chars, sizeof shape.chars, "Scatter<%d, %d, %d, %d, %d, %d>", (int)s->size,
             (int)s->count, (int)s->inner, (int)indices->batch_stride, (int)indices->row_stride,
             (int)indices->column_stride);
    const int width = indices->column_stride == 0 && s->inner % 4 == 0 ? 4 : 1;
    int length;
    if (s->count <= MAX_ORDERED_UPDATES || w->plan->reproducible) {
        call->threads = s->outer * s->inner;
        length = snprintf(call->head, sizeof call->head, "scatter_in_order<%s>", shape.chars);
    } else {
        call->threads = s->outer * s->count * s->inner / width;
        length = snprintf(call->head, sizeof call->head, "scatter<%s, %d, %s>", shape.chars, width,
                          s->op == MAP_NONE  ? "REPLACES"
                          : s->op == MAP_ADD ? "ADDS"
                                             : "COMBINES");
    }
    snprintf(call->head + length, sizeof call->head - (size_t)length,
             "(call.header, unit, thread, %" PRIu32 ", COMBINER(%s)", s->fault,
             map_ops[s->op].name);
    call->pointers[call->pointer_count++] = (struct pointer){indices->buffer, indices->offset};
    call->pointers[call->pointer_count++] = (struct pointer){s->updates};
    call->pointers[call->pointer_count++] = (struct pointer){s->out};
}

/* Returns how many threads a line has. */
static int sort_call(const struct writer *w, const struct lines *lines, struct step_call *call)
{
    if (lines->length > BLOCK_THREADS * MOST_HELD ||
        dtype_size(writer_buffer(w, lines->in)->dtype) > 4) {
        snprintf(call->head, sizeof call->head, "sort<%" PRId64 ", %d>(thread", lines->length,
                 lines->descending);
        return BLOCK_THREADS;
    }
    int threads = 1, held = lines->length > 128 && lines->lines >= MANY_LINES ? 8 : 2;
    while ((int64_t)threads * held < lines->length)
        *(threads < BLOCK_THREADS ? &threads : &held) *= 2;
    snprintf(call->head, sizeof call->head, "sort_in_registers<%" PRId64 ", %d, %d, %d>(thread",
             lines->length, lines->descending, threads, held);
    return threads;
}

static void lines_call(const struct writer *w, const struct step *step, struct step_call *call)
{
    const struct lines *lines = &step->lines;
    if (step->kind == STEP_SCAN)
        snprintf(call->head, sizeof call->head, "scan<%" PRId64 ">(thread", lines->length);
    call->threads = lines->lines * (step->kind == STEP_SORT ? sort_call(w, lines, call) : 32);
    call->pointers[call->pointer_count++] = (struct pointer){lines->in};
    call->pointers[call->pointer_count++] = (struct pointer){lines->out};
}

void plain_call(struct writer *w, const struct step *step, struct step_call *call)
{
    *call = (struct step_call){0};
    writer_include(w, "plain.cuh");
    if (step->kind == STEP_SCATTER)
        scatter_call(w, &step->scatter, call);
    else
        lines_call(w, step, call);
}
