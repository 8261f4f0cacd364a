/* halo.c: writes the variants of kernels/halo.cuh. */
#include <stdio.h>

#include "backend/cuda/source/products.h"

#define THREADS 128
#define MAX_COLUMNS 96
#define MAX_DEPTH 896
#define MAX_MATMUL_DEPTH 96
#define LEAST_FILL 0.6

/* Beyond this, several blocks would each copy a patch for some of its columns. */
#define MAX_DEPTH_IF_WIDE 160

static struct conv_axis axis_of(const struct product_numbers *n, int a)
{
    const struct conv_axis point = {.stride = 1, .dilation = 1, .filter = {1}, .out = {1}};
    return a < CONV_AXES - product_axes(n) ? point : n->axes[a];
}

static int tile_columns(const struct product_numbers *n)
{
    if (n->columns > MAX_COLUMNS)
        return 64;
    return n->columns <= 16 ? 16 : (int)align_up((size_t)n->columns, 32);
}

/* `patch` has the number of results along each axis. */
static void write_variant(const struct fused_product *p, const int patch[CONV_AXES])
{
    struct product_numbers n = p->numbers;
    const int axes = product_axes(&n), columns = tile_columns(&n), packet = columns == 16 ? 4 : 8;
    int64_t image = 1, patches = 1, results = 1, inputs = 1;
    for (int a = 0; a < CONV_AXES; a++) {
        const struct conv_axis axis = axis_of(&n, a);
        n.strips[a] = divisor_of(ceil_div(axis.out.value, patch[a]));
        image *= axis.out.value;
        patches *= n.strips[a].value;
        results *= patch[a];
        inputs *= inputs_along(&axis, patch[a]);
    }
    n.column_tiles = divisor_of(ceil_div(n.columns, columns));
    const int64_t sums = results * columns / THREADS,
                  across = (int64_t)n.column_tiles.value * n.groups,
                  multiprocessors = p->w->gpu->multiprocessors;
    const struct epilogue_job job = product_epilogue(p, packet);
    struct generated launch = {
        .tiling = {axes ? n.unit_rows.value / image * patches : n.unit_rows.value,
                   axes ? 1 : results, across},
        .block_threads = THREADS,
        .shared_bytes = 16 * (size_t)(columns * (ceil_div(n.depth, 16) * 2 + 1) +
                                      inputs * (n.channels.value / 8 | 1)),
        .max_units = INT32_MAX,
    };
    const int64_t blocks =
        min_i64(sums > 64   ? 3
                : sums > 32 ? 4
                            : 5,
                (int64_t)((p->w->gpu->shared_bytes + KIB) / (launch.shared_bytes + KIB)));
    if (blocks < 2 || sums > 96 || n.columns % packet != 0 || !can_write_epilogue(&job) ||
        (axes && (double)image < LEAST_FILL * (double)(patches * results)))
        return;
    launch.max_blocks = max_i64(blocks * multiprocessors / across, 1) * across;
    launch.min_units = ceil_div(multiprocessors * launch.tiling.tile_items * (axes ? 3 : 8) / 4,
                                launch.tiling.unit_items * across);
    snprintf(launch.name, sizeof launch.name, "halo_%dx%dx%d", patch[0], patch[1], patch[2]);
    struct product_call *call = product_begin(p, &launch);
    if (!call)
        return;
    call->product = n;

    struct text run = {0};
    writer_include(p->w, "halo.cuh");
    text_printf(&run, "    Halo<%s, %d, %u, %d", stored_type(p->dtype), axes, n.channels.value,
                columns);
    for (int a = 0; a < CONV_AXES; a++) {
        const struct conv_axis axis = axis_of(&n, a);
        text_printf(&run, ", PatchAxis<%d, %u, %d, %d>", patch[a], axis.filter.value, axis.stride,
                    axis.dilation);
    }
    product_operands(p, &run);
    product_end(p, &launch, &run, packet, (int)blocks);
}

void write_halos(const struct fused_product *p)
{
    const struct product_numbers *n = &p->numbers;
    const int axes = product_axes(n);
    const unsigned width = n->axes[2].out.value;
    if (!dtype_is_half(p->dtype) || p->w->gpu->arch < 80 ||
        n->depth > (axes == 0 ? MAX_MATMUL_DEPTH : MAX_DEPTH) ||
        (n->columns > MAX_COLUMNS && (axes == 0 || n->depth > MAX_DEPTH_IF_WIDE)))
        return;
    if (axes <= 1) {
        write_variant(p, (int[]){1, 1, n->columns <= 16 ? 256 : 128});
    } else if (axes == 2) {
        write_variant(p, align_up(width, 8) < align_up(width, 16) ? (int[]){1, 16, 8}
                                                                  : (int[]){1, 8, 16});
        if (n->columns <= 32)
            write_variant(p, (int[]){1, 16, 16});
        if (n->groups > 1 && width <= 8)
            write_variant(p, (int[]){1, 8, 8});
    } else {
        write_variant(p, (int[]){n->columns <= 32 ? 4 : 2, 8, 8});
    }
}
