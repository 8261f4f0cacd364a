// mma.cuh: a warp's product of a 16-row tile and an 8-column tile on tensor cores, and the copies
// that feed it.
//
// A lane is (group, member) = (lane / 4, lane % 4). It gives two registers of rows `group` and
// `group + 8`, and two of column `group`. It gets those rows' sums for columns 2 * member and the
// next. Any order along k will do, if both operands use it.
#pragma once

#include "instructions.cuh"

DEVICE uint32 round_to_tf32(uint32 bits)
{
    uint32 rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
    return rounded;
}

DEVICE uint2 round_to_tf32(uint2 x)
{
    return {round_to_tf32(x.x), round_to_tf32(x.y)};
}

// A float as two tf32 numbers, whose sum has 22 or more of its bits. The first is never infinite
// and the second then is, so that an infinity meets no zero that is only a remainder.
struct Split {
    uint2 high, low;

    DEVICE void part(uint32 bits, uint32 &high, uint32 &low)
    {
        const float finite = fminf(fmaxf(__uint_as_float(bits), -3e38f), 3e38f);
        high = (__float_as_uint(finite) + 0x1000) & 0xffffe000;
        low = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high));
    }

    __device__ __forceinline__ Split(uint2 x)
    {
        part(x.x, high.x, low.x);
        part(x.y, high.y, low.y);
    }
};

#define MMA(shape, type, sums, upper, lower, column)                      \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "   \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(column.x), "r"(column.y))

DEVICE void mma_turing(float *sums, uint32 upper, uint32 lower, uint32 column)
{
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, "
        "%1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper), "r"(lower), "r"(column));
}

// 32 bytes along k. With EXACT, floats are not rounded to tf32: three products of their parts are
// added up, outside the tensor cores since those truncate their sums.
template <class T, bool EXACT = false>
DEVICE void mma(float *sums, uint2 upper, uint2 lower, uint2 column)
{
    if constexpr (is_same<T, float16> && ARCH < 80) {
        mma_turing(sums, upper.x, lower.x, column.x);
        mma_turing(sums, upper.y, lower.y, column.y);
    } else if constexpr (is_same<T, float16>) {
        MMA("m16n8k16", "f16", sums, upper, lower, column);
    } else if constexpr (is_same<T, bfloat16>) {
        MMA("m16n8k16", "bf16", sums, upper, lower, column);
    } else if constexpr (EXACT) {
        const Split u(upper), l(lower), c(column);
        float part[4] = {};
        MMA("m16n8k8", "tf32", part, u.low, l.low, c.high);
        MMA("m16n8k8", "tf32", part, u.high, l.high, c.low);
        MMA("m16n8k8", "tf32", part, u.high, l.high, c.high);
        UNROLL for (int i = 0; i < 4; i++) sums[i] += part[i];
    } else {
        upper = round_to_tf32(upper);
        lower = round_to_tf32(lower);
        column = round_to_tf32(column);
        MMA("m16n8k8", "tf32", sums, upper, lower, column);
    }
}

// Twice as much along k, from 16 bytes of each row and column.
template <class T, bool EXACT = false>
DEVICE void mma(float *sums, uint4 upper, uint4 lower, uint4 column)
{
    mma<T, EXACT>(sums, uint2{upper.x, upper.y}, uint2{lower.x, lower.y},
                  uint2{column.x, column.y});
    mma<T, EXACT>(sums, uint2{upper.z, upper.w}, uint2{lower.z, lower.w},
                  uint2{column.z, column.w});
}

// Four 8 x 16-byte matrices from shared memory. Lane i gives the address of row i % 8 of matrix i
// / 8.
template <bool TRANSPOSED = false> DEVICE uint4 load_matrices(uint32 address)
{
    uint4 x;
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                     : "r"(address)
                     : "memory");
    return x;
}

// With a weight's rows in this order, each thread's sums are V neighbouring columns.
template <int V> DEVICE int column_for_weight_row(int at)
{
    return at / (4 * V) * (4 * V) + at % 8 / 2 * V + at % (4 * V) / 8 * 2 + at % 2;
}

// Starts to copy 16 bytes to shared memory, or zeros. With REUSED, they pass through L1.
template <bool REUSED = false> DEVICE void copy_async(uint32 to, const void *from, bool inside)
{
    if constexpr (ARCH < 80) {
        uint4 x = load_or_zero<uint4>(from, inside);
        asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x.x), "r"(x.y),
                     "r"(x.z), "r"(x.w));
    } else if constexpr (REUSED) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(inside ? 16 : 0)
                     : "memory");
    } else {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(inside ? 16 : 0)
                     : "memory");
    }
}

DEVICE void commit_copies()
{
    if constexpr (ARCH >= 80)
        asm volatile("cp.async.commit_group;" ::: "memory");
}

// Until at most PENDING of this thread's groups of copies are on their way.
template <int PENDING> DEVICE void await_copies()
{
    if constexpr (ARCH >= 80)
        asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    else
        asm volatile("" ::: "memory");
}
