// chain.cuh: runs a tile of units through dense layers and the kernels between them, in one launch.
//
// Activations stay in shared memory. In a cluster, every block holds all of them: each computes
// its share of a wide layer's columns and writes it to all, and repeats the cheap steps for itself.
#pragma once

#include "barriers.cuh"
#include "mma.cuh"

extern __shared__ __align__(16) char chain_memory[];

template <int BLOCKS> DEVICE void store_in_all_blocks(void *local, uint4 bytes)
{
    if constexpr (BLOCKS == 1) {
        *static_cast<uint4 *>(local) = bytes;
    } else {
        uint32 address = uint32(__cvta_generic_to_shared(local));
        UNROLL for (int rank = 0; rank < BLOCKS; rank++) asm volatile(
            "{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
            "  st.shared::cluster.v4.u32 [remote], {%2, %3, %4, %5}; }" ::"r"(address),
            "r"(rank), "r"(bytes.x), "r"(bytes.y), "r"(bytes.z), "r"(bytes.w) : "memory");
    }
}

template <int UNITS_, int CLUSTER_, int PITCH_> struct Tile {
    static constexpr int UNITS = UNITS_, CLUSTER = CLUSTER_, PITCH = PITCH_; // Bytes for a unit.
    uint32 first, count, rank;

    __device__ Tile(const call_header &call)
        : first(blockIdx.x / CLUSTER * UNITS), count(min(UNITS, call.facts.units - first)),
          rank(blockIdx.x % CLUSTER)
    {
    }

    template <class T> __device__ T *local(int offset_bytes, uint32 unit) const
    {
        return reinterpret_cast<T *>(chain_memory + (unit - first) * PITCH + offset_bytes);
    }

    __device__ float *partial_sums() const
    {
        return reinterpret_cast<float *>(chain_memory + UNITS * PITCH);
    }

    template <uint32 THREADS, class Work> __device__ __forceinline__ void run(Work work) const
    {
        // The count of rounds is constant, since working it out would cost more than a small step.
        constexpr uint32 ROUNDS = (UNITS * THREADS + CHAIN_THREADS - 1) / CHAIN_THREADS;
#pragma unroll 1
        for (uint32 round = 0; round < ROUNDS; round++) {
            const uint32 index = round * CHAIN_THREADS + threadIdx.x;
            if (index >= count * THREADS)
                break;
            work(first + index / THREADS, index % THREADS);
        }
    }

    // Likewise, but each unit is left to one block of the cluster. Inputs may lie across the bus,
    // and should be read once.
    template <uint32 THREADS, class Work> __device__ __forceinline__ void run_once(Work work) const
    {
        uint32 own = (count + CLUSTER - 1 - rank) / CLUSTER;
        for (uint32 index = threadIdx.x; index < own * THREADS; index += CHAIN_THREADS)
            work(first + index / THREADS * CLUSTER + rank, index % THREADS);
    }

    // Gives all blocks the first BYTES of what run_once() has left in each.
    template <uint32 BYTES> __device__ __forceinline__ void share() const
    {
        __syncthreads();
        cluster_wait<CLUSTER>();
        run_once<BYTES / 16>([&](uint32 unit, uint32 thread) {
            uint4 *at = local<uint4>(0, unit) + thread;
            store_in_all_blocks<CLUSTER>(at, *at);
        });
        __syncwarp();
        cluster_arrive<CLUSTER>();
        cluster_wait<CLUSTER>();
    }
};

// Starts to bring BYTES of each unit into L1, for the next turn of a loop. `prefetch` stops at L2,
// so this copies a word of each sector into the first unit's padding.
template <uint32 BYTES, class Tile, class Address>
DEVICE void touch(const Tile &tile, Address address)
{
    constexpr uint32 SECTORS = (BYTES + 31) / 32;
    // The last warps have the least else to do.
    const uint32 index = CHAIN_THREADS - 1 - threadIdx.x, unit = tile.first + index / SECTORS,
                 thread = index % SECTORS;
    if (index < tile.count * SECTORS) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                         shared_address(chain_memory + Tile::PITCH - 64 + thread % 16 * 4)),
                     "l"((uint64(address(unit)) & ~3ull) + 32 * thread));
    }
}

