// held_rows.cuh: rows that stay in registers from step to step.
//
// A warp has 16 rows. Four lanes share a row, and each holds every fourth packet of it. That is how
// the tensor cores give their sums, once the weight's rows are permuted.
#pragma once

#include "instructions.cuh"

// A thread's part of two rows of WIDTH elements. What lies past their ends is zero.
template <class T, int V, int WIDTH> using Held = Packet<T, V>[2][(WIDTH + 4 * V - 1) / (4 * V)];

// These two hide a value from the assembler, by adding a zero that it does not know. It would
// otherwise keep what it has made of the value for later, in more registers than there are.
DEVICE uint32 disguised(uint32 x)
{
    asm volatile("add.u32 %0, %0, %1;" : "+r"(x) : "r"(blockIdx.z));
    return x;
}

template <class T, int V> DEVICE void disguise(Packet<T, V> &packet)
{
    auto words = bits_as<Packet<uint32, (V * sizeof(T) + 3) / 4>>(packet);
    UNROLL for (uint32 &word : words.elements) word = disguised(word);
    packet = bits_as<Packet<T, V>>(words);
}

// A thread's two rows. Those past the batch's end repeat its last.
template <uint32 UNIT_ROWS> struct RowPair {
    uint32 units[2], rows[2];
    bool are_inside[2];

    __device__ __forceinline__ RowPair(uint32 first, uint32 count)
    {
        UNROLL for (int i = 0; i < 2; i++)
        {
            const uint32 own = first + threadIdx.x % 32 / 4 + 8 * i, row = min(own, count - 1);
            are_inside[i] = own < count;
            units[i] = row / UNIT_ROWS;
            rows[i] = row % UNIT_ROWS;
        }
    }

    // work(which of the two, unit, row within the unit)
    template <class Work> __device__ __forceinline__ void each(Work work) const
    {
        work(0, units[0], rows[0]);
        work(1, units[1], rows[1]);
    }

    // Numbered through the batch.
    __device__ __forceinline__ uint32 batch_row(int i) const
    {
        return units[i] * UNIT_ROWS + rows[i];
    }

    __device__ __forceinline__ void report(const call_header &call, const Faults (&checks)[2]) const
    {
        each([&](int i, uint32 unit, uint32) { checks[i].report(call, unit); });
    }
};

template <int WIDTH, class T, int V, int PACKETS>
DEVICE void read_row(Packet<T, V> (&held)[PACKETS], const T *row)
{
    UNROLL for (int j = 0; j < PACKETS; j++)
    {
        const int column = (4 * j + threadIdx.x % 4) * V;
        held[j] = read_packet<V>(row + column, (j + 1) * 4 * V <= WIDTH || column < WIDTH);
    }
}

template <int WIDTH, class T, int V, int PACKETS>
DEVICE void write_row(const Packet<T, V> (&held)[PACKETS], T *row)
{
    using Words = Packet<uint32, V * sizeof(T) / 4>;
    UNROLL for (int j = 0; j < PACKETS; j++)
    {
        const int column = (4 * j + threadIdx.x % 4) * V;
        if ((j + 1) * 4 * V <= WIDTH || column < WIDTH)
            *reinterpret_cast<Words *>(row + column) = bits_as<Words>(held[j]);
    }
}

// Adds a row to the one of `out`'s SIZE rows that `index` names. The whole warp must call it.
template <int WIDTH, int64 SIZE, class T, int V, int PACKETS>
DEVICE void add_row(const Packet<T, V> (&held)[PACKETS], bool inside, uint32 fault, Faults &check,
                    int64 index, float *out)
{
    index += index < 0 ? SIZE : 0;
    const bool is_valid = uint64(index) < uint64(SIZE), is_odd = threadIdx.x % 2;
    check.bad_index = is_valid ? check.bad_index : fault;
    auto add = [&](int column, const Packet<T, 4> &four) {
        float x[4];
        unpack(x, four);
        if (inside && is_valid && column < WIDTH)
            add_atomically(out + index * WIDTH + column, x);
    };
    UNROLL for (int j = 0; j < PACKETS; j++)
    {
        if constexpr (V == 4) {
            add((4 * j + threadIdx.x % 4) * V, held[j]);
        } else {
            // Two lanes swap halves, so that each instruction fills whole sectors.
            using Half = Packet<uint32, sizeof(T)>;
            const auto own = bits_as<Packet<uint32, 2 * sizeof(T)>>(held[j]);
            Half first, second;
            UNROLL for (int i = 0; i < sizeof(T); i++)
            {
                const uint32 low = own.elements[i], high = own.elements[sizeof(T) + i];
                const uint32 other = __shfl_xor_sync(~0u, is_odd ? low : high, 1);
                first.elements[i] = is_odd ? other : low;
                second.elements[i] = is_odd ? high : other;
            }
            const int column = (4 * j + (threadIdx.x & 2)) * V + 4 * is_odd;
            add(column, bits_as<Packet<T, 4>>(first));
            add(column + V, bits_as<Packet<T, 4>>(second));
        }
    }
}
