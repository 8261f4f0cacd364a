// mma.cuh: a warp's product of a 16-row tile and an 8-column tile on tensor cores (sm_80 and up).
//
// A lane is (group, member) = (lane / 4, lane % 4). It gives two registers of rows `group` and
// `group + 8`, and two of column `group`. It gets those rows' sums for columns 2 * member and the
// next. Any order along k will do, if both operands use it.
#pragma once

#include "elements.cuh"

DEVICE uint32 round_to_tf32(uint32 bits)
{
    uint32 rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
    return rounded;
}

#define MMA(shape, type)                                                  \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "   \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(column.x), "r"(column.y))

template <class T> DEVICE void mma(float (&sums)[4], uint2 upper, uint2 lower, uint2 column)
{
    if constexpr (is_same<T, float16>) {
        MMA("m16n8k16", "f16");
    } else if constexpr (is_same<T, bfloat16>) {
        MMA("m16n8k16", "bf16");
    } else {
        upper = {round_to_tf32(upper.x), round_to_tf32(upper.y)};
        lower = {round_to_tf32(lower.x), round_to_tf32(lower.y)};
        column = {round_to_tf32(column.x), round_to_tf32(column.y)};
        MMA("m16n8k8", "tf32");
    }
}

// Twice as much along k, from 16 bytes of each row and column.
template <class T> DEVICE void mma(float (&sums)[4], uint4 upper, uint4 lower, uint4 column)
{
    mma<T>(sums, uint2{upper.x, upper.y}, uint2{lower.x, lower.y}, uint2{column.x, column.y});
    mma<T>(sums, uint2{upper.z, upper.w}, uint2{lower.z, lower.w}, uint2{column.z, column.w});
}
