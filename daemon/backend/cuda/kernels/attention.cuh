// attention.cuh: softmax(score(query times key transposed)) times value, without storing the
// scores.
//
// A warp takes 16 queries of one head through the keys, a tile at a time. softmax.cuh has the
// weights. The score is a generated function, so any mask, bias or cap will do. Where there are too
// few queries to fill the GPU, several warps split each tile of keys for the same queries, and join
// their sums at the end.
#pragma once

#include "panels.cuh"
#include "softmax.cuh"

extern __shared__ __align__(1024) char attention_memory[];

template <class T> struct HeadMatrices {
    Rows<T> query, key, value, out;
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

    template <int STEPS> DEVICE void pack(uint4 (&a)[STEPS], const float (&w)[8 * STEPS])
    {
        UNROLL for (int k = 0; k < 8 * STEPS; k += 8)
            a[k / 8] = {narrow_pair<T>(w[k], w[k + 1]), narrow_pair<T>(w[k + 2], w[k + 3]),
                        narrow_pair<T>(w[k + 4], w[k + 5]), narrow_pair<T>(w[k + 6], w[k + 7])};
    }

    template <class Values, int STEPS, int COUNT>
    DEVICE void mix(float (&sums)[COUNT], const uint4 (&a)[STEPS], uint32 values)
    {
        keep_in_registers(sums);
        wgmma_fence();
        UNROLL for (int k = 0; k < STEPS; k++)
            MIX(sums, a[k], Values::describe(values, 0) + k * Values::SPAN, true);
        wgmma_commit();
    }

    template <class Values, int WEIGHTS, int COUNT>
    DEVICE void mix(float (&sums)[COUNT], const float (&w)[WEIGHTS], uint32 values)
    {
        uint4 a[WEIGHTS / 8];
        pack(a, w);
        mix<Values>(sums, a, values);
    }

    template <int COUNT> DEVICE void await(float (&sums)[COUNT])
    {
        wgmma_wait<0>();
        keep_in_registers(sums);
    }
};

// A thread's part in an *item*: ROWS queries of one head. Only the tiles are visited in which some
// key's number less a query's is within the band.
template <class T, int HEADS, int QUERIES, int KEYS, int DEPTH, int WIDTH, Zeroing ZEROING,
          uint32 SCALE, int ROWS, int TILE, int SPLITS, int BAND_FIRST, int BAND_LAST>
struct Attention {
    using Queries = Panels<T, ROWS, DEPTH>;
    using Keys = Panels<T, TILE, DEPTH>;
    using Values = Panels<T, TILE, WIDTH>;
    using Results = Panels<T, ROWS, WIDTH>;
    using Softmax = RunningSoftmax<SCALE>;
    static constexpr int HEAD_ITEMS = (QUERIES + ROWS - 1) / ROWS, UNIT_ITEMS = HEADS * HEAD_ITEMS;
    static constexpr int QUERY_COUNT = QUERIES, KEY_COUNT = KEYS, TILE_KEYS = TILE,
                         ITEM_ROWS = ROWS;
    static constexpr int SCORES = TILE / SPLITS / 2, SUMS = Values::COUNT * Values::PACKET / 2;
    static constexpr int THREADS = 2 * ROWS * SPLITS;

    const uint32 item, thread;
    const uint32 unit = item / UNIT_ITEMS, head = item / HEAD_ITEMS % HEADS;
    const int first = item % HEAD_ITEMS * ROWS;
    const int split = SPLITS > 1 ? thread / (2 * ROWS) : 0;
    const int own_rows = (thread - split * 2 * ROWS) / 32 * 16;
    const int first_tile = BAND_FIRST > 1 - QUERIES ? max(first + BAND_FIRST, 0) / TILE : 0;
    const int last_tile =
        (BAND_LAST < KEYS - 1 ? min(first + ROWS + BAND_LAST, KEYS) - 1 : KEYS - 1) / TILE;

    // The score function's row.
    __device__ __forceinline__ uint32 row_of(int query) const
    {
        return item / HEAD_ITEMS * QUERIES + min(query, QUERIES - 1);
    }

