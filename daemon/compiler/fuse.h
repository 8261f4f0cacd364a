/* fuse.h: turns a graph into a program, deciding which values are stored and which kernel
 * computes each of the rest.
 */
#pragma once

#include "backend/backend.h"
#include "ir/graph.h"

struct fused {
    struct program program;
    size_t weight_count, fault_count;
    struct value **weights;
    const char **faults;
    const char *notes; /* As in struct plan. */
};

/* The roots become the outputs. `out` lives in `memory`. Errors are left in the builder. What
 * depends on no input becomes a weight; without a target, as in folding, only what is known already
 * does. */
void fuse(struct builder *b, struct value *const *roots, size_t root_count,
          const struct target *target, struct region *memory, struct fused *out);
