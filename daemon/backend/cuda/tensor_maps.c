/* tensor_maps.c: describes the operands of kernels/tile_wgmma.cuh to the copy engine. */
#include <cuda.h>

#include "backend/cuda/executable.h"

#define TILE_DEPTH 64
#define ELEMENT_BYTES ((cuuint64_t)2)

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

static CUresult encode_tiles(CUtensorMap *map, void *data, cuuint32_t rank, const cuuint64_t *sizes,
                             const cuuint64_t *strides, const cuuint32_t *box)
{
    return encode.tiled(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, data, sizes, strides, box,
                        (const cuuint32_t[]){1, 1, 1, 1, 1}, CU_TENSOR_MAP_INTERLEAVE_NONE,
                        CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static CUresult encode_windows(CUtensorMap *map, void *data, const struct product_numbers *p,
                               cuuint64_t rows, cuuint32_t tile_rows)
{
    const struct conv_axis *x = &p->axes[2], *y = &p->axes[1];
    const cuuint64_t sizes[] = {p->channels.value, (cuuint64_t)x->in, (cuuint64_t)y->in,
                                rows / x->out.value / y->out.value};
    const cuuint64_t pixel = sizes[0] * ELEMENT_BYTES,
                     strides[] = {pixel, pixel * sizes[1], pixel * sizes[1] * sizes[2]};
    const int lower[] = {-x->pad, -y->pad};
    const int upper[] = {x->pad - ((int)x->filter.value - 1) * x->dilation,
                         y->pad - ((int)y->filter.value - 1) * y->dilation};
    CUresult result = encode.windows(
        map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, sizes, strides, lower, upper, TILE_DEPTH,
        tile_rows, (const cuuint32_t[]){1, (cuuint32_t)x->stride, (cuuint32_t)y->stride, 1},
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    /* Drivers up to CUDA 13.1 set a bit that makes the engine read past a small tensor. */
    int driver = 0;
    if (cudaDriverGetVersion(&driver) == cudaSuccess && driver <= 13010 &&
        strides[2] * sizes[3] < 128 * KIB)
        map->opaque[1] &= ~(UINT64_C(1) << 21);
    return result;
}

gpud_status tensor_maps_encode(const struct launch_context *context, const struct generated *kernel,
                               void *maps, gpud_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_encoders);
    if (!encode.tiled || !encode.windows)
        return error_set(err, GPUD_UNSUPPORTED, "the driver cannot make tensor maps");
    const struct product_numbers *p = &kernel->product->product;
    const cuuint64_t rows = (cuuint64_t)context->header.facts.units * p->unit_rows.value,
                     depth = (cuuint64_t)p->depth;
    const cuuint64_t filter = (cuuint64_t)p->right_strides[3] * ELEMENT_BYTES;
    void *left = buffer_address(context, kernel->pointers[0].buffer, kernel->pointers[0].offset);
    void *right = buffer_address(context, kernel->pointers[1].buffer, kernel->pointers[1].offset);
    CUtensorMap *map = maps;
    CUresult result =
        p->axes[2].in
            ? encode_windows(map, left, p, rows, (cuuint32_t)kernel->map_rows)
            : encode_tiles(map, left, 2, (const cuuint64_t[]){depth, rows},
                           (const cuuint64_t[]){(cuuint64_t)p->pitch * ELEMENT_BYTES},
                           (const cuuint32_t[]){TILE_DEPTH, (cuuint32_t)kernel->map_rows});
    /* Of each 32 columns, shared memory gets 0, 1, 8, 9, 16, 17, 24, 25, 2, 3 and so on. */
    if (result == CUDA_SUCCESS)
        result = encode_tiles(
            map + 1, right, 5, (const cuuint64_t[]){depth, 2, 4, 4, (cuuint64_t)p->columns / 32},
            (const cuuint64_t[]){filter, 8 * filter, 2 * filter, 32 * filter},
            (const cuuint32_t[]){TILE_DEPTH, 2, 4, 4, (cuuint32_t)kernel->map_columns / 32});
    return result == CUDA_SUCCESS
               ? GPUD_OK
               : error_set(err, GPUD_UNSUPPORTED, "making a tensor map: CUDA error %d", result);
}
