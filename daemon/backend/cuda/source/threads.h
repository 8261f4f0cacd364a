/* threads.h: how a unit's threads share a fused kernel's iterations. */
#pragma once

#include "backend/cuda/source/expression.h"

/* A thread takes V neighbours along a row or, if the expression's iterations are a row apart, one
 * place in V neighbouring rows. `lanes` threads share a row, and a *team* shares `rows` rows. In a
 * team, `run` lanes of one row come first, then those of the next row, and so on in turn. */
struct thread_layout {
    int lanes, rows, run;

    /* Unless 0, a kernel without rows transposes, and its threads take tiles of `tile_lines` lines
     * that are `line_packets` long, `run` packets of each line in turn. */
    int64_t tile_lines, line_packets;

    /* Unless 0, its packets or runs are short for the sake of an input that a batch of up to this
     * many units leaves in host memory. */
    int64_t host_units;
};

/* Also sets the expression's width, and how far apart its iterations are. */
struct thread_layout lay_out_threads(struct expression *e, struct thread_goal goal);

static inline bool runs_along(const struct expression *e)
{
    return e->apart < e->kernel->row_length;
}

/* Defines `lane`, and `row` as the thread's first iteration. Returns a unit's thread count. */
int64_t write_thread_place(struct expression *e, const struct thread_layout *layout);
