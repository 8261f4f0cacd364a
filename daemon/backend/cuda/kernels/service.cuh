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

DEVICE void move_part(const call_header &call, const move_call &all)
{
    if (all.count == 0)
        return;
    int which = 0;
    while (which + 1 < all.count && blockIdx.x >= all.moves[which].end_block)
        which++;
    const move &m = all.moves[which];
    if (blockIdx.x >= m.end_block)
        return;
    const uint32 block = blockIdx.x - (which ? all.moves[which - 1].end_block : 0);
    const uint32 unit = block / m.unit_parts;
    const uint64 start = uint64(block % m.unit_parts) * MOVE_PART_BYTES;
    const uint32 bytes = min(m.unit_bytes - start, uint64(MOVE_PART_BYTES));
    // Both of these cross the bus, and so are asked for together.
    char *own = m.table ? m.table[unit] : nullptr;
    const uint32 fault = all.is_outwards && call.facts.faults ? call.facts.faults[unit] : 0;
    asm volatile("" : "+l"(own));
    if (fault)
        return;
    own = (own ? own : m.port + unit * m.unit_bytes) + start;
    char *in_batch = m.batch + unit * m.unit_bytes + start;
    char *to = all.is_outwards ? own : in_batch;
    const char *from = all.is_outwards ? in_batch : own;

    constexpr int PACKETS = MOVE_PART_BYTES / 16 / BLOCK_THREADS;
    const uint32 whole = (uint64(to) | uint64(from)) % 16 == 0 ? bytes / 16 : 0;
    uint4 packets[PACKETS];
    UNROLL for (int i = 0, at = threadIdx.x; i < PACKETS; i++, at += BLOCK_THREADS) packets[i] =
        load_or_zero<uint4>(from + 16 * at, at < whole);
    UNROLL for (int i = 0, at = threadIdx.x; i < PACKETS; i++, at += BLOCK_THREADS)
    {
        if (at < whole)
            reinterpret_cast<uint4 *>(to)[at] = packets[i];
    }
    for (uint32 i = 16 * whole + threadIdx.x; i < bytes; i += BLOCK_THREADS)
        to[i] = from[i];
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
