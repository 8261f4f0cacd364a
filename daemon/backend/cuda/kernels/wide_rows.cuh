// wide_rows.cuh: takes many rows through wide dense layers and the kernels between them, in one
// launch (sm_90 only).
//
// A block stays on its multiprocessor. One thread streams the weights through a ring, once for
// each tile, and each warpgroup after the first takes 64 of the tile's rows through all the steps.
// A layer that is too wide to hold comes in chunks of columns. Each chunk is stored, or goes
// straight into the sums of the next layer.
#pragma once

#include "barriers.cuh"
#include "held_rows.cuh"
#include "panels.cuh"
#include "tensor_maps.cuh"

extern __shared__ __align__(1024) char wide_memory[];

constexpr int SLOT_BYTES = 16384;

// COLUMNS of a weight's N rows at a time, which PRODUCT multiplies. With IN_PACKETS they are
// permuted, so that the sums come as held rows. Otherwise they come as wgmma takes its operand.
template <class T, auto &PRODUCT, int N, int K, int COLUMNS, bool IN_PACKETS> struct WideLayer {
    static constexpr int DEPTH = COLUMNS > 128 ? 32 : 64, WIDTH = COLUMNS, ALL_COLUMNS = N,
                         INPUTS = K;

    using Slot = Panels<T, COLUMNS, DEPTH>;
    using Sums = float[COLUMNS / 2];

    // Sends the columns from `first` on, for `depth` inputs from `first_k` on.
    template <int SLOTS>
    DEVICE void send(Ring<SLOTS> &ring, const TensorMap &map, int first, int first_k, int depth)
    {
#pragma unroll 1
        for (int k = first_k; k < first_k + depth; k += DEPTH, ring.advance()) {
            ring.claim(Slot::BYTES);
            if (!IN_PACKETS)
                copy_box(ring.address(), ring.full(), map, {k, first});
            else if (N % 32 == 0)
                copy_box(ring.address(), ring.full(), map, {k, 0, 0, 0, first / 32});
            else
                UNROLL for (int i = 0; i < COLUMNS; i += 32) copy_box(
                    ring.address() + i * Slot::SPAN, ring.full(), map, {k, 0, (first + i) / 8});
        }
    }

    template <class Left> DEVICE void step(Sums &sums, Left left, uint32 slot, int k, bool adds)
    {
        PRODUCT(sums, left, Slot::describe(slot, k / 8), adds);
    }
};

template <class Layer, int SLOTS> DEVICE void send_layer(Ring<SLOTS> &ring, const TensorMap &map)
{
#pragma unroll 1
    for (int first = 0; first < Layer::ALL_COLUMNS; first += Layer::WIDTH)
        Layer::send(ring, map, first, 0, Layer::INPUTS);
}

template <class Hidden, class Layer, int SLOTS>
DEVICE void send_pair(Ring<SLOTS> &ring, const TensorMap &hidden, const TensorMap &map)
{
#pragma unroll 1
    for (int first = 0; first < Hidden::ALL_COLUMNS; first += Hidden::WIDTH) {
        Hidden::send(ring, hidden, first, 0, Hidden::INPUTS);
        Layer::send(ring, map, 0, first, Hidden::WIDTH);
    }
}

