// attention.cuh: two products with a row kernel between them, such as a softmax, in one launch.
//
// A block takes ROWS queries of one head. Their scores stay in shared memory, where the row kernel
// runs as it would anywhere, so any mask and any form of softmax will do.
#pragma once

#include "instructions.cuh"
#include "mma.cuh"

extern __shared__ __align__(16) char attention_memory[];

// One head's matrix, whose rows are contiguous.
template <class T> struct Rows {
    T *start;
    int64 pitch;
};

template <class T, int HEADS, int QUERIES, int KEYS, int DEPTH, int WIDTH, int ROWS>
struct Attention {
    static constexpr int TILES = (QUERIES + ROWS - 1) / ROWS, WARPS = BLOCK_THREADS / 32;
    static constexpr int SPAN = (KEYS + 15) / 16 * 16; // Zeros fill it past the last key.
    static constexpr int PITCH = SPAN + 8, VALUE_PITCH = WIDTH + 8; // The 8 spreads the banks.

    uint32 unit = blockIdx.x / TILES / HEADS, head = blockIdx.x / TILES % HEADS;
    int first = blockIdx.x % TILES * ROWS, count = min(ROWS, QUERIES - first);
    int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    T *scores = reinterpret_cast<T *>(attention_memory), *weights = scores + ROWS * PITCH;
    T *values = weights + ROWS * PITCH;

    DEVICE uint32 address(const T *at)
    {
        return uint32(__cvta_generic_to_shared(at));
    }

    DEVICE void store_pair(T *at, float x, float y)
    {
        store_packet<2>(at, {x, y});
    }

    // The values are on their way while the scores are computed.
    __device__ __forceinline__ void fetch(Rows<T> from) const
    {
        for (int i = threadIdx.x; i < SPAN * (WIDTH / 8); i += BLOCK_THREADS) {
            int key = i / (WIDTH / 8), column = i % (WIDTH / 8) * 8;
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                             address(values + key * VALUE_PITCH + column)),
                         "l"(from.start + min(key, KEYS - 1) * from.pitch + column),
                         "r"(key < KEYS ? 16 : 0)
                         : "memory");
        }
        for (int i = threadIdx.x; i < ROWS * 16; i += BLOCK_THREADS)
            weights[i / 16 * PITCH + SPAN - 16 + i % 16] = {};
    }

    __device__ __forceinline__ void score(Rows<T> queries, Rows<T> keys) const
    {
        constexpr int ROUNDS = (DEPTH + 31) / 32, STRIPS = ROWS / 16;
        int warp = threadIdx.x / 32, row = warp % STRIPS * 16 + group;
        auto fragment = [&](Rows<T> from, int line, int lines, int round) {
            int k = round * 32 + member * 8;
            return load_or_zero<uint4>(from.start + line * from.pitch + k,
                                       line < lines && k < DEPTH);
        };
        uint4 upper[ROUNDS], lower[ROUNDS];
        UNROLL for (int round = 0; round < ROUNDS; round++)
        {
            upper[round] = fragment(queries, first + row, QUERIES, round);
            lower[round] = fragment(queries, first + row + 8, QUERIES, round);
        }
        // Several keys are read before any score is stored, so that the reads overlap.
        constexpr int AT_ONCE = 4, APART = WARPS / STRIPS * 8;
        for (int key = warp / STRIPS * 8; key < KEYS; key += AT_ONCE * APART) {
            float sums[AT_ONCE][4] = {};
            UNROLL for (int i = 0; i < AT_ONCE * ROUNDS; i++)
                mma<T>(sums[i / ROUNDS], upper[i % ROUNDS], lower[i % ROUNDS],
                       fragment(keys, key + i / ROUNDS * APART + group, KEYS, i % ROUNDS));
            UNROLL for (int i = 0; i < AT_ONCE; i++)
            {
                T *at = scores + row * PITCH + key + i * APART + 2 * member;
                if (key + i * APART < KEYS) {
                    store_pair(at, sums[i][0], sums[i][1]);
                    store_pair(at + 8 * PITCH, sums[i][2], sums[i][3]);
                }
            }
        }
        __syncthreads();
    }

    // work(thread, scores, weights) gets addresses that are right for its own row of the unit.
    template <int LANES, class Work> __device__ __forceinline__ void weigh(Work work) const
    {
        for (int i = threadIdx.x; i < count * LANES; i += BLOCK_THREADS) {
            int row = head * QUERIES + first + i / LANES, shift = i / LANES * PITCH - row * KEYS;
            work(uint32(row * LANES + i % LANES), scores + shift, weights + shift);
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
    }

    __device__ __forceinline__ void mix(Rows<T> out) const
    {
        int lane = threadIdx.x % 32;
        for (int task = threadIdx.x / 32; task < ROWS / 16 * (WIDTH / 8); task += WARPS) {
            int row = task / (WIDTH / 8) * 16, column = task % (WIDTH / 8) * 8;
            float sums[4] = {};
#pragma unroll 4
            for (int key = 0; key < SPAN; key += 16) {
                uint2 upper, lower, value;
                asm volatile(
                    "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                    : "=r"(upper.x), "=r"(lower.x), "=r"(upper.y), "=r"(lower.y)
                    : "r"(address(weights + (row + lane % 16) * PITCH + key + lane / 16 * 8))
                    : "memory");
                asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                             : "=r"(value.x), "=r"(value.y)
                             : "r"(address(values + (key + lane % 16) * VALUE_PITCH + column))
                             : "memory");
                mma<T>(sums, upper, lower, value);
            }
            UNROLL for (int half = 0; half < 2; half++)
            {
                int line = row + group + 8 * half;
                if (line < count)
                    store_pair(out.start + (first + line) * out.pitch + column + 2 * member,
                               sums[2 * half], sums[2 * half + 1]);
            }
        }
    }
};
