/* walk.h: follows an access over a range of iterations, a block of elements at a time.
 *
 * A walk numbers the iterations of a whole batch: the unit is its most significant loop dimension.
 * Thread: any.
 */
#pragma once

#include "backend/cpu/registers.h"
#include "ir/kernel.h"

/* A walk follows several affine sums at once: the element's index, and then one for each guard. */
#define MAX_SUMS (1 + MAX_GUARDS)

struct walk_dim {
    int64_t size;
    int64_t strides[MAX_SUMS];
};

struct walk {
    int dim_count, sum_count;
    int64_t offsets[MAX_SUMS], limits[MAX_SUMS];
    struct walk_dim loop_dims[MAX_LOOP_DIMS + 2]; /* Least significant first. */
};

void walk_init(struct walk *walk, const struct access *access, int64_t units, int64_t unit_stride);

/* Parts a walk into one over the first iterations of its rows, and one along a row whose sums start
 * from zero. Returns false if the loop dimensions do not part there. */
bool walk_split(const struct walk *walk, int64_t row_length, struct walk *rows, struct walk *along);

/* Adds the walk's sums at an iteration to `sums`. */
void walk_add_sums(const struct walk *walk, int64_t iteration, int64_t sums[MAX_SUMS]);

struct cursor {
    const struct walk *walk;
    int64_t left; /* Iterations that are still to come. */
    int64_t sums[MAX_SUMS];
    int64_t dims[MAX_LOOP_DIMS + 2];
};

void cursor_start(struct cursor *cursor, const struct walk *walk, int64_t first, int64_t count);

/* Takes the next iterations, for all or none of which the guards hold, and returns which. */
bool cursor_next(struct cursor *cursor, struct block *block);
