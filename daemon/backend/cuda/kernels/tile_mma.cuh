// tile_mma.cuh: a matmul or a convolution by a weight, with any epilogue, on mma.sync.
//
// A block computes ROWS x COLUMNS results. Its warps divide those, and SPLITS of them divide the
// depth, which shortens a small product. A convolution's left operand is gathered on its way to
// shared memory. The weight's rows are permuted there, so that each thread ends up with V
// neighbouring columns, and the epilogue reads and writes whole packets.
#pragma once

#include "mma.cuh"

extern __shared__ __align__(16) char tile_memory[];

// AXES is the number of spatial axes, or 0 for a matmul. A stage holds DEPTH_BYTES of each row.
template <class T, bool EXACT, int AXES, int ROWS, int COLUMNS, int ROW_WARPS, int COLUMN_WARPS,
          int SPLITS, int DEPTH_BYTES, int STAGES>
struct MmaTile {
    static constexpr int THREADS = 32 * ROW_WARPS * COLUMN_WARPS * SPLITS, PACKET = 16 / sizeof(T);
    static constexpr int M = ROWS / ROW_WARPS / 16,
                         N = COLUMNS / COLUMN_WARPS / 8; // A warp's tiles.
    static constexpr int PITCH = DEPTH_BYTES + 16, STAGE_BYTES = (ROWS + COLUMNS) * PITCH;
    static constexpr int AT_ONCE = THREADS / (DEPTH_BYTES / 16); // Rows that the block copies.
    static constexpr int LEFT_COPIES = (ROWS + AT_ONCE - 1) / AT_ONCE;
    static constexpr int RIGHT_COPIES = (COLUMNS + AT_ONCE - 1) / AT_ONCE;

    // Where a row's window starts, which may be in the padding.
    struct Window {
        int offset, at[3];
    };

    DEVICE Window window_of(const product_numbers &p, uint32 row)
    {
        Window w;
        int pixel = 0, span = 1;
        UNROLL for (int a = 2; a >= 3 - AXES; a--)
        {
            w.at[a] = peel(row, p.axes[a].out) * p.axes[a].stride - p.axes[a].pad;
            pixel += w.at[a] * span;
            span *= p.axes[a].in;
        }
        w.offset = (pixel + row * span) * p.pitch;
        return w;
    }

    // Where a thread's packets of one stage lie, or -1 for zeros.
    struct Sources {
        int offsets[LEFT_COPIES];
    };

    DEVICE Sources find_left(const product_numbers &p, const Window (&windows)[LEFT_COPIES],
                             int rows_left, int k)
    {
        uint32 tap = k;
        int offset = AXES ? peel(tap, p.channels) : k, span = p.pitch, shifts[3];
        UNROLL for (int a = 2; a >= 3 - AXES; a--)
        {
            shifts[a] = peel(tap, p.axes[a].filter) * p.axes[a].dilation;
            offset += shifts[a] * span;
            span *= p.axes[a].in;
        }
        Sources sources;
        UNROLL for (int i = 0; i < LEFT_COPIES; i++)
        {
            bool inside = k < p.depth && i * AT_ONCE < rows_left;
            UNROLL for (int a = 2; a >= 3 - AXES; a--) inside &=
                uint32(windows[i].at[a] + shifts[a]) < p.axes[a].in;
            sources.offsets[i] = inside ? windows[i].offset + offset : -1;
            // Or the compiler might leave all this until the kernel before has ended.
            asm volatile("" : "+r"(sources.offsets[i]));
        }
        return sources;
    }

    DEVICE void copy_left(const T *left, const Sources &sources, uint32 to)
    {
        UNROLL for (int i = 0; i < LEFT_COPIES; i++)
        {
            if (ROWS % AT_ONCE == 0 || threadIdx.x / (DEPTH_BYTES / 16) + i * AT_ONCE < ROWS)
                copy_async<AXES != 0>(to + i * AT_ONCE * PITCH, left + max(sources.offsets[i], 0),
                                      sources.offsets[i] >= 0);
        }
    }

