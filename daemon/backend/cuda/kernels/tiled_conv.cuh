// tiled_conv.cuh: a 2-D convolution in true float32, for which cuDNN has no good channels-last
// engine. It is a matrix product of pixels by filters, whose left operand is gathered on the way.
#pragma once

#include "plain.cuh"

// A thread computes M pixels by N filters, and the block's 16 x 16 threads 16 times as many of
// each. They go through the taps and channels DEPTH at a time. Channels are a multiple of 4.
template <int M, int N, int DEPTH> struct TiledConv {
    static constexpr int PITCH = DEPTH / 4 + 1;                 // In float4; odd, to spread banks.
    static constexpr int AT_ONCE = BLOCK_THREADS / (DEPTH / 4); // Rows that the block loads.
    static constexpr int PIXEL_LOADS = 16 * M / AT_ONCE, FILTER_LOADS = 16 * N / AT_ONCE;

    struct Tiles {
        float4 pixels[16 * M][PITCH], filters[16 * N][PITCH];
    };

    DEVICE void multiply(float (&sums)[M][N], const Tiles &tiles)
    {
        UNROLL for (int k = 0; k < DEPTH / 4; k++)
        {
            float4 w[N];
            UNROLL for (int j = 0; j < N; j++) w[j] = tiles.filters[threadIdx.x % 16 + 16 * j][k];
            UNROLL for (int i = 0; i < M; i++)
            {
                float4 x = tiles.pixels[threadIdx.x / 16 + 16 * i][k];
                UNROLL for (int j = 0; j < N; j++) sums[i][j] = dot(x, w[j], sums[i][j]);
            }
        }
    }

    // `pointers` are the input, the filters, the bias, the addend and the output.
    DEVICE void run(const call_header &call, void *const *pointers, const conv_numbers &c)
    {
        __shared__ Tiles tiles[2];
        const float *in = static_cast<float *>(pointers[0]),
                    *filters = static_cast<float *>(pointers[1]);
        const int pixels = call.facts.units * c.images * c.out_height * c.out_width;
        const int terms = c.filter_height * c.filter_width * c.channels;
        const int across = (c.filters + 16 * N - 1) / (16 * N);
        const int first_pixel = blockIdx.x / across * 16 * M,
                  first_filter = blockIdx.x % across * 16 * N;
        const int row = threadIdx.x / (DEPTH / 4), column = threadIdx.x % (DEPTH / 4);

        int top[PIXEL_LOADS], left[PIXEL_LOADS], image[PIXEL_LOADS];
        UNROLL for (int i = 0; i < PIXEL_LOADS; i++)
        {
            int pixel = min(first_pixel + row + i * AT_ONCE, pixels - 1);
            left[i] = pixel % c.out_width * c.stride_x - c.pad_x;
            top[i] = pixel / c.out_width % c.out_height * c.stride_y - c.pad_y;
            image[i] = pixel / c.out_width / c.out_height * c.height;
        }
        begin(call);

        float sums[M][N] = {};
        int channel = 4 * column, tap_x = 0, tap_y = 0;
        for (int term = 4 * column, side = 0; term - 4 * column < terms + DEPTH;
             term += DEPTH, side ^= 1) {
            for (; channel >= c.channels; channel -= c.channels) {
                tap_y += ++tap_x == c.filter_width;
                tap_x = tap_x == c.filter_width ? 0 : tap_x;
            }
            float4 x[PIXEL_LOADS], w[FILTER_LOADS];
            UNROLL for (int i = 0; i < PIXEL_LOADS; i++)
            {
                uint32 y = top[i] + tap_y * c.dilation_y, at = left[i] + tap_x * c.dilation_x;
                x[i] = load_or_zero<float4>(in + ((image[i] + y) * c.width + at) * c.channels +
                                                channel,
                                            term < terms && y < c.height && at < c.width);
            }
            UNROLL for (int j = 0; j < FILTER_LOADS; j++)
            {
                int filter = min(first_filter + row + j * AT_ONCE, c.filters - 1);
                w[j] = load_or_zero<float4>(filters + filter * terms + term, term < terms);
            }
            channel += DEPTH;
            if (term >= DEPTH)
                multiply(sums, tiles[side ^ 1]);
            UNROLL for (int i = 0; i < PIXEL_LOADS; i++) tiles[side]
                .pixels[row + i * AT_ONCE][column] = x[i];
            UNROLL for (int j = 0; j < FILTER_LOADS; j++) tiles[side]
                .filters[row + j * AT_ONCE][column] = w[j];
            __syncthreads();
        }

        const float *bias = static_cast<float *>(pointers[2]),
                    *addend = static_cast<float *>(pointers[3]);
        UNROLL for (int j = 0; j < N; j++)
        {
            int filter = first_filter + threadIdx.x % 16 + 16 * j;
            float shift = load(bias + filter, bias && filter < c.filters);
            UNROLL for (int i = 0; i < M; i++)
            {
                int pixel = first_pixel + threadIdx.x / 16 + 16 * i,
                    at = pixel * c.filters + filter;
                sums[i][j] +=
                    shift + load(addend + at, addend && pixel < pixels && filter < c.filters);
            }
        }
        UNROLL for (int i = 0; i < M * N; i++)
        {
            int pixel = first_pixel + threadIdx.x / 16 + i / N * 16,
                filter = first_filter + threadIdx.x % 16 + i % N * 16;
            float sum = sums[i / N][i % N];
            if (pixel < pixels && filter < c.filters)
                static_cast<float *>(pointers[4])[pixel * c.filters + filter] =
                    c.relu ? op_relu(sum) : sum;
        }
    }
};
