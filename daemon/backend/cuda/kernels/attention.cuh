// attention.cuh: softmax(score(query times key transposed)) times value, without storing the
// scores.
//
// A warp takes 16 queries of one head through the keys, a tile at a time. It keeps each row's
// greatest score so far, and rescales its sums when that grows. The score is a generated function,
// so any mask, bias or cap will do. Where there are too few queries to fill the GPU, several warps
// split each tile of keys for the same queries, and join their sums at the end.
#pragma once

#include "mma.cuh"
#include "wgmma.cuh"

extern __shared__ __align__(1024) char attention_memory[];

// One head's matrix, whose rows are contiguous.
template <class T> struct Rows {
    T *start;
    int pitch;
};

#define INFINITE __uint_as_float(0x7f800000)

// Which rows give zeros and not NaN.
enum Zeroing {
    ZEROES_NONE,
    ZEROES_MASKED,
    ZEROES_NAN
};

template <Zeroing ZEROING> DEVICE bool is_zeroed(float total)
{
    return ZEROING == ZEROES_NAN ? !(total > 0) : ZEROING == ZEROES_MASKED && total == 0;
}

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

// The two products, for one warp. Sums are [8 columns][4], as mma.cuh describes.
template <class T, bool EXACT> struct WarpProducts {
    static constexpr bool IS_ASYNC = false;

    template <class Queries, class Keys, int COUNT>
    DEVICE void score(float (&sums)[COUNT], uint32 queries, int own_rows, uint32 keys)
    {
        const uint32 lane = threadIdx.x % 32;
        UNROLL for (int i = 0; i < COUNT; i++) sums[i] = 0;
        UNROLL for (int k = 0; k < Keys::COUNT; k += 2)
        {
            const uint4 q =
                load_matrices(queries + Queries::at(own_rows + lane % 16, k + lane / 16));
            const uint32 own = keys + Keys::at(lane / 16 * 8 + lane % 8, k + lane / 8 % 2);
            UNROLL for (int j = 0; j < COUNT / 8; j++)
            {
                const uint4 b = load_matrices(own + j * 16 * Keys::SPAN);
                mma<T, EXACT>(sums + 8 * j, uint2{q.x, q.z}, uint2{q.y, q.w}, uint2{b.x, b.y});
                mma<T, EXACT>(sums + 8 * j + 4, uint2{q.x, q.z}, uint2{q.y, q.w}, uint2{b.z, b.w});
            }
        }
    }

    template <class Values, int WEIGHTS, int COUNT>
    DEVICE void mix(float (&sums)[COUNT], const float (&w)[WEIGHTS], uint32 values)
    {
        const uint32 lane = threadIdx.x % 32;
        if constexpr (is_half<T>) {
            UNROLL for (int k = 0; k < WEIGHTS; k += 8)
            {
                const uint2 upper = {narrow_pair<T>(w[k], w[k + 1]),
                                     narrow_pair<T>(w[k + 4], w[k + 5])};
                const uint2 lower = {narrow_pair<T>(w[k + 2], w[k + 3]),
                                     narrow_pair<T>(w[k + 6], w[k + 7])};
                UNROLL for (int j = 0; j < COUNT / 8; j++)
                {
                    const uint4 b = load_matrices<true>(
                        values + Values::at(lane % 16, 2 * j + lane / 16) + 2 * k * Values::SPAN);
                    mma<T>(sums + 8 * j, upper, lower, uint2{b.x, b.y});
                    mma<T>(sums + 8 * j + 4, upper, lower, uint2{b.z, b.w});
                }
            }
        } else {
            const char *own =
                attention_memory + (values - shared_address(attention_memory)) + lane / 4 % 4 * 4;
            UNROLL for (int k = 0; k < WEIGHTS; k += 4)
            {
                const uint2 upper = {__float_as_uint(w[k]), __float_as_uint(w[k + 1])};
                const uint2 lower = {__float_as_uint(w[k + 2]), __float_as_uint(w[k + 3])};
                UNROLL for (int j = 0; j < COUNT / 4; j++)
                {
                    auto read = [&](int line) {
                        return *reinterpret_cast<const uint32 *>(
                            own + Values::at(lane % 4 * 2 + line, 2 * j + lane / 16) +
                            2 * k * Values::SPAN);
                    };
                    mma<T, EXACT>(sums + 4 * j, upper, lower, uint2{read(0), read(1)});
                }
            }
        }
    }

    template <int COUNT> DEVICE void await(float (&)[COUNT])
    {
    }
};

