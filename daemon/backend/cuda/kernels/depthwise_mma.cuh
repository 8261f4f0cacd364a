// depthwise_mma.cuh: a depthwise convolution with stride 1 on the tensor cores, in float16.
//
// For a pair of channels and a line of the filter, 4 neighbouring results are a banded matrix times
// a few *quads* of 4 inputs. A register holds one pixel's pair, so images stay channels-last. A
// block takes 16 lines of QUADS quads, and each of its four warps 8 channels. A signal with one
// axis is cut into such lines.
//
// The band's zeros would spread a NaN, so this is only for plans that notice one.
#pragma once

#include "mma.cuh"

extern __shared__ __align__(16) char patch_memory[];

template <int HEIGHT, int WIDTH, int QUADS, bool IS_SIGNAL> struct DepthwiseMma {
    static constexpr int THREADS = 128, TAPS = HEIGHT * WIDTH, ACROSS = 4 * QUADS;
    static constexpr int BAND = (WIDTH + 6) / 4, LINES = 15 + HEIGHT, SPAN = 4 * (QUADS + BAND - 1);

    // A warp's inputs are a plane of 16-byte pixels. These pitches avoid bank conflicts.
    static constexpr int PITCH = SPAN + 2, PLANE = (LINES * PITCH + 7) / 8 * 8 + 2;

    struct Patch {
        int image, y, x, channel;

        __device__ __forceinline__ int2 pixel(int line, int column) const
        {
            return IS_SIGNAL ? int2{x + line * ACROSS + column, y} : int2{x + column, y + line};
        }
    };

    DEVICE void copy_inputs(const product_numbers &p, const Patch &patch, const float16 *in)
    {
        const conv_axis &down = p.axes[1], &across = p.axes[2];
        const int octet = threadIdx.x % 4, channel = patch.channel + 8 * octet;
        const int step = (IS_SIGNAL ? ACROSS : across.in) * p.pitch;
#pragma unroll 1
        for (int column = threadIdx.x / 4; column < SPAN; column += THREADS / 4) {
            const int y = patch.y - down.pad, x = patch.x + column - across.pad;
            const bool is_needed = column < ACROSS + WIDTH - 1 && channel < p.groups;
            const int start = ((patch.image * down.in + y) * across.in + x) * p.pitch + channel;
            const uint32 to = shared_address(patch_memory) + 16 * (octet * PLANE + column);
            UNROLL for (int line = 0; line < LINES; line++)
            {
                const bool inside = is_needed && uint32(y + (IS_SIGNAL ? 0 : line)) < down.in &&
                                    uint32(x + (IS_SIGNAL ? line * ACROSS : 0)) < across.in;
                copy_async<IS_SIGNAL>(to + 16 * PITCH * line,
                                      in + (inside ? start + line * step : 0), inside);
            }
        }
        commit_copies();
    }

    // A lane has lines 2 * group and the next, and of each quad the pixel `member`. `sums` is by
    // quad and pair of channels.
    DEVICE void multiply(float (&sums)[QUADS][4][4], const uint4 *plane, const uint4 *filter)
    {
        using Pairs = Packet<uint32, 4>;
        const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
        plane += 2 * group * PITCH + member;
        UNROLL for (int line = 0; line < HEIGHT; line++)
        {
            Pairs band[BAND];
            UNROLL for (int j = 0; j < BAND; j++)
            {
                const uint32 tap = 4 * j + member - group / 2;
                const uint32 mask = tap >= WIDTH ? 0 : group % 2 ? 0xffff0000 : 0xffff;
                band[j] = bits_as<Pairs>(filter[line * WIDTH + min(tap, WIDTH - 1u)]);
                UNROLL for (uint32 &pair : band[j].elements) pair &= mask;
            }
            auto input = [&](int lower, int quad, int pair) {
                const uint4 pixel = plane[(line + lower) * PITCH + 4 * quad];
                return bits_as<Pairs>(pixel).elements[pair];
            };
            UNROLL for (int i = 0; i < (BAND + 1) / 2 * QUADS * 4; i++)
            {
                const int j = i / (4 * QUADS) * 2, quad = i / 4 % QUADS, pair = i % 4,
                          from = quad + j;
                if (j + 1 < BAND)
                    mma<float16>(sums[quad][pair],
                                 uint2{input(0, from, pair), input(0, from + 1, pair)},
                                 uint2{input(1, from, pair), input(1, from + 1, pair)},
                                 uint2{band[j].elements[pair], band[j + 1].elements[pair]});
                else
                    mma_turing(sums[quad][pair], input(0, from, pair), input(1, from, pair),
                               band[j].elements[pair]);
            }
        }
    }

    // The sums pass through shared memory, so that neighbouring threads get neighbouring channels.
    DEVICE float4 &staged(int line, int column, int chunk)
    {
        return reinterpret_cast<float4 *>(
            patch_memory)[(line * ACROSS + column) * 8 + (chunk ^ (column % 4 + line / 2 % 2 * 4))];
    }

    template <class Epilogue>
    DEVICE void finish(const call_header &call, const product_numbers &p, const Patch &patch,
                       const Epilogue &epilogue)
    {
        constexpr int V = 8, ROUNDS = 16 * ACROSS / 32;
        const int height = p.axes[1].out.value, width = p.axes[2].out.value,
                  octet = threadIdx.x % 4;
        const int channel = min(patch.channel + V * octet, p.groups - V);
        int rows[ROUNDS];
        bool inside[ROUNDS];
        typename Epilogue::Operands operands[ROUNDS];
        UNROLL for (int round = 0; round < ROUNDS; round++)
        {
            const uint32 i = 32 * round + threadIdx.x / 4;
            const int2 at = patch.pixel(i / ACROSS, i % ACROSS);
            inside[round] = at.y < height && at.x < width && patch.channel + V * octet < p.groups;
            rows[round] =
                (patch.image * height + min(at.y, height - 1)) * width + min(at.x, width - 1);
            operands[round] = epilogue.fetch(rows[round], channel);
        }
        __syncthreads();
        Faults check;
        UNROLL for (int round = 0; round < ROUNDS; round++)
        {
            const uint32 i = 32 * round + threadIdx.x / 4;
            if (!inside[round])
                continue;
            const float4 low = staged(i / ACROSS, i % ACROSS, 2 * octet),
                         high = staged(i / ACROSS, i % ACROSS, 2 * octet + 1);
            float x[V] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            // An input that is not finite spoils both channels of its pair.
            UNROLL for (int v = 0; v < V; v += 2) check.add(x[v]);
            epilogue.finish(rows[round], channel, true, operands[round], x, check);
        }
        check.report(call, quotient(rows[0], p.unit_rows));
    }

    template <class Epilogue>
    DEVICE void run(const call_header &call, const product_numbers &p, const float16 *in,
                    const float16 *filters, const Epilogue &epilogue)
    {
        constexpr int FETCHES = (TAPS + 31) / 32;
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        Patch patch;
        uint32 tile = blockIdx.x;
        patch.channel = peel(tile, p.column_tiles) * 32;
        patch.x = peel(tile, p.strips[2]) * ACROSS * (IS_SIGNAL ? 16 : 1);
        patch.y = peel(tile, p.strips[1]) * (IS_SIGNAL ? 1 : 16);
        patch.image = tile;

        // The filters do not wait for the kernel before.
        Packet<float16, 8> taps[FETCHES];
        filters += min(patch.channel + 8 * warp, p.groups - 8) * TAPS;
        UNROLL for (int i = 0; i < 8 * FETCHES; i++) taps[i / 8].elements[i % 8] =
            filters[i % 8 * TAPS + min(i / 8 * 32 + lane, TAPS - 1)];
        begin(call);
        copy_inputs(p, patch, in);
        uint4 *planes = reinterpret_cast<uint4 *>(patch_memory),
              *filter = planes + 4 * PLANE + warp * TAPS;
        UNROLL for (int i = 0; i < FETCHES; i++)
        {
            if (32 * i + lane < TAPS)
                filter[32 * i + lane] = bits_as<uint4>(taps[i]);
        }
        await_copies<0>();
        __syncthreads();

        float sums[QUADS][4][4] = {};
        multiply(sums, planes + warp * PLANE, filter);
        __syncthreads();
        UNROLL for (int i = 0; i < 4 * QUADS; i++)
        {
            const int quad = i / 4, lower = i / 2 % 2, half = i % 2;
            const float *a = sums[quad][2 * half] + 2 * lower,
                        *b = sums[quad][2 * half + 1] + 2 * lower;
            staged(threadIdx.x % 32 / 4 * 2 + lower, 4 * quad + threadIdx.x % 4,
                   2 * warp + half) = {a[0], a[1], b[0], b[1]};
        }
        finish(call, p, patch, epilogue);
    }
};
