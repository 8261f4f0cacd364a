/* known_faults.h: the library algorithms whose faults one trial cannot show, from NVIDIA's release
 * notes. They are never tried. Versions are as the libraries report them, and `arch` is 90
 * for 9.0. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct library_versions {
    int arch;
    size_t blas, dnn;
};

struct blas_algorithm {
    int id, splits;
    int64_t depth;
    bool has_zero_batch_stride;
};

static inline bool blas_is_faulty(struct library_versions v, struct blas_algorithm a)
{
    /* Split along k, it drops the last k % 64 terms. */
    if (a.id == 66 && a.splits != 0 && a.splits != 1 && a.depth % 64 != 0)
        return true;
    /* It is wrong beside another kernel that uses tensor memory, and batches run side by side. */
    if (a.id == 66 && v.arch >= 100 && v.arch < 120 && v.blas < 130400)
        return true;
    /* It reads out of bounds. */
    return a.has_zero_batch_stride && (v.arch == 120 || v.arch == 121) && v.blas >= 130100 &&
           v.blas < 130700;
}

static inline bool dnn_is_faulty(struct library_versions v, int64_t engine, bool has_three_axes)
{
    return (engine == 58 && v.arch == 120 && v.dnn >= 92300 &&
            v.blas < 130601) || /* An illegal access. */
           (engine == 23 && has_three_axes && v.dnn >= 90800 &&
            v.dnn < 91500) ||                               /* Wrong results. */
           (engine == 5 && v.arch == 86 && v.dnn == 92301); /* Results that vary. */
}
