/* tiles.c: writes the variants of kernels/tile_mma.cuh and kernels/tile_wgmma.cuh that suit a
 * product. */
#include <stdio.h>

#include "backend/cuda/source/products.h"

#define NEVER_TOO_MANY INT32_MAX

/* A shape is timed for the batches that give it between `least` and `most` tiles, in percent of the
 * multiprocessors. */
struct tile_range {
    int64_t least, most;
};

static const struct mma_shape {
    int rows, columns, row_warps, column_warps, splits, depth_bytes, stages;
    struct tile_range range;
} mma_shapes[] = {
    {16, 16, 1, 1, 8, 512, 5, {0, 150}},
    {32, 32, 2, 1, 4, 256, 5, {15, 250}},
    {64, 32, 4, 1, 2, 128, 5, {40, 500}},
    {64, 64, 2, 2, 1, 128, 3, {40, NEVER_TOO_MANY}},
    {128, 16, 4, 1, 1, 64, 4, {20, NEVER_TOO_MANY}},
    {128, 32, 4, 1, 1, 64, 4, {70, NEVER_TOO_MANY}},
    {128, 64, 4, 2, 1, 64, 3, {100, NEVER_TOO_MANY}},
    {128, 128, 4, 2, 1, 64, 3, {70, NEVER_TOO_MANY}},
};

static const struct wgmma_shape {
    int strips, columns; /* A warpgroup has strips of 64 rows. */
    bool takes_turns;
    struct tile_range range;
} wgmma_shapes[] = {
    {1, 64, true, {20, 400}},
    {1, 128, true, {30, 800}},
    {1, 128, false, {40, 150}},
    {2, 64, true, {100, NEVER_TOO_MANY}},
    {2, 96, true, {100, NEVER_TOO_MANY}},
    {2, 128, true, {100, NEVER_TOO_MANY}},
    {1, 192, false, {50, NEVER_TOO_MANY}},
    {1, 256, false, {50, NEVER_TOO_MANY}},
};

static struct generated tile_launch(const struct fused_product *p, const char *kind, int rows,
                                    int columns, struct tile_range range)
{
    const int64_t across = ceil_div(p->numbers.columns, columns) * p->numbers.groups,
                  unit_rows = p->numbers.unit_rows.value;
    const int64_t multiprocessors = p->w->gpu->multiprocessors;
    struct generated launch = {
        .tiling = {unit_rows, rows, across},
        .min_units =
            (ceil_div(range.least * multiprocessors, 100 * across) - 1) * rows / unit_rows + 1,
        .max_units = range.most * multiprocessors / (100 * across) * rows / unit_rows,
    };
    snprintf(launch.name, sizeof launch.name, "%s_%dx%d", kind, rows, columns);
    return launch;
}

/* The share of a tile's columns that are real. */
static double fill_of(const struct fused_product *p, int columns)
{
    return p->numbers.columns / (double)(ceil_div(p->numbers.columns, columns) * columns);
}

static bool suits_columns(const struct fused_product *p, const struct mma_shape *s)
{
    const int columns = p->numbers.columns;
    if (s->columns == 16)
        return s->rows == 16 || columns <= 16;
    if (s->columns == 32 && s->rows == 128)
        return columns > 16 && (columns <= 32 || fill_of(p, 64) < 0.8);
    return s->rows <= 64 && s->columns == 32
               ? columns > 16
               : columns > s->columns / 2 && (s->columns < 128 || fill_of(p, 128) > 0.7);
}

static void write_mma(const struct fused_product *p, const struct mma_shape *s)
{
    const int width = s->columns / s->column_warps >= 32 && dtype_is_half(p->dtype) ? 8 : 4;
    const struct epilogue_job job = product_epilogue(p, width);
    const size_t stage_bytes = (size_t)(s->rows + s->columns) * (size_t)(s->depth_bytes + 16);
    const int stages = (int)min_size((size_t)s->stages, p->w->gpu->shared_bytes / stage_bytes);
    if (!can_write_epilogue(&job) || p->numbers.columns % width != 0 || !suits_columns(p, s))
        return;
    struct generated launch = tile_launch(p, "mma", s->rows, s->columns, s->range);
    launch.block_threads = 32 * s->row_warps * s->column_warps * s->splits;
    launch.shared_bytes = (size_t)stages * stage_bytes;
    struct product_call *call = product_begin(p, &launch);
    if (!call)
        return;
    call->product.column_tiles = divisor_of(ceil_div(p->numbers.columns, s->columns));
    const char *type = stored_type(p->dtype);
    const int axes = p->step->kind == STEP_MATMUL ? 0 : conv_is_flat(&p->step->conv) ? 2 : 3;
    struct text run = {0};
    writer_include(p->w, "tile_mma.cuh");
    text_printf(&run,
                "    MmaTile<%s, %d, %d, %d, %d, %d, %d, %d, %d, %d>::run(call.header, p.product, "
                "(%s *)call.pointers[0], (%s *)call.pointers[1]",
                type, p->dtype == GPUD_FLOAT32 && !step_epilogue(p->step)->tf32, axes, s->rows,
                s->columns, s->row_warps, s->column_warps, s->splits, s->depth_bytes, stages, type,
                type);
    product_end(p, &launch, &run, width, 0);
}

