// teams.cuh: which of a fused kernel's iterations a thread takes, and how the threads that share a
// row combine their values. source/threads.h describes the layouts.
#pragma once

#include "call.h"
#include "elements.cuh"

// The packet that a thread takes, where threads go down a tile's lines before they go along them.
// The last tile is narrower if RUN does not divide PACKETS.
template <int RUN, int LINES, int PACKETS> DEVICE uint32 place_in_tiles(uint32 thread)
{
    constexpr int REST = PACKETS % RUN, WHOLE = PACKETS - REST;
    const uint32 own = thread % (LINES * PACKETS), start = thread - own;
    if constexpr (REST > 0) {
        if (own >= LINES * WHOLE)
            return start + (own - LINES * WHOLE) / REST * PACKETS + WHOLE +
                   (own - LINES * WHOLE) % REST;
    }
    return start + own / RUN % LINES * PACKETS + own / (RUN * LINES) * RUN + own % RUN;
}

template <class T> DEVICE T from_lane(uint32 mask, T x, int lane)
{
    if constexpr (sizeof(T) == 8)
        return bits_as<T>(__shfl_sync(mask, bits_as<uint64>(x), lane));
    else
        return bits_as<T>(__shfl_sync(mask, bits_as<uint32>(x), lane));
}

constexpr int TEAM_BYTES_PER_WARP = 256;

DEVICE char *team_memory()
{
    __shared__ __align__(16) char memory[BLOCK_THREADS / 32 * TEAM_BYTES_PER_WARP];
    return memory;
}

// All three are powers of two. A team of several warps needs a block of BLOCK_THREADS.
template <int LANES, int ROWS = 1, int RUN = 1> struct Team {
    static constexpr int THREADS = LANES * ROWS, IN_WARP = THREADS < 32 ? THREADS : 32;

    DEVICE uint32 lane(uint32 thread)
    {
        return thread % THREADS / (RUN * ROWS) * RUN + thread % RUN;
    }

    DEVICE uint32 row(uint32 thread)
    {
        return thread / THREADS * ROWS + thread / RUN % ROWS;
    }

    // The team's threads in this warp.
    DEVICE uint32 mask()
    {
        return 0xffffffffu >> (32 - IN_WARP) << (threadIdx.x % 32 & -IN_WARP);
    }

    // The block's other teams may have no work. A barrier that is named by a register would count
    // as sixteen, and let fewer blocks fit.
    template <int TEAM = 0> DEVICE void sync()
    {
        if constexpr ((TEAM + 1) * THREADS < BLOCK_THREADS) {
            if (threadIdx.x / THREADS != TEAM)
                return sync<TEAM + 1>();
        }
        asm volatile("bar.sync %0, %1;" ::"n"(TEAM + 1), "n"(THREADS) : "memory");
    }

    // Each of the values belongs to a row of its own. All of that row's lanes get its result.
    template <int V, class T, class Op> DEVICE void combine_columns(T (&values)[V], Op op)
    {
        const int own = threadIdx.x % 32;

        UNROLL for (int apart = IN_WARP / 2; apart > 0; apart /= 2)
        {
            UNROLL for (int v = 0; v < V && (apart < RUN || apart >= RUN * ROWS); v++) values[v] =
                op(values[v], from_lane(mask(), values[v], own ^ apart));
        }
        if constexpr (THREADS > 32) {
            static_assert(ROWS * V * sizeof(T) <= TEAM_BYTES_PER_WARP);
            auto of_warp = [](int warp) {
                return reinterpret_cast<T *>(team_memory() + warp * TEAM_BYTES_PER_WARP) +
                       threadIdx.x / RUN % ROWS * V;
            };
            const int first = threadIdx.x / THREADS * (THREADS / 32);
            sync();
            if (own < RUN * ROWS && own % RUN == 0)
                UNROLL for (int v = 0; v < V; v++) of_warp(threadIdx.x / 32)[v] = values[v];
            sync();
            UNROLL for (int v = 0; v < V; v++) values[v] = of_warp(first)[v];
            UNROLL for (int warp = 1; warp < THREADS / 32; warp++)
            {
                UNROLL for (int v = 0; v < V; v++) values[v] =
                    op(values[v], of_warp(first + warp)[v]);
            }
        }
    }

    // Likewise, where the values belong to one row.
    template <int V, class T, class Op> DEVICE void combine_row(T (&values)[V], Op op)
    {
        T x[1] = {values[0]};
        UNROLL for (int v = 1; v < V; v++) x[0] = op(x[0], values[v]);
        combine_columns(x, op);
        UNROLL for (int v = 0; v < V; v++) values[v] = x[0];
    }
};

#define COMBINER(name) [](auto x, auto y) { return op_##name(x, y); }
