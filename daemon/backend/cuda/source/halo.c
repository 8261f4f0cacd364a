/* halo.c: writes the variants of kernels/halo.cuh. */
#include <stdio.h>

#include "backend/cuda/source/products.h"

#define THREADS 128
#define MAX_COLUMNS 96
#define MAX_DEPTH 640
#define MAX_MATMUL_DEPTH 96
#define LEAST_FILL 0.6

static void write_axis(struct text *out, const struct conv_axis *axis, int results)
{
    text_printf(out, ", PatchAxis<%d, %u, %d, %d>", results, axis->filter.value, axis->stride,
                axis->dilation);
}

/* A patch has `height` by `width` results. */
static void write_variant(const struct fused_product *p, int height, int width)
{
    const struct product_numbers *n = &p->numbers;
    const struct conv_axis point = {.stride = 1, .dilation = 1, .filter = {1}, .out = {1}};
    const bool is_conv = p->step->kind == STEP_CONV;
    const struct conv_axis *down = is_conv ? &n->axes[1] : &point,
                           *across = is_conv ? &n->axes[2] : &point;
    const int columns = n->columns <= 16 ? 16 : (int)align_up((size_t)n->columns, 32),
              packet = columns == 16 ? 4 : 8;
    const int64_t strips = ceil_div(down->out.value, height),
                  tiles = ceil_div(across->out.value, width);
    const int64_t image = (int64_t)down->out.value * across->out.value,
                  sums = (int64_t)height * width * columns / THREADS;
    const struct epilogue_job job = product_epilogue(p, packet);
    struct generated launch = {
        .tiling = {n->unit_rows.value, width, 1},
        .block_threads = THREADS,
        .shared_bytes = 16 * (size_t)(columns * (ceil_div(n->depth, 16) * 2 + 1) +
                                      inputs_along(down, height) * inputs_along(across, width) *
                                          (n->channels.value / 8 | 1)),
        .max_units = INT32_MAX,
    };
    const int64_t blocks =
        min_i64(sums > 64   ? 3
                : sums > 32 ? 4
                            : 5,
                (int64_t)((p->w->gpu->shared_bytes + KIB) / (launch.shared_bytes + KIB)));
    if (blocks < 2 || sums > 96 || !can_write_epilogue(&job) ||
        (is_conv && (double)image < LEAST_FILL * (double)(strips * height * tiles * width)))
        return;
    if (is_conv) {
        launch.tiling.unit_items = n->unit_rows.value / image * strips * tiles;
        launch.tiling.tile_items = 1;
    }
    launch.max_blocks = blocks * p->w->gpu->multiprocessors;
    launch.min_units =
        ceil_div(p->w->gpu->multiprocessors * launch.tiling.tile_items * (is_conv ? 3 : 8) / 4,
                 launch.tiling.unit_items);
    snprintf(launch.name, sizeof launch.name, "halo_%dx%d", height, width);
    struct product_call *call = product_begin(p, &launch);
    if (!call)
        return;
    call->product.column_tiles = divisor_of(tiles);
    call->product.strips = divisor_of(strips);

    struct text run = {0};
    writer_include(p->w, "halo.cuh");
    text_printf(&run, "    Halo<%s, %u, %d", stored_type(p->dtype), n->channels.value, columns);
    write_axis(&run, down, height);
    write_axis(&run, across, width);
    product_operands(p, &run);
    product_end(p, &launch, &run, packet, (int)blocks);
}

void write_halos(const struct fused_product *p)
{
    const struct product_numbers *n = &p->numbers;
    if (!dtype_is_half(p->dtype) || p->w->gpu->arch < 80 || n->groups > 1 || n->columns % 8 != 0 ||
        n->columns > MAX_COLUMNS || n->depth > MAX_DEPTH)
        return;
    if (p->step->kind == STEP_MATMUL && n->depth <= MAX_MATMUL_DEPTH)
        write_variant(p, 1, n->columns <= 16 ? 256 : 128);
    if (p->step->kind != STEP_CONV || !conv_is_flat(&p->step->conv))
        return;
    const unsigned width = n->axes[2].out.value;
    if (align_up(width, 8) < align_up(width, 16))
        write_variant(p, 16, 8);
    else
        write_variant(p, 8, 16);
    if (n->columns <= 32)
        write_variant(p, 16, 16);
}
