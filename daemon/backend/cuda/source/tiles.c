/* tiles.c: writes the variants of kernels/tile_mma.cuh and kernels/tile_wgmma.cuh that suit a
 * product. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/source/products.h"

#define NEVER_TOO_MANY INT32_MAX

/* Their barriers fit in 1 KiB. */
#define MAX_STAGES 56
#define USUAL_STAGES 5

/* A shorter row of a product is not worth dividing, nor a shorter share worth a block. */
#define LEAST_DIVIDED_BYTES 1024
#define LEAST_SHARE_BYTES 256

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
    {16, 16, 1, 1, 8, 512, 9, {0, 100}},
    {32, 16, 2, 1, 4, 256, 4, {50, 400}},
    {32, 32, 2, 1, 4, 256, 12, {15, 100}},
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
    int cluster_blocks; /* Unless 0, so many blocks divide a tile's depth. */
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

/* For long products with too few tiles. The ranges count the blocks of all clusters. */
static const struct wgmma_shape cluster_shapes[] = {
    {1, 64, true, {30, 100}, 2},
    {1, 64, true, {8, 100}, 4},
    {1, 128, true, {50, 100}, 4},
    {1, 64, true, {8, 80}, 8},
};

/* Exact floats take twice the shared memory, and a second set of sums. */
static const struct wgmma_shape exact_shapes[] = {
    {1, 64, false, {20, NEVER_TOO_MANY}},
    {1, 96, false, {40, NEVER_TOO_MANY}},
    {1, 128, false, {40, NEVER_TOO_MANY}},
};

/* The copy engine takes at most this many pixels at once. */
#define MAX_LINE_REACH 1024

/* Shapes for images on a line. Narrow tiles can be longer, and then copy less twice. */
static const struct wgmma_shape line_shapes[] = {
    {2, 32, true, {30, 800}},
    {4, 32, true, {100, NEVER_TOO_MANY}},
    {1, 64, true, {30, 400}},
    {2, 64, true, {60, NEVER_TOO_MANY}},
    {2, 96, true, {60, NEVER_TOO_MANY}},
    {1, 128, false, {40, 150}},
    {2, 128, true, {100, NEVER_TOO_MANY}},
    {1, 192, false, {50, NEVER_TOO_MANY}},
    {1, 256, false, {50, NEVER_TOO_MANY}},
};

