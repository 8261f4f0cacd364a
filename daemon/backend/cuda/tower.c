/* tower.c: a run of convolutions, either as one of our tower kernels or one by one. */
#include <stdlib.h>

#include "backend/cuda/product.h"

#define ONE_BY_ONE 0

struct tower {
    int variant_count, algorithm;
};

static void tower_describe(const struct program *program, const struct stage *stage,
                           struct text *out)
{
    text_printf(out, "tower of %d in %d sizes, from ", stage->steps->tower_length,
                stage->towers.count);
    dnn_library.describe(program, stage, out);
}

static gpud_status tower_open(struct library_context *libraries, const struct program *program,
                              const struct stage *stage, int64_t units, void **state,
                              gpud_error *err)
{
    (void)libraries, (void)program, (void)units;
    struct tower *t = *state = calloc(1, sizeof *t);
    if (!t)
        return error_no_memory(err);
    t->variant_count = stage->towers.count;
    return GPUD_OK;
}

static bool tower_select(void *state, int algorithm)
{
    struct tower *t = state;
    t->algorithm = algorithm;
    return algorithm <= t->variant_count;
}

static gpud_status tower_enqueue(void *state, const struct stage *stage,
                                 const struct launch_context *context, gpud_error *err)
{
    const struct tower *t = state;
    if (t->algorithm != ONE_BY_ONE)
        return launch_kernel(context, &stage->towers.list[t->algorithm - 1], err);
    gpud_status status = GPUD_OK;
    for (int i = 0; i < stage->steps->tower_length && status == GPUD_OK; i++)
        status = product_enqueue(&dnn_library, stage + i, context, err);
    return status;
}

const struct product_library tower_library = {1 + MAX_VARIANTS, tower_describe, tower_open,
                                              tower_select,     tower_enqueue,  free};
