// chain.cuh: runs a tile of units through dense layers and the kernels between them, in one launch.
//
// Activations stay in shared memory. In a cluster, every block holds all of them: each computes
// its share of a wide layer's columns and writes it to all, and repeats the cheap steps for itself.
#pragma once

#include "mma.cuh"
#include "points.cuh"

extern __shared__ __align__(16) char chain_memory[];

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
        for (uint32 index = threadIdx.x; index < count * THREADS; index += CHAIN_THREADS)
            work(first + index / THREADS, index % THREADS);
    }
};

template <int BLOCKS> DEVICE void cluster_arrive()
{
    if constexpr (BLOCKS > 1)
        asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}

template <int BLOCKS> DEVICE void cluster_wait()
{
    if constexpr (BLOCKS > 1)
        asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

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

DEVICE uint4 load_or_zero(const void *at, bool inside)
{
    return inside ? *static_cast<const uint4 *>(at) : uint4{};
}

DEVICE float dot(uint4 a, uint4 b, float sum)
{
    float4 x = bits_as<float4>(a), y = bits_as<float4>(b);
    return fmaf(x.x, y.x, fmaf(x.y, y.y, fmaf(x.z, y.z, fmaf(x.w, y.w, sum))));
}

// A layer of N columns over K inputs, spread over BLOCKS blocks. A warp takes 16 columns and one
// of SPLITS stretches of k. The weights are the 16-row operand, so that 8 units fill the other.
template <class T, bool TENSOR_CORES, int N, int K, int BLOCKS, int SPLITS, bool RELU>
struct Dense {
    static constexpr int V = 16 / sizeof(T), ROUND = 4 * V; // Along k: for a lane, and a warp.
    static constexpr int ROUNDS = ((K + ROUND - 1) / ROUND + SPLITS - 1) / SPLITS;
    static constexpr int STRIPS = ((N + 15) / 16 + BLOCKS - 1) / BLOCKS, COLUMNS = 16 * STRIPS;
    static constexpr int SUMS_PITCH = COLUMNS + 4;

    // Leaves the sums for column + group, and 8 further, at sums[unit * SUMS_PITCH].
    template <class Tile, class Left>
    DEVICE void multiply(const Tile &tile, const T *weights, Left left, int column, int split,
                         float *sums)
    {
        constexpr int GROUPS = TENSOR_CORES ? Tile::UNITS / 8 : Tile::UNITS;
        int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
        float totals[GROUPS][4] = {};
        weights += (column + group) * K;
#pragma unroll 4
        for (int round = 0; round < ROUNDS; round++) {
            int k = (split * ROUNDS + round) * ROUND + member * V;
            uint4 upper = load_or_zero(weights + k, k < K && column + group < N);
            uint4 lower = load_or_zero(weights + 8 * K + k, k < K && column + group + 8 < N);
            UNROLL for (int i = 0; i < GROUPS; i++)
            {
                uint32 unit = TENSOR_CORES ? 8 * i + group : i;
                uint4 x = load_or_zero(left(tile.first + unit) + k, k < K && unit < tile.count);
                if constexpr (TENSOR_CORES) {
                    mma<T>(totals[i], upper, lower, x);
                } else {
                    totals[i][0] = dot(upper, x, totals[i][0]);
                    totals[i][2] = dot(lower, x, totals[i][2]);
                }
            }
        }
        UNROLL for (int i = 0; i < GROUPS; i++)
        {
            UNROLL for (int j = 0; j < 4; j += TENSOR_CORES ? 1 : 2)
            {
                float total = totals[i][j];
                if constexpr (!TENSOR_CORES) {
                    total += __shfl_xor_sync(~0u, total, 1);
                    total += __shfl_xor_sync(~0u, total, 2);
                }
                int unit = TENSOR_CORES ? 8 * i + 2 * member + j % 2 : i;
                if (TENSOR_CORES || member == 0)
                    sums[unit * SUMS_PITCH + group + j / 2 * 8] = total;
            }
        }
    }

    // left, addend and out give a unit's address. `bias`, and what `addend` gives, may be null.
    template <class Tile, class Left, class Addend, class Out>
    DEVICE void run(const Tile &tile, const T *weights, const T *bias, Left left, Addend addend,
                    Out out)
    {
        constexpr int PACKETS = COLUMNS / V, AT_ONCE = CHAIN_THREADS / PACKETS;
        int first_column = BLOCKS > 1 ? tile.rank * COLUMNS : 0;
        int packet = threadIdx.x % PACKETS * V, column = first_column + packet;
        bool finishes = column < N && threadIdx.x / PACKETS < AT_ONCE;
        float biases[V], *sums = tile.partial_sums();
        load_packet(biases, bias + column, finishes && bias);

        // No block writes to another until that one is done with what lay there.
        cluster_arrive<BLOCKS>();
        for (int task = threadIdx.x / 32; task < STRIPS * SPLITS; task += CHAIN_THREADS / 32) {
            int strip = task % STRIPS * 16, split = task / STRIPS;
            multiply(tile, weights, left, first_column + strip, split,
                     sums + split * Tile::UNITS * SUMS_PITCH + strip);
        }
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
            Packet<T, V> result;
            EACH result.elements[v] =
                narrow<T>(RELU ? op_relu(totals[v] + biases[v]) : totals[v] + biases[v]);
            store_in_all_blocks<BLOCKS>(out(tile.first + unit) + column, bits_as<uint4>(result));
        }
        __syncwarp();
        cluster_arrive<BLOCKS>();
        cluster_wait<BLOCKS>();
    }
};
