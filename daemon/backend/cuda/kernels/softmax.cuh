// softmax.cuh: a softmax over rows that arrive a tile at a time, as mma.cuh lays out sums.
//
// A weight is exp(score - base). The base only has to keep the weights in range, so it follows a
// row's greatest score by leaps, and most tiles leave the sums so far as they are.
#pragma once

#include "instructions.cuh"

#define INFINITE __uint_as_float(0x7f800000)

// Which rows give zeros and not NaN.
enum Zeroing {
    ZEROES_NONE,
    ZEROES_MASKED,
    ZEROES_NAN
};

template <Zeroing ZEROING> DEVICE bool is_zeroed(float total)
{
    return ZEROING == ZEROES_NAN ? !(total > 0) : ZEROING == ZEROES_MASKED && total == 0;
}

// A thread has parts of two rows. The scores count times the float whose bits are SCALE.
template <uint32 SCALE> struct RunningSoftmax {
    // In powers of two: how large a weight may grow, and how large a base may be for one FMA to
    // scale a score and subtract it accurately.
    static constexpr float MOST_LAG = 8, MOST_NEAR = 64;

    float bases[2] = {-INFINITE, -INFINITE}, totals[2] = {};
    float shrink[2];                        // What the last leap leaves of the earlier sums.
    bool has_leapt = false, is_far = false; // Both are the same across a warp.

    DEVICE float to_power()
    {
        return __uint_as_float(SCALE) * LOG2_E;
    }

    DEVICE float usable(float base)
    {
        return base == -INFINITE ? 0 : base;
    }

    // The weight, with one base, of what has the weight 1 with another.
    DEVICE float ratio(float from, float to)
    {
        return quick_exp2((from - usable(to)) * to_power());
    }

    __device__ __forceinline__ void leap(const float (&greatest)[2])
    {
        UNROLL for (int half = 0; half < 2; half++)
        {
            float base = fmaxf(greatest[half], __shfl_xor_sync(~0u, greatest[half], 1));
            base = fmaxf(fmaxf(base, bases[half]), __shfl_xor_sync(~0u, base, 2));
            shrink[half] = ratio(bases[half], base);
            bases[half] = base;
            totals[half] *= shrink[half];
        }
        is_far = __any_sync(
            ~0u, fmaxf(fabsf(usable(bases[0])), fabsf(usable(bases[1]))) * to_power() > MOST_NEAR);
    }

    // Turns scores into weights. Before they are used, rescale() must see the sums so far.
    template <int COUNT> __device__ __forceinline__ void weigh(float (&s)[COUNT])
    {
        float most[4] = {s[0], s[1], s[2], s[3]};
        UNROLL for (int i = 4; i < COUNT; i++) most[i % 4] = fmaxf(most[i % 4], s[i]);
        const float greatest[2] = {fmaxf(most[0], most[1]), fmaxf(most[2], most[3])};
        has_leapt = __any_sync(
            ~0u, fmaxf(greatest[0] - bases[0], greatest[1] - bases[1]) * to_power() > MOST_LAG);
        if (has_leapt)
            leap(greatest);
        // This branch also keeps the assembler from moving a later wait for wgmma above the work.
        const float base[2] = {usable(bases[0]), usable(bases[1])};
        if (is_far) {
            UNROLL for (int i = 0; i < COUNT; i++) totals[i / 2 % 2] += s[i] =
                quick_exp2((s[i] - base[i / 2 % 2]) * to_power());
            return;
        }
        UNROLL for (int i = 0; i < COUNT; i++) totals[i / 2 % 2] += s[i] =
            quick_exp2(fmaf(s[i], to_power(), base[i / 2 % 2] * -to_power()));
    }

    template <int COUNT> __device__ __forceinline__ void rescale(float (&sums)[COUNT]) const
    {
        if (has_leapt)
            UNROLL for (int i = 0; i < COUNT; i++) sums[i] *= shrink[i / 2 % 2];
    }

    // For SPLITS sets of THREADS threads that took different keys for the same rows. It leaves the
    // whole sums with the first.
    template <int SPLITS, int THREADS, int COUNT>
    __device__ __forceinline__ void join(float4 *parts, float (&sums)[COUNT])
    {
        const int split = threadIdx.x / THREADS;
        auto part = [&](int of, int i) -> float4 & {
            return parts[((of - 1) * (COUNT / 4 + 1) + i) * THREADS + threadIdx.x % THREADS];
        };
        __syncthreads();
        if (split > 0) {
            part(split, 0) = {bases[0], bases[1], totals[0], totals[1]};
            UNROLL for (int i = 0; i < COUNT; i += 4)
                part(split, 1 + i / 4) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
        }
        __syncthreads();
        if (split > 0)
            return;
        float base[2] = {bases[0], bases[1]};
        UNROLL for (int of = 1; of < SPLITS; of++)
        {
            base[0] = fmaxf(base[0], part(of, 0).x);
            base[1] = fmaxf(base[1], part(of, 0).y);
        }
        UNROLL for (int half = 0; half < 2; half++) totals[half] *= shrink[half] =
            ratio(bases[half], base[half]);
        has_leapt = true;
        rescale(sums);
        UNROLL for (int of = 1; of < SPLITS; of++)
        {
            const float4 head = part(of, 0);
            const float upper = ratio(head.x, base[0]), lower = ratio(head.y, base[1]);
            totals[0] = fmaf(head.z, upper, totals[0]);
            totals[1] = fmaf(head.w, lower, totals[1]);
            UNROLL for (int i = 0; i < COUNT; i += 4)
            {
                const float4 x = part(of, 1 + i / 4);
                sums[i] = fmaf(x.x, upper, sums[i]);
                sums[i + 1] = fmaf(x.y, upper, sums[i + 1]);
                sums[i + 2] = fmaf(x.z, lower, sums[i + 2]);
                sums[i + 3] = fmaf(x.w, lower, sums[i + 3]);
            }
        }
    }

    __device__ __forceinline__ float total(int half) const
    {
        const float pair = totals[half] + __shfl_xor_sync(~0u, totals[half], 1);
        return pair + __shfl_xor_sync(~0u, pair, 2);
    }
};
