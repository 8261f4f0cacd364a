// recurrence.cuh: runs a recurrent layer's whole loop with its weights in registers.
//
// LANES threads share one element of the state. They hold the weights of all its gates, and each
// then updates it for some of the block's units, so the state stays in registers too. A turn's only
// barrier is where the product's operand is exchanged, within a block or a cluster of them.
#pragma once

#include "barriers.cuh"
#include "mma.cuh"

extern __shared__ __align__(16) char recurrence_memory[];

// The product has GATES times HIDDEN columns over K inputs. Half types use tensor cores, and LANES
// is then 4. The weights of KEPT rounds are in registers, and any others in shared memory. The
// clusters take turns among LOOPS loops.
template <class T, int HIDDEN, int GATES, int K, int LANES, int KEPT, int UNITS, int CLUSTER,
          int LOOPS>
struct Recurrence {
    static constexpr int V = 16 / sizeof(T), ROUND = LANES * V, ROUNDS = (K + ROUND - 1) / ROUND;
    static constexpr int OWN = (UNITS + LANES - 1) / LANES; // A thread's units.
    static constexpr int PITCH = (ROUNDS * ROUND * sizeof(T) + 127) / 128 * 128 + 64;

    // The shuffle keeps the compiler from reading threadIdx again in every turn, which is slow.
    const uint32 thread = __shfl_sync(~0u, threadIdx.x, threadIdx.x % 32);
    const uint32 member = thread % LANES, first = blockIdx.x / (CLUSTER * LOOPS) * UNITS;
    const uint32 element = (blockIdx.x % CLUSTER * blockDim.x + thread) / LANES;
    uint32 count;
    uint4 kept[GATES][KEPT];
    float biases[GATES];

    // The operands of even and odd turns, and then a barrier for each.
    DEVICE char *operands(int turn)
    {
        return recurrence_memory + (turn & 1) * UNITS * PITCH;
    }

    DEVICE uint32 barrier(int turn)
    {
        return shared_address(recurrence_memory + 2 * UNITS * PITCH) + (turn & 1) * 8;
    }

    __device__ __forceinline__ uint4 &spilled(int gate, int round) const
    {
        uint4 *start = reinterpret_cast<uint4 *>(recurrence_memory + 2 * UNITS * PITCH + 128);
        return start[(thread / 32 * (ROUNDS - KEPT) * GATES + (round - KEPT) * GATES + gate) * 32 +
                     thread % 32];
    }

    __device__ __forceinline__ uint4 weights(int gate, int round) const
    {
        return gate == GATES ? uint4{} : round < KEPT ? kept[gate][round] : spilled(gate, round);
    }

    // `bias` may be null.
    __device__ __forceinline__ Recurrence(const call_header &call, const T *right, const T *bias)
        : count(min(UNITS, call.facts.units - first))
    {
        UNROLL for (int gate = 0; gate < GATES; gate++)
        {
            const int column = gate * HIDDEN + element;
            biases[gate] = load(bias + column, bias && element < HIDDEN);
            UNROLL for (int round = 0; round < ROUNDS; round++)
            {
                const int k = round * ROUND + member * V;
                const uint4 packet =
                    element < HIDDEN && k < K ? fetch_early(right + column * K + k) : uint4{};
                if (round < KEPT)
                    kept[gate][round] = packet;
                else
                    spilled(gate, round) = packet;
            }
        }
        for (int i = threadIdx.x; i < 2 * UNITS * PITCH / 16; i += blockDim.x)
            reinterpret_cast<uint4 *>(recurrence_memory)[i] = {};
        if constexpr (CLUSTER > 1) {
            if (threadIdx.x < 2)
                barrier_init(barrier(threadIdx.x), 1);
            asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        }
        __syncthreads();
        cluster_arrive<CLUSTER>();
        cluster_wait<CLUSTER>();
    }

    // In a cluster, nobody would wait for a warp that has nothing to send, so it must leave.
    __device__ __forceinline__ bool is_spare() const
    {
        return CLUSTER > 1 && element - threadIdx.x % 32 / LANES >= K;
    }

    // Calls work(i, unit) for the thread's units, if its element is among the first LIMIT.
    template <int LIMIT, class Work> __device__ __forceinline__ void each(Work work) const
    {
        UNROLL for (int i = 0; i < OWN; i++)
        {
            if (element < LIMIT && member + i * LANES < count)
                work(i, first + member + i * LANES);
        }
    }

