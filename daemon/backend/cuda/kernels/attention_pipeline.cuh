// attention_pipeline.cuh: attention for large batches (sm_90 only).
//
// A block stays on its multiprocessor and takes item after item. One thread has the copy engine put
// queries, keys and values into rings. Each warpgroup after the first takes 64 of an item's queries
// at its own pace, and weighs one tile while the tensor cores mix the one before.
#pragma once

#include "attention.cuh"
#include "barriers.cuh"
#include "tensor_maps.cuh"

// Where a head's matrix lies along the outer axes of its map.
struct HeadPlaces {
    int3 query, key, value;
};

// Item is an Attention whose queries and results have the same layout.
template <class Item, class Products, int STAGES> struct AttentionPipeline {
    using Queries = typename Item::Queries;
    using Keys = typename Item::Keys;
    using Values = typename Item::Values;
    static constexpr int WARPGROUPS = Item::ITEM_ROWS / 64, TILE = Item::TILE_KEYS,
                         KEYS = Item::KEY_COUNT;

    // Few warpgroups take turns at the tensor cores, so that they do not all weigh at once.
    static constexpr bool TURNS = WARPGROUPS < 4;

    Ring<2> queries;
    Ring<STAGES> tiles;

    template <class Matrix>
    DEVICE void copy(uint32 to, uint32 full, const TensorMap &map, int row, int3 head)
    {
        UNROLL for (int chunk = 0; chunk < Matrix::COUNT; chunk += Matrix::CHUNKS)
            copy_box(to + Matrix::at(0, chunk), full, map,
                     {chunk * Matrix::PACKET, row, head.x, head.y, head.z});
    }

    __device__ __forceinline__ void feed(const Item &a, const BoxMaps<3> &maps, HeadPlaces head)
    {
        queries.claim(Queries::BYTES);
        copy<Queries>(queries.address(), queries.full(), maps.of[0], a.first, head.query);
        queries.advance();
#pragma unroll 1
        for (int tile = a.first_tile; tile <= a.last_tile; tile++, tiles.advance()) {
            tiles.claim(Keys::BYTES + Values::BYTES);
            copy<Keys>(tiles.address(), tiles.full(), maps.of[1], tile * TILE, head.key);
            copy<Values>(tiles.address() + Keys::BYTES, tiles.full(), maps.of[2], tile * TILE,
                         head.value);
        }
    }

    template <class Score>
    DEVICE void weigh(const Item &a, const Score &score, int tile, float (&s)[Item::SCORES],
                      typename Item::Softmax &softmax, Faults &check)
    {
        keep_in_registers(s);
        if (KEYS % TILE != 0 && tile == KEYS / TILE)
            a.template score_tile<true>(score, tile * TILE, s, check);
        else
            a.template score_tile<false>(score, tile * TILE, s, check);
        softmax.weigh(s);
    }

    DEVICE void await_turn(int warpgroup)
    {
        if (TURNS)
            asm volatile("bar.sync %0, 256;" ::"r"(8 + warpgroup) : "memory");
    }

    DEVICE void pass_turn(int warpgroup)
    {
        if (TURNS)
            asm volatile(
                "bar.arrive %0, 256;" ::"r"(warpgroup + 1 == WARPGROUPS ? 8 : 9 + warpgroup)
                : "memory");
    }

    template <class Locate, class Score>
    __device__ __forceinline__ void consume(const call_header &call, const Item &a, Locate locate,
                                            const Score &score)
    {
        float s[Item::SCORES], sums[Item::SUMS] = {};
        uint4 weights[Item::SCORES / 8];
        typename Item::Softmax softmax;
        Faults check;
        const int warpgroup = a.thread / 128;
        queries.await_full();
        tiles.await_full();
        await_turn(warpgroup);
        Products::template score<Queries, Keys>(s, queries.address(), a.own_rows, tiles.address());
        pass_turn(warpgroup);
        wgmma_wait<0>();
        weigh(a, score, a.first_tile, s, softmax, check);
        Products::pack(weights, s);
#pragma unroll 1
        for (int tile = a.first_tile + 1; tile <= a.last_tile; tile++) {
            const Ring<STAGES> before = tiles;
            tiles.advance();
            tiles.await_full();
            await_turn(warpgroup);
            Products::template score<Queries, Keys>(s, queries.address(), a.own_rows,
                                                    tiles.address());
            Products::template mix<Values>(sums, weights, before.address() + Keys::BYTES);
            pass_turn(warpgroup);
            wgmma_wait<1>();
            weigh(a, score, tile, s, softmax, check);
            keep_in_registers(s);
            Products::await(sums);
            before.release();
            softmax.rescale(sums);
            Products::pack(weights, s);
        }
        Products::template mix<Values>(sums, weights, tiles.address() + Keys::BYTES);
        warpgroup_sync(warpgroup);
        Products::await(sums);
        tiles.release();
        tiles.advance();
        a.store_results(softmax, sums,
                        static_cast<char *>(__cvta_shared_to_generic(queries.address())),
                        locate(a).out, check);
        fence_for_async_reads();
        __syncwarp();
        queries.release();
        queries.advance();
        check.report(call, a.unit);
    }

    // place(item) gives its HeadPlaces.
    template <class Locate, class Score, class Place>
    DEVICE void run(const call_header &call, Locate locate, const Score &score,
                    const BoxMaps<3> &maps, Place place)
    {
        const uint32 memory = shared_address(attention_memory),
                     stages = memory + 2 * Queries::BYTES,
                     barriers = stages + STAGES * (Keys::BYTES + Values::BYTES);
        const uint32 items = units_of(call) * Item::UNIT_ITEMS;
        AttentionPipeline self = {{memory, Queries::BYTES, barriers},
                                  {stages, Keys::BYTES + Values::BYTES, barriers + 32}};
        if (threadIdx.x == 0) {
            UNROLL for (const TensorMap &map : maps.of) prefetch_map(map);
            self.queries.initialize(1, 4 * WARPGROUPS);
            self.tiles.initialize(1, 4 * WARPGROUPS);
            fence_for_async_reads();
        }
        __syncthreads();
        if (threadIdx.x < 128) {
            give_up_registers<WARPGROUPS>();
            begin(call);
#pragma unroll 1
            for (uint32 item = blockIdx.x; threadIdx.x == 0 && item < items; item += gridDim.x) {
                const Item a = {item, 0};
                self.feed(a, maps, place(a));
            }
        } else {
            take_registers<WARPGROUPS>();
            if (threadIdx.x / 128 == WARPGROUPS)
                pass_turn(WARPGROUPS - 1);
            begin(call);
#pragma unroll 1
            for (uint32 item = blockIdx.x; item < items; item += gridDim.x)
                self.consume(call, Item{item, threadIdx.x - 128}, locate, score);
        }
    }
};