    DEVICE void multiply(float (&sums)[M][N][4], uint32 left, uint32 right)
    {
        UNROLL for (int k = 0; k < DEPTH_BYTES / SPLITS; k += 32)
        {
            uint4 a[M];
            UNROLL for (int i = 0; i < M; i++) a[i] = load_matrices(left + i * 16 * PITCH + k);
            UNROLL for (int j = 0; j < N; j += 2)
            {
                uint4 b = load_matrices(right + j * 8 * PITCH + k);
                UNROLL for (int i = 0; i < M; i++)
                {
                    mma<T, EXACT>(sums[i][j], uint2{a[i].x, a[i].z}, uint2{a[i].y, a[i].w},
                                  uint2{b.x, b.y});
                    mma<T, EXACT>(sums[i][j + 1], uint2{a[i].x, a[i].z}, uint2{a[i].y, a[i].w},
                                  uint2{b.z, b.w});
                }
            }
        }
    }

    // Leaves the totals with the warps of the first split.
    DEVICE void add_splits(float (&sums)[M][N][4], int split)
    {
        constexpr int EACH_SPLIT = THREADS / SPLITS;
        float4 *parts = reinterpret_cast<float4 *>(tile_memory) + threadIdx.x % EACH_SPLIT;
        await_copies<0>();
        __syncthreads();
        UNROLL for (int i = 0; i < M * N; i++)
        {
            const float *s = sums[i / N][i % N];
            if (split > 0)
                parts[((split - 1) * M * N + i) * EACH_SPLIT] = {s[0], s[1], s[2], s[3]};
        }
        __syncthreads();
        if (split > 0)
            return;
        UNROLL for (int i = 0; i < (SPLITS - 1) * M * N; i++)
        {
            float *s = sums[i / N % M][i % N];
            const float4 part = parts[i * EACH_SPLIT];
            s[0] += part.x, s[1] += part.y, s[2] += part.z, s[3] += part.w;
        }
    }