static struct generated tile_launch(const struct fused_product *p, const char *kind, int rows,
                                    int columns, struct tile_range range, int64_t unit_rows)
{
    const int64_t across = ceil_div(p->numbers.columns, columns) * p->numbers.groups;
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

static int channel_bytes(const struct fused_product *p)
{
    return (int)(p->numbers.channels.value * dtype_size(p->dtype));
}

static bool is_exact(const struct fused_product *p)
{
    return p->dtype == GPUD_FLOAT32 && !step_epilogue(p->step)->tf32;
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
    /* Many stages are for a long product, whose operands can then all be on their way at once. */
    const bool is_deep = s->stages > USUAL_STAGES;
    if (is_deep && (stages < s->stages || (size_t)p->numbers.depth * dtype_size(p->dtype) <=
                                              (size_t)USUAL_STAGES * (size_t)s->depth_bytes))
        return;
    struct generated launch = tile_launch(p, is_deep ? "mma_deep" : "mma", s->rows, s->columns,
                                          s->range, p->numbers.unit_rows.value);
    launch.block_threads = 32 * s->row_warps * s->column_warps * s->splits;
    launch.shared_bytes = (size_t)stages * stage_bytes;
    struct product_call *call = product_begin(p, &launch);
    if (!call)
        return;
    call->product.column_tiles = divisor_of(ceil_div(p->numbers.columns, s->columns));

    struct text run = {0};
    writer_include(p->w, "tile_mma.cuh");
    text_printf(&run, "    MmaTile<%s, %d, %d, %d, %d, %d, %d, %d, %d, %d", stored_type(p->dtype),
                is_exact(p), product_axes(&p->numbers), s->rows, s->columns, s->row_warps,
                s->column_warps, s->splits, s->depth_bytes, stages);
    product_operands(p, &run);
    product_end(p, &launch, &run, width, 0);
}

/* The copy engine gathers windows within these limits. */
static bool can_use_wgmma(const struct fused_product *p)
{
    const struct product_numbers *n = &p->numbers;
    const struct epilogue_job job = product_epilogue(p, 8);
    const int axes = product_axes(n);
    if (p->w->gpu->arch != 90 || (n->columns < 32 && axes < 3) || n->columns % 8 != 0 ||
        (channel_bytes(p) < 64 && (n->columns <= 96 || axes < 2)) || !can_write_epilogue(&job))
        return false;
    /* A window's last panel would take in channels of the next group. */
    if (n->groups > 1 && axes > 0 && channel_bytes(p) % (is_exact(p) ? 128 : 32) != 0)
        return false;
    const int most = axes == 3 ? 15 : axes == 2 ? 127 : INT16_MAX;
    for (const struct conv_axis *axis = n->axes + CONV_AXES - axes; axis < n->axes + CONV_AXES;
         axis++) {
        if (axis->stride > 8 || axis->pad > most || inputs_along(axis, 1) - 1 > most ||
            llabs(last_window_start(axis)) > most)
            return false;
    }
    return true;
}

static bool suits_wgmma_columns(const struct fused_product *p, const struct wgmma_shape *s)
{
    const bool is_narrow = s->strips == 2 ? s->columns < 128 : s->columns == 96;
    if (s->columns == 32)
        return p->numbers.columns <= 32;
    if (s->columns == 64)
        return !(is_narrow &&
                 (p->numbers.columns <= 32 || (p->numbers.columns > 64 && fill_of(p, 128) > 0.8)));
    return fill_of(p, s->columns) >= 0.74 && !(is_narrow && fill_of(p, 128) >= fill_of(p, 96));
}

/* Lays the images on a line. Each starts a tile of its own where that takes no more of them. False
 * if the taps are not offsets along it, or too much of it would be padding or copied twice. */
static bool lay_out_line(struct product_numbers *n, int rows)
{
    const struct conv_axis *down = &n->axes[1], *across = &n->axes[2];
    const int64_t row = across->in + across->pad, image = (down->in + down->pad) * row;
    const int64_t used = (down->out.value - 1) * row + across->out.value,
                  reach = rows + (inputs_along(down, 1) - 1) * row + inputs_along(across, 1) - 1;
    for (const struct conv_axis *axis = down; axis <= across; axis++) {
        if (axis->stride != 1 || axis->pad >= inputs_along(axis, 1) ||
            inputs_along(axis, (int)axis->out.value) > axis->in + 2 * axis->pad)
            return false;
    }
    if (reach > MAX_LINE_REACH ||
        2 * reach > (int64_t)rows * down->filter.value * across->filter.value ||
        image > INT64_C(3) * down->out.value * across->out.value / 2)
        return false;
    n->line_row = divisor_of(row);
    n->line_image = divisor_of(min_i64(image, ceil_div(used, rows) * rows));
    n->line_reach = (int)reach;
    return true;
}

/* Returns whether the shape applies. */
static bool write_wgmma_tile(const struct fused_product *p, const struct wgmma_shape *s,
                             bool on_line)
{
    const int rows = 64 * s->strips * (s->takes_turns ? 1 : 2),
              blocks = s->cluster_blocks ? s->cluster_blocks : 1;
    struct product_numbers n = p->numbers;
    if (!suits_wgmma_columns(p, s) || (on_line && !lay_out_line(&n, rows)))
        return false;
    /* The rings are aligned to 1 KiB, and their barriers follow them. */
    const size_t stage_bytes =
                     (size_t)((on_line ? 0 : rows) + s->columns) * (is_exact(p) ? 256 : 128),
                 inbox_bytes = (size_t)((blocks - 1) * rows / blocks * s->columns) * sizeof(float),
                 other_bytes =
                     2 * align_up((size_t)n.line_reach * 128, KIB) + 2 * KIB + inbox_bytes;
    if (other_bytes + (on_line ? 4 : 3) * stage_bytes > p->w->gpu->shared_bytes)
        return false;
    const int64_t most_stages = min_i64(
                      MAX_STAGES, (int64_t)((p->w->gpu->shared_bytes - other_bytes) / stage_bytes)),
                  all_stages =
                      ceil_div(channel_bytes(p), 128) * (n.depth / (int64_t)n.channels.value),
                  across = ceil_div(n.columns, s->columns) * n.groups,
                  multiprocessors = p->w->gpu->multiprocessors;
    const bool keeps_weights =
        on_line && all_stages <= most_stages && multiprocessors % across <= multiprocessors / 16;
    const int stages = (int)(keeps_weights ? all_stages
                                           : min_i64(on_line                    ? 9
                                                     : rows + s->columns <= 128 ? 6
                                                                                : 8,
                                                     most_stages));
    const char *const kinds[2][2] = {{"wgmma", "wgmma_turns"}, {"line", "line_turns"}};
    struct generated launch =
        tile_launch(p, kinds[on_line][s->takes_turns], rows, s->columns,
                    (struct tile_range){s->range.least / blocks, s->range.most / blocks},
                    on_line ? p->step->conv.images * n.axes[0].out.value * n.line_image.value
                            : n.unit_rows.value);
    launch.block_threads = 3 * 128;
    launch.shared_bytes = (size_t)stages * stage_bytes + other_bytes;
    launch.max_blocks = multiprocessors - (keeps_weights ? multiprocessors % across : 0);
    if (blocks > 1) {
        snprintf(launch.name, sizeof launch.name, "cluster_%dx%dx%d", rows, s->columns, blocks);
        launch.cluster_blocks = blocks;
        launch.tiling.tile_blocks *= blocks;
        launch.max_blocks = 0;
        if (launch.max_units < launch.min_units)
            return false;
    }
    launch.map_rows = rows;
    launch.map_columns = s->columns;
    launch.map_rounds = !is_exact(p);
    struct product_call *call = product_begin(p, &launch);
    if (!call)
        return false;
    n.column_tiles = divisor_of(ceil_div(n.columns, s->columns));
    call->product = n;
    struct text run = {0};
    writer_include(p->w, "tile_wgmma.cuh");
    text_printf(&run,
                "    WgmmaTile<%s, %d, %s, LEFT_%s, %d, %d, %d, %d, %d, %d, %d, %d, %d, "
                "%d>::run(call.header, "
                "p.product, maps",
                stored_type(p->dtype), is_exact(p),
                write_wgmma(p->w, p->dtype, s->columns, WGMMA_LEFT_IN_SHARED_MEMORY).chars,
                on_line            ? "LINE"
                : product_axes(&n) ? "WINDOWS"
                                   : "ROWS",
                product_axes(&n), n.groups > 1, s->strips, s->columns, s->takes_turns, stages,
                keeps_weights, blocks > 1 ? 4 : (channel_bytes(p) - 1) % 128 / 32 + 1,
                n.columns % 32 != 0, blocks);
    product_end(p, &launch, &run, 8, 1);
    return true;
}

void write_tiles(const struct fused_product *p)
{
    if (p->w->gpu->arch < 80 && p->dtype != GPUD_FLOAT16)
        return;
    const bool has_line = can_use_wgmma(p) && product_axes(&p->numbers) > 0 && !is_exact(p);
    const bool has_wgmma = can_use_wgmma(p) && channel_bytes(p) >= 128;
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
    const size_t count = is_exact(p) ? ARRAY_LEN(exact_shapes) : ARRAY_LEN(wgmma_shapes);
    for (size_t i = 0; has_wgmma && i < count; i++)
        write_wgmma_tile(p, is_exact(p) ? &exact_shapes[i] : &wgmma_shapes[i], false);
    const size_t row_bytes = (size_t)p->numbers.depth * dtype_size(p->dtype);
    const bool is_long =
        has_wgmma && !is_exact(p) && p->numbers.groups == 1 && row_bytes >= LEAST_DIVIDED_BYTES;
    for (size_t i = 0; is_long && i < ARRAY_LEN(cluster_shapes); i++) {
        if (row_bytes >= LEAST_SHARE_BYTES * (size_t)cluster_shapes[i].cluster_blocks)
            write_wgmma_tile(p, &cluster_shapes[i], false);
    }
    for (size_t i = 0; has_line && i < ARRAY_LEN(line_shapes); i++)
        write_wgmma_tile(p, &line_shapes[i], true);
}