// Likewise for four warps at once (sm_90 only). MIX is a wgmma that transposes its right operand.
template <class T, auto &SCORE, auto &MIX> struct WarpgroupProducts {
    static constexpr bool IS_ASYNC = true;

    template <class Queries, class Keys, int COUNT>
    DEVICE void score(float (&sums)[COUNT], uint32 queries, int own_rows, uint32 keys)
    {
        queries += __shfl_sync(~0u, own_rows / 64, 0) * 64 * Queries::SPAN;
        wgmma_fence();
        UNROLL for (int k = 0; k < Keys::COUNT; k += 2)
            SCORE(sums, Queries::describe(queries, k), Keys::describe(keys, k), k > 0);
        wgmma_commit();
    }

    template <class Values, int WEIGHTS, int COUNT>
    DEVICE void mix(float (&sums)[COUNT], const float (&w)[WEIGHTS], uint32 values)
    {
        uint4 a[WEIGHTS / 8];
        UNROLL for (int k = 0; k < WEIGHTS; k += 8)
            a[k / 8] = {narrow_pair<T>(w[k], w[k + 1]), narrow_pair<T>(w[k + 2], w[k + 3]),
                        narrow_pair<T>(w[k + 4], w[k + 5]), narrow_pair<T>(w[k + 6], w[k + 7])};
        keep_in_registers(sums);
        wgmma_fence();
        UNROLL for (int k = 0; k < WEIGHTS / 8; k++)
            MIX(sums, a[k], Values::describe(values, 0) + k * Values::SPAN, true);
        wgmma_commit();
    }

    template <int COUNT> DEVICE void await(float (&sums)[COUNT])
    {
        wgmma_wait<0>();
        keep_in_registers(sums);
    }
};

// Only the tiles are visited in which some key's number less a query's is within the band.
template <class T, int HEADS, int QUERIES, int KEYS, int DEPTH, int WIDTH, Zeroing ZEROING,
          int ROWS, int SPLITS, int BAND_FIRST, int BAND_LAST>
struct Attention {
    static constexpr int TILES = (QUERIES + ROWS - 1) / ROWS;
    const uint32 unit = blockIdx.x / TILES / HEADS, head = blockIdx.x / TILES % HEADS;
    const int first = blockIdx.x % TILES * ROWS;
    const int split = SPLITS > 1 ? threadIdx.x / (2 * ROWS) : 0, own_rows = (threadIdx.x -
                                                                             split * 2 * ROWS) /
                                                                            32 * 16;

    // The score function's row.
    __device__ __forceinline__ uint32 row_of(int query) const
    {
        return blockIdx.x / TILES * QUERIES + min(query, QUERIES - 1);
    }

    // Turns a tile's products into weights, and rescales what has been summed so far.
    template <bool IS_PARTIAL, class Score, int COUNT, int SUMS>
    __device__ __forceinline__ void weigh(const Score &score, int key, float (&s)[COUNT],
                                          float (&most)[2], float (&totals)[2], float (&sums)[SUMS],
                                          Faults &check) const
    {
        constexpr int V = Score::V;
        key += threadIdx.x % 4 * 2;
        UNROLL for (int half = 0; half < 2; half++)
        {
            const uint32 row = row_of(first + own_rows + threadIdx.x % 32 / 4 + 8 * half);
            float greatest = most[half];
            UNROLL for (int j = 0; j < COUNT / 2; j += V)
            {
                const int at = j / 2 * 4 + half * 2 + j % 2, own = key + j / 2 * 8 + j % 2;
                const int column = IS_PARTIAL ? min(own, KEYS - V) : own;
                float x[V];
                EACH x[v] = s[at + v];
                score.finish(row, column, true, score.fetch(row, column), x, check);
                EACH greatest =
                    fmaxf(greatest, s[at + v] = IS_PARTIAL && own >= KEYS ? -INFINITE : x[v]);
            }
            greatest = fmaxf(greatest, __shfl_xor_sync(~0u, greatest, 1));
            greatest = fmaxf(greatest, __shfl_xor_sync(~0u, greatest, 2));
            const float base = greatest == -INFINITE ? 0 : greatest,
                        scale = quick_exp(most[half] - base);
            most[half] = greatest;
            totals[half] *= scale;
            UNROLL for (int j = 0; j < COUNT / 2; j++)
            {
                float &x = s[j / 2 * 4 + half * 2 + j % 2];
                x = quick_exp(x - base);
                totals[half] += x;
            }
            UNROLL for (int j = 0; j < SUMS / 2; j++) sums[j / 2 * 4 + half * 2 + j % 2] *= scale;
        }
    }

