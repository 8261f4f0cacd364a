/* held_rows.h: writes the steps of a kernel whose threads hold rows in registers, as
 * kernels/held_rows.cuh describes. A buffer that passes between its steps is `b` and its flow's
 * number. */
#pragma once

#include "backend/cuda/source/expression.h"

struct rows_writer {
    struct writer *w;
    const struct step *steps, *end;
    int64_t rows;
    gpud_dtype dtype;
    int width; /* Of a packet. */
    struct buffer_flow *flows;
    struct text start, body; /* What runs beside or before the body; and a warp for 16 rows. */
    struct generated launch;
};

/* The caller sets `width`, and frees `flows`, which is NULL if memory ran out. */
struct rows_writer rows_open(struct writer *w, const struct node *node);

/* Returns the name of the registers that hold a layer's left operand. */
struct label rows_hold_left(struct rows_writer *r, const struct step *layer);

/* Likewise for its addend, as a pointer that may be null. */
struct label rows_hold_addend(struct rows_writer *r, const struct step *layer);

/* Declares the registers for a layer's result, and returns their number. */
int rows_begin_result(struct rows_writer *r, const struct step *layer);

/* Stores that result if it is needed after the kernel. */
void rows_end_result(struct rows_writer *r, const struct step *layer);

void rows_write_kernel(struct rows_writer *r, const struct kernel *kernel);
void rows_write_scatter(struct rows_writer *r, const struct scatter *scatter);

/* A thread's registers for the buffers of up to `most_columns` that live across a step. */
int64_t rows_count_waiting(const struct rows_writer *r, const struct step *step,
                           int64_t most_columns);
