#include "backend/cpu/gemm.h"

#include <cblas.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/registers.h"

/* Operands that need converting go through scratch in squares with this side. */
#define SIDE 256

/* Otherwise a product is cut into bands of rows, so that the epilogue finds them in the cache. */
#define BAND_ROWS 512

#ifdef __x86_64__
/* Only a build of OpenBLAS that chooses its kernels at run time has these. */
__attribute__((weak)) void gotoblas_dynamic_quit(void);
__attribute__((weak)) void gotoblas_dynamic_init(void);

/* OpenBLAS takes QEMU's default processor for an Opteron, whose kernels need the 3DNow! that it
 * lacks. This runs before main(), since setenv() is not safe among threads. */
__attribute__((constructor)) static void avoid_opteron_kernels(void)
{
    __builtin_cpu_init();
    if (strncmp(openblas_get_corename(), "Opteron", strlen("Opteron")) == 0 &&
        __builtin_cpu_supports("sse3") && gotoblas_dynamic_quit && gotoblas_dynamic_init) {
        setenv("OPENBLAS_CORETYPE", "Prescott", 1);
        gotoblas_dynamic_quit();
        gotoblas_dynamic_init();
    }
}
#endif

static void set_up_openblas(void)
{
    /* Its workers spin between products, and sharing work among them allocates. */
    if (!getenv("OPENBLAS_NUM_THREADS"))
        openblas_set_num_threads(1);
}

void gemm_init(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up_openblas);
}

struct gemm_result gemm_result(const struct epilogue *epilogue, int operand,
                               const struct batch_memory *memory, int64_t unit, int64_t columns)
{
    return (struct gemm_result){
        .dtype = memory->buffers[epilogue->out].dtype,
        .operand_dtype = memory->buffers[operand].dtype,
        .out = batch_address(memory, epilogue->out, unit),
        .bias = batch_address(memory, epilogue->bias, unit),
        .addend = batch_address(memory, epilogue->addend, unit),
        .row_stride = columns,
        .relu = epilogue->activation == MAP_RELU,
        .tf32 = epilogue->tf32,
    };
}

struct gemm_result gemm_result_at(const struct gemm_result *result, int64_t row, int64_t column)
{
    const int64_t size = (int64_t)dtype_size(result->dtype);
    const int64_t offset = (row * result->row_stride + column) * size;
    struct gemm_result part = *result;
    part.out += offset;
    if (part.addend)
        part.addend += offset;
    if (part.bias)
        part.bias += column * size;
    return part;
}

/* The common case, in one pass. `sums` may be the output itself. */
VECTORISED static void finish_float32(const struct gemm_result *result, const float *sums,
                                      int64_t sums_stride, int64_t rows, int64_t columns)
{
    const float *bias = (const float *)result->bias;
    const float least = result->relu ? 0 : -INFINITY;
    for (int64_t r = 0; r < rows; r++) {
        const float *from = sums + r * sums_stride;
        const float *addend =
            result->addend ? (const float *)result->addend + r * result->row_stride : NULL;
        float *to = (float *)result->out + r * result->row_stride;
#pragma GCC ivdep
        for (int64_t i = 0; i < columns; i++) {
            float x = from[i];
            if (bias)
                x += bias[i];
            if (addend)
                x += addend[i];
            to[i] = x < least ? least : x;
        }
    }
}

static void add_to(gpud_dtype dtype, void *sums, const void *memory, int64_t index, int64_t count)
{
    float spare[SIDE];
    const void *registers = registers_view(dtype, memory, index, count, spare);
    registers_map(MAP_ADD, dtype, (const void *[3]){sums, registers}, count, sums);
}

static void finish(const struct gemm_result *result, void *sums, int64_t sums_stride, int64_t rows,
                   int64_t columns)
{
    const gpud_dtype dtype = result->dtype;
    if (dtype == GPUD_FLOAT32) {
        finish_float32(result, sums, sums_stride, rows, columns);
        return;
    }
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t c = 0; c < columns; c += SIDE) {
            const int64_t count = min_i64(SIDE, columns - c), index = r * result->row_stride + c;
            char *registers = (char *)sums + (r * sums_stride + c) * register_element_bytes(dtype);
            if (result->bias)
                add_to(dtype, registers, result->bias, c, count);
            if (result->addend)
                add_to(dtype, registers, result->addend, index, count);
            if (result->relu)
                registers_map(MAP_RELU, dtype, (const void *[3]){registers}, count, registers);
            if (sums != result->out)
                registers_store(dtype, result->out, dense_block(index, count), registers);
        }
    }
}

void gemm_finish(const struct gemm_result *result, void *sums, int64_t rows, int64_t columns)
{
    finish(result, sums, columns, rows, columns);
}

/* How BLAS names an operand's layout. The stride of an axis of size 1 may be anything. */
static enum CBLAS_TRANSPOSE layout(struct gemm_operand x, int64_t rows, int64_t columns,
                                   blasint *leading)
{
    if (columns == 1 ? x.row_stride >= 1 : x.column_stride == 1) {
        *leading = (blasint)(rows == 1 ? columns : x.row_stride);
        return CblasNoTrans;
    }
    *leading = (blasint)(columns == 1 ? rows : x.column_stride);
    return CblasTrans;
}

