/* gemm.h: one matrix product with its epilogue, in any float type, on OpenBLAS. Thread: any. */
#pragma once

#include "backend/cpu/steps.h"

/* Strides are as in struct matrix. */
struct gemm_operand {
    const char *data;
    int64_t row_stride, column_stride;
};

/* Where sums go: out = activation(sum + bias + addend). */
struct gemm_result {
    gpud_dtype dtype, operand_dtype;
    char *out;
    const char *bias, *addend; /* May be NULL. */
    int64_t row_stride;        /* Of `out` and `addend`. */
    bool relu, tf32;
};

struct gemm {
    int64_t m, n, k;
    struct gemm_operand left, right;
    struct gemm_result result;
};

/* Chooses how OpenBLAS runs. Call it before any product. */
void gemm_init(void);

/* A unit's result, with `columns` in each row. `operand` is the buffer of either one. */
struct gemm_result gemm_result(const struct epilogue *epilogue, int operand,
                               const struct batch_memory *memory, int64_t unit, int64_t columns);

/* The part of a result that starts at this row and column. */
struct gemm_result gemm_result_at(const struct gemm_result *result, int64_t row, int64_t column);

/* Applies the epilogue to dense registers of sums, in place, and stores them. */
void gemm_finish(const struct gemm_result *result, void *sums, int64_t rows, int64_t columns);

size_t gemm_scratch_bytes(gpud_dtype dtype, bool tf32);
void gemm_run(const struct gemm *gemm, void *scratch);
