// tile_wgmma.cuh: a matmul or a convolution by a weight, with any epilogue, on wgmma (sm_90 only).
//
// A block stays on its multiprocessor and takes tile after tile. Two threads feed a ring of stages,
// and two warpgroups multiply. Either they share each tile, or they take turns, so that one's
// epilogue runs beside the other's products.
//
// Where there are too few tiles, the BLOCKS of a cluster divide the depth of one. Each then adds up
// and finishes the rows of some of the warps.
//
// For EXACT floats, the warpgroups split the next stage into high and low parts, as in mma.cuh,
// while they multiply this one.
#pragma once

#include "mma.cuh"
#include "tile_feed.cuh"
#include "wgmma.cuh"

extern __shared__ __align__(1024) char ring_memory[];

// PRODUCT(sums, left, right, adds) is a wgmma that is COLUMNS wide. A warpgroup has M times 64
// rows. The channels come in panels of 128 bytes, the last of which has LAST_STEPS times 32.
template <class T, bool EXACT, auto &PRODUCT, LeftOperand LEFT, int AXES, bool GROUPED, int M,
          int COLUMNS, bool TAKES_TURNS, int STAGES, bool KEEPS_WEIGHTS, int LAST_STEPS,
          bool RAGGED, int BLOCKS>
struct WgmmaTile {
    static constexpr int ROWS = 64 * M * (TAKES_TURNS ? 1 : 2);
    using Feed =
        TileFeed<T, LEFT, AXES, GROUPED, ROWS, COLUMNS, STAGES, KEEPS_WEIGHTS, RAGGED, BLOCKS>;
    static constexpr bool IS_LINE = Feed::IS_LINE;
    static constexpr int DEPTH = Feed::DEPTH, LEFT_BYTES = Feed::LEFT_BYTES,
                         STAGE_BYTES = Feed::STAGE_BYTES;

    struct Rings {
        Ring<STAGES> stages;
        Ring<2> stretches;
        uint32 turns;  // A barrier for each warpgroup.
        uint32 splits; // A barrier for each stage.
        uint32 inbox;  // A barrier, and then the sums from the cluster's other blocks.
    };
    static constexpr int INBOX_BYTES = (BLOCKS - 1) * ROWS / BLOCKS * COLUMNS * 4;

    DEVICE void split(const Ring<STAGES> &ring, uint32 splits)
    {
        constexpr int PACKETS = STAGE_BYTES / 16 / 256;
        uint4 *high = static_cast<uint4 *>(__cvta_shared_to_generic(ring.address())) + threadIdx.x,
              x[PACKETS];
        ring.await_full();
        UNROLL for (int i = 0; i < PACKETS; i++) x[i] = high[256 * i];
        UNROLL for (int i = 0; i < PACKETS; i++)
        {
            const Split a({x[i].x, x[i].y}), b({x[i].z, x[i].w});
            high[256 * i] = {a.high.x, a.high.y, b.high.x, b.high.y};
            high[256 * (PACKETS + i)] = {a.low.x, a.low.y, b.low.x, b.low.y};
        }
        fence_for_async_reads();
        barrier_arrive(splits + 8 * ring.slot);
    }

