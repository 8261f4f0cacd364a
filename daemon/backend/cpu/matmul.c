/* A batch's matrix products, joined into as few as the strides allow. */
#include "backend/cpu/gemm.h"

size_t matmul_scratch_bytes(const struct matmul *matmul, const struct buffer *buffers)
{
    return gemm_scratch_bytes(buffers[matmul->left.buffer].dtype, matmul->epilogue.tf32);
}

static struct gemm_operand operand(const struct matrix *x, const struct batch_memory *memory,
                                   int64_t unit, int64_t batch)
{
    const int64_t size = (int64_t)dtype_size(memory->buffers[x->buffer].dtype);
    const char *data = batch_address(memory, x->buffer, unit);
    return (struct gemm_operand){data + (x->offset + batch * x->batch_stride) * size, x->row_stride,
                                 x->column_stride};
}

/* Makes `count` left operands, `stride` apart, into more rows of one. */
static bool stack_rows(struct matmul *p, int64_t count, int64_t stride)
{
    struct matrix left = p->left;
    if (p->m == 1)
        left.row_stride = stride;
    if (p->k == 1)
        left.column_stride = 1;
    if (left.column_stride != 1 || left.row_stride < p->k || stride != p->m * left.row_stride)
        return false;
    p->left = left;
    p->m *= count;
    return true;
}

void run_matmul(const struct matmul *matmul, const struct batch_memory *memory)
{
    const struct buffer *buffers = memory->buffers;
    struct matmul p = *matmul;
    int64_t units = memory->launch->units;
    if (p.batches > 1 && p.right.batch_stride == 0 &&
        stack_rows(&p, p.batches, p.left.batch_stride))
        p.batches = 1;
    if (p.batches == 1 && buffers[p.right.buffer].storage == STORAGE_WEIGHT &&
        buffers[p.epilogue.out].count == p.m * p.n &&
        stack_rows(&p, units, buffer_unit_stride(&buffers[p.left.buffer])))
        units = 1;

    for (int64_t unit = 0; unit < units; unit++) {
        const struct gemm_result result =
            gemm_result(&p.epilogue, p.left.buffer, memory, unit, p.n);
        for (int64_t batch = 0; batch < p.batches; batch++) {
            const struct gemm gemm = {
                .m = p.m,
                .n = p.n,
                .k = p.k,
                .left = operand(&p.left, memory, unit, batch),
                .right = operand(&p.right, memory, unit, batch),
                .result = gemm_result_at(&result, batch * p.m, 0),
            };
            gemm_run(&gemm, memory->scratch);
        }
    }
}
