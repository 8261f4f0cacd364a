// plain.cuh: the steps that are not fused kernels and that no library runs. Each function is the
// work of one thread on one unit. ir/step.h says what they compute.
#pragma once

#include "instructions.cuh"

#define COMBINER(name) [](auto x, auto y) { return op_##name(x, y); }

// RUN updates for each thread, in order.
template <int64 SIZE, int64 COUNT, int64 INNER, int64 RUN, class T, class Op>
DEVICE void scatter(const call_header &call, uint32 unit, int64 thread, uint32 fault, Op op,
                    const int64 *indices, const T *updates, T *out)
{
    int64 inner = thread % INNER, first = thread / INNER * RUN, outer = first / COUNT;
    for (int64 i = first; i < first + RUN; i++) {
        int64 index = indices[i * INNER + inner];
        if (!resolve_index(call, unit, fault, index, SIZE))
            continue;
        T *at = out + (outer * SIZE + index) * INNER + inner;
        store(at, op(widen(*at), widen(updates[i * INNER + inner])));
    }
}

template <bool DESCENDING, class T> DEVICE bool sorts_before(const T *line, int64 i, int64 j)
{
    Wide<T> x = widen(line[DESCENDING ? j : i]), y = widen(line[DESCENDING ? i : j]);
    bool tied = x == y || (x != x && y != y);
    return tied ? i < j : x < y || y != y;
}

// A block for each line. In this form of the bitonic network, every comparison puts the lesser
// first, so the places past the line's end can simply be left out.
template <int64 LENGTH, bool DESCENDING, class T>
DEVICE void sort(int64 thread, const T *in, int64 *out)
{
    const T *line = in + thread / BLOCK_THREADS * LENGTH;
    int64 *order = out + thread / BLOCK_THREADS * LENGTH;
    for (int64 i = threadIdx.x; i < LENGTH; i += BLOCK_THREADS)
        order[i] = i;
    for (int64 span = 2; span / 2 < LENGTH; span *= 2) {
        for (int64 apart = span / 2; apart > 0; apart /= 2) {
            __syncthreads();
            for (int64 i = threadIdx.x; i < LENGTH; i += BLOCK_THREADS) {
                int64 j = i ^ (apart == span / 2 ? span - 1 : apart);
                if (i < j && j < LENGTH && sorts_before<DESCENDING>(line, order[j], order[i])) {
                    int64 first = order[j];
                    order[j] = order[i];
                    order[i] = first;
                }
            }
        }
    }
}

// A warp for each line.
template <int64 LENGTH, class T> DEVICE void scan(int64 thread, const T *in, T *out)
{
    int lane = thread % 32;
    int64 line = thread / 32 * LENGTH;
    Wide<T> carried = 0;
    for (int64 i = lane; i - lane < LENGTH; i += 32) {
        Wide<T> sum = load(in + line + i, i < LENGTH);
        UNROLL for (int apart = 1; apart < 32; apart *= 2)
        {
            Wide<T> earlier = from_lane(~0u, sum, lane - apart);
            sum = lane >= apart ? op_add(earlier, sum) : sum;
        }
        sum = op_add(carried, sum);
        if (i < LENGTH)
            store(out + line + i, sum);
        carried = from_lane(~0u, sum, 31);
    }
}

// The end of a product, for V neighbouring results. `bias` and `addend` may be null.
template <int COLUMNS, bool RELU, int V, class T>
DEVICE void finish_product(Wide<T> (&sums)[V], int64 at, const T *bias, const T *addend, T *out)
{
    Wide<T> biases[V], addends[V];
    load_packet(biases, bias + at % COLUMNS, bias != nullptr);
    load_packet(addends, addend + at, addend != nullptr);
    EACH sums[v] += biases[v] + addends[v];
    EACH sums[v] = RELU ? op_relu(sums[v]) : sums[v];
    store_packet(out + at, sums);
}

// Applies it in place, after a library has computed the bare product.
template <int COLUMNS, bool RELU, int V, class T>
DEVICE void finish_in_place(int64 thread, const T *bias, const T *addend, T *out)
{
    Wide<T> sums[V];
    load_packet(sums, out + thread * V, true);
    finish_product<COLUMNS, RELU>(sums, thread * V, bias, addend, out);
}

template <int IN_, int FILTER_, int OUT_, int STRIDE, int DILATION, int PAD> struct Axis {
    static constexpr int IN = IN_, FILTER = FILTER_, OUT = OUT_;

    // Where a tap falls in the input; negative if in the padding.
    DEVICE int64 source(int64 out, int tap)
    {
        int64 at = out * STRIDE + int64(tap) * DILATION - PAD;
        return at < IN ? at : -1;
    }
};

// A thread for each result. It suits shallow filters, and serves whatever cuDNN does not.
template <class D, class H, class W, int CHANNELS, int FILTERS, int GROUPS, bool RELU, class T>
DEVICE void convolve(uint32 thread, const T *in, const T *filters, const T *bias, const T *addend,
                     T *out)
{
    constexpr int DEPTH = CHANNELS / GROUPS;
    uint32 filter = thread % FILTERS, pixel = thread / FILTERS;
    uint32 w = pixel % W::OUT, h = pixel / W::OUT % H::OUT, d = pixel / W::OUT / H::OUT % D::OUT;
    uint32 image = pixel / W::OUT / H::OUT / D::OUT;
    in += filter / (FILTERS / GROUPS) * DEPTH;
    filters += filter * (D::FILTER * H::FILTER * W::FILTER * DEPTH);

    Wide<T> sum[1] = {};
    for (int i = 0; i < D::FILTER; i++) {
        for (int j = 0; j < H::FILTER; j++) {
            for (int k = 0; k < W::FILTER; k++, filters += DEPTH) {
                int64 z = D::source(d, i), y = H::source(h, j), x = W::source(w, k);
                if (z < 0 || y < 0 || x < 0)
                    continue;
                uint32 at = uint32(((image * D::IN + z) * H::IN + y) * W::IN + x) * CHANNELS;
                for (int c = 0; c < DEPTH; c++)
                    sum[0] = fma(widen(in[at + c]), widen(filters[c]), sum[0]);
            }
        }
    }
    finish_product<FILTERS, RELU>(sum, thread, bias, addend, out);
}
