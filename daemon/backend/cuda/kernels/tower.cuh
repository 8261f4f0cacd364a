// tower.cuh: a run of 3 x 3 convolutions over small images, as one kernel (sm_90 only).
//
// A block keeps a few images in shared memory through all layers. They lie on one line of
// positions, with a zero after each row and a row of zeros after each image, so that a filter tap
// is only an offset along it. Each warpgroup computes 64 filters at every position with wgmma:
// the weights come straight from global memory into registers, and are the 64-row operand.
//
// Shared memory is [chunk of 8 channels][position], wgmma's layout without swizzling. A lane reads
// 8 neighbouring channels of a filter at once, which wgmma takes for one pair from each of 4
// chunks. So within 32 channels, pair j of each 8 is kept in chunk j.
#pragma once

#include "wgmma.cuh"

extern __shared__ __align__(128) char tower_memory[];

// PRODUCT(sums, weights, descriptor, adds) is a wgmma that is POSITIONS wide. Bit l of ADDS is set
// if layer l adds the input of the layer before it, and of RELUS if it ends with ReLU.
template <class T, auto &PRODUCT, int CHANNELS, int HEIGHT, int WIDTH, int IMAGES, int POSITIONS,
          int LAYERS, uint64 ADDS, uint64 RELUS>
struct Tower {
    static constexpr int THREADS = 2 * CHANNELS, PIXELS = HEIGHT * WIDTH;
    static constexpr int ROW = WIDTH + 1, IMAGE = (HEIGHT + 1) * ROW, MARGIN = ROW + 1;
    static constexpr int CHUNK_BYTES = (POSITIONS + 2 * MARGIN) * 16;
    static constexpr int BUFFER_BYTES = CHANNELS / 8 * CHUNK_BYTES;

    // A round takes SLICES times 32 channels of one tap. AHEAD rounds of weights are on their way.
    static constexpr int SLICES = CHANNELS == 128 ? 4 : 2, ROUNDS = 9 * CHANNELS / 32 / SLICES;
    static constexpr int AHEAD = POSITIONS > 128 || CHANNELS > 128 && POSITIONS > 64 ? 1 : 3;

    struct Weights {
        uint4 upper[SLICES], lower[SLICES];
    };

    // The filter of this lane's upper row; that of its lower row is 2 further.
    DEVICE int filter()
    {
        int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4;
        return warp / 2 * 32 + group / 2 * 8 + warp % 2 * 4 + group % 2;
    }

    DEVICE void fetch(Weights &w, const void *filters, int round)
    {
        const T *at = static_cast<const T *>(filters) + filter() * 9 * CHANNELS +
                      round * SLICES * 32 + threadIdx.x % 4 * 8;
        UNROLL for (int i = 0; i < SLICES; i++)
        {
            w.upper[i] = fetch_early(at + i * 32);
            w.lower[i] = fetch_early(at + i * 32 + 2 * 9 * CHANNELS);
        }
    }

    // Between the arena's [image][pixel][channel] and a buffer.
    template <bool INWARD> DEVICE void transfer(uint4 *global, char *buffer, int images)
    {
#pragma unroll 4
        for (int i = threadIdx.x; i < images * PIXELS * (CHANNELS / 8); i += THREADS) {
            int eight = i % (CHANNELS / 8), pixel = i / (CHANNELS / 8) % PIXELS;
            int position =
                i / (CHANNELS / 8) / PIXELS * IMAGE + pixel / WIDTH * ROW + pixel % WIDTH;
            char *at =
                buffer + eight / 4 * 4 * CHUNK_BYTES + (MARGIN + position) * 16 + eight % 4 * 4;
            Packet<uint32, 4> pairs;
            if (INWARD)
                pairs = bits_as<Packet<uint32, 4>>(global[i]);
            UNROLL for (int j = 0; j < 4; j++)
            {
                uint32 &pair = *reinterpret_cast<uint32 *>(at + j * CHUNK_BYTES);
                (INWARD ? pair : pairs.elements[j]) = INWARD ? pairs.elements[j] : pair;
            }
            if (!INWARD)
                global[i] = bits_as<uint4>(pairs);
        }
    }

    DEVICE void multiply(float (&sums)[POSITIONS / 2], const uint4 (&a)[2 * SLICES], uint32 buffer,
                         int round)
    {
        constexpr uint64 STRIDES = uint64(CHUNK_BYTES / 16) << 16 | uint64(128 / 16) << 32;
        int tap = round * SLICES * 32 / CHANNELS, chunk = round * SLICES * 4 % (CHANNELS / 8);
        uint32 start = buffer + chunk * CHUNK_BYTES + (tap / 3 * ROW + tap % 3) * 16;
        wgmma_fence();
        UNROLL for (int i = 0; i < 2 * SLICES; i++)
            PRODUCT(sums, a[i], STRIDES | (start + 2 * i * CHUNK_BYTES) >> 4 & 0x3fff, true);
        wgmma_commit();
        wgmma_wait<0>();
    }

