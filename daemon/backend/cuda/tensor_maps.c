/* tensor_maps.c: describes a kernel's operands to the copy engine. */
#include <cuda.h>

#include "backend/cuda/executable.h"

#define PANEL_BYTES 128

struct element {
    CUtensorMapDataType type;
    cuuint32_t bytes;
};

static const struct element half = {CU_TENSOR_MAP_DATA_TYPE_UINT16, 2};

static struct {
    __typeof__(cuTensorMapEncodeTiled) *tiled;
    __typeof__(cuTensorMapEncodeIm2col) *windows;
} encode;

/* The module does not link the driver, so that it loads where there is none. */
static void find_encoders(void)
{
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void **)&encode.tiled, 12000,
                                     cudaEnableDefault, NULL);
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeIm2col", (void **)&encode.windows, 12000,
                                     cudaEnableDefault, NULL);
}

static CUresult encode_tiles(CUtensorMap *map, struct element element, void *data, cuuint32_t rank,
                             const cuuint64_t *sizes, const cuuint64_t *strides,
                             const cuuint32_t *box)
{
    const cuuint32_t line_bytes = box[0] * element.bytes;
    return encode.tiled(map, element.type, rank, data, sizes, strides, box,
                        (const cuuint32_t[]){1, 1, 1, 1, 1}, CU_TENSOR_MAP_INTERLEAVE_NONE,
                        line_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                        : line_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                           : CU_TENSOR_MAP_SWIZZLE_32B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static CUresult encode_rows(CUtensorMap *map, struct element element, void *data,
                            const struct product_numbers *p, cuuint64_t rows, cuuint32_t tile_rows)
{
    const cuuint64_t depth = (cuuint64_t)p->depth;
    return encode_tiles(
        map, element, data, 3, (const cuuint64_t[]){depth, rows, (cuuint64_t)p->groups},
        (const cuuint64_t[]){(cuuint64_t)p->pitch * element.bytes, depth * element.bytes},
        (const cuuint32_t[]){PANEL_BYTES / element.bytes, tile_rows, 1});
}

static CUresult encode_windows(CUtensorMap *map, struct element element, void *data,
                               const struct product_numbers *p, cuuint64_t rows,
                               cuuint32_t tile_rows)
{
    const int axes = product_axes(p);
    cuuint64_t sizes[5] = {(cuuint64_t)p->pitch}, strides[4] = {sizes[0] * element.bytes};
    cuuint32_t steps[5] = {1, 1, 1, 1, 1};
    int lower[3], upper[3];
    for (int i = 0; i < axes; i++) {
        const struct conv_axis *axis = &p->axes[2 - i];
        sizes[i + 1] = (cuuint64_t)axis->in;
        strides[i + 1] = strides[i] * sizes[i + 1];
        steps[i + 1] = (cuuint32_t)axis->stride;
        rows /= axis->out.value;
        lower[i] = -axis->pad;
        /* A line has every pixel, and the padding before each row and image. */
        upper[i] = p->line_reach && i < 2 ? 0 : (int)last_window_start(axis);
    }
    sizes[axes + 1] = rows;
    CUresult result = encode.windows(
        map, element.type, (cuuint32_t)axes + 2, data, sizes, strides, lower, upper,
        PANEL_BYTES / element.bytes, p->line_reach ? (cuuint32_t)p->line_reach : tile_rows, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    /* Drivers up to CUDA 13.1 set a bit that makes the engine read past a small tensor. */
    int driver = 0;
    if (cudaDriverGetVersion(&driver) == cudaSuccess && driver <= 13010 &&
        strides[axes] * rows < 128 * KIB)
        map->opaque[1] &= ~(UINT64_C(1) << 21);
    return result;
}

static CUresult encode_boxes(CUtensorMap *map, struct element element,
                             const struct launch_context *context, const struct box_map *m)
{
    cuuint64_t sizes[BOX_AXES], strides[BOX_AXES];
    cuuint32_t box[BOX_AXES];
    for (int i = 0; i < BOX_AXES; i++) {
        sizes[i] = m->sizes[i] ? (cuuint64_t)m->sizes[i] : context->header.facts.units;
        strides[i] = m->strides[i] ? (cuuint64_t)m->strides[i] * element.bytes : 16;
        box[i] = (cuuint32_t)m->box[i];
    }
    return encode_tiles(map, element, buffer_address(context, m->start.buffer, m->start.offset),
                        BOX_AXES, sizes, strides + 1, box);
}

static CUresult encode_product(CUtensorMap *map, const struct launch_context *context,
                               const struct generated *kernel)
{
    const struct product_numbers *p = &kernel->product->product;
    struct element element = half;
    if (context->executable->plan->program.buffers[kernel->pointers[0].buffer].dtype ==
        GPUD_FLOAT32)
        element = (struct element){kernel->map_rounds ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                      : CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
                                   4};
    const cuuint64_t rows = (cuuint64_t)context->header.facts.units * p->unit_rows.value;
    void *left = buffer_address(context, kernel->pointers[0].buffer, kernel->pointers[0].offset);
    const struct weights_shape shape = {p->depth, (int64_t)p->columns * p->groups,
                                        p->right_strides[3], p->columns % 32 != 0};
    const struct box_map right = box_map_in_packets(
        kernel->pointers[1], shape, (int)(PANEL_BYTES / element.bytes), kernel->map_columns);
    const CUresult result = (product_axes(p) ? encode_windows : encode_rows)(
        map, element, left, p, rows, (cuuint32_t)kernel->map_rows);
    return result == CUDA_SUCCESS ? encode_boxes(map + 1, element, context, &right) : result;
}

gpud_status tensor_maps_encode(const struct launch_context *context, const struct generated *kernel,
                               void *maps, gpud_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_encoders);
    if (!encode.tiled || !encode.windows)
        return error_set(err, GPUD_UNSUPPORTED, "the driver cannot make tensor maps");
    CUresult result = kernel->map_rows ? encode_product(maps, context, kernel) : CUDA_SUCCESS;
    for (int i = 0; i < kernel->box_map_count && result == CUDA_SUCCESS; i++)
        result = encode_boxes((CUtensorMap *)maps + i, half, context, &kernel->box_maps[i]);
    return result == CUDA_SUCCESS
               ? GPUD_OK
               : error_set(err, GPUD_UNSUPPORTED, "making a tensor map: CUDA error %d", result);
}
