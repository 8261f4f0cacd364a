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

    // Waits until a writer may add so many bytes to the slot.
    __device__ void claim(uint32 bytes) const
    {
        barrier_wait(empty(), parity ^ 1);
        barrier_expect(full(), bytes);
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
