// frame.cuh: how a generated kernel starts, finds its work, reports faults and ends.
#pragma once

#include "call.h"
#include "elements.cuh"

struct Nothing {
};

template <int POINTERS, class Numbers = Nothing> struct Call {
    call_header header;
    void *pointers[POINTERS];
    Numbers numbers;
};

DEVICE const batch_facts &facts_of(const call_header &call)
{
    return call.role == ROLE_IN_GRAPH ? call.stream->facts : call.facts;
}

// The units that only fill a graph's bucket hold stale data, and their faults mean nothing.
DEVICE void report_fault(const call_header &call, uint32 unit, uint32 fault)
{
    if (unit < facts_of(call).units)
        facts_of(call).faults[unit] = fault;
}

// The kernel may have started before the one ahead of it ended, which hides its launch.
DEVICE void begin(const call_header &call)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    if (call.role == ROLE_SAVES_FACTS && blockIdx.x == 0 && threadIdx.x == 0)
        call.stream->facts = call.facts;
}

// `blocks` blocks call this. The last of them tells the host, after all their writes.
DEVICE void end(const call_header &call, uint32 blocks)
{
    if (!call.done)
        return;
    __syncthreads();
    if (threadIdx.x != 0)
        return;
    if (blocks > 1) {
        __threadfence();
        if (atomicInc(&call.stream->finished_blocks, blocks - 1) != blocks - 1)
            return;
    }
    __threadfence_system();
    *(volatile uint32 *)call.done = call.sequence;
}

// A kernel has several parts, which take its blocks in turn. This runs work(unit, thread) if the
// block belongs to a part with THREADS threads for each unit, and moves `block` past that part.
template <class Index, Index THREADS, class Work>
DEVICE void run_part(const call_header &call, uint32 &block, Work work)
{
    Index all = call.facts.units * THREADS, index = Index(block) * BLOCK_THREADS + threadIdx.x;
    uint32 blocks = uint32((all + BLOCK_THREADS - 1) / BLOCK_THREADS);
    if (block < blocks && index < all)
        work(uint32(index / THREADS), index % THREADS);
    block -= blocks;
}