    // Tensor cores truncate their sums, so those of each stage are added up outside them.
    DEVICE void multiply_exactly(float (&sums)[M][COLUMNS / 2], Rings &rings, int warpgroup,
                                 int rounds)
    {
        constexpr int LOW = STAGE_BYTES / 16;
        UNROLL for (float &sum : sums[0]) sum = 0;
        split(rings.stages, rings.splits);
#pragma unroll 1
        for (int round = 0; round < rounds; round++, rings.stages.advance()) {
            const uint64 left = describe_swizzled(rings.stages.address() + warpgroup * 64 * 128),
                         right = describe_swizzled(rings.stages.address() + LEFT_BYTES);
            float part[COLUMNS / 2];
            barrier_wait(rings.splits + 8 * rings.stages.slot, rings.stages.parity);
            keep_in_registers(part);
            wgmma_fence();
            UNROLL for (int i = 0; i < 12; i++)
                PRODUCT(part, left + (i / 4 == 0) * LOW + i % 4 * 2,
                        right + (i / 4 == 1) * LOW + i % 4 * 2, i > 0);
            wgmma_commit();
            Ring<STAGES> next = rings.stages;
            next.advance();
            if (round + 1 < rounds)
                split(next, rings.splits);
            wgmma_wait<0>();
            keep_in_registers(part);
            rings.stages.release();
            UNROLL for (int i = 0; i < COLUMNS / 2; i++) sums[0][i] += part[i];
        }
    }

    // The barriers of the slots that the products in flight read, or 0.
    struct Reading {
        uint32 stage, stretch;

        __device__ __forceinline__ void release() const
        {
            if (!KEEPS_WEIGHTS && stage && threadIdx.x % 32 == 0)
                barrier_arrive(stage);
            if (IS_LINE && stretch && threadIdx.x % 32 == 0)
                barrier_arrive(stretch);
        }
    };

    template <int STEPS>
    DEVICE void multiply_panel(float (&sums)[M][COLUMNS / 2], const product_numbers &p,
                               Rings &rings, Reading &reading, int warpgroup, int taps)
    {
        const uint32 own = TAKES_TURNS ? 0 : warpgroup * M * 64 * 128;
        if (IS_LINE)
            rings.stretches.await_full();
#pragma unroll 1
        for (int tap = 0; tap < (LEFT == LEFT_ROWS ? 1 : taps); tap++, rings.stages.advance()) {
            uint32 start = rings.stages.address();
            if constexpr (IS_LINE) {
                // The swizzle goes by the address, so a matrix may start at any row.
                const auto shift = Feed::tap_at(p, tap);
                start = rings.stretches.address() + 128 * (shift.y * p.line_row.value + shift.x);
            }
            const uint64 left = describe_swizzled(start + own),
                         right = describe_swizzled(rings.stages.address() + LEFT_BYTES);
            barrier_wait(rings.stages.full(), KEEPS_WEIGHTS ? 0 : rings.stages.parity);
            UNROLL for (int i = 0; i < M; i++) keep_in_registers(sums[i]);
            wgmma_fence();
            UNROLL for (int k = 0; k < STEPS; k++)
            {
                UNROLL for (int i = 0; i < M; i++)
                    PRODUCT(sums[i], left + i * (64 * 128 / 16) + 2 * k, right + 2 * k,
                            k > 0 || reading.stage);
            }
            wgmma_commit();
            wgmma_wait<1>();
            UNROLL for (int i = 0; i < M; i++) keep_in_registers(sums[i]);
            reading.release();
            reading = {rings.stages.empty(), tap + 1 == taps ? rings.stretches.empty() : 0};
        }
        rings.stretches.advance();
    }

    DEVICE void multiply(float (&sums)[M][COLUMNS / 2], const product_numbers &p, Rings &rings,
                         int warpgroup, int panels, int taps)
    {
        Reading reading = {};
#pragma unroll 1
        for (int panel = LAST_STEPS < 4 ? Feed::slices_of(p) : 0; panel < panels; panel++)
            multiply_panel<4>(sums, p, rings, reading, warpgroup, taps);
#pragma unroll 1
        for (int slice = 0; LAST_STEPS < 4 && slice < Feed::slices_of(p); slice++)
            multiply_panel<LAST_STEPS>(sums, p, rings, reading, warpgroup, taps);
        if (TAKES_TURNS && threadIdx.x % 32 == 0)
            barrier_arrive(rings.turns + 8 * (1 - warpgroup));
        wgmma_wait<0>();
        UNROLL for (int i = 0; i < M; i++) keep_in_registers(sums[i]);
        reading.release();
    }

