// halo.cuh: a convolution or a matmul with few channels, with any epilogue, on mma.sync.
//
// All the weights stay in shared memory while a block takes patch after patch of an image. A
// patch's inputs are copied once, with the halo that its windows reach, and each tap reads them in
// place. A matmul is one long line of pixels. The weight's rows are permuted as in tile_mma.cuh.
#pragma once

#include "finish.cuh"
#include "mma.cuh"

extern __shared__ __align__(16) char halo_memory[];

// A patch has OUT results along the axis, which take IN inputs.
template <int OUT_, int FILTER_, int STRIDE_, int DILATION_> struct PatchAxis {
    static constexpr int OUT = OUT_, FILTER = FILTER_, STRIDE = STRIDE_, DILATION = DILATION_;
    static constexpr int IN = (OUT - 1) * STRIDE + (FILTER - 1) * DILATION + 1;
};

template <class T, int CHANNELS, int COLUMNS, class Down, class Across> struct Halo {
    static constexpr bool IS_CONV = Down::OUT > 1;
    static constexpr int THREADS = 128, M = Down::OUT * Across::OUT / 64, N = COLUMNS / 8;

    // In chunks of 16 bytes. The odd pitches keep neighbouring rows in different banks.
    static constexpr int CHUNKS = CHANNELS / 8, PITCH = CHUNKS | 1;
    static constexpr int DEPTH = Down::FILTER * Across::FILTER * CHUNKS, STEPS = (DEPTH + 1) / 2;
    static constexpr int WEIGHT_PITCH = 2 * STEPS + 1;
    static constexpr bool KEEPS_WEIGHTS = STEPS * N <= 20;

    struct Patch {
        int image, y, x;
    };

    // From a window's first pixel to a chunk of the depth.
    static constexpr int bytes_to(int chunk)
    {
        const int tap = (chunk < DEPTH ? chunk : DEPTH - 1) / CHUNKS;
        return 16 * (chunk % CHUNKS + PITCH * (tap / Across::FILTER * Down::DILATION * Across::IN +
                                               tap % Across::FILTER * Across::DILATION));
    }

    DEVICE Patch patch_of(const product_numbers &p, uint32 number)
    {
        if (!IS_CONV)
            return {0, 0, int(number) * Across::OUT};
        const int x = peel(number, p.column_tiles) * Across::OUT;
        const int y = peel(number, p.strips) * Down::OUT;
        return {int(number), y, x};
    }

    DEVICE void copy_patch(const product_numbers &p, const T *left, int rows, Patch patch,
                           uint32 to)
    {
        const int height = IS_CONV ? p.axes[1].in : 1, width = IS_CONV ? p.axes[2].in : rows;
        const int top = IS_CONV ? patch.y * Down::STRIDE - p.axes[1].pad : 0;
        const int start = IS_CONV ? patch.x * Across::STRIDE - p.axes[2].pad : patch.x;
        // A thread keeps to one chunk of its pixels.
        constexpr uint32 AT_ONCE = THREADS / CHUNKS, PIXELS = Down::IN * Across::IN;
        const uint32 chunk = threadIdx.x % CHUNKS;
#pragma unroll 4
        for (uint32 first = 0; first < PIXELS; first += AT_ONCE) {
            const uint32 pixel = first + threadIdx.x / CHUNKS;
            const uint32 y = top + pixel / Across::IN, x = start + pixel % Across::IN;
            const bool inside = y < height && x < width;
            const int offset = ((patch.image * height + y) * width + x) * p.pitch + chunk * 8;
            if (pixel < PIXELS && threadIdx.x < AT_ONCE * CHUNKS)
                copy_async(to + (pixel * PITCH + chunk) * 16, left + (inside ? offset : 0), inside);
        }
        commit_copies();
    }

    template <int V> DEVICE void copy_weights(const product_numbers &p, const T *right, uint32 to)
    {
        for (uint32 i = threadIdx.x; i < COLUMNS * 2 * STEPS; i += THREADS) {
            const int at = i / (2 * STEPS), chunk = i % (2 * STEPS);
            const int column = min(column_for_weight_row<V>(at), p.columns - 1);
            copy_async(to + (at * WEIGHT_PITCH + chunk) * 16,
                       right + (chunk < DEPTH ? column * p.right_strides[3] + chunk * 8 : 0),
                       chunk < DEPTH);
        }
        commit_copies();
    }

    template <class Epilogue>
    DEVICE void finish(const call_header &call, const product_numbers &p, const Epilogue &epilogue,
                       int rows, Patch patch, const float (&sums)[M][N * 4])
    {
        const int height = IS_CONV ? p.axes[1].out.value : 1;
        const int width = IS_CONV ? p.axes[2].out.value : rows, lane = threadIdx.x % 32;
        int own_rows[2 * M];
        bool inside[2 * M];
        UNROLL for (int i = 0; i < 2 * M; i++)
        {
            const uint32 pixel = threadIdx.x / 32 * M * 16 + i * 8 + lane / 4;
            const int y = patch.y + pixel / Across::OUT, x = patch.x + pixel % Across::OUT;
            inside[i] = y < height && x < width;
            own_rows[i] = inside[i] ? (patch.image * height + y) * width + x : 0;
        }
        finish_rows<T>(call, p, epilogue, own_rows, inside, sums);
    }

    template <class Epilogue>
    DEVICE void run(const call_header &call, const product_numbers &p, const T *left,
                    const T *right, const Epilogue &epilogue)
    {
        const int lane = threadIdx.x % 32, rows = call.facts.units * p.unit_rows.value;
        const uint32 patches = IS_CONV ? quotient(quotient(rows, p.axes[2].out), p.axes[1].out) *
                                             p.strips.value * p.column_tiles.value
                                       : (rows + Across::OUT - 1) / Across::OUT;
        const uint32 weights = shared_address(halo_memory);
        const uint32 inputs = weights + COLUMNS * WEIGHT_PITCH * 16;
        copy_weights<Epilogue::V>(p, right, weights);
        begin(call);
        copy_patch(p, left, rows, patch_of(p, blockIdx.x), inputs);

        uint32 windows[M];
        UNROLL for (int i = 0; i < M; i++)
        {
            const uint32 pixel = (threadIdx.x / 32 * M + i) * 16 + lane % 16;
            windows[i] = inputs + (pixel / Across::OUT * Down::STRIDE * Across::IN +
                                   pixel % Across::OUT * Across::STRIDE) *
                                      PITCH * 16;
        }
        auto load_weights = [&](int k, int j) {
            return load_matrices(
                weights +
                ((j * 8 + lane / 16 * 8 + lane % 8) * WEIGHT_PITCH + 2 * k + lane / 8 % 2) * 16);
        };
        uint4 kept[STEPS][N / 2];
        await_copies<1>();
        __syncthreads();
        UNROLL for (int i = 0; KEEPS_WEIGHTS && i < STEPS * N; i += 2) kept[i / N][i % N / 2] =
            load_weights(i / N, i % N);

#pragma unroll 1
        for (uint32 number = blockIdx.x; number < patches; number += gridDim.x) {
            await_copies<0>();
            __syncthreads();
            float sums[M][N * 4] = {};
            UNROLL for (int k = 0; k < STEPS; k++)
            {
                uint4 a[M];
                UNROLL for (int i = 0; i < M; i++)
                {
                    a[i] = load_matrices(windows[i] + (CHUNKS % 2 == 0
                                                           ? lane / 16 * 16 + bytes_to(2 * k)
                                                       : lane < 16 ? bytes_to(2 * k)
                                                                   : bytes_to(2 * k + 1)));
                    if (2 * k + 1 == DEPTH)
                        a[i].z = a[i].w = 0;
                }
                UNROLL for (int j = 0; j < N; j += 2)
                {
                    const uint4 b = KEEPS_WEIGHTS ? kept[k][j / 2] : load_weights(k, j);
                    UNROLL for (int i = 0; i < M; i++)
                    {
                        const uint2 upper = {a[i].x, a[i].z}, lower = {a[i].y, a[i].w};
                        mma<T>(sums[i] + 4 * j, upper, lower, uint2{b.x, b.y});
                        mma<T>(sums[i] + 4 * j + 4, upper, lower, uint2{b.z, b.w});
                    }
                }
            }
            __syncthreads();
            if (number + gridDim.x < patches)
                copy_patch(p, left, rows, patch_of(p, number + gridDim.x), inputs);
            finish(call, p, epilogue, rows, patch_of(p, number), sums);
        }
    }
};
