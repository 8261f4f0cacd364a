/* blas.c: matmul steps on cuBLASLt.
 *
 * It is column-major and its bias runs along rows, so it is given the transposed product: the
 * right operand first.
 */
#include <stdlib.h>

#include "backend/cuda/libraries/known_faults.h"
#include "backend/cuda/libraries/library.h"

#define ALGORITHMS 6

struct blas {
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t right, left, out;
    cublasLtMatmulHeuristicResult_t algorithms[ALGORITHMS];
    int algorithm_count, algorithm;
    int64_t calls; /* More than one if batches and units cannot share a stride. */
    bool is_double;
    struct library_versions versions;
    struct blas_algorithm use; /* What the product asks of any algorithm. */
    cublasStatus_t error;      /* The first while opening. */
};

static void note(struct blas *s, cublasStatus_t error)
{
    if (s->error == CUBLAS_STATUS_SUCCESS)
        s->error = error;
}

/* The bytes that all of a matrix's addresses are a multiple of, as far as cuBLASLt cares. */
static uint32_t alignment_of(const struct program *program, const struct matrix *m, bool by_batch)
{
    int64_t offsets = m->offset | (by_batch ? m->batch_stride : 0);
    size_t bytes =
        (size_t)offsets * dtype_size(program->buffers[m->buffer].dtype) | ARENA_ALIGNMENT;
    return (uint32_t)(bytes & -bytes);
}

static cudaDataType_t data_type(gpud_dtype dtype)
{
    if (dtype_is_half(dtype))
        return dtype == GPUD_FLOAT16 ? CUDA_R_16F : CUDA_R_16BF;
    return dtype == GPUD_FLOAT32 ? CUDA_R_32F : CUDA_R_64F;
}

/* A row-major matrix of `rows` by `columns`, `count` times, `stride` apart. */
struct operand {
    int64_t rows, columns, row_stride, column_stride, stride;
};

static cublasLtMatrixLayout_t make_layout(struct blas *s, cudaDataType_t type, struct operand o,
                                          int32_t count)
{
    cublasLtMatrixLayout_t layout = NULL;
    bool by_rows = o.column_stride == 1;
    note(s, cublasLtMatrixLayoutCreate(&layout, type, (uint64_t)(by_rows ? o.columns : o.rows),
                                       (uint64_t)(by_rows ? o.rows : o.columns),
                                       by_rows ? o.row_stride : o.column_stride));
    if (layout && count > 1) {
        note(s, cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count,
                                                 sizeof count));
        note(s,
             cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                              &o.stride, sizeof o.stride));
    }
    return layout;
}

static void make_layouts(struct blas *s, const struct program *program, const struct matmul *m,
                         int64_t units)
{
    const struct buffer *out_buffer = &program->buffers[m->epilogue.out];
    struct operand left = {m->m, m->k, m->left.row_stride, m->left.column_stride,
                           buffer_unit_stride(&program->buffers[m->left.buffer])};
    struct operand right = {m->k, m->n, m->right.row_stride, m->right.column_stride,
                            buffer_unit_stride(&program->buffers[m->right.buffer])};
    struct operand out = {m->m, m->n, m->n, 1, out_buffer->count};
    int64_t count = units;
    s->calls = 1;
    if (m->batches == 1 && right.stride == 0 && left.stride != 0) {
        left.row_stride = left.stride / m->m;
        left.rows = out.rows = m->m * units;
        count = 1;
    } else if (m->batches > 1 && left.stride != 0 && right.stride != 0) {
        left.stride = m->left.batch_stride;
        right.stride = m->right.batch_stride;
        out.stride = m->m * m->n;
        count *= m->batches;
    } else {
        s->calls = m->batches;
    }
    s->use = (struct blas_algorithm){.depth = m->k,
                                     .has_zero_batch_stride =
                                         count > 1 && (left.stride == 0 || right.stride == 0)};
    cudaDataType_t type = data_type(program->buffers[m->left.buffer].dtype);
    s->left = make_layout(s, type, left, (int32_t)count);
    s->right = make_layout(s, type, right, (int32_t)count);
    s->out = make_layout(s, data_type(out_buffer->dtype), out, (int32_t)count);
}

static void set(struct blas *s, cublasLtMatmulDescAttributes_t attribute, uint32_t value)
{
    note(s, cublasLtMatmulDescSetAttribute(s->operation, attribute, &value, sizeof value));
}