    // Returns whether this warp has the totals.
    DEVICE bool add_blocks(float (&sums)[COLUMNS / 2], uint32 inbox)
    {
        constexpr int PACKETS = COLUMNS / 8, THREADS = 2 * ROWS / BLOCKS;
        const int rank = blockIdx.x % BLOCKS, owner = threadIdx.x / THREADS;
        const uint32 parts = inbox + 16 + threadIdx.x % THREADS * 16;
        if (rank != owner) {
            UNROLL for (int i = 0; i < PACKETS; i++)
                send_to_block(owner, parts + ((rank - (rank > owner)) * PACKETS + i) * THREADS * 16,
                              inbox, sums + 4 * i);
            return false;
        }
        barrier_wait(inbox, 0);
        UNROLL for (int i = 0; i < (BLOCKS - 1) * PACKETS; i++)
        {
            const float4 part =
                static_cast<const float4 *>(__cvta_shared_to_generic(parts))[i * THREADS];
            float *s = sums + i % PACKETS * 4;
            s[0] += part.x, s[1] += part.y, s[2] += part.z, s[3] += part.w;
        }
        return true;
    }

    // The result's row at a tile's position, or one past them all.
    DEVICE int row_at(const product_numbers &p, uint32 position, int rows)
    {
        if (!IS_LINE)
            return position;
        const uint32 height = p.axes[1].out.value, width = p.axes[2].out.value;
        uint32 y = peel(position, p.line_image);
        const uint32 x = peel(y, p.line_row);
        return y < height && x < width ? (position * height + y) * width + x : rows;
    }

