// service.cuh: the kernels that belong to no plan. They fill and compare arrays for the autotuner,
// move units between their own addresses and a batch, and decide whether a loop goes on.
#pragma once

#include "instructions.cuh"

#define FOR_ELEMENTS(i, count)                                                     \
    for (uint64 i = uint64(blockIdx.x) * BLOCK_THREADS + threadIdx.x; i < (count); \
         i += gridDim.x * BLOCK_THREADS)

// Floats get a random sign, so that sums of products are exact. Integers get 0 or 1, or
// anything below a larger scale.
DEVICE void fill_array(void *array, const array_call &a)
{
    FOR_ELEMENTS(i, a.count)
    {
        const uint64 random = scramble(i * 0x9e3779b97f4a7c15 + a.seed), bit = random >> 63;
        const float x = bit ? a.scale : -a.scale;
        const uint64 bits = a.kind == ARRAY_FLOAT16    ? narrow<float16>(x).bits
                            : a.kind == ARRAY_BFLOAT16 ? narrow<bfloat16>(x).bits
                            : a.kind == ARRAY_FLOAT32  ? __float_as_uint(x)
                            : a.kind == ARRAY_FLOAT64  ? bits_as<uint64>(double(x))
                            : a.scale > 2              ? uint32(random) % uint32(a.scale)
                                                       : bit;
        store_bits(array, i, a.element_bytes, bits);
    }
}

DEVICE float element_of(const void *array, uint64 i, int kind)
{
    return kind == ARRAY_FLOAT16    ? widen(static_cast<const float16 *>(array)[i])
           : kind == ARRAY_BFLOAT16 ? widen(static_cast<const bfloat16 *>(array)[i])
           : kind == ARRAY_FLOAT32  ? static_cast<const float *>(array)[i]
           : kind == ARRAY_FLOAT64  ? float(static_cast<const double *>(array)[i])
                                    : static_cast<const uint8 *>(array)[i];
}

DEVICE void measure_array(const void *expected, comparison *result, const array_call &a)
{
    float squares[1] = {};
    FOR_ELEMENTS(i, a.count)
    {
        const float y = element_of(expected, i, a.kind);
        squares[0] += fabsf(y) < 1e12f ? y * y : 0;
    }
    Team<BLOCK_THREADS>::combine_row(squares, COMBINER(add));
    if (threadIdx.x == 0)
        atomicAdd(&result->squares, squares[0]);
}

// Integers are compared as bytes.
DEVICE void compare_arrays(const void *got, const void *expected, comparison *result,
                           const array_call &a)
{
    const float slack = a.absolute + a.of_spread * sqrtf(result->squares / a.count);
    uint32 mismatches = 0;
    FOR_ELEMENTS(i, a.count)
    {
        const float x = element_of(got, i, a.kind), y = element_of(expected, i, a.kind);
        mismatches += !(x == y || (x != x && y != y) ||
                        (isfinite(y) && fabsf(x - y) <= slack + a.relative * fabsf(y)));
    }
    if (mismatches)
        atomicAdd(&result->mismatches, mismatches);
}

// A block copies one unit's `a.count` bytes between the batch and the unit's own address, or its
// place in the port if it has none: inwards if `a.kind` is 0, and else outwards. `table` may be
// null.
DEVICE void move_unit(const call_header &call, char *const *table, char *port, char *batch,
                      const array_call &a)
{
    if (a.count == 0)
        return;
    char *own = table ? table[blockIdx.x] : nullptr, *in_batch = batch + blockIdx.x * a.count;
    if (a.kind && call.facts.faults && call.facts.faults[blockIdx.x])
        return;
    own = own ? own : port + blockIdx.x * a.count;
    char *to = a.kind ? own : in_batch;
    const char *from = a.kind ? in_batch : own;
    if ((uint64(to) | uint64(from) | a.count) % 16 == 0) {
#pragma unroll 8
        for (uint64 i = threadIdx.x; i < a.count / 16; i += BLOCK_THREADS)
            reinterpret_cast<uint4 *>(to)[i] = __ldg(reinterpret_cast<const uint4 *>(from) + i);
    } else {
        for (uint64 i = threadIdx.x; i < a.count; i += BLOCK_THREADS)
            to[i] = from[i];
    }
}

extern "C" __device__ void cudaGraphSetConditional(uint64 handle, uint32 value);

// One block runs before a loop and after each turn. `active` may be null.
DEVICE void steer_loop(const call_header &call, const uint8 *active, const loop_call &loop)
{
    stream_memory *stream = call.stream;
    const batch_facts facts = facts_of(call);
    const uint32 turn = loop.starts ? 0 : stream->turns[loop.depth] + 1;
    const bool is_late = __syncthreads_or(active && loop.fault &&
                                          clock_ns() - stream->started_ns > facts.time_left_ns);
    bool any = !active;
    for (uint32 unit = threadIdx.x; active && turn < loop.trips && unit < facts.units;
         unit += BLOCK_THREADS) {
        any |= active[unit];
        if (active[unit] && is_late)
            report_fault(call, unit, loop.fault);
    }
    any = __syncthreads_or(any);
    if (threadIdx.x == 0) {
        stream->turns[loop.depth] = turn;
        cudaGraphSetConditional(loop.condition, any && !is_late && turn < loop.trips);
    }
}
