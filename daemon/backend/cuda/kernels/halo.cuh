// halo.cuh: a convolution or a matmul with few channels, with any epilogue, on mma.sync.
//
// The weights of some of a group's columns stay in shared memory while a block takes patch after
// patch of an image. A patch's inputs are copied once, with the halo that its windows reach, and
// each tap reads them in place. A matmul is one long line of pixels. The weight's rows are permuted
// as in tile_mma.cuh.
#pragma once

#include "finish.cuh"
#include "mma.cuh"

extern __shared__ __align__(16) char halo_memory[];

// A patch has OUT results along the axis, which take IN inputs.
template <int OUT_, int FILTER_, int STRIDE_, int DILATION_> struct PatchAxis {
    static constexpr int OUT = OUT_, FILTER = FILTER_, STRIDE = STRIDE_, DILATION = DILATION_;
    static constexpr int IN = (OUT - 1) * STRIDE + (FILTER - 1) * DILATION + 1;
};

// AXES is the number of spatial axes, or 0 for a matmul.
template <class T, int AXES, int CHANNELS, int COLUMNS, class Deep, class Down, class Across>
struct Halo {
    static constexpr int THREADS = 128, M = Deep::OUT * Down::OUT * Across::OUT / 64,
                         N = COLUMNS / 8;

    // In chunks of 16 bytes. The odd pitches keep neighbouring rows in different banks.
    static constexpr int CHUNKS = CHANNELS / 8, PITCH = CHUNKS | 1;
    static constexpr int DEPTH = Deep::FILTER * Down::FILTER * Across::FILTER * CHUNKS,
                         STEPS = (DEPTH + 1) / 2;
    static constexpr int WEIGHT_PITCH = 2 * STEPS + 1;
    static constexpr bool KEEPS_WEIGHTS = STEPS * N <= 20;

    struct Point {
        int image, z, y, x;
    };

    // A place in a box whose planes are HEIGHT by WIDTH.
    template <uint32 HEIGHT, uint32 WIDTH> DEVICE constexpr Point point_at(uint32 place)
    {
        return {0, AXES == 3 ? int(place / WIDTH / HEIGHT) : 0,
                AXES == 3   ? int(place / WIDTH % HEIGHT)
                : AXES == 2 ? int(place / WIDTH)
                            : 0,
                int(AXES > 1 ? place % WIDTH : place)};
    }

    DEVICE constexpr int bytes_to_input(int z, int y, int x)
    {
        return ((z * Down::IN + y) * Across::IN + x) * PITCH * 16;
    }

    // From a window's first pixel to a chunk of the depth.
    DEVICE constexpr int bytes_to(int chunk)
    {
        const Point tap =
            point_at<Down::FILTER, Across::FILTER>((chunk < DEPTH ? chunk : DEPTH - 1) / CHUNKS);
        return 16 * (chunk % CHUNKS) + bytes_to_input(tap.z * Deep::DILATION,
                                                      tap.y * Down::DILATION,
                                                      tap.x * Across::DILATION);
    }

    DEVICE Point patch_of(const product_numbers &p, uint32 number)
    {
        if (AXES == 0)
            return {0, 0, 0, int(number) * Across::OUT};
        const int x = peel(number, p.strips[2]) * Across::OUT;
        const int y = AXES > 1 ? peel(number, p.strips[1]) * Down::OUT : 0;
        const int z = AXES > 2 ? peel(number, p.strips[0]) * Deep::OUT : 0;
        return {int(number), z, y, x};
    }

    // The pixel's number in the batch, among inputs or among results; or -1 outside its image.
    template <bool OF_INPUTS> DEVICE int pixel_at(const product_numbers &p, int rows, Point at)
    {
        const int along[3] = {at.z, at.y, at.x};
        int pixel = AXES ? at.image : at.x;
        bool inside = AXES || at.x < rows;
        UNROLL for (int a = 3 - AXES; a < 3; a++)
        {
            const uint32 size = OF_INPUTS ? p.axes[a].in : p.axes[a].out.value,
                         place = along[a] - (OF_INPUTS ? p.axes[a].pad : 0);
            pixel = pixel * size + place;
            inside &= place < size;
        }
        return inside ? pixel : -1;
    }