    template <class Epilogue>
    DEVICE void consume(const call_header &call, const product_numbers &p, const Epilogue &epilogue,
                        Rings rings, int tiles)
    {
        // As many packets' operands are on their way as the registers beside the sums hold.
        constexpr int V = 8, PACKETS = COLUMNS / 32;
        constexpr int FETCHED = (2 * M * Epilogue::ROW_BYTES + Epilogue::COLUMN_BYTES) / 4;
        constexpr int AHEAD = FETCHED > 40 ? 1 : PACKETS > 3 && FETCHED <= 16 ? 3 : 2;
        const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0), lane = threadIdx.x % 32;
        const int rows = call.facts.units * p.unit_rows.value;
        // A block of a cluster takes each of its stages for a panel.
        const int taps = BLOCKS > 1 ? 1 : quotient(p.depth, p.channels) / Feed::slices_of(p),
                  panels = BLOCKS > 1 ? Feed::share(p, 1) - Feed::share(p, 0)
                                      : (p.channels.value + DEPTH - 1) / DEPTH * Feed::slices_of(p);
        const int skipped = TAKES_TURNS ? warpgroup : 0, stride = (TAKES_TURNS ? 2 : 1) * gridDim.x;
        auto skip_tiles = [&](int count) {
            rings.stages.skip(count * panels * taps);
            rings.stretches.skip(count * panels);
        };
        skip_tiles(skipped);
        for (int at = blockIdx.x + skipped * gridDim.x, parity = 1 - warpgroup; at < tiles;
             at += stride, parity ^= 1) {
            const auto tile = Feed::tile_at(p, at);
            const int column = tile.column + lane % 4 * V;
            auto column_of = [&](int j) {
                return tile.group * p.columns + min(column + 32 * j, p.columns - V);
            };
            const int first = tile.row + (TAKES_TURNS ? 0 : warpgroup * M * 64) +
                              threadIdx.x % 128 / 32 * 16 + lane / 4;
            int own[2 * M];
            UNROLL for (int i = 0; i < 2 * M; i++) own[i] =
                row_at(p, first + i / 2 * 64 + i % 2 * 8, rows);
            typename Epilogue::Operands operands[AHEAD][2 * M];
            auto fetch = [&](int j) {
                UNROLL for (int i = 0; i < 2 * M; i++) operands[j % AHEAD][i] =
                    epilogue.fetch(min(own[i], rows - 1), column_of(j));
            };
            UNROLL for (int j = 0; j < AHEAD - 1 && j < PACKETS; j++) fetch(j);

            float sums[M][COLUMNS / 2];
            if (TAKES_TURNS)
                barrier_wait(rings.turns + 8 * warpgroup, parity);
            if constexpr (EXACT)
                multiply_exactly(sums, rings, warpgroup, panels * taps);
            else
                multiply(sums, p, rings, warpgroup, panels, taps);
            skip_tiles(TAKES_TURNS);
            if (BLOCKS > 1 && !add_blocks(sums[0], rings.inbox))
                return;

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
                    epilogue.finish(min(own[i], rows - 1), column_of(j),
                                    own[i] < rows && column + 32 * j < p.columns,
                                    operands[j % AHEAD][i], x, checks[i]);
                }
            }
            // The rows past the end hold zeros or another image's windows, and are not checked.
            UNROLL for (int i = 0; i < 2 * M; i++)
            {
                if (own[i] < rows)
                    checks[i].report(call, quotient(own[i], p.unit_rows));
            }
        }
    }

    template <class Epilogue>
    DEVICE void run(const call_header &call, const product_numbers &p, const TensorMaps &maps,
                    const Epilogue &epilogue)
    {
        const uint32 memory = (shared_address(ring_memory) + 1023) & ~1023u;
        const uint32 slot_bytes = (1 + EXACT) * STAGE_BYTES,
                     stretches = memory + STAGES * slot_bytes,
                     stretch_bytes = IS_LINE ? (p.line_reach + 7) / 8 * 1024 : 0,
                     barriers = stretches + 2 * stretch_bytes;
        const Rings rings = {{memory, slot_bytes, barriers},
                             {stretches, stretch_bytes, barriers + 16 * STAGES},
                             barriers + 16 * (STAGES + 2),
                             barriers + 16 * (STAGES + 3),
                             barriers + 1008};
        uint32 positions = (BLOCKS > 1 ? call.facts.units : units_of(call)) * p.unit_rows.value;
        if (IS_LINE)
            positions =
                quotient(quotient(positions, p.axes[2].out), p.axes[1].out) * p.line_image.value;
        const int tiles = (positions + ROWS - 1) / ROWS * p.column_tiles.value *
                          (GROUPED ? p.groups : 1) * BLOCKS;
        if (threadIdx.x == 256) {
            prefetch_map(maps.left);
            prefetch_map(maps.right);
            rings.stages.initialize(IS_LINE ? 1 : 2, TAKES_TURNS ? 4 : 8);
            if (IS_LINE)
                rings.stretches.initialize(1, TAKES_TURNS ? 4 : 8);
            for (int stage = 0; EXACT && stage < STAGES; stage++)
                barrier_init(rings.splits + 8 * stage, 256);
            barrier_init(rings.turns, 4);
            barrier_init(rings.turns + 8, 4);
            if (BLOCKS > 1) {
                barrier_init(rings.inbox, 1);
                barrier_expect(rings.inbox, INBOX_BYTES);
            }
            fence_for_async_reads();
        }
        __syncthreads();
        cluster_arrive<BLOCKS>();
        if (threadIdx.x < 256) {
            take_registers<2>();
            cluster_wait<BLOCKS>();
            begin(call);
            consume(call, p, epilogue, rings, tiles);
            return;
        }
        give_up_registers<2>();
        // The weights do not wait for the kernel before.
        if (threadIdx.x == 256)
            Feed::feed_weights(p, maps.right, rings.stages, tiles);
        if (threadIdx.x != 288)
            return;
        begin(call);
        if constexpr (IS_LINE)
            Feed::feed_stretches(p, maps.left, rings.stretches, tiles);
        else
            Feed::feed_left(p, maps.left, rings.stages, tiles);
    }
};
