// rows.cuh: takes many rows through narrow dense layers and the kernels between them, in one
// launch.
//
// The weights stay in shared memory, and a warp takes 16 rows at a time through all the steps, with
// no barrier. mma.sync takes its operand from held rows as they are.
#pragma once

#include "held_rows.cuh"
#include "mma.cuh"

extern __shared__ __align__(16) char rows_memory[];

// Calls work(pair, checks) until all the rows are done. Few rows are spread over all the blocks.
template <uint32 UNIT_ROWS, class Work> DEVICE void take_rows(const call_header &call, Work work)
{
    const uint32 count = units_of(call) * UNIT_ROWS;
    commit_copies();
    begin(call);
    await_copies<0>();
    __syncthreads();
#pragma unroll 1
    for (uint32 first = 16 * (threadIdx.x / 32 * gridDim.x + blockIdx.x); first < count;
         first += blockDim.x / 2 * gridDim.x) {
        const RowPair<UNIT_ROWS> pair(first, count);
        Faults checks[2];
        work(pair, checks);
        pair.report(call, checks);
    }
}

// Volatile, or the compiler would try to keep all the weights in registers.
DEVICE void read_shared(uint4 &x, uint32 address)
{
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address));
}

DEVICE void read_shared(uint2 &x, uint32 address)
{
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(x.x), "=r"(x.y) : "r"(address));
}

// A layer of N columns over K inputs. Its weights and then its biases lie at OFFSET, in the order
// in which lanes read them. A Fragment has the size of a packet.
template <class T, class Fragment, bool EXACT, int N, int K, bool RELU, int OFFSET>
struct RowLayer {
    static constexpr int V = sizeof(Fragment) / sizeof(T), SPAN = 4 * V, TILES = V / 2;
    static constexpr int INS = (K + SPAN - 1) / SPAN, OUTS = (N + SPAN - 1) / SPAN;
    static constexpr int FRAGMENTS = OUTS * INS * TILES * 32;

    DEVICE void copy(int index, const T *from, int offset, bool inside)
    {
        Fragment *to = reinterpret_cast<Fragment *>(rows_memory + OFFSET) + index;
        if constexpr (sizeof(Fragment) == 16)
            copy_async(shared_address(to), from + (inside ? offset : 0), inside);
        else
            *to = load_or_zero<Fragment>(from + offset, inside);
    }

    // `bias` may be null.
    DEVICE void fetch(const T *weights, const T *bias)
    {
#pragma unroll 4
        for (int i = threadIdx.x; i < FRAGMENTS; i += blockDim.x) {
            const int k = i / (32 * TILES) % INS * SPAN + i % 4 * V;
            const int column =
                column_for_weight_row<V>(i / (32 * TILES * INS) * SPAN + i % (32 * TILES) / 4);
            copy(i, weights, column * K + k, column < N && k < K);
        }
        for (int i = threadIdx.x; i < 4 * OUTS; i += blockDim.x)
            copy(FRAGMENTS + i, bias ? bias : weights, i * V, bias && i * V < N);
    }

    // `addend` may be null.
    DEVICE void run(const Held<T, V, K> &left, const Held<T, V, N> *addend, Held<T, V, N> &out,
                    Faults (&checks)[2])
    {
        const uint32 start = shared_address(rows_memory + OFFSET), lane = threadIdx.x % 32;
        UNROLL for (int j = 0; j < OUTS; j++)
        {
            Fragment right;
            float biases[V], sums[TILES][4];
            read_shared(right, start + (FRAGMENTS + 4 * j + lane % 4) * sizeof right);
            unpack(biases, bits_as<Packet<T, V>>(right));
            UNROLL for (int i = 0; i < 4 * TILES; i++) sums[i / 4][i % 4] =
                biases[i / 4 * 2 + i % 2];
            UNROLL for (int i = 0; i < INS * TILES; i++)
            {
                read_shared(right, start + ((j * INS * TILES + i) * 32 + lane) * sizeof right);
                mma<T, EXACT>(sums[i % TILES], bits_as<Fragment>(left[0][i / TILES]),
                              bits_as<Fragment>(left[1][i / TILES]), right);
            }
            UNROLL for (int i = 0; i < 2; i++)
            {
                float x[V];
                EACH x[v] = sums[v / 2][i * 2 + v % 2];
                // An operand that is not finite spoils its whole row.
                if (is_same<T, float16> && j == 0)
                    checks[i].add(x[0]);
                if (addend)
                    EACH x[v] += widen((*addend)[i][j].elements[v]);
                EACH x[v] = RELU ? op_relu(x[v]) : x[v];
                hold(out[i][j], x, (j + 1) * SPAN <= N || j * SPAN + lane % 4 * V < N);
            }
        }
    }
};
