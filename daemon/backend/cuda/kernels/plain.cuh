// plain.cuh: the steps that are not fused kernels and that no library runs. Each function is the
// work of one thread on one unit. ir/step.h says what they compute.
#pragma once

#include "instructions.cuh"

// Where a scatter's updates and indices lie.
template <int64 SIZE_, int64 COUNT_, int64 INNER_, int64 BY_OUTER, int64 BY_COUNT, int64 BY_INNER>
struct Scatter {
    static constexpr int64 SIZE = SIZE_, COUNT = COUNT_, INNER = INNER_;

    DEVICE int64 index(const int64 *indices, int64 line, int64 inner)
    {
        return indices[line / COUNT * BY_OUTER + line % COUNT * BY_COUNT + inner * BY_INNER];
    }
};

// A thread takes all the updates of one line, in order.
template <class S, class T, class U, class Op>
DEVICE void scatter_in_order(const call_header &call, uint32 unit, int64 thread, uint32 fault,
                             Op op, const int64 *indices, const U *updates, T *out)
{
    int64 inner = thread % S::INNER, outer = thread / S::INNER;
    for (int64 i = outer * S::COUNT; i < (outer + 1) * S::COUNT; i++) {
        int64 index = S::index(indices, i, inner);
        if (!resolve_index(call, unit, fault, index, S::SIZE))
            continue;
        T *at = out + (outer * S::SIZE + index) * S::INNER + inner;
        store(at, op(widen(*at), widen(updates[i * S::INNER + inner])));
    }
}

// Any operation on any type, by replacing the word that holds the element.
template <class T, class Op> DEVICE void update_atomically(T *at, Wide<T> update, Op op)
{
    if constexpr (sizeof(T) == 8) {
        uint64 *word = reinterpret_cast<uint64 *>(at);
        for (uint64 seen = *word, old = ~seen; seen != old;) {
            old = seen;
            seen = atomicCAS(word, old, bits_as<uint64>(op(bits_as<T>(old), update)));
        }
    } else {
        uint32 *word = reinterpret_cast<uint32 *>(uint64(at) & ~3ull);
        const uint32 shift = uint64(at) % 4 * 8, mask = 0xffffffffu >> (32 - 8 * sizeof(T))
                                                                           << shift;
        for (uint32 seen = *word, old = ~seen; seen != old;) {
            old = seen;
            T element = narrow<T>(op(widen(bits_as<T>(old >> shift)), update));
            seen = atomicCAS(word, old, old & ~mask | bits_as<uint32>(element) << shift);
        }
    }
}

enum Combining {
    REPLACES,
    ADDS,
    COMBINES
};

// A thread takes V neighbouring updates that have one index. Sums come in any order.
template <class S, int V, Combining HOW, class T, class U, class Op>
DEVICE void scatter(const call_header &call, uint32 unit, uint32 thread, uint32 fault, Op op,
                    const int64 *indices, const U *updates, T *out)
{
    uint32 inner = thread * V % uint32(S::INNER), line = thread * V / uint32(S::INNER);
    int64 index = S::index(indices, line, inner);
    Wide<T> x[V];
    load_packet(x, updates + thread * V, true);
    if (!resolve_index(call, unit, fault, index, S::SIZE))
        return;
    T *at = out + (line / S::COUNT * S::SIZE + index) * S::INNER + inner;
    if constexpr (HOW == REPLACES)
        store_packet(at, x);
    else if constexpr (HOW == ADDS && is_same<T, float> && V == 4)
        add_atomically(at, x);
    else if constexpr (HOW == ADDS && (is_float<T> || is_same<T, int32>))
        EACH atomicAdd(at + v, x[v]);
    else if constexpr (HOW == ADDS && is_same<T, int64>)
        EACH atomicAdd(reinterpret_cast<uint64 *>(at + v), uint64(x[v]));
    else
        EACH update_atomically(at + v, x[v], op);
}

template <class T> DEVICE bool sorts_before(T x, T y, bool if_tied)
{
    return x == y || (x != x && y != y) ? if_tied : x < y || y != y;
}