/* The copy engine gathers windows over two axes, within these limits. */
static bool can_use_wgmma(const struct fused_product *p)
{
    const struct product_numbers *n = &p->numbers;
    const struct epilogue_job job = product_epilogue(p, 8);
    if (p->w->gpu->arch != 90 || !dtype_is_half(p->dtype) || n->groups > 1 ||
        n->columns % 32 != 0 || n->channels.value < 64 || !can_write_epilogue(&job))
        return false;
    for (int a = 1; p->step->kind == STEP_CONV && a < CONV_AXES; a++) {
        const struct conv_axis *axis = &n->axes[a];
        if (!conv_is_flat(&p->step->conv) || axis->stride > 8 || axis->pad > 127 ||
            ((int64_t)axis->filter.value - 1) * axis->dilation > 127)
            return false;
    }
    return true;
}

static void write_wgmma_tile(const struct fused_product *p, const struct wgmma_shape *s)
{
    const int rows = 64 * s->strips * (s->takes_turns ? 1 : 2), columns = p->numbers.columns;
    const bool is_narrow = s->strips == 2 && s->columns < 128;
    if (s->columns == 64
            ? is_narrow && columns > 64 && fill_of(p, 128) > 0.8
            : fill_of(p, s->columns) < 0.74 || (is_narrow && fill_of(p, 128) >= fill_of(p, 96)))
        return;
    /* The ring is aligned to 1 KiB, and its barriers follow it. */
    const size_t stage_bytes = (size_t)(rows + s->columns) * 128, spare_bytes = KIB + 256;
    const int stages = (int)min_size(rows + s->columns <= 128 ? 6 : 8,
                                     (p->w->gpu->shared_bytes - spare_bytes) / stage_bytes);
    struct generated launch =
        tile_launch(p, s->takes_turns ? "wgmma_turns" : "wgmma", rows, s->columns, s->range);
    launch.block_threads = 3 * 128;
    launch.shared_bytes = (size_t)stages * stage_bytes + spare_bytes;
    launch.max_blocks = p->w->gpu->multiprocessors;
    launch.map_rows = rows;
    launch.map_columns = s->columns;
    struct product_call *call = product_begin(p, &launch);
    if (!call)
        return;
    call->product.column_tiles = divisor_of(ceil_div(columns, s->columns));
    struct text run = {0};
    writer_include(p->w, "tile_wgmma.cuh");
    text_printf(&run, "    WgmmaTile<%s, %s, %d, %d, %d, %d, %d>::run(call.header, p.product, maps",
                stored_type(p->dtype),
                write_wgmma(p->w, p->dtype, s->columns, WGMMA_LEFT_IN_SHARED_MEMORY).chars,
                p->step->kind == STEP_CONV, s->strips, s->columns, s->takes_turns, stages);
    product_end(p, &launch, &run, 8, 1);
}

void write_tiles(const struct fused_product *p)
{
    if (p->w->gpu->arch < 80 && p->dtype != GPUD_FLOAT16)
        return;
    const bool has_wgmma = can_use_wgmma(p);
    for (const struct mma_shape *s = mma_shapes; s < mma_shapes + ARRAY_LEN(mma_shapes); s++) {
        struct mma_shape shape = *s;
        /* wgmma wins once there is much arithmetic. */
        if (has_wgmma && p->numbers.columns > 32 && s->rows == 128 &&
            (s->columns != 64 || p->numbers.depth > 128))
            continue;
        if (has_wgmma && s->columns == 64 && s->rows == 64)
            shape.range.most = 400;
        write_mma(p, &shape);
    }
    for (size_t i = 0; has_wgmma && i < ARRAY_LEN(wgmma_shapes); i++)
        write_wgmma_tile(p, &wgmma_shapes[i]);
}
