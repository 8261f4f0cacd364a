/* products.h: what the writers of product kernels share. */
#pragma once

#include "backend/cuda/source/expression.h"

#define PRODUCT_CALL ", const __grid_constant__ product_call p"

/* A product whose right operand is a weight, with all that follows it as one kernel. */
struct fused_product {
    struct writer *w;
    struct node *node;
    const struct step *step;
    struct product_numbers numbers;
    gpud_dtype dtype; /* Of the operands. */
    struct kernel epilogue;
};

static inline struct epilogue_job product_epilogue(const struct fused_product *p, int width)
{
    return (struct epilogue_job){&p->epilogue, step_epilogue(p->step)->out,
                                 (int64_t)p->numbers.columns * p->numbers.groups, width, -1};
}

/* How many inputs so many neighbouring results take. */
static inline int64_t inputs_along(const struct conv_axis *axis, int results)
{
    return (int64_t)(results - 1) * axis->stride +
           ((int64_t)axis->filter.value - 1) * axis->dilation + 1;
}

/* `after` is the kernel that follows the step in a REGION_EPILOGUE, or NULL. False if out of
 * memory. */
bool product_describe(struct writer *w, struct node *node, const struct step *step,
                      const struct kernel *after, struct fused_product *out);

/* Starts a variant: gives it the operands as its first pointers, and its numbers, which it returns.
 * NULL if out of memory. */
struct product_call *product_begin(const struct fused_product *p, struct generated *launch);

/* Ends a kernel template's arguments, and calls its run() on the operands. */
void product_operands(const struct fused_product *p, struct text *run);

/* Adds the variant. `run` is the start of its call, up to the epilogue, and is freed. */
void product_end(const struct fused_product *p, struct generated *launch, struct text *run,
                 int width, int least_blocks);

/* tiles.c, halo.c and depthwise.c: each adds the variants that apply. */
void write_tiles(const struct fused_product *p);
void write_halos(const struct fused_product *p);

void write_depthwise(const struct fused_product *p);