// A warpgroup that multiplies. A layer's left operand lies in shared memory of its own.
template <class T, int SLOTS> struct RowWorker {
    static constexpr int V = 8;
    using Operand = Panels<T, 64, 64>;

    Ring<SLOTS> ring;
    uint32 operand;
    int warpgroup;

    template <int PACKETS>
    __device__ __forceinline__ void put(const Packet<T, V> (&left)[2][PACKETS]) const
    {
        char *own = static_cast<char *>(__cvta_shared_to_generic(operand));
        const int line = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
        warpgroup_sync(warpgroup);
        UNROLL for (int i = 0; i < 2 * PACKETS; i++)
        {
            const int half = i % 2, packet = i / 2;
            const uint32 at = Operand::at(line, packet % 2 * 4 + threadIdx.x % 4) +
                              packet / 2 * Operand::BYTES + half * 8 * Operand::SPAN;
            *reinterpret_cast<uint4 *>(own + at) = bits_as<uint4>(left[half][packet]);
        }
        fence_for_async_reads();
        warpgroup_sync(warpgroup);
    }

    // left(k) gives the operand for 16 of the K inputs.
    template <class Layer, int K, class Left>
    __device__ __forceinline__ void multiply(typename Layer::Sums &sums, Left left, bool adds)
    {
        Ring<SLOTS> before = ring;
        keep_in_registers(sums);
        UNROLL for (int start = 0; start < K; start += Layer::DEPTH)
        {
            ring.await_full();
            wgmma_fence();
            UNROLL for (int k = start; k < min(start + Layer::DEPTH, K); k += 16)
                Layer::step(sums, left(k), ring.address(), k - start, adds || k > 0);
            wgmma_commit();
            if (start > 0) {
                wgmma_wait<1>();
                before.release();
            }
            before = ring;
            ring.advance();
        }
        wgmma_wait<0>();
        keep_in_registers(sums);
        before.release();
    }

    template <class Layer>
    __device__ __forceinline__ void multiply(typename Layer::Sums &sums, bool adds)
    {
        multiply<Layer, Layer::INPUTS>(
            sums, [&](int k) { return Operand::describe(operand, k / 8); }, adds);
    }

    DEVICE int place_of(int i, int j, int v)
    {
        return j * 16 + v / 2 * 4 + i * 2 + v % 2;
    }

    // `bias` and `addend` may be null.
    template <class Layer>
    DEVICE void start_sums(typename Layer::Sums &sums, const T *bias,
                           const Held<T, V, Layer::WIDTH> *addend)
    {
        UNROLL for (int j = 0; j < Layer::WIDTH / 32; j++)
        {
            const int column = (4 * j + threadIdx.x % 4) * V;
            float biases[V];
            load_packet(biases, bias + column,
                        bias && (32 * j + 32 <= Layer::ALL_COLUMNS || column < Layer::ALL_COLUMNS));
            UNROLL for (int i = 0; i < 2; i++)
            {
                Packet<T, V> more = addend ? (*addend)[i][j] : Packet<T, V>{};
                if (addend && Layer::WIDTH > 128)
                    disguise(more);
                EACH sums[place_of(i, j, v)] =
                    addend ? biases[v] + widen(more.elements[v]) : biases[v];
            }
        }
    }

    template <class Layer, bool RELU>
    DEVICE void hold_sums(const typename Layer::Sums &sums, Held<T, V, Layer::WIDTH> &out,
                          Faults (&checks)[2])
    {
        UNROLL for (int i = 0; i < 2; i++)
        {
            // An operand that is not finite spoils its whole row.
            if (is_same<T, float16>)
                checks[i].add(sums[2 * i]);
            UNROLL for (int j = 0; j < Layer::WIDTH / 32; j++)
            {
                float x[V];
                EACH x[v] = RELU ? op_relu(sums[place_of(i, j, v)]) : sums[place_of(i, j, v)];
                hold(out[i][j], x,
                     32 * j + 32 <= Layer::ALL_COLUMNS ||
                         (4 * j + threadIdx.x % 4) * V < Layer::ALL_COLUMNS);
            }
        }
    }

    // Runs the epilogue on a chunk, and calls use(row, packet, values, is inside) with its results.
    template <class Layer, class Pair, class Epilogue, class Use>
    DEVICE void finish_chunk(const typename Layer::Sums &sums, int first, const Pair &pair,
                             const Epilogue &epilogue, Faults (&checks)[2], Use use)
    {
        constexpr int V = Epilogue::V, N = Layer::ALL_COLUMNS;
        UNROLL for (int j = 0; j < Layer::WIDTH / (4 * V); j++)
        {
            const int own = first + (4 * j + threadIdx.x % 4) * V;
            const bool inside = N % Layer::WIDTH == 0 || own < N;
            const int column = inside ? own : N - V;
            UNROLL for (int i = 0; i < 2; i++)
            {
                float x[V];
                EACH x[v] = sums[j * 2 * V + v / 2 * 4 + i * 2 + v % 2];
                if (is_same<T, float16> && j == 0)
                    checks[i].add(x[0]);
                epilogue.finish(pair.batch_row(i), column, inside,
                                epilogue.fetch(pair.batch_row(i), column), x, checks[i]);
                use(i, j, x, inside);
            }
        }
    }

    // The epilogue stores the results.
    template <class Layer, class Pair, class Epilogue>
    __device__ __forceinline__ void store_layer(const Pair &pair, const Epilogue &epilogue,
                                                Faults (&checks)[2])
    {
#pragma unroll 1
        for (int first = 0; first < Layer::ALL_COLUMNS; first += Layer::WIDTH) {
            typename Layer::Sums sums;
            multiply<Layer>(sums, false);
            finish_chunk<Layer>(sums, first, pair, epilogue, checks,
                                [](int, int, const float *, bool) {});
        }
    }

    // The epilogue is the hidden layer's, and gives pairs of results.
    template <class Hidden, class Layer, class Pair, class Epilogue>
    __device__ __forceinline__ void add_pair(typename Layer::Sums &sums, const Pair &pair,
                                             const Epilogue &epilogue, Faults (&checks)[2])
    {
#pragma unroll 1
        for (int first = 0; first < Hidden::ALL_COLUMNS; first += Hidden::WIDTH) {
            typename Hidden::Sums chunk;
            uint32 left[Hidden::WIDTH / 4];
            multiply<Hidden>(chunk, false);
            finish_chunk<Hidden>(chunk, first, pair, epilogue, checks,
                                 [&](int i, int j, const float *x, bool inside) {
                                     left[2 * j + i] = inside ? narrow_pair<T>(x[0], x[1]) : 0;
                                 });
            UNROLL for (uint32 &word : left) asm volatile("" : "+r"(word)::"memory");
            multiply<Layer, Hidden::WIDTH>(
                sums,
                [&](int k) {
                    return uint4{left[k / 4], left[k / 4 + 1], left[k / 4 + 2], left[k / 4 + 3]};
                },
                true);
        }
    }
};

