// panels.cuh: matrices in shared memory, laid out for the tensor cores.
#pragma once

#include "mma.cuh"
#include "wgmma.cuh"

// A matrix in global memory, whose rows are contiguous.
template <class T> struct Rows {
    T *start;
    int pitch;
};

// LINES rows in shared memory, cut into swizzled panels that are SPAN bytes wide. Both ldmatrix and
// wgmma read that, along the rows or across them. Zeros fill a row up to a multiple of 32 bytes.
template <class T, int LINES, int LENGTH> struct Panels {
    static constexpr int PACKET = 16 / sizeof(T), COUNT = (LENGTH * sizeof(T) + 31) / 32 * 2;
    static constexpr int CHUNKS = COUNT % 8 == 0 ? 8 : COUNT % 4 == 0 ? 4 : 2, SPAN = CHUNKS * 16;
    static constexpr int BYTES = COUNT * LINES * 16;

    // Where a line's 16-byte chunk lies. Lines that are 8 apart are swizzled alike.
    DEVICE uint32 at(uint32 line, uint32 chunk)
    {
        return (chunk / CHUNKS * LINES + line) * SPAN + (chunk ^ line / (8 / CHUNKS)) % CHUNKS * 16;
    }

    // For wgmma: the lines from `address` on, from the chunk on.
    DEVICE uint64 describe(uint32 address, int chunk)
    {
        constexpr uint64 MODE = SPAN == 128 ? 1 : SPAN == 64 ? 2 : 3;
        return (describe_blocks(address, LINES * SPAN, 8 * SPAN) | MODE << 62) + at(0, chunk) / 16;
    }

    // The block's first THREADS threads start to copy the rows from `first` on, of `lines` in all.
    template <int THREADS> DEVICE void copy(uint32 to, Rows<T> from, int first, int lines)
    {
        UNROLL for (int round = 0; round < (LINES * COUNT + THREADS - 1) / THREADS; round++)
        {
            constexpr bool IS_EVEN = THREADS % (8 * COUNT) == 0;
            const uint32 i = threadIdx.x + (IS_EVEN ? 0 : round * THREADS);
            const int skipped = IS_EVEN ? round * (THREADS / COUNT) : 0;
            const int line = i / COUNT + skipped, chunk = i % COUNT;
            const bool inside = first + line < lines && chunk * PACKET < LENGTH;
            if (LINES * COUNT % THREADS == 0 || line < LINES)
                copy_async(to + at(i / COUNT, chunk) + skipped * SPAN,
                           from.start + (inside ? (first + line) * from.pitch + chunk * PACKET : 0),
                           inside);
        }
    }
};