    // Turns the products with the keys from `key` on into scores.
    template <bool IS_PARTIAL, class Score>
    __device__ __forceinline__ void score_tile(const Score &score, int key, float (&s)[SCORES],
                                               Faults &check) const
    {
        constexpr int V = Score::V;
        const int upper = first + own_rows + thread % 32 / 4;
        UNROLL for (int i = 0; i < SCORES; i += V)
        {
            const int own = key + i / 4 * 8 + thread % 4 * 2 + i % 2;
            const int column = IS_PARTIAL ? min(own, KEYS - V) : own;
            const uint32 row = row_of(upper + i / 2 % 2 * 8);
            float x[V];
            EACH x[v] = s[i + v];
            score.finish(row, column, true,
                         score.fetch(Score::LIKE_ROWS % QUERIES == 0 ? row_of(0) : row, column), x,
                         check);
            EACH s[i + v] = IS_PARTIAL && own >= KEYS ? -INFINITE : x[v];
        }
    }

    // The results pass through the warp's own rows of `staging`, to leave in packets.
    __device__ __forceinline__ void store_results(const Softmax &softmax, const float (&sums)[SUMS],
                                                  char *staging, Rows<T> out, Faults &check) const
    {
        constexpr int PACKET = Results::PACKET;
        const int lane = thread % 32;
        UNROLL for (int half = 0; half < 2; half++)
        {
            const float total = softmax.total(half), scale = 1 / total;
            const bool zeroed = is_zeroed<ZEROING>(total);
            check.add(total);
            UNROLL for (int j = 0; j < WIDTH / 8; j++)
            {
                const int column = j * 8 + lane % 4 * 2;
                char *at = staging + Results::at(own_rows + lane / 4 + 8 * half, column / PACKET);
                const float *x = sums + 4 * j + 2 * half;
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
                    *reinterpret_cast<uint4 *>(staging + Results::at(line, chunk));
        }
    }

    // A block takes one item. locate(item) gives its matrices.
    template <class Products, class Locate, class Score>
    __device__ __forceinline__ void run(const call_header &call, Locate locate,
                                        const Score &score) const
    {
        const HeadMatrices<T> m = locate(*this);
        const uint32 memory = shared_address(attention_memory);
        const int own_keys = split * (TILE / SPLITS);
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
                Keys::template copy<THREADS>(keys_at(tile + 1), m.key, (tile + 1) * TILE, KEYS);
            Values::template copy<THREADS>(keys_at(tile) + Keys::BYTES, m.value, tile * TILE, KEYS);
            commit_copies();
        };
        auto share_copies = [&] {
            if constexpr (Products::IS_ASYNC)
                fence_for_async_reads();
            __syncthreads();
        };
        begin(call);
        Queries::template copy<THREADS>(memory, m.query, first, QUERIES);
        Keys::template copy<THREADS>(keys_at(first_tile), m.key, first_tile * TILE, KEYS);
        commit_copies();
        copy_for(first_tile);
        await_copies<1>();
        share_copies();

        float s[SCORES], sums[SUMS] = {};
        Softmax softmax;
        Faults check;
        Products::template score<Queries, Keys>(s, memory, own_rows,
                                                keys_at(first_tile) + own_keys * Keys::SPAN);
        Products::await(s);
#pragma unroll 1
        for (int tile = first_tile; tile < last_tile; tile++) {
            score_tile<false>(score, tile * TILE + own_keys, s, check);
            softmax.weigh(s);
            softmax.rescale(sums);
            await_copies<0>();
            share_copies();
            Products::template mix<Values>(sums, s, own_values_at(tile));
            Products::template score<Queries, Keys>(s, memory, own_rows,
                                                    keys_at(tile + 1) + own_keys * Keys::SPAN);
            copy_for(tile + 1);
            Products::await(sums);
            Products::await(s);
        }
        score_tile<KEYS % TILE != 0>(score, last_tile * TILE + own_keys, s, check);
        softmax.weigh(s);
        softmax.rescale(sums);
        await_copies<0>();
        share_copies();
        Products::template mix<Values>(sums, s, own_values_at(last_tile));
        Products::await(sums);
        if constexpr (SPLITS > 1)
            softmax.template join<SPLITS, 2 * ROWS>(
                reinterpret_cast<float4 *>(attention_memory + (keys_at(0) - memory)), sums);
        if (split == 0)
            store_results(softmax, sums, attention_memory, m.out, check);
        check.report(call, unit);
    }

    // The reference: a thread for each query, which finds the greatest score first.
    template <class Locate, class Score>
    __device__ __forceinline__ void run_plainly(const call_header &call, Locate locate,
                                                const Score &score) const
    {
        const auto [query, key, value, out] = locate(*this);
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