    template <class Epilogue>
    DEVICE void run(const call_header &call, const product_numbers &p, const T *left,
                    const T *right, const Epilogue &epilogue)
    {
        constexpr int V = Epilogue::V, PAIRS = V / 2, PACKETS = N / PAIRS;
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32,
                  rows = call.facts.units * p.unit_rows.value;
        const int split = warp / (ROW_WARPS * COLUMN_WARPS);
        const int warp_row = warp % ROW_WARPS * M * 16,
                  warp_column = warp / ROW_WARPS % COLUMN_WARPS * N * 8;
        uint32 tile = blockIdx.x;
        const int first_column = peel(tile, p.column_tiles) * COLUMNS;
        const int group = p.groups > 1 ? tile % p.groups : 0,
                  first_row = (p.groups > 1 ? tile / p.groups : tile) * ROWS;
        left += group * p.channels.value;

        const int own_row = threadIdx.x / (DEPTH_BYTES / 16),
                  own_k = threadIdx.x % (DEPTH_BYTES / 16) * PACKET;
        const uint32 memory = shared_address(tile_memory),
                     own = memory + own_row * PITCH + own_k * sizeof(T);
        // Rows and columns past the end are zeros. Copies of the last one would crowd its line in
        // L2.
        const int rows_left = rows - first_row - own_row;
        Window windows[LEFT_COPIES];
        int filters[RIGHT_COPIES];
        UNROLL for (int i = 0; i < LEFT_COPIES; i++) windows[i] =
            window_of(p, min(first_row + own_row + i * AT_ONCE, rows - 1));
        UNROLL for (int i = 0; i < RIGHT_COPIES; i++)
        {
            const int column = first_column + column_for_weight_row<V>(own_row + i * AT_ONCE);
            filters[i] =
                column < p.columns ? (group * p.columns + column) * p.right_strides[3] : -1;
        }
        constexpr int DEPTH = DEPTH_BYTES / sizeof(T);
        auto copy_right = [&](int stage, int k) {
            UNROLL for (int i = 0; i < RIGHT_COPIES; i++)
            {
                const bool inside = k < p.depth && filters[i] >= 0;
                if (COLUMNS % AT_ONCE == 0 || own_row + i * AT_ONCE < COLUMNS)
                    copy_async<(ROWS > 64)>(own + stage * STAGE_BYTES +
                                                (ROWS + i * AT_ONCE) * PITCH,
                                            right + (inside ? filters[i] + k : 0), inside);
            }
        };

        // The weights do not wait for the kernel before.
#pragma unroll 1
        for (int stage = 0; stage < STAGES && stage * DEPTH < p.depth; stage++)
            copy_right(stage, stage * DEPTH + own_k);
        Sources first_sources[STAGES];
        UNROLL for (int stage = 0; stage < STAGES; stage++) first_sources[stage] =
            find_left(p, windows, rows_left, stage * DEPTH + own_k);
        begin(call);
        UNROLL for (int stage = 0; stage < STAGES; stage++)
        {
            if (SPLITS > 1 || stage * DEPTH < p.depth)
                copy_left(left, first_sources[stage], own + stage * STAGE_BYTES);
            commit_copies();
        }

        auto row_of = [&](int i) { return first_row + warp_row + i * 8 + lane / 4; };
        auto column_of = [&](int j) { return first_column + warp_column + (j * 4 + lane % 4) * V; };
        typename Epilogue::Operands operands[2 * M];
        auto fetch = [&](int j) {
            UNROLL for (int i = 0; i < 2 * M; i++) operands[i] = epilogue.fetch(
                min(row_of(i), rows - 1), group * p.columns + min(column_of(j), p.columns - V));
        };
        constexpr bool FETCHES_EARLY = M * N <= 8;
        if (FETCHES_EARLY && split == 0)
            fetch(0);

        float sums[M][N][4] = {};
        const uint32 along = memory + split * (DEPTH_BYTES / SPLITS);
        const uint32 a = along + (warp_row + lane % 16) * PITCH + lane / 16 * 16;
        const uint32 b =
            along + (ROWS + warp_column + lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 16;
#pragma unroll 1
        for (int k = 0, stage = 0, free = 0; k < p.depth; k += DEPTH) {
            await_copies<STAGES - 2>();
            __syncthreads();
            const int next = k + (STAGES - 1) * DEPTH;
            if (k > 0 && next < p.depth) {
                copy_left(left, find_left(p, windows, rows_left, next + own_k),
                          own + free * STAGE_BYTES);
                copy_right(free, next + own_k);
            }
            if (k > 0)
                commit_copies();
            multiply(sums, a + stage * STAGE_BYTES, b + stage * STAGE_BYTES);
            free = stage;
            stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
        if constexpr (SPLITS > 1)
            add_splits(sums, split);
        if (split > 0)
            return;

        Faults checks[2 * M];
        UNROLL for (int j = 0; j < PACKETS; j++)
        {
            if (j > 0 || !FETCHES_EARLY)
                fetch(j);
            UNROLL for (int i = 0; i < 2 * M; i++)
            {
                float x[V];
                EACH x[v] = sums[i / 2][j * PAIRS + v / 2][i % 2 * 2 + v % 2];
                // An operand that is not finite spoils its whole row.
                if (is_same<T, float16> && j == 0)
                    checks[i].add(x[0]);
                epilogue.finish(
                    min(row_of(i), rows - 1), group * p.columns + min(column_of(j), p.columns - V),
                    row_of(i) < rows && column_of(j) < p.columns, operands[i], x, checks[i]);
            }
        }
        UNROLL for (int i = 0; i < 2 * M; i++)
        {
            if (row_of(i) < rows)
                checks[i].report(call, quotient(row_of(i), p.unit_rows));
        }
    }
};