// Copies a unit's COUNT elements into or out of shared memory.
template <uint32 COUNT, class Tile, class To, class From>
DEVICE void transfer(const Tile &tile, To to, From from)
{
    using T = decltype(read(from(0), true));
    constexpr uint32 V = COUNT * sizeof(T) % 16 == 0 ? 16 / sizeof(T) : 1;
    tile.template run<COUNT / V>([&](uint32 unit, uint32 thread) {
        reinterpret_cast<Packet<T, V> *>(to(unit))[thread] =
            read_packet<V>(from(unit) + thread * V, true);
    });
}

// A layer of N columns over K inputs, spread over BLOCKS blocks. A warp takes 16 columns and one
// of SPLITS stretches of k. The weights are the 16-row operand, so that 8 units fill the other.
// In a loop, a thread KEEPS up to 64 registers of weights from turn to turn.
template <class T, bool TENSOR_CORES, int N, int K, int BLOCKS, int SPLITS, bool RELU, bool KEEPS>
struct Dense {
    static constexpr int V = 16 / sizeof(T), ROUND = 4 * V; // Along k: for a lane, and a warp.
    static constexpr int ROUNDS = ((K + ROUND - 1) / ROUND + SPLITS - 1) / SPLITS;
    static constexpr int STRIPS = ((N + 15) / 16 + BLOCKS - 1) / BLOCKS, COLUMNS = 16 * STRIPS;
    static constexpr int SUMS_PITCH = COLUMNS + 4;

    static constexpr int PACKETS = COLUMNS / V, AT_ONCE = CHAIN_THREADS / PACKETS;
    static constexpr int TASKS = STRIPS * SPLITS, WARPS = CHAIN_THREADS / 32,
                         OWN_TASKS = (TASKS + WARPS - 1) / WARPS;
    static constexpr bool KEEPS_ALL = KEEPS && OWN_TASKS * ROUNDS <= 8;
    static constexpr int EARLY = ROUNDS <= (KEEPS ? 8 : 4) ? ROUNDS : 4,
                         EARLY_TASKS = KEEPS_ALL ? OWN_TASKS : 1;
    static constexpr int STREAMED = EARLY > 4 ? 2 : EARLY; // Rounds that are fetched at once.

    // What a thread needs first. It is fetched while the layer before runs.
    struct Start {
        const T *weights;
        uint4 rows[EARLY_TASKS][EARLY][2], biases;
    };

    DEVICE int first_column(uint32 rank)
    {
        return BLOCKS > 1 ? rank * COLUMNS : 0;
    }

    DEVICE int k_of(int task, int round)
    {
        return (task / STRIPS * ROUNDS + round) * ROUND + threadIdx.x % 4 * V;
    }

    DEVICE void fetch_rows(uint4 (&rows)[2], const T *weights, uint32 rank, int task, int round)
    {
        int k = k_of(task, round);
        UNROLL for (int i = 0; i < 2; i++)
        {
            int column = first_column(rank) + task % STRIPS * 16 + threadIdx.x % 32 / 4 + 8 * i;
            rows[i] = k < K && column < N ? fetch_early(weights + column * K + k) : uint4{};
        }
    }

    // `bias` may be null.
    DEVICE Start fetch(uint32 rank, const T *weights, const T *bias)
    {
        Start start = {weights};
        UNROLL for (int i = 0; i < EARLY_TASKS * EARLY; i++)
            fetch_rows(start.rows[i / EARLY][i % EARLY], weights, rank,
                       i / EARLY * WARPS + threadIdx.x / 32, i % EARLY);
        int column = first_column(rank) + threadIdx.x % PACKETS * V;
        start.biases = bias && column < N ? fetch_early(bias + column) : uint4{};
        return start;
    }