/* sums (+)= the matrix `x` times a vector. */
static void multiply_vector(struct gemm_operand x, int64_t rows, int64_t columns,
                            const char *vector, int64_t vector_stride, bool adds, float *sums,
                            int64_t sums_stride)
{
    /* gemv would scale what is there by zero, and so keep a NaN. */
    for (int64_t i = 0; !adds && i < rows; i++)
        sums[i * sums_stride] = 0;
    blasint leading;
    const bool by_row = layout(x, rows, columns, &leading) == CblasNoTrans;
    cblas_sgemv(by_row ? CblasRowMajor : CblasColMajor, CblasNoTrans, (blasint)rows,
                (blasint)columns, 1, (const float *)x.data, leading, (const float *)vector,
                columns == 1 ? 1 : (blasint)vector_stride, 1, sums, (blasint)sums_stride);
}

/* sums (+)= left * right, on float or double. */
static void multiply(const struct gemm *g, bool adds, void *sums, int64_t sums_stride)
{
    blasint m = (blasint)g->m, n = (blasint)g->n, k = (blasint)g->k, lda, ldb;
    enum CBLAS_TRANSPOSE a = layout(g->left, m, k, &lda), b = layout(g->right, k, n, &ldb);
    const void *left = g->left.data, *right = g->right.data;
    if (g->result.dtype == GPUD_FLOAT64) {
        cblas_dgemm(CblasRowMajor, a, b, m, n, k, 1, left, lda, right, ldb, adds, sums,
                    (blasint)sums_stride);
        return;
    }
    if (m == 1) {
        const struct gemm_operand turned = {right, g->right.column_stride, g->right.row_stride};
        multiply_vector(turned, n, k, left, g->left.column_stride, adds, sums, 1);
        return;
    }
    /* With AVX-512, OpenBLAS calls malloc() for the last few columns of a small product. */
    const bool is_small = a == CblasNoTrans && b == CblasNoTrans && k >= 32 &&
                          (double)m * (double)n * (double)k <= 1e6;
    for (; is_small && n % 16 > 0 && n % 16 <= 8; n--)
        multiply_vector(g->left, m, k, (const char *)((const float *)right + n - 1), ldb, adds,
                        (float *)sums + n - 1, sums_stride);
    if (n > 0)
        cblas_sgemm(CblasRowMajor, a, b, m, n, k, 1, left, lda, right, ldb, adds, sums,
                    (blasint)sums_stride);
}

static void run_in_place(const struct gemm *g)
{
    const int64_t size = register_element_bytes(g->result.dtype);
    for (int64_t row = 0; row < g->m; row += BAND_ROWS) {
        struct gemm band = *g;
        band.m = min_i64(BAND_ROWS, g->m - row);
        band.left.data += row * g->left.row_stride * size;
        const struct gemm_result to = gemm_result_at(&g->result, row, 0);
        multiply(&band, false, to.out, to.row_stride);
        if (to.bias || to.addend || to.relu)
            finish(&to, to.out, to.row_stride, band.m, g->n);
    }
}

/* To the nearest, ties away from zero, as tensor cores do. */
VECTORISED static void round_to_tf32(float *registers, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        union {
            float value;
            uint32_t bits;
        } x = {registers[i]};
        x.bits = (x.bits + 0x1000U) & ~0x1fffU;
        registers[i] = isnan(registers[i]) ? registers[i] : x.value;
    }
}

/* Converts part of an operand to float, in the order in which it lies in memory. */
static struct gemm_operand convert(const struct gemm_result *result, struct gemm_operand x,
                                   int64_t row, int64_t rows, int64_t column, int64_t columns,
                                   float *registers)
{
    const int64_t index = row * x.row_stride + column * x.column_stride;
    const bool by_row = x.column_stride == 1;
    registers_load(result->operand_dtype, x.data,
                   by_row ? (struct block){index, columns, 1, rows, x.row_stride}
                          : (struct block){index, rows, x.row_stride, columns, x.column_stride},
                   registers);
    if (result->operand_dtype == GPUD_FLOAT32)
        round_to_tf32(registers, rows * columns);
    return (struct gemm_operand){(const char *)registers, by_row ? columns : 1, by_row ? 1 : rows};
}

static void run_converted(const struct gemm *g, float *scratch)
{
    float *left = scratch, *right = left + (size_t)SIDE * SIDE, *sums = right + (size_t)SIDE * SIDE;
    for (int64_t row = 0; row < g->m; row += SIDE) {
        for (int64_t column = 0; column < g->n; column += SIDE) {
            struct gemm part = {
                .m = min_i64(SIDE, g->m - row),
                .n = min_i64(SIDE, g->n - column),
                .result = gemm_result_at(&g->result, row, column),
            };
            for (int64_t depth = 0; depth < g->k; depth += SIDE) {
                part.k = min_i64(SIDE, g->k - depth);
                part.left = convert(&g->result, g->left, row, part.m, depth, part.k, left);
                part.right = convert(&g->result, g->right, depth, part.k, column, part.n, right);
                multiply(&part, depth > 0, sums, part.n);
            }
            gemm_finish(&part.result, sums, part.m, part.n);
        }
    }
}

size_t gemm_scratch_bytes(gpud_dtype dtype, bool tf32)
{
    bool converts = dtype_is_half(dtype) || (tf32 && dtype == GPUD_FLOAT32);
    return converts ? 3 * sizeof(float) * SIDE * SIDE : 0;
}

void gemm_run(const struct gemm *gemm, void *scratch)
{
    if (gemm_scratch_bytes(gemm->result.operand_dtype, gemm->result.tf32) > 0)
        run_converted(gemm, scratch);
    else
        run_in_place(gemm);
}
