// depthwise.cuh: a convolution with one filter for each channel, with any epilogue.
//
// A thread computes a strip of STRIP neighbouring pixels for V channels, so that it reads each
// input once for each line of the filter. A block's strips lie below each other, and share those in
// L1.
#pragma once

#include "instructions.cuh"

extern __shared__ __align__(16) float filter_memory[]; // [tap][channel of the block]

// The inputs for AHEAD lines of the filter are on their way at once. That is one line, or all.
template <class T, bool IS_3D, int WIDTH, int STRIDE, int DILATION, int STRIP, int AHEAD>
struct Depthwise {
    // A thread holds SPAN inputs of a line. It leaves out the gaps between distant taps.
    static constexpr int REACH = (STRIP - 1) * STRIDE + 1,
                         APART = DILATION < REACH ? DILATION : REACH;
    static constexpr int SPAN = REACH + (WIDTH - 1) * APART;

    DEVICE constexpr int offset_of(int held)
    {
        return APART == DILATION ? held : held / APART * DILATION + held % APART;
    }

    template <class Epilogue>
    DEVICE void run(const call_header &call, const product_numbers &p, const T *in,
                    const T *filters, const Epilogue &epilogue)
    {
        constexpr int V = Epilogue::V;
        const conv_axis &deep = p.axes[0], &down = p.axes[1], &across = p.axes[2];
        const int filter_lines =
            AHEAD > 1 ? AHEAD : (IS_3D ? deep.filter.value : 1) * down.filter.value;
        const int block_channels = p.channel_threads.value * V, taps = filter_lines * WIDTH;
        uint32 tile = blockIdx.x, line = threadIdx.x;
        const int first_channel = peel(tile, p.column_tiles) * block_channels;
        const int own = peel(line, p.channel_threads) * V,
                  lines = quotient(BLOCK_THREADS, p.channel_threads);
        auto copy_filters = [&] {
            for (int tap = line; line < lines && tap < taps; tap += lines) {
                float w[V];
                EACH w[v] = widen(filters[(first_channel + own + v) * taps + tap]);
                store_packet(filter_memory + tap * block_channels + own, w);
            }
            __syncthreads();
        };
        uint32 image = tile * lines + line;
        const int y = peel(image, down.out), x = peel(image, p.strips[2]) * STRIP;
        const int row = (image * down.out.value + y) * across.out.value + x;
        const bool has_work = line < lines && row < call.facts.units * p.unit_rows.value;
        // A small batch copies its filters while it waits for the kernel before, and a large one
        // while it waits for its inputs.
        if (STRIP == 1)
            copy_filters();
        begin(call);

        float sums[STRIP][V] = {};
        const int left = x * STRIDE - across.pad, channel = first_channel + own;
        const int z = IS_3D ? peel(image, deep.out) : 0;
        auto fetch = [&](Packet<T, V>(&pixels)[SPAN], int filter_line) {
            uint32 tap_z = filter_line;
            const int tap_y = IS_3D ? peel(tap_z, down.filter) : filter_line;
            const uint32 at = y * down.stride - down.pad + tap_y * down.dilation,
                         at_z = z * deep.stride - deep.pad + tap_z * deep.dilation;
            const uint32 plane = IS_3D ? image * deep.in + at_z : image;
            const T *from = in + int((plane * down.in + at) * across.in + left) * p.pitch + channel;
            const bool inside = has_work && at < down.in && (!IS_3D || at_z < deep.in) &&
                                filter_line < filter_lines;
            UNROLL for (int i = 0; i < SPAN; i++) pixels[i] = read_packet<V>(
                from + offset_of(i) * p.pitch, inside && uint32(left + offset_of(i)) < across.in);
        };
        Packet<T, V> pixels[AHEAD][SPAN];
        UNROLL for (int i = 0; i < AHEAD; i++) fetch(pixels[i], i);
        if (STRIP > 1)
            copy_filters();
        UNROLL for (int i = 0; i < AHEAD; i++) load_here(pixels[i]);
        if (!has_work)
            return;
#pragma unroll AHEAD
        for (int filter_line = 0; filter_line < filter_lines; filter_line++) {
            float wide[SPAN][V];
            UNROLL for (int i = 0; i < SPAN; i++) unpack(wide[i], pixels[filter_line % AHEAD][i]);
            if (AHEAD == 1)
                fetch(pixels[0], filter_line + 1);
            UNROLL for (int tap = 0; tap < WIDTH; tap++)
            {
                float w[V];
                load_packet(w, filter_memory + (filter_line * WIDTH + tap) * block_channels + own,
                            true);
                UNROLL for (int i = 0; i < STRIP; i++) EACH sums[i][v] =
                    fmaf(wide[i * STRIDE + tap * APART][v], w[v], sums[i][v]);
            }
        }

        Faults check;
        const int last = across.out.value - 1 - x;
        typename Epilogue::Operands operands[STRIP];
        UNROLL for (int i = 0; i < STRIP; i++) operands[i] =
            epilogue.fetch(row + min(i, last), channel);
        UNROLL for (int i = 0; i < STRIP; i++)
        {
            if constexpr (is_same<T, float16>)
                EACH check.add(sums[i][v]);
            epilogue.finish(row + min(i, last), channel, i <= last, operands[i], sums[i], check);
        }
        check.report(call, quotient(row, p.unit_rows));
    }
};