    // Leaves the whole sums with the warps of the first split.
    template <int SUMS>
    __device__ __forceinline__ void join_splits(float4 *parts, const float (&most)[2],
                                                float (&totals)[2], float (&sums)[SUMS]) const
    {
        constexpr int EACH_SPLIT = 2 * ROWS, PACKETS = SUMS / 4 + 1;
        auto part = [&](int of, int i) -> float4 & {
            return parts[((of - 1) * PACKETS + i) * EACH_SPLIT + threadIdx.x % EACH_SPLIT];
        };
        __syncthreads();
        if (split > 0) {
            part(split, 0) = {most[0], most[1], totals[0], totals[1]};
            UNROLL for (int i = 0; i < SUMS; i += 4)
                part(split, 1 + i / 4) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
        }
        __syncthreads();
        if (split > 0)
            return;
        float base[2] = {most[0], most[1]};
        UNROLL for (int of = 1; of < SPLITS; of++)
        {
            base[0] = fmaxf(base[0], part(of, 0).x);
            base[1] = fmaxf(base[1], part(of, 0).y);
        }
        UNROLL for (int half = 0; half < 2; half++)
        {
            base[half] = base[half] == -INFINITE ? 0 : base[half];
            const float scale = quick_exp(most[half] - base[half]);
            totals[half] *= scale;
            UNROLL for (int j = 0; j < SUMS / 2; j++) sums[j / 2 * 4 + half * 2 + j % 2] *= scale;
        }
        UNROLL for (int of = 1; of < SPLITS; of++)
        {
            const float4 head = part(of, 0);
            const float upper = quick_exp(head.x - base[0]), lower = quick_exp(head.y - base[1]);
            totals[0] = fmaf(head.z, upper, totals[0]);
            totals[1] = fmaf(head.w, lower, totals[1]);
            UNROLL for (int i = 0; i < SUMS; i += 4)
            {
                const float4 x = part(of, 1 + i / 4);
                sums[i] = fmaf(x.x, upper, sums[i]);
                sums[i + 1] = fmaf(x.y, upper, sums[i + 1]);
                sums[i + 2] = fmaf(x.z, lower, sums[i + 2]);
                sums[i + 3] = fmaf(x.w, lower, sums[i + 3]);
            }
        }
    }