static void make_operation(struct blas *s, const struct matmul *m)
{
    cublasComputeType_t compute =
        m->epilogue.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    note(s, cublasLtMatmulDescCreate(&s->operation, s->is_double ? CUBLAS_COMPUTE_64F : compute,
                                     s->is_double ? CUDA_R_64F : CUDA_R_32F));
    if (!s->operation)
        return;
    set(s, CUBLASLT_MATMUL_DESC_TRANSA, m->right.column_stride == 1 ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(s, CUBLASLT_MATMUL_DESC_TRANSB, m->left.column_stride == 1 ? CUBLAS_OP_N : CUBLAS_OP_T);
    bool relu = m->epilogue.activation == MAP_RELU;
    if (m->epilogue.bias != NO_BUFFER)
        set(s, CUBLASLT_MATMUL_DESC_EPILOGUE,
            relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS);
    else if (relu)
        set(s, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_RELU);
}

static void find_algorithms(struct blas *s, cublasLtHandle_t handle, const struct program *program,
                            const struct matmul *m, cublasLtReductionScheme_t splitting)
{
    const struct matrix out = {m->epilogue.out, 0, m->m * m->n};
    const struct {
        cublasLtMatmulPreferenceAttributes_t attribute;
        uint32_t value;
    } wishes[] = {
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
         alignment_of(program, &m->right, s->calls > 1)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(program, &m->left, s->calls > 1)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(program, &out, s->calls > 1)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(program, &out, s->calls > 1)},
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, splitting},
    };
    const uint64_t workspace_bytes = WORKSPACE_BYTES;
    cublasLtMatmulPreference_t preference = NULL;
    note(s, cublasLtMatmulPreferenceCreate(&preference));
    if (!preference)
        return;
    note(s,
         cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                              &workspace_bytes, sizeof workspace_bytes));
    for (size_t i = 0; i < ARRAY_LEN(wishes); i++)
        note(s, cublasLtMatmulPreferenceSetAttribute(preference, wishes[i].attribute,
                                                     &wishes[i].value, sizeof(uint32_t)));
    cublasLtMatmulAlgoGetHeuristic(handle, s->operation, s->right, s->left, s->out, s->out,
                                   preference, ALGORITHMS, s->algorithms, &s->algorithm_count);
    cublasLtMatmulPreferenceDestroy(preference);
}

static bool blas_select(void *state, int algorithm)
{
    struct blas *s = state;
    s->algorithm = algorithm;
    if (algorithm >= s->algorithm_count || s->algorithms[algorithm].state != CUBLAS_STATUS_SUCCESS)
        return false;
    const cublasLtMatmulAlgo_t *found = &s->algorithms[algorithm].algo;
    size_t bytes;
    return !cublasLtMatmulAlgoConfigGetAttribute(found, CUBLASLT_ALGO_CONFIG_ID, &s->use.id,
                                                 sizeof s->use.id, &bytes) &&
           !cublasLtMatmulAlgoConfigGetAttribute(found, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
                                                 &s->use.splits, sizeof s->use.splits, &bytes) &&
           !blas_is_faulty(s->versions, s->use);
}

static gpud_status blas_open(const struct gpu *gpu, struct library_context *libraries,
                             const struct program *program, const struct step *step, int64_t units,
                             void **state, gpud_error *err)
{
    const struct matmul *m = &step->matmul;
    struct blas *s = *state = calloc(1, sizeof *s);
    if (!s)
        return error_no_memory(err);
    cublasLtHandle_t handle;
    gpud_status status = library_context_blas(libraries, &handle, err);
    if (status != GPUD_OK)
        return status;
    s->versions = (struct library_versions){gpu->arch, cublasLtGetVersion()};
    s->is_double = program->buffers[m->epilogue.out].dtype == GPUD_FLOAT64;
    make_operation(s, m);
    make_layouts(s, program, m, units);
    /* Partial sums along k stay in float32. If all such algorithms are faulty, k is not split. */
    if (s->error == CUBLAS_STATUS_SUCCESS)
        find_algorithms(s, handle, program, m, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    bool has_any = false;
    for (int i = 0; i < ALGORITHMS; i++)
        has_any |= blas_select(s, i);
    if (s->error == CUBLAS_STATUS_SUCCESS && !has_any)
        find_algorithms(s, handle, program, m, CUBLASLT_REDUCTION_SCHEME_NONE);
    return blas_check(s->error, err);
}

static gpud_status blas_enqueue(void *state, const struct node *node,
                                const struct launch_context *context, gpud_error *err)
{
    static const float floats[] = {0, 1};
    static const double doubles[] = {0, 1};
    const struct blas *s = state;
    const struct matmul *m = &node->steps->matmul;
    bool adds = m->epilogue.addend != NO_BUFFER;
    const void *alpha = s->is_double ? (const void *)&doubles[1] : &floats[1];
    const void *beta = s->is_double ? (const void *)&doubles[adds] : &floats[adds];

    cublasLtHandle_t handle;
    gpud_status status = library_context_blas(context->libraries, &handle, err);
    if (status != GPUD_OK)
        return status;
    const void *bias = buffer_address(context, m->epilogue.bias, 0);
    cublasStatus_t error = cublasLtMatmulDescSetAttribute(
        s->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, (const void *)&bias, sizeof bias);
    for (int64_t i = 0; i < s->calls && error == CUBLAS_STATUS_SUCCESS; i++) {
        error = cublasLtMatmul(
            handle, s->operation, alpha,
            buffer_address(context, m->right.buffer, m->right.offset + i * m->right.batch_stride),
            s->right,
            buffer_address(context, m->left.buffer, m->left.offset + i * m->left.batch_stride),
            s->left, beta,
            buffer_address(context, adds ? m->epilogue.addend : m->epilogue.out, i * m->m * m->n),
            s->out, buffer_address(context, m->epilogue.out, i * m->m * m->n), s->out,
            &s->algorithms[s->algorithm].algo,
            context->arena + context->executable->workspace_offset, WORKSPACE_BYTES,
            context->stream);
    }
    return blas_check(error, err);
}

static void blas_close(void *state)
{
    struct blas *s = state;
    const cublasLtMatrixLayout_t layouts[] = {s->left, s->right, s->out};
    for (size_t i = 0; i < ARRAY_LEN(layouts); i++) {
        if (layouts[i])
            cublasLtMatrixLayoutDestroy(layouts[i]);
    }
    if (s->operation)
        cublasLtMatmulDescDestroy(s->operation);
    free(s);
}

const struct library blas_library = {"cublas",    ALGORITHMS,   blas_open,
                                     blas_select, blas_enqueue, blas_close};
