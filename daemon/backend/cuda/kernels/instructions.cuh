// instructions.cuh: what the instructions of a fused kernel do. A thread computes V iterations at
// once, so every value is an array.
#pragma once

#include "frame.cuh"

#define EACH UNROLL for (int v = 0; v < V; v++)

template <class T, int V> struct alignas(V * sizeof(T) < 16 ? V * sizeof(T) : 16) Packet {
    T elements[V];
};

template <int V, class T> DEVICE void load_packet(Wide<T> (&values)[V], const T *at, bool inside)
{
    Packet<T, V> packet = {};
    if (inside)
        packet = *reinterpret_cast<const Packet<T, V> *>(at);
    EACH values[v] = widen(packet.elements[v]);
}

template <int V, class T> DEVICE void store_packet(T *at, const Wide<T> (&values)[V])
{
    Packet<T, V> packet;
    EACH packet.elements[v] = narrow<T>(values[v]);
    *reinterpret_cast<Packet<T, V> *>(at) = packet;
}

template <class T> DEVICE Wide<T> load(const T *at, bool inside)
{
    return inside ? widen(*at) : Wide<T>(0);
}

template <class T> DEVICE void store(T *at, Wide<T> value)
{
    *at = narrow<T>(value);
}

template <class T> DEVICE T load_or_zero(const void *at, bool inside)
{
    return inside ? *static_cast<const T *>(at) : T{};
}

// Reads 16 bytes of a weight here, although they are used much later.
DEVICE uint4 fetch_early(const void *at)
{
    uint4 x;
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "l"(at));
    return x;
}

DEVICE float dot(float4 x, float4 y, float sum)
{
    return fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, fmaf(x.x, y.x, sum))));
}

// Counts a negative index from the end. False, with the fault reported, if it is out of range.
DEVICE bool resolve_index(const call_header &call, uint32 unit, uint32 fault, int64 &index,
                          int64 size)
{
    index += index < 0 ? size : 0;
    if (uint64(index) >= uint64(size))
        report_fault(call, unit, fault);
    return uint64(index) < uint64(size);
}

template <class T>
DEVICE Wide<T> gather(const call_header &call, uint32 unit, uint32 fault, int64 index, int64 size,
                      int64 stride, const T *at, bool inside)
{
    inside = inside && resolve_index(call, unit, fault, index, size);
    return load(at + (inside ? index * stride : 0), inside);
}

DEVICE uint64 scramble(uint64 x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

DEVICE float draw_uniform(const call_header &call, uint32 unit, uint64 draw, uint64 index)
{
    uint64 stream = scramble(scramble(facts_of(call).seed) + (draw << 32 | unit));
    return (float(scramble(stream + index * 0x9e3779b97f4a7c15) >> 41) + 0.5f) * 0x1p-23f;
}

template <class T> DEVICE T from_lane(uint32 mask, T x, int lane)
{
    if constexpr (sizeof(T) == 8)
        return bits_as<T>(__shfl_sync(mask, bits_as<uint64>(x), lane));
    else
        return bits_as<T>(__shfl_sync(mask, bits_as<uint32>(x), lane));
}

// Combines the values of the LANES neighbouring threads that share a row, and gives all of them
// the result. LANES is a power of two up to 32, or the whole block.
template <int LANES, int V, class T, class Op> DEVICE void combine_row(T (&values)[V], Op op)
{
    constexpr int IN_WARP = LANES < 32 ? LANES : 32;
    int lane = threadIdx.x % 32;
    uint32 mask = 0xffffffffu >> (32 - IN_WARP) << (lane & -IN_WARP);
    T x = values[0];
    UNROLL for (int v = 1; v < V; v++) x = op(x, values[v]);
    UNROLL for (int apart = IN_WARP / 2; apart > 0; apart /= 2) x =
        op(x, from_lane(mask, x, lane ^ apart));
    if constexpr (LANES > 32) {
        __shared__ T of_warp[LANES / 32];
        __syncthreads();
        of_warp[threadIdx.x / 32] = x;
        __syncthreads();
        x = of_warp[0];
        UNROLL for (int warp = 1; warp < LANES / 32; warp++) x = op(x, of_warp[warp]);
    }
    EACH values[v] = x;
}