// A block sorts a line. In this form of the bitonic network, every comparison puts the lesser
// first, so the places past the line's end can simply be left out.
template <class IsBefore> DEVICE void sort_line(int64 *order, int64 length, IsBefore is_before)
{
    for (int64 i = threadIdx.x; i < length; i += BLOCK_THREADS)
        order[i] = i;
    for (int64 span = 2; span / 2 < length; span *= 2) {
        for (int64 apart = span / 2; apart > 0; apart /= 2) {
            __syncthreads();
            for (int64 i = threadIdx.x; i < length; i += BLOCK_THREADS) {
                int64 j = i ^ (apart == span / 2 ? span - 1 : apart);
                if (i < j && j < length && is_before(order[j], order[i])) {
                    int64 first = order[j];
                    order[j] = order[i];
                    order[i] = first;
                }
            }
        }
    }
}

template <int64 LENGTH, bool DESCENDING, class T>
DEVICE void sort(int64 thread, const T *in, int64 *out)
{
    const T *line = in + thread / BLOCK_THREADS * LENGTH;
    sort_line(out + thread / BLOCK_THREADS * LENGTH, LENGTH, [&](int64 i, int64 j) {
        return sorts_before(widen(line[DESCENDING ? j : i]), widen(line[DESCENDING ? i : j]),
                            i < j);
    });
}

// A word that orders as sorts_before() does.
template <class T> DEVICE uint32 sort_key(T x)
{
    if constexpr (is_same<T, float>) {
        const uint32 bits = __float_as_uint(x == 0 ? 0.0f : x);
        return x != x ? ~0u : bits ^ (int32(bits) >> 31 | 0x80000000u);
    } else {
        return is_signed<T> ? uint32(int32(x)) ^ 0x80000000u : uint32(x);
    }
}

// A bitonic network in registers, for types of up to 32 bits. A line has THREADS threads, each with
// HELD neighbouring places. An item is its key and then its index, so ties keep their order.
template <int LENGTH, bool DESCENDING, int THREADS, int HELD, class T>
DEVICE void sort_in_registers(int64 thread, const T *in, int64 *out)
{
    const int own = thread % THREADS, lane = threadIdx.x % 32;
    const int64 start = thread / THREADS * LENGTH;
    uint64 items[HELD];
    UNROLL for (int i = 0; i < HELD; i++)
    {
        const int index = i * THREADS + own;
        const uint32 key = sort_key(load(in + start + index, index < LENGTH));
        items[i] = index < LENGTH ? uint64(DESCENDING ? ~key : key) << 32 | index : ~0ull;
    }
    auto keep = [](uint64 &item, uint64 other, bool lesser) {
        item = (other < item) == lesser ? other : item;
    };
#pragma unroll 1
    for (int span = 2; span <= THREADS * HELD; span *= 2) {
#pragma unroll 1
        for (int apart = span / (2 * HELD); apart > 0; apart /= 2) {
            const bool lesser = !(own & apart) == !(own * HELD & span);
            if (THREADS <= 32 || apart < 32) {
                UNROLL for (uint64 &item : items)
                    keep(item, from_lane(Team<THREADS>::mask(), item, lane ^ apart), lesser);
            } else if constexpr (THREADS > 32) {
                __shared__ uint64 others[HELD][BLOCK_THREADS];
                Team<THREADS>::sync();
                UNROLL for (int i = 0; i < HELD; i++) others[i][threadIdx.x] = items[i];
                Team<THREADS>::sync();
                UNROLL for (int i = 0; i < HELD; i++)
                    keep(items[i], others[i][threadIdx.x ^ apart], lesser);
            }
        }
        UNROLL for (int apart = HELD / 2; apart > 0; apart /= 2)
        {
            UNROLL for (int i = 0; i < HELD; i++)
            {
                if (i & apart || apart >= span)
                    continue;
                const uint64 first = items[i], second = items[i | apart];
                const bool swaps = (second < first) == !((own * HELD + i) & span);
                items[i] = swaps ? second : first;
                items[i | apart] = swaps ? first : second;
            }
        }
    }
    UNROLL for (int i = 0; i < HELD; i++)
    {
        if (own * HELD + i < LENGTH)
            out[start + own * HELD + i] = uint32(items[i]);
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
