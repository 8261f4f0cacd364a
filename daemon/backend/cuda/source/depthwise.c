/* depthwise.c: writes the variants of kernels/depthwise.cuh and kernels/depthwise_mma.cuh. */
#include <stdio.h>

#include "backend/cuda/source/products.h"

#define MAX_FILTER_BYTES (48 * KIB)
#define MAX_HELD_INPUTS 88
#define SMALL_FILTER 25
#define LEAST_BANDED_TAPS 15
#define MAX_BANDED_TAPS 128
#define MAX_BANDED_WIDTH 41
#define MAX_FETCHED_BYTES 400
#define MAX_FETCHED_BYTES_OF_STRIP 288

static void write_variant(const struct fused_product *p, int width, int strip, int64_t least_blocks,
                          int64_t most_blocks)
{
    const struct product_numbers *n = &p->numbers;
    const struct conv_axis *across = &n->axes[2];
    const int64_t reach = ((int64_t)strip - 1) * across->stride + 1,
                  span = reach +
                         ((int64_t)across->filter.value - 1) * min_i64(across->dilation, reach);
    while (width > 1 && (n->groups % width != 0 || span * width > MAX_HELD_INPUTS))
        width /= 2;
    const int most_threads =
        (int)min_size(32, MAX_FILTER_BYTES / sizeof(float) / (size_t)width / (size_t)n->depth);
    int threads = 1;
    for (int more = 2; more <= most_threads; more++)
        threads = n->groups / width % more == 0 ? more : threads;
    const struct epilogue_job job = product_epilogue(p, width);
    if (most_threads == 0 || span > MAX_HELD_INPUTS || !can_write_epilogue(&job))
        return;

    const int64_t strips = ceil_div(across->out.value, strip),
                  channel_tiles = n->groups / width / threads;
    const int64_t unit_lines = n->unit_rows.value / across->out.value * strips,
                  lines = BLOCK_THREADS / threads;
    struct generated launch = {
        .tiling = {unit_lines, lines, channel_tiles},
        .block_threads = BLOCK_THREADS,
        .shared_bytes = (size_t)n->depth * (size_t)(threads * width) * sizeof(float),
        .min_units = least_blocks * lines / channel_tiles / unit_lines,
        .max_units = most_blocks * lines / channel_tiles / unit_lines,
    };
    snprintf(launch.name, sizeof launch.name, "depthwise_%dx%d", strip, width);
    struct product_call *call = product_begin(p, &launch);
    if (!call)
        return;
    call->product.column_tiles = divisor_of(channel_tiles);
    call->product.channel_threads = divisor_of(threads);
    call->product.strips[2] = divisor_of(strips);

    const int64_t filter_lines = n->depth / (int64_t)across->filter.value;
    const bool fetches_all = filter_lines * span * width * (int64_t)dtype_size(p->dtype) <=
                             (strip == 1 ? MAX_FETCHED_BYTES : MAX_FETCHED_BYTES_OF_STRIP);
    struct text run = {0};
    writer_include(p->w, "depthwise.cuh");
    text_printf(&run, "    Depthwise<%s, %d, %u, %d, %d, %d, %d", stored_type(p->dtype),
                !conv_is_flat(&p->step->conv), across->filter.value, across->stride,
                across->dilation, strip, fetches_all ? (int)filter_lines : 1);
    product_operands(p, &run);
    product_end(p, &launch, &run, width, 2);
}

static bool can_use_bands(const struct fused_product *p)
{
    const struct product_numbers *n = &p->numbers;
    const struct epilogue_job job = product_epilogue(p, 8);
    for (const struct conv_axis *axis = n->axes + 1; axis < n->axes + CONV_AXES; axis++) {
        if (axis->stride != 1 || (axis->dilation != 1 && axis->filter.value > 1))
            return false;
    }
    return p->dtype == GPUD_FLOAT16 && p->w->plan->program.overflow_fault &&
           conv_is_flat(&p->step->conv) && n->groups % 8 == 0 && n->depth >= LEAST_BANDED_TAPS &&
           n->depth <= MAX_BANDED_TAPS && n->axes[2].filter.value <= MAX_BANDED_WIDTH &&
           can_write_epilogue(&job);
}

static void write_banded(const struct fused_product *p, int quads, int64_t least_blocks)
{
    const struct product_numbers *n = &p->numbers;
    const struct conv_axis *down = &n->axes[1], *across = &n->axes[2];
    const bool is_signal = down->filter.value == 1 && down->out.value < 8;
    const int64_t patch_rows = ceil_div(down->out.value, is_signal ? 1 : 16),
                  patch_columns =
                      ceil_div(across->out.value, (int64_t)quads * (is_signal ? 64 : 4)),
                  patches = p->step->conv.images * patch_rows * patch_columns,
                  channel_tiles = ceil_div(n->groups, 32);
    /* Most of a patch would lie outside the image. */
    if (patches * 64 * quads > INT64_C(3) * n->unit_rows.value)
        return;
    const size_t pitch = 4 * ((size_t)quads + (across->filter.value + 2) / 4) + 2,
                 plane = align_up((15 + down->filter.value) * pitch, 8) + 2;
    struct generated launch = {
        .tiling = {1, 1, patches * channel_tiles},
        .block_threads = 128,
        .shared_bytes = max_size(64 * (plane + (size_t)n->depth), (size_t)quads * 8 * KIB),
        .min_units = least_blocks / (patches * channel_tiles),
        .max_units = INT32_MAX,
    };
    snprintf(launch.name, sizeof launch.name, "depthwise_mma_16x%d", 4 * quads);
    struct product_call *call =
        launch.shared_bytes <= p->w->gpu->shared_bytes ? product_begin(p, &launch) : NULL;
    if (!call)
        return;
    call->product.column_tiles = divisor_of(channel_tiles);
    call->product.strips[1] = divisor_of(patch_rows);
    call->product.strips[2] = divisor_of(patch_columns);
    struct text run = {0};
    writer_include(p->w, "depthwise_mma.cuh");
    text_printf(&run, "    DepthwiseMma<%u, %u, %d, %d", down->filter.value, across->filter.value,
                quads, is_signal);
    product_operands(p, &run);
    product_end(p, &launch, &run, 8, quads > 2 ? 4 : 5);
}

void write_depthwise(const struct fused_product *p)
{
    const int64_t multiprocessors = p->w->gpu->multiprocessors;
    write_variant(p, 4, 1, 0, 8 * multiprocessors);
    write_variant(p, dtype_is_half(p->dtype) ? 8 : 4, 4, multiprocessors / 4, INT32_MAX);
    write_variant(p, 4, p->numbers.axes[2].out.value % 7 == 0 ? 7 : 8, multiprocessors / 8,
                  INT32_MAX);
    if (dtype_is_half(p->dtype) && p->numbers.depth <= SMALL_FILTER)
        write_variant(p, 4, 4, multiprocessors / 4, INT32_MAX);
    if (can_use_bands(p)) {
        write_banded(p, 2, 0);
        write_banded(p, 4, multiprocessors / 2);
    }
}
