// wgmma.cuh: what surrounds a warpgroup's products (sm_90 only). The instruction itself names each
// of its sums, so source/wgmma.c writes it for each width.
#pragma once

#include "instructions.cuh"

// Keeps the compiler from moving a use of a sum across the instructions that wait for it.
DEVICE void keep_in_register(float &x)
{
    asm volatile("" : "+f"(x)::"memory");
}

template <int COUNT> DEVICE void keep_in_registers(float (&sums)[COUNT])
{
    UNROLL for (int i = 0; i < COUNT; i++) keep_in_register(sums[i]);
}

DEVICE void wgmma_fence()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> DEVICE void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

DEVICE void warpgroup_sync(int warpgroup)
{
    asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
}

template <int WORKERS> DEVICE void give_up_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COPIER_REGISTERS(WORKERS)));
}

template <int WORKERS> DEVICE void take_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WORKER_REGISTERS(WORKERS)));
}

// Between a thread's writes to shared memory and the barrier after which wgmma reads them.
DEVICE void fence_for_async_reads()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A matrix in shared memory, without its swizzling mode. The strides lead to the next panel, and to
// the next 8 lines.
DEVICE uint64 describe_blocks(uint32 address, uint32 panel, uint32 lines)
{
    return address >> 4 & 0x3fff | uint64(panel / 16) << 16 | uint64(lines / 16) << 32;
}

// A matrix whose rows are 128 swizzled bytes along k, as the copy engine writes them.
DEVICE uint64 describe_swizzled(uint32 address)
{
    return describe_blocks(address, 16, 1024) | 1ull << 62;
}
