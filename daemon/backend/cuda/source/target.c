/* target.c: what a generation of GPUs offers the kernels and the compiler. */
#include "backend/cuda/source/schedule.h"

/* About a millisecond of a large GPU's time. */
#define BATCH_FLOPS_PER_MULTIPROCESSOR 1.25e10

struct gpu_traits gpu_traits_like(int arch, int multiprocessors)
{
    return (struct gpu_traits){arch, multiprocessors,
                               (arch == 90   ? 227
                                : arch >= 80 ? 99
                                             : 64) *
                                   KIB};
}

struct target gpu_target(const struct gpu_traits *gpu, enum precision precision)
{
    return (struct target){
        .precision = precision,
        .tensor_cores = true,
        .batch_flops = BATCH_FLOPS_PER_MULTIPROCESSOR * gpu->multiprocessors,
        .attention_dtypes =
            1U << GPUD_FLOAT16 | (gpu->arch >= 80 ? 1U << GPUD_BFLOAT16 | 1U << GPUD_FLOAT32 : 0),
        .max_head_bytes = gpu->shared_bytes >= 99 * KIB ? 512 : 256,
        .wide_rows = gpu->arch == 90 ? INT64_C(96) * gpu->multiprocessors : 0,
        .pads_evenly = gpu->arch < 80,
    };
}
