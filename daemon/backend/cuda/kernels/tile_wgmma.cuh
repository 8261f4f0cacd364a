// tile_wgmma.cuh: a matmul or a convolution by a weight, with any epilogue, on wgmma (sm_90 only).
//
// A block stays on its multiprocessor and takes tile after tile. One thread feeds a ring of stages
// through the copy engine, which also gathers a convolution's windows, and permutes the weight's
// rows as in tile_mma.cuh. Two warpgroups multiply. Either they share each tile, or they take
// turns, so that one's epilogue runs beside the other's products.
#pragma once

#include "wgmma.cuh"

extern __shared__ __align__(1024) char ring_memory[];

struct alignas(64) TensorMap {
    char bytes[128];
};

struct TensorMaps {
    TensorMap left, right;
};

DEVICE void barrier_init(uint32 barrier, int count)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

DEVICE void barrier_arrive(uint32 barrier)
{
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_expect(uint32 barrier, int bytes)
{
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

DEVICE void barrier_wait(uint32 barrier, int parity)
{
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

// PRODUCT(sums, left, right, adds) is a wgmma that is COLUMNS wide. A warpgroup has M times 64
// rows.
template <class T, auto &PRODUCT, bool IS_CONV, int M, int COLUMNS, bool TAKES_TURNS, int STAGES>
struct WgmmaTile {
    static constexpr int ROWS = 64 * M * (TAKES_TURNS ? 1 : 2), DEPTH = 64;
    static constexpr int STAGE_BYTES = (ROWS + COLUMNS) * 128;

    // A place in the ring, and the barriers after it.
    struct Ring {
        uint32 memory, stage = 0, parity = 0;

        __device__ uint32 left() const
        {
            return memory + stage * STAGE_BYTES;
        }
        __device__ uint32 right() const
        {
            return left() + ROWS * 128;
        }
        __device__ uint32 full(uint32 at) const
        {
            return memory + STAGES * STAGE_BYTES + 8 * at;
        }
        __device__ uint32 empty(uint32 at) const
        {
            return full(STAGES + at);
        }
        __device__ uint32 turn(uint32 warpgroup) const
        {
            return full(2 * STAGES + warpgroup);
        }

        __device__ void advance()
        {
            parity ^= ++stage == STAGES;
            stage = stage == STAGES ? 0 : stage;
        }

        __device__ void skip(uint32 count)
        {
            parity ^= (stage + count) / STAGES & 1;
            stage = (stage + count) % STAGES;
        }
    };

    DEVICE void feed(const product_numbers &p, const TensorMaps &maps, Ring ring, int tiles)
    {
        const conv_axis &down = p.axes[1], &across = p.axes[2];
        for (int at = blockIdx.x; at < tiles; at += gridDim.x) {
            uint32 tile = at;
            const int column_group = peel(tile, p.column_tiles) * (COLUMNS / 32), row = tile * ROWS;
            uint32 image = row;
            const int x = IS_CONV ? peel(image, across.out) * across.stride - across.pad : 0;
            const int y = IS_CONV ? peel(image, down.out) * down.stride - down.pad : 0;
            for (int k = 0, tap = 0; k < p.depth; k += p.channels.value, tap++) {
                uint32 tap_y = tap;
                const uint32 tap_x = IS_CONV ? peel(tap_y, across.filter) : 0;
                for (int channel = 0; channel < p.channels.value;
                     channel += DEPTH, ring.advance()) {
                    const uint32 full = ring.full(ring.stage);
                    barrier_wait(ring.empty(ring.stage), ring.parity ^ 1);
                    barrier_expect(full, STAGE_BYTES);
                    if constexpr (IS_CONV)
                        asm volatile(
                            "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::"
                            "complete_tx::bytes"
                            " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(ring.left()),
                            "l"(&maps.left), "r"(full), "r"(channel), "r"(x), "r"(y), "r"(image),
                            "h"(uint16(tap_x * across.dilation)), "h"(uint16(tap_y * down.dilation))
                            : "memory");
                    else
                        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::"
                                     "complete_tx::bytes"
                                     " [%0], [%1, {%3, %4}], [%2];" ::"r"(ring.left()),
                                     "l"(&maps.left), "r"(full), "r"(channel), "r"(row)
                                     : "memory");
                    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::"
                                 "complete_tx::bytes"
                                 " [%0], [%1, {%3, %4, %4, %4, %5}], [%2];" ::"r"(ring.right()),
                                 "l"(&maps.right), "r"(full), "r"(k + channel), "r"(0),
                                 "r"(column_group)
                                 : "memory");
                }
            }
        }
    }

    DEVICE void multiply(float (&sums)[M][COLUMNS / 2], Ring &ring, int warpgroup, int rounds)
    {
        const bool signals = threadIdx.x % 32 == 0;
        uint32 last = 0;
#pragma unroll 1
        for (int round = 0; round < rounds; round++, ring.advance()) {
            barrier_wait(ring.full(ring.stage), ring.parity);
            const uint64 left =
                describe_swizzled(ring.left() + (TAKES_TURNS ? 0 : warpgroup * M * 64 * 128));
            const uint64 right = describe_swizzled(ring.right());
            UNROLL for (int i = 0; i < M; i++) keep_in_registers(sums[i]);
            wgmma_fence();
            UNROLL for (int k = 0; k < DEPTH / 16; k++)
            {
                UNROLL for (int i = 0; i < M; i++) PRODUCT(
                    sums[i], left + i * (64 * 128 / 16) + 2 * k, right + 2 * k, k > 0 || round > 0);
            }
            wgmma_commit();
            wgmma_wait<1>();
            UNROLL for (int i = 0; i < M; i++) keep_in_registers(sums[i]);
            if (round > 0 && signals)
                barrier_arrive(ring.empty(last));
            last = ring.stage;
        }
        if (TAKES_TURNS && signals)
            barrier_arrive(ring.turn(1 - warpgroup));
        wgmma_wait<0>();
        UNROLL for (int i = 0; i < M; i++) keep_in_registers(sums[i]);
        if (signals)
            barrier_arrive(ring.empty(last));
    }

    template <class Epilogue>
    DEVICE void consume(const call_header &call, const product_numbers &p, const Epilogue &epilogue,
                        Ring ring, int tiles)
    {
        constexpr int V = 8, PACKETS = COLUMNS / 32,
                      AHEAD = Epilogue::FETCHED_BYTES * 2 * M > 256                    ? 1
                              : M == 1 && PACKETS > 3 && Epilogue::FETCHED_BYTES <= 32 ? 3
                                                                                       : 2;
        const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0), lane = threadIdx.x % 32;
        const int rows = call.facts.units * p.unit_rows.value;
        const int rounds = quotient(p.depth, p.channels) * ((p.channels.value + DEPTH - 1) / DEPTH);
        const int skipped = TAKES_TURNS ? warpgroup : 0, stride = (TAKES_TURNS ? 2 : 1) * gridDim.x;
        ring.skip(skipped * rounds);
        for (int at = blockIdx.x + skipped * gridDim.x, parity = 1 - warpgroup; at < tiles;
             at += stride, parity ^= 1) {
            uint32 tile = at;
            const int column = peel(tile, p.column_tiles) * COLUMNS + lane % 4 * V;
            const int row = tile * ROWS + (TAKES_TURNS ? 0 : warpgroup * M * 64) +
                            threadIdx.x % 128 / 32 * 16 + lane / 4;
            auto row_of = [&](int i) { return row + i / 2 * 64 + i % 2 * 8; };
            typename Epilogue::Operands operands[AHEAD][2 * M];
            auto fetch = [&](int j) {
                UNROLL for (int i = 0; i < 2 * M; i++) operands[j % AHEAD][i] =
                    epilogue.fetch(min(row_of(i), rows - 1), min(column + 32 * j, p.columns - V));
            };
            UNROLL for (int j = 0; j < AHEAD - 1 && j < PACKETS; j++) fetch(j);

            float sums[M][COLUMNS / 2];
            if (TAKES_TURNS)
                barrier_wait(ring.turn(warpgroup), parity);
            multiply(sums, ring, warpgroup, rounds);
            if (TAKES_TURNS)
                ring.skip(rounds);

            Faults checks[2 * M];
            UNROLL for (int j = 0; j < PACKETS; j++)
            {
                if (j + AHEAD - 1 < PACKETS)
                    fetch(j + AHEAD - 1);
                UNROLL for (int i = 0; i < 2 * M; i++)
                {
                    float x[V];
                    EACH x[v] = sums[i / 2][j * 16 + v / 2 * 4 + i % 2 * 2 + v % 2];
                    if (is_same<T, float16> && j == 0)
                        checks[i].add(x[0]);
                    epilogue.finish(min(row_of(i), rows - 1), min(column + 32 * j, p.columns - V),
                                    row_of(i) < rows && column + 32 * j < p.columns,
                                    operands[j % AHEAD][i], x, checks[i]);
                }
            }
            // The rows past the end hold zeros or another image's windows, and are not checked.
            UNROLL for (int i = 0; i < 2 * M; i++)
            {
                if (row_of(i) < rows)
                    checks[i].report(call, quotient(row_of(i), p.unit_rows));
            }
        }
    }

    template <class Epilogue>
    DEVICE void run(const call_header &call, const product_numbers &p, const TensorMaps &maps,
                    const Epilogue &epilogue)
    {
        const Ring ring = {(shared_address(ring_memory) + 1023) & ~1023u};
        const int tiles =
            (call.facts.units * p.unit_rows.value + ROWS - 1) / ROWS * p.column_tiles.value;
        if (threadIdx.x == 256) {
            asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.left) : "memory");
            asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.right) : "memory");
            for (int stage = 0; stage < STAGES; stage++) {
                barrier_init(ring.full(stage), 1);
                barrier_init(ring.empty(stage), TAKES_TURNS ? 4 : 8);
            }
            barrier_init(ring.turn(0), 4);
            barrier_init(ring.turn(1), 4);
            fence_for_async_reads();
        }
        __syncthreads();
        begin(call);
        if (threadIdx.x >= 256) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
            if (threadIdx.x == 256)
                feed(p, maps, ring, tiles);
        } else {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
            consume(call, p, epilogue, ring, tiles);
        }
    }
};