    DEVICE void copy_patch(const product_numbers &p, const T *left, int rows, Point patch,
                           uint32 to)
    {
        // A thread keeps to one chunk of its pixels.
        constexpr uint32 AT_ONCE = THREADS / CHUNKS, PIXELS = Deep::IN * Down::IN * Across::IN;
        const uint32 chunk = threadIdx.x % CHUNKS;
#pragma unroll 4
        for (uint32 first = 0; first < PIXELS; first += AT_ONCE) {
            const uint32 place = first + threadIdx.x / CHUNKS;
            const Point own = point_at<Down::IN, Across::IN>(place);
            const int pixel =
                pixel_at<true>(p, rows,
                               {patch.image, patch.z * Deep::STRIDE + own.z,
                                patch.y * Down::STRIDE + own.y, patch.x * Across::STRIDE + own.x});
            if (place < PIXELS && threadIdx.x < AT_ONCE * CHUNKS)
                copy_async(to + (place * PITCH + chunk) * 16,
                           left + (pixel < 0 ? 0 : pixel * p.pitch + chunk * 8), pixel >= 0);
        }
        commit_copies();
    }

    template <int V>
    DEVICE void copy_weights(const product_numbers &p, const T *right, int first_column, uint32 to)
    {
        for (uint32 i = threadIdx.x; i < COLUMNS * 2 * STEPS; i += THREADS) {
            const int at = i / (2 * STEPS), chunk = i % (2 * STEPS);
            const int column = first_column + column_for_weight_row<V>(at);
            const bool inside = chunk < DEPTH && column < p.columns;
            copy_async<true>(to + (at * WEIGHT_PITCH + chunk) * 16,
                             right + (inside ? column * p.right_strides[3] + chunk * 8 : 0),
                             inside);
        }
        commit_copies();
    }

    template <class Epilogue>
    DEVICE void run(const call_header &call, const product_numbers &p, const T *left,
                    const T *right, const Epilogue &epilogue)
    {
        const int lane = threadIdx.x % 32, rows = units_of(call) * p.unit_rows.value;
        uint32 patches = AXES ? rows : (rows + Across::OUT - 1) / Across::OUT;
        UNROLL for (int a = 3 - AXES; a < 3; a++) patches =
            quotient(patches, p.axes[a].out) * p.strips[a].value;
        // The blocks for all of a patch's groups and columns are neighbours.
        uint32 first_patch = blockIdx.x;
        const int first_column = peel(first_patch, p.column_tiles) * COLUMNS,
                  group = first_patch % p.groups;
        const uint32 stride = quotient(gridDim.x, p.column_tiles) / p.groups;
        first_patch /= p.groups;
        left += group * CHANNELS;
        const uint32 weights = shared_address(halo_memory);
        const uint32 inputs = weights + COLUMNS * WEIGHT_PITCH * 16;
        copy_weights<Epilogue::V>(p, right + group * p.columns * p.right_strides[3], first_column,
                                  weights);
        begin(call);
        copy_patch(p, left, rows, patch_of(p, first_patch), inputs);

        uint32 windows[M];
        UNROLL for (int i = 0; i < M; i++)
        {
            const Point own =
                point_at<Down::OUT, Across::OUT>((threadIdx.x / 32 * M + i) * 16 + lane % 16);
            windows[i] = inputs + bytes_to_input(own.z * Deep::STRIDE, own.y * Down::STRIDE,
                                                 own.x * Across::STRIDE);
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
        for (uint32 number = first_patch; number < patches; number += stride) {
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
            if (number + stride < patches)
                copy_patch(p, left, rows, patch_of(p, number + stride), inputs);
            const Point patch = patch_of(p, number);
            int own_rows[2 * M];
            bool inside[2 * M];
            UNROLL for (int i = 0; i < 2 * M; i++)
            {
                const Point own =
                    point_at<Down::OUT, Across::OUT>(threadIdx.x / 32 * M * 16 + i * 8 + lane / 4);
                const int row = pixel_at<false>(
                    p, rows, {patch.image, patch.z + own.z, patch.y + own.y, patch.x + own.x});
                inside[i] = row >= 0;
                own_rows[i] = max(row, 0);
            }
            finish_rows<T>(call, p, epilogue, group, first_column, own_rows, inside, sums);
        }
    }
};