    // Leaves a strip's sums for each unit at sums[unit * SUMS_PITCH].
    template <bool FIRST, class Tile, class Left>
    DEVICE void multiply(const Tile &tile, const Start &start, int early, Left left, int task,
                         float *sums)
    {
        constexpr int GROUPS = TENSOR_CORES ? (Tile::UNITS + 7) / 8 : Tile::UNITS;
        int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
        // A product waits for the one before it in the same sums, so a lone group has several.
        constexpr int SETS = TENSOR_CORES && GROUPS == 1 && FIRST ? STREAMED : 1;
        float sets[SETS][GROUPS][4] = {}, (&totals)[GROUPS][4] = sets[0];
        auto add = [&](const uint4(&rows)[2], int k, int set) {
            UNROLL for (int i = 0; i < GROUPS; i++)
            {
                uint32 unit = TENSOR_CORES ? 8 * i + group : i;
                uint4 x =
                    load_or_zero<uint4>(left(tile.first + unit) + k, k < K && unit < tile.count);
                if constexpr (TENSOR_CORES) {
                    mma<T>(sets[set % SETS][i], rows[0], rows[1], x);
                } else if (unit < tile.count) {
                    totals[i][0] = dot(bits_as<float4>(rows[0]), bits_as<float4>(x), totals[i][0]);
                    totals[i][2] = dot(bits_as<float4>(rows[1]), bits_as<float4>(x), totals[i][2]);
                }
            }
        };
        UNROLL for (int round = 0; round < (FIRST ? EARLY : 0); round++)
            add(start.rows[early][round], k_of(task, round), round);
#pragma unroll 1
        for (int round = FIRST ? EARLY : 0; round < ROUNDS; round += STREAMED) {
            uint4 rows[STREAMED][2] = {};
            UNROLL for (int i = 0; i < STREAMED && round + i < ROUNDS; i++)
                fetch_rows(rows[i], start.weights, tile.rank, task, round + i);
            UNROLL for (int i = 0; i < STREAMED && round + i < ROUNDS; i++)
                add(rows[i], k_of(task, round + i), i);
        }
        sums += task / STRIPS * Tile::UNITS * SUMS_PITCH + task % STRIPS * 16;
        UNROLL for (int i = 0; i < GROUPS; i++)
        {
            UNROLL for (int j = 0; j < 4; j += TENSOR_CORES ? 1 : 2)
            {
                float total = totals[i][j];
                UNROLL for (int set = 1; set < SETS; set++) total += sets[set][i][j];
                if constexpr (!TENSOR_CORES) {
                    total += __shfl_xor_sync(~0u, total, 1);
                    total += __shfl_xor_sync(~0u, total, 2);
                }
                int unit = TENSOR_CORES ? 8 * i + 2 * member + j % 2 : i;
                if (TENSOR_CORES ? unit < Tile::UNITS : member == 0)
                    sums[unit * SUMS_PITCH + group + j / 2 * 8] = total;
            }
        }
    }

    // left, addend and out give a unit's address. What `addend` gives may be null.
    template <class Tile, class Left, class Addend, class Out>
    DEVICE void run(const Tile &tile, const Start &start, Left left, Addend addend, Out out)
    {
        int packet = threadIdx.x % PACKETS * V, column = first_column(tile.rank) + packet;
        bool finishes = column < N && threadIdx.x / PACKETS < AT_ONCE;
        float *sums = tile.partial_sums();

        // No block writes to another until that one is done with what lay there.
        cluster_arrive<BLOCKS>();
        UNROLL for (int i = 0; i < EARLY_TASKS; i++)
        {
            if (i * WARPS + threadIdx.x / 32 < TASKS)
                multiply<true>(tile, start, i, left, i * WARPS + threadIdx.x / 32, sums);
        }
        for (int task = EARLY_TASKS * WARPS + threadIdx.x / 32;
             OWN_TASKS > EARLY_TASKS && task < TASKS; task += WARPS)
            multiply<false>(tile, start, 0, left, task, sums);
        __syncthreads();
        cluster_wait<BLOCKS>();

        for (uint32 unit = threadIdx.x / PACKETS; finishes && unit < tile.count; unit += AT_ONCE) {
            float totals[V], part[V];
            const T *added = addend(tile.first + unit);
            load_packet(totals, added + column, added != nullptr);
            UNROLL for (int split = 0; split < SPLITS; split++)
            {
                load_packet(part, sums + (split * Tile::UNITS + unit) * SUMS_PITCH + packet, true);
                EACH totals[v] += part[v];
            }
            Packet<T, V> result = bits_as<Packet<T, V>>(start.biases);
            EACH totals[v] += widen(result.elements[v]);
            EACH result.elements[v] = narrow<T>(RELU ? op_relu(totals[v]) : totals[v]);
            store_in_all_blocks<BLOCKS>(out(tile.first + unit) + column, bits_as<uint4>(result));
        }
        __syncwarp();
        cluster_arrive<BLOCKS>();
        cluster_wait<BLOCKS>();
    }
};