    // Bit i is set if this lane's i-th position is a pixel. The others must stay zero.
    DEVICE uint64 find_pixels()
    {
        uint64 pixels = 0;
        for (int i = 0; i < POSITIONS / 4; i++) {
            int position = (i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2) % IMAGE;
            pixels |= uint64(position / ROW < HEIGHT && position % ROW < WIDTH) << i;
        }
        return pixels;
    }

    // What the buffer holds, the input of the layer before, is the addend.
    DEVICE void finish(float (&sums)[POSITIONS / 2], float2 bias, uint32 buffer, uint64 pixels,
                       bool adds, bool relu)
    {
        uint32 chunk = threadIdx.x / 32 * 2 + threadIdx.x / 8 % 2;
        uint32 at = buffer + chunk * CHUNK_BYTES + (MARGIN + threadIdx.x % 8) * 16;
        UNROLL for (int i = 0; i < POSITIONS / 8; i++, at += 128)
        {
            uint2 bits = {};
            if (adds)
                asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                             : "=r"(bits.x), "=r"(bits.y)
                             : "r"(at)
                             : "memory");
            Packet<T, 4> four = bits_as<Packet<T, 4>>(bits);
            UNROLL for (int j = 0; j < 4; j++)
            {
                float x = sums[4 * i + j] + (j < 2 ? bias.x : bias.y) + widen(four.elements[j]);
                four.elements[j] =
                    narrow<T>(pixels >> (2 * i + j % 2) & 1 && !(relu && x < 0) ? x : 0);
            }
            bits = bits_as<uint2>(four);
            asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(at),
                         "r"(bits.x), "r"(bits.y)
                         : "memory");
        }
    }

    DEVICE void publish()
    {
        fence_for_async_reads();
        __syncthreads();
    }

    // `pointers` are the input, the output, and each layer's filters and bias, which may be null.
    DEVICE void run(const call_header &call, void *const *pointers)
    {
        Weights ring[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++) fetch(ring[i], pointers[2], i);
        for (int i = threadIdx.x; i < 2 * BUFFER_BYTES / 16; i += THREADS)
            reinterpret_cast<uint4 *>(tower_memory)[i] = {};
        const uint64 pixels = find_pixels();
        const uint32 memory = shared_address(tower_memory);
        const int images = min(IMAGES, call.facts.units - blockIdx.x * IMAGES);
        const uint32 first = blockIdx.x * IMAGES * PIXELS * (CHANNELS / 8);
        __syncthreads();
        begin(call);
        transfer<true>(static_cast<uint4 *>(pointers[0]) + first, tower_memory, images);
        publish();

#pragma unroll 1
        for (int layer = 0; layer < LAYERS; layer++) {
            const void *filters = pointers[2 + 2 * layer];
            const void *next_filters = pointers[2 + 2 * min(layer + 1, LAYERS - 1)];
            const T *bias = static_cast<const T *>(pointers[3 + 2 * layer]);
            float2 biases = {load(bias + filter(), bias), load(bias + filter() + 2, bias)};
            float sums[POSITIONS / 2] = {};
            UNROLL for (int round = 0; round < ROUNDS; round++)
            {
                Weights &w = ring[round % AHEAD];
                uint4 a[2 * SLICES];
                UNROLL for (int i = 0; i < SLICES; i++)
                {
                    a[2 * i] = {w.upper[i].x, w.lower[i].x, w.upper[i].y, w.lower[i].y};
                    a[2 * i + 1] = {w.upper[i].z, w.lower[i].z, w.upper[i].w, w.lower[i].w};
                }
                fetch(w, round + AHEAD < ROUNDS ? filters : next_filters, (round + AHEAD) % ROUNDS);
#ifdef MIXED
                // Each unit has its own weights, so the next layer's are seldom in L2.
                constexpr int PART_BYTES = 9 * CHANNELS * CHANNELS * sizeof(T) / ROUNDS;
                if (threadIdx.x == 0 && layer + 1 < LAYERS)
                    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                                     static_cast<const char *>(next_filters) + round * PART_BYTES),
                                 "n"(PART_BYTES));
#endif
                UNROLL for (float &sum : sums) keep_in_register(sum);
                multiply(sums, a, memory + layer % 2 * BUFFER_BYTES, round);
                UNROLL for (float &sum : sums) keep_in_register(sum);
            }
            finish(sums, biases, memory + (layer + 1) % 2 * BUFFER_BYTES, pixels, ADDS >> layer & 1,
                   RELUS >> layer & 1);
            publish();
        }
        transfer<false>(static_cast<uint4 *>(pointers[1]) + first,
                        tower_memory + LAYERS % 2 * BUFFER_BYTES, images);
    }
};
