// attention.cuh: softmax(score(query times key transposed)) times value, without storing the
// scores.
//
// A warp takes 16 queries of one head through the keys, a tile at a time. It keeps each row's
// greatest score so far, and rescales its sums when that grows. The score is a generated function,
// so any mask, bias or cap will do.
#pragma once

#include "mma.cuh"
#include "wgmma.cuh"

extern __shared__ __align__(128) char attention_memory[];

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

// LINES rows in shared memory, as [16-byte chunk of a row][row]. Both ldmatrix and wgmma read that,
// along the rows or across them. Zeros fill a row up to a multiple of 32 bytes.
template <class T, int LINES, int LENGTH> struct Chunks {
    static constexpr int PACKET = 16 / sizeof(T), COUNT = (LENGTH * sizeof(T) + 31) / 32 * 2;
    static constexpr int PITCH = (LINES + 1) * 16, BYTES = COUNT * PITCH;

    template <int THREADS> DEVICE void copy(uint32 to, Rows<T> from, int first, int lines)
    {
        UNROLL for (int round = 0; round < (LINES * COUNT + THREADS - 1) / THREADS; round++)
        {
            constexpr bool IS_EVEN = THREADS % COUNT == 0;
            const uint32 i = round * THREADS + threadIdx.x;
            const int line = IS_EVEN ? threadIdx.x / COUNT + round * (THREADS / COUNT) : i / COUNT;
            const int chunk = (IS_EVEN ? threadIdx.x : i) % COUNT;
            const bool inside = first + line < lines && chunk * PACKET < LENGTH;
            if (LINES * COUNT % THREADS == 0 || line < LINES)
                copy_async(to + chunk * PITCH + line * 16,
                           from.start + (inside ? (first + line) * from.pitch + chunk * PACKET : 0),
                           inside);
        }
    }
};

// The two products, for one warp. Sums are [8 columns][4], as mma.cuh describes.
template <class T, bool EXACT> struct WarpProducts {
    static constexpr bool IS_ASYNC = false;

    template <class Keys, int STEPS, int COUNT>
    DEVICE void score(float (&sums)[COUNT], const uint4 (&q)[STEPS], uint32 keys)
    {
        const int lane = threadIdx.x % 32;
        keys += lane / 8 % 2 * Keys::PITCH + (lane / 16 * 8 + lane % 8) * 16;
        UNROLL for (float &sum : sums) sum = 0;
        UNROLL for (int k = 0; k < STEPS; k++)
        {
            UNROLL for (int j = 0; j < COUNT / 8; j++)
            {
                const uint4 b = load_matrices(keys + 2 * k * Keys::PITCH + j * 256);
                mma<T, EXACT>(sums + 8 * j, uint2{q[k].x, q[k].z}, uint2{q[k].y, q[k].w},
                              uint2{b.x, b.y});
                mma<T, EXACT>(sums + 8 * j + 4, uint2{q[k].x, q[k].z}, uint2{q[k].y, q[k].w},
                              uint2{b.z, b.w});
            }
        }
    }

    template <class Values, int WEIGHTS, int COUNT>
    DEVICE void mix(float (&sums)[COUNT], const float (&w)[WEIGHTS], uint32 values)
    {
        const int lane = threadIdx.x % 32;
        if constexpr (is_half<T>) {
            values += lane / 16 * Values::PITCH + lane % 16 * 16;
            UNROLL for (int k = 0; k < WEIGHTS; k += 8)
            {
                const uint2 upper = {narrow_pair<T>(w[k], w[k + 1]),
                                     narrow_pair<T>(w[k + 4], w[k + 5])};
                const uint2 lower = {narrow_pair<T>(w[k + 2], w[k + 3]),
                                     narrow_pair<T>(w[k + 6], w[k + 7])};
                UNROLL for (int j = 0; j < COUNT / 8; j++)
                {
                    const uint4 b = load_matrices<true>(values + 2 * j * Values::PITCH + k * 32);
                    mma<T>(sums + 8 * j, upper, lower, uint2{b.x, b.y});
                    mma<T>(sums + 8 * j + 4, upper, lower, uint2{b.z, b.w});
                }
            }
        } else {
            const char *own = attention_memory + (values - shared_address(attention_memory)) +
                              lane / 16 * Values::PITCH + lane % 4 * 32 + lane / 4 % 4 * 4;
            UNROLL for (int k = 0; k < WEIGHTS; k += 4)
            {
                const uint2 upper = {__float_as_uint(w[k]), __float_as_uint(w[k + 1])};
                const uint2 lower = {__float_as_uint(w[k + 2]), __float_as_uint(w[k + 3])};
                UNROLL for (int j = 0; j < COUNT / 4; j++)
                {
                    const uint32 *b =
                        reinterpret_cast<const uint32 *>(own + 2 * j * Values::PITCH + k * 32);
                    mma<T, EXACT>(sums + 4 * j, upper, lower, uint2{b[0], b[4]});
                }
            }
        }
    }
};