// For each tile, one thread calls send(ring), and WORKERS warpgroups work(worker, pair,
// checks). Each of those has OPERAND_BYTES.
template <class T, uint32 UNIT_ROWS, int WORKERS, int SLOTS, int OPERAND_BYTES, class Send,
          class Work>
DEVICE void take_tiles(const call_header &call, Send send, Work work)
{
    const uint32 memory = shared_address(wide_memory), operands = memory + SLOTS * SLOT_BYTES;
    const uint32 count = units_of(call) * UNIT_ROWS, stride = 64 * WORKERS * gridDim.x;
    Ring<SLOTS> ring = {memory, SLOT_BYTES, operands + WORKERS * OPERAND_BYTES};
    if (threadIdx.x == 0) {
        ring.initialize(1, 4 * WORKERS);
        fence_for_async_reads();
    }
    __syncthreads();
    if (threadIdx.x < 128) {
        // The weights do not wait for the kernel before.
        give_up_registers<WORKERS>();

#pragma unroll 1
        for (uint32 first = 64 * WORKERS * blockIdx.x; threadIdx.x == 0 && first < count;
             first += stride)
            send(ring);
    } else {
        take_registers<WORKERS>();
        const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128 - 1, 0);
        RowWorker<T, SLOTS> worker = {ring, operands + warpgroup * OPERAND_BYTES, warpgroup};
        begin(call);
#pragma unroll 1
        for (uint32 first = 64 * WORKERS * blockIdx.x; first < count; first += stride) {
            const RowPair<UNIT_ROWS> pair(first + (threadIdx.x / 32 - 4) * 16, count);
            Faults checks[2];
            work(worker, pair, checks);
            pair.report(call, checks);
        }
    }
}