    // A block can be at most a turn ahead of another, so two sets of operands are enough.
    template <int SLOTS>
    __device__ __forceinline__ void exchange(int turn, const Packet<T, 1> (&left)[OWN][SLOTS]) const
    {
        UNROLL for (int i = 0; i < OWN; i++)
        {
            T *at = reinterpret_cast<T *>(operands(turn) + (member + i * LANES) * PITCH) + element;
            const bool sends = element < K && member + i * LANES < UNITS;
            if constexpr (CLUSTER == 1) {
                if (sends)
                    *at = left[i][0].elements[0];
            } else {
                uint32 word = bits_as<uint32>(left[i][0]);
                if (sizeof(T) == 2)
                    word |= __shfl_down_sync(~0u, word, LANES) << 16;
                UNROLL for (int rank = 0; rank < CLUSTER; rank++)
                {
                    if (sends && element * sizeof(T) % 4 == 0)
                        asm volatile("{ .reg .u32 to, full; mapa.shared::cluster.u32 to, %0, %3;"
                                     "  mapa.shared::cluster.u32 full, %1, %3;"
                                     "  st.async.shared::cluster.mbarrier::complete_tx::bytes.u32"
                                     "  [to], %2, [full]; }" ::"r"(shared_address(at)),
                                     "r"(barrier(turn)), "r"(word), "r"(rank)
                                     : "memory");
                }
            }
        }
        if constexpr (CLUSTER == 1) {
            __syncthreads();
        } else {
            if (thread == 0)
                barrier_expect(barrier(turn), UNITS * K * sizeof(T));
            barrier_wait(barrier(turn), turn >> 1 & 1);
            __syncwarp();
        }
    }

    __device__ __forceinline__ uint4 operand(int turn, uint32 unit, int round) const
    {
        return load_or_zero<uint4>(operands(turn) + unit * PITCH + (round * LANES + member) * 16,
                                   unit < UNITS);
    }

    // A tile's rows are two gates of 8 elements, and its columns are 8 units.
    __device__ __forceinline__ void on_tensor_cores(int turn, float (&sums)[OWN][GATES]) const
    {
        constexpr int PAIRS = (GATES + 1) / 2;
        const uint32 group = thread % 32 / 4;
        UNROLL for (int own = 0; own < OWN; own += 2)
        {
            // A product waits for the one before it in the same sums, so there are two of those.
            float tiles[2][PAIRS][4] = {};
            UNROLL for (int round = 0; round < ROUNDS; round++)
            {
                const uint4 x = operand(turn, group / 2 + 4 * (own + group % 2), round);
                UNROLL for (int pair = 0; pair < PAIRS; pair++)
                    mma<T>(tiles[round % 2][pair], weights(2 * pair, round),
                           weights(2 * pair + 1, round), x);
            }
            UNROLL for (int i = 0; i < 2 * GATES; i++)
            {
                if (own + i % 2 < OWN)
                    sums[own + i % 2][i / 2] = tiles[0][i / 4][i % 4] + tiles[1][i / 4][i % 4];
            }
        }
    }

    // Each exchange between lanes also halves the units that a lane keeps.
    __device__ __forceinline__ void in_floats(int turn, float (&sums)[OWN][GATES]) const
    {
        constexpr int AT_ONCE = UNITS < LANES ? UNITS : LANES;
        UNROLL for (int own = 0; own < OWN; own++)
        {
            float parts[GATES][AT_ONCE] = {};
            UNROLL for (int i = 0; i < ROUNDS * AT_ONCE; i++)
            {
                const int round = i / AT_ONCE, unit = i % AT_ONCE;
                const float4 x = bits_as<float4>(operand(turn, own * LANES + unit, round));
                UNROLL for (int gate = 0; gate < GATES; gate++) parts[gate][unit] =
                    dot(bits_as<float4>(weights(gate, round)), x, parts[gate][unit]);
            }
            UNROLL for (int gate = 0; gate < GATES; gate++)
            {
                float(&part)[AT_ONCE] = parts[gate];
                UNROLL for (int apart = 1; apart < AT_ONCE; apart *= 2)
                {
                    const bool is_odd = member & apart;
                    UNROLL for (int i = 0; i < AT_ONCE; i += 2 * apart) part[i] =
                        (is_odd ? part[i + apart] : part[i]) +
                        __shfl_xor_sync(~0u, is_odd ? part[i] : part[i + apart], apart);
                }
                UNROLL for (int apart = AT_ONCE; apart < LANES; apart *= 2) part[0] +=
                    __shfl_xor_sync(~0u, part[0], apart);
                sums[own][gate] = part[0];
            }
        }
    }

    template <int LEFT_SLOTS, int OUT_SLOTS>
    __device__ __forceinline__ void multiply(int turn, const Packet<T, 1> (&left)[OWN][LEFT_SLOTS],
                                             Packet<T, 1> (&out)[OWN][OUT_SLOTS]) const
    {
        float sums[OWN][GATES];
        exchange(turn, left);
        if constexpr (is_half<T>)
            on_tensor_cores(turn, sums);
        else
            in_floats(turn, sums);
        UNROLL for (int i = 0; i < OWN * GATES; i++)
            out[i / GATES][i % GATES] = {narrow<T>(sums[i / GATES][i % GATES] + biases[i % GATES])};
    }
};