    // A block has 2 * ROWS threads for each split, and takes TILE keys at a time.
    template <class Products, int TILE, class Score>
    __device__ __forceinline__ void run(const call_header &call, Rows<T> query, Rows<T> key,
                                        Rows<T> value, Rows<T> out, const Score &score) const
    {
        using Queries = Panels<T, ROWS, DEPTH>;
        using Keys = Panels<T, TILE, DEPTH>;
        using Values = Panels<T, TILE, WIDTH>;
        using Results = Panels<T, ROWS, WIDTH>;
        constexpr int THREADS = 2 * ROWS * SPLITS, PACKET = Keys::PACKET;
        const int first_tile = BAND_FIRST > 1 - QUERIES ? max(first + BAND_FIRST, 0) / TILE : 0;
        const int last_tile =
            (BAND_LAST < KEYS - 1 ? min(first + ROWS + BAND_LAST, KEYS) - 1 : KEYS - 1) / TILE;
        const uint32 memory = shared_address(attention_memory);
        const int lane = threadIdx.x % 32, own_keys = split * (TILE / SPLITS);
        auto keys_at = [&](uint32 tile) {
            return memory + max(Queries::BYTES, Results::BYTES) +
                   tile % 2 * (Keys::BYTES + Values::BYTES);
        };
        auto own_values_at = [&](uint32 tile) {
            return keys_at(tile) + Keys::BYTES + own_keys * Values::SPAN;
        };
        // The keys run a tile ahead, so that a tile's mixing and the next one's scores go together.
        auto copy_for = [&](int tile) {
            if (tile < last_tile)
                Keys::template copy<THREADS>(keys_at(tile + 1), key, (tile + 1) * TILE, KEYS);
            Values::template copy<THREADS>(keys_at(tile) + Keys::BYTES, value, tile * TILE, KEYS);
            commit_copies();
        };
        auto share_copies = [&] {
            if constexpr (Products::IS_ASYNC)
                fence_for_async_reads();
            __syncthreads();
        };
        begin(call);
        Queries::template copy<THREADS>(memory, query, first, QUERIES);
        Keys::template copy<THREADS>(keys_at(first_tile), key, first_tile * TILE, KEYS);
        commit_copies();
        copy_for(first_tile);
        await_copies<1>();
        share_copies();

        float s[TILE / SPLITS / 2], sums[Values::COUNT * PACKET / 2] = {};
        float most[2] = {-INFINITE, -INFINITE}, totals[2] = {};
        Faults check;
        Products::template score<Queries, Keys>(s, memory, own_rows,
                                                keys_at(first_tile) + own_keys * Keys::SPAN);
        Products::await(s);
#pragma unroll 1
        for (int tile = first_tile; tile < last_tile; tile++) {
            weigh<false>(score, tile * TILE + own_keys, s, most, totals, sums, check);
            await_copies<0>();
            share_copies();
            Products::template mix<Values>(sums, s, own_values_at(tile));
            Products::template score<Queries, Keys>(s, memory, own_rows,
                                                    keys_at(tile + 1) + own_keys * Keys::SPAN);
            copy_for(tile + 1);
            Products::await(sums);
            Products::await(s);
        }
        weigh<KEYS % TILE != 0>(score, last_tile * TILE + own_keys, s, most, totals, sums, check);
        await_copies<0>();
        share_copies();
        Products::template mix<Values>(sums, s, own_values_at(last_tile));
        Products::await(sums);
        if constexpr (SPLITS > 1)
            join_splits(reinterpret_cast<float4 *>(attention_memory + (keys_at(0) - memory)), most,
                        totals, sums);
        if (split > 0)
            return check.report(call, unit);

        // The results pass through the warp's own rows of the queries' memory, to leave in packets.
        UNROLL for (int half = 0; half < 2; half++)
        {
            float total = totals[half] + __shfl_xor_sync(~0u, totals[half], 1);
            total += __shfl_xor_sync(~0u, total, 2);
            check.add(total);
            const float scale = 1 / total;
            UNROLL for (int j = 0; j < WIDTH / 8; j++)
            {
                const int column = j * 8 + lane % 4 * 2;
                char *at =
                    attention_memory + Results::at(own_rows + lane / 4 + 8 * half, column / PACKET);
                const float *x = sums + 4 * j + 2 * half;
                const bool zeroed = is_zeroed<ZEROING>(total);
                store_packet<2>(reinterpret_cast<T *>(at) + column % PACKET,
                                {zeroed ? 0 : x[0] * scale, zeroed ? 0 : x[1] * scale});
            }
        }
        __syncwarp();
        UNROLL for (int i = 0; i < 16 * (WIDTH / PACKET); i += 32)
        {
            const int line = own_rows + (i + lane) / (WIDTH / PACKET),
                      chunk = (i + lane) % (WIDTH / PACKET);
            if (i + lane < 16 * (WIDTH / PACKET) && first + line < QUERIES)
                *reinterpret_cast<uint4 *>(out.start + (first + line) * out.pitch +
                                           chunk * PACKET) =
                    *reinterpret_cast<uint4 *>(attention_memory + Results::at(line, chunk));
        }
        check.report(call, unit);
    }

    // The reference: a thread for each query, which finds the greatest score first.
    template <class Score>
    __device__ __forceinline__ void run_plainly(const call_header &call, Rows<T> query, Rows<T> key,
                                                Rows<T> value, Rows<T> out,
                                                const Score &score) const
    {
        constexpr int V = 16 / sizeof(T);
        const int own = first + threadIdx.x;
        begin(call);
        if (own >= QUERIES)
            return;
        Faults check;
        float sums[WIDTH] = {}, most = -INFINITE, total = 0, x[V], y[V];
#pragma unroll 1
        for (int turn = 0; turn < 2 * KEYS; turn++) {
            const int at = turn % KEYS;
            float s[1] = {};
#pragma unroll 1
            for (int k = 0; k < DEPTH; k += V) {
                load_packet(x, query.start + own * query.pitch + k, true);
                load_packet(y, key.start + at * key.pitch + k, true);
                EACH s[0] = fmaf(x[v], y[v], s[0]);
            }
            score.finish(row_of(own), at, true, score.fetch(row_of(own), at), s, check);
            most = fmaxf(most, s[0]);
            if (turn < KEYS || s[0] == -INFINITE)
                continue;
            const float weight = expf(s[0] - most);
            total += weight;
            UNROLL for (int k = 0; k < WIDTH; k += V)
            {
                load_packet(y, value.start + at * value.pitch + k, true);
                EACH sums[k + v] = fmaf(weight, y[v], sums[k + v]);
            }
        }
        check.add(total);
        const float scale = 1 / total;
        UNROLL for (int k = 0; k < WIDTH; k++)
            store(out.start + own * out.pitch + k, is_zeroed<ZEROING>(total) ? 0 : sums[k] * scale);
        check.report(call, unit);
    }
};
