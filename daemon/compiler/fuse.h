/* fuse.h: turns a graph into a program, deciding which values are stored and which kernel
 * computes each of the rest.
 */
#pragma once

#include "ir/graph.h"
#include "ir/step.h"

enum fuse_mode {
    FUSE_PLAN, /* What depends on no input becomes a weight. */
    FUSE_FOLD, /* Only what is known already does. */
};

struct fused {
    struct program program;
    size_t weight_count, fault_count;
    struct value **weights;
    const char **faults;
};

/* The roots become the outputs. `out` lives in `memory`. Errors are left in the builder. */
void fuse(struct builder *b, struct value *const *roots, size_t root_count, enum fuse_mode mode,
          struct region *memory, struct fused *out);