// Likewise for four warps at once (sm_90 only). MIX is a wgmma that transposes its right operand.
template <class T, auto &SCORE, auto &MIX> struct WarpgroupProducts {
    static constexpr bool IS_ASYNC = true;

    template <class Keys, int STEPS, int COUNT>
    DEVICE void score(float (&sums)[COUNT], const uint4 (&q)[STEPS], uint32 keys)
    {
        const uint64 first = describe_blocks(keys, Keys::PITCH, 128);
        wgmma_fence();
        UNROLL for (int k = 0; k < STEPS; k++)
            SCORE(sums, q[k], first + 2 * k * Keys::PITCH / 16, k > 0);
        wgmma_commit();
        wgmma_wait<0>();
        keep_in_registers(sums);
    }

    template <class Values, int WEIGHTS, int COUNT>
    DEVICE void mix(float (&sums)[COUNT], const float (&w)[WEIGHTS], uint32 values)
    {
        const uint64 first = describe_blocks(values, 128, Values::PITCH);
        uint4 a[WEIGHTS / 8];
        UNROLL for (int k = 0; k < WEIGHTS; k += 8)
            a[k / 8] = {narrow_pair<T>(w[k], w[k + 1]), narrow_pair<T>(w[k + 2], w[k + 3]),
                        narrow_pair<T>(w[k + 4], w[k + 5]), narrow_pair<T>(w[k + 6], w[k + 7])};
        keep_in_registers(sums);
        wgmma_fence();
        UNROLL for (int k = 0; k < WEIGHTS / 8; k++) MIX(sums, a[k], first + 16 * k, true);
        wgmma_commit();
        wgmma_wait<0>();
        keep_in_registers(sums);
    }
};

template <class T, int HEADS, int QUERIES, int KEYS, int DEPTH, int WIDTH, Zeroing ZEROING,
          int ROWS>
struct Attention {
    static constexpr int TILES = (QUERIES + ROWS - 1) / ROWS;
    const uint32 unit = blockIdx.x / TILES / HEADS, head = blockIdx.x / TILES % HEADS;
    const int first = blockIdx.x % TILES * ROWS;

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
            const uint32 row =
                row_of(first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half);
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

    // A block has 2 * ROWS threads, and takes TILE keys at a time.
    template <class Products, int TILE, class Score>
    __device__ __forceinline__ void run(const call_header &call, Rows<T> query, Rows<T> key,
                                        Rows<T> value, Rows<T> out, const Score &score) const
    {
        using Queries = Chunks<T, ROWS, DEPTH>;
        using Keys = Chunks<T, TILE, DEPTH>;
        using Values = Chunks<T, TILE, WIDTH>;
        using Results = Chunks<T, ROWS, WIDTH>;
        constexpr int THREADS = 2 * ROWS, STAGE_BYTES = Keys::BYTES + Values::BYTES,
                      PACKET = Keys::PACKET;
        const uint32 memory = shared_address(attention_memory),
                     stages = memory + max(Queries::BYTES, Results::BYTES);
        const int lane = threadIdx.x % 32, own_rows = threadIdx.x / 32 * 16;
        auto copy_tile = [&](int at) {
            const uint32 to = stages + at / TILE % 2 * STAGE_BYTES;
            Keys::template copy<THREADS>(to, key, at, KEYS);
            Values::template copy<THREADS>(to + Keys::BYTES, value, at, KEYS);
            commit_copies();
        };
        auto await_tile = [&] {
            await_copies<0>();
            if constexpr (Products::IS_ASYNC)
                fence_for_async_reads();
            __syncthreads();
        };
        begin(call);
        Queries::template copy<THREADS>(memory, query, first, QUERIES);
        copy_tile(0);
        await_tile();
        uint4 q[Queries::COUNT / 2];
        UNROLL for (int k = 0; k < Queries::COUNT / 2; k++) q[k] = load_matrices(
            memory + (2 * k + lane / 16) * Queries::PITCH + (own_rows + lane % 16) * 16);

        float sums[Values::COUNT * PACKET / 2] = {}, most[2] = {-INFINITE, -INFINITE},
                                            totals[2] = {};
        Faults check;
#pragma unroll 1
        for (int at = 0; at < KEYS; at += TILE) {
            const uint32 stage = stages + at / TILE % 2 * STAGE_BYTES;
            if (at + TILE < KEYS)
                copy_tile(at + TILE);
            float s[TILE / 2];
            Products::template score<Keys>(s, q, stage);
            if (KEYS % TILE != 0 && at + TILE > KEYS)
                weigh<true>(score, KEYS / TILE * TILE, s, most, totals, sums, check);
            else
                weigh<false>(score, at, s, most, totals, sums, check);
            Products::template mix<Values>(sums, s, stage + Keys::BYTES);
            if (at + TILE < KEYS)
                await_tile();
        }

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
                char *at = attention_memory + column / PACKET * Results::PITCH +
                           (own_rows + lane / 4 + 8 * half) * 16;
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
                    *reinterpret_cast<uint4 *>(attention_memory + chunk * Results::PITCH +
                                               line * 16);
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
