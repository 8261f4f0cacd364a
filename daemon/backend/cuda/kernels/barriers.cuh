// barriers.cuh: barriers in shared memory that also count bytes, rings of slots that they guard,
// and a cluster's barrier.
#pragma once

#include "elements.cuh"

DEVICE void barrier_init(uint32 barrier, int count)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

DEVICE void barrier_arrive(uint32 barrier)
{
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_expect(uint32 barrier, int bytes)
{
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

DEVICE void barrier_wait(uint32 barrier, int parity)
{
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

// Stores 16 bytes in a block of the cluster, whose barrier counts them. Both addresses are given as
// if they were this block's.
DEVICE void send_to_block(int rank, uint32 address, uint32 barrier, const float *x)
{
#if ARCH >= 90
    asm volatile("{ .reg .u32 to, full; mapa.shared::cluster.u32 to, %1, %0;"
                 "  mapa.shared::cluster.u32 full, %2, %0;"
                 "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 "  [to], {%3, %4, %5, %6}, [full]; }" ::"r"(rank),
                 "r"(address), "r"(barrier), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
                 : "memory");
#endif
}

template <int BLOCKS> DEVICE void cluster_arrive()
{
    if constexpr (BLOCKS > 1)
        asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}

template <int BLOCKS> DEVICE void cluster_wait()
{
    if constexpr (BLOCKS > 1)
        asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// A place in a ring of SLOTS, each of which has a barrier for being full and one for being empty.
template <int SLOTS> struct Ring {
    uint32 memory, slot_bytes, barriers, slot = 0, parity = 0;

    __device__ uint32 address() const
    {
        return memory + slot * slot_bytes;
    }
    __device__ uint32 full() const
    {
        return barriers + 8 * slot;
    }
    __device__ uint32 empty() const
    {
        return full() + 8 * SLOTS;
    }

    __device__ void initialize(int writers, int readers) const
    {
        for (int i = 0; i < SLOTS; i++) {
            barrier_init(full() + 8 * i, writers);
            barrier_init(empty() + 8 * i, readers);
        }
    }

    __device__ void await_empty() const
    {
        barrier_wait(empty(), parity ^ 1);
    }

    __device__ void await_full() const
    {
        barrier_wait(full(), parity);
    }

    // Waits until a writer may add so many bytes to the slot.
    __device__ void claim(uint32 bytes) const
    {
        await_empty();
        barrier_expect(full(), bytes);
    }

    // Each warp counts as one reader.
    __device__ void release() const
    {
        if (threadIdx.x % 32 == 0)
            barrier_arrive(empty());
    }

    __device__ void advance()
    {
        parity ^= ++slot == SLOTS;
        slot = slot == SLOTS ? 0 : slot;
    }

    __device__ void skip(uint32 count)
    {
        parity ^= (slot + count) / SLOTS & 1;
        slot = (slot + count) % SLOTS;
    }
};
