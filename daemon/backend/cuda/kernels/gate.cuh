// gate.cuh: holds a batch that was launched ahead until its inputs are there.
//
// One thread of the batch's first kernel polls the host. Every other block, of that kernel and of
// the later ones outside the graph, takes the verdict that it leaves in device memory.
#pragma once

#include "frame.cuh"

DEVICE uint64 acquire(const uint64 *at)
{
    uint64 word;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(word) : "l"(at) : "memory");
    return word;
}

DEVICE uint64 await_host(const call_header &call)
{
    const uint64 start_ns = clock_ns();
    do {
        const uint64 verdict = acquire(&call.gate->verdict);
        if (verdict / 2 == call.gate_number)
            return verdict;
    } while (clock_ns() - start_ns < call.gate_wait_ns);
    call.gate->missed[call.gate_number % 2] = call.gate_number;
    __threadfence_system();
    return 2 * call.gate_number;
}

DEVICE uint64 await_verdict(const call_header &call)
{
    uint64 *saved = &call.stream->verdict, verdict;
    while ((verdict = acquire(saved)) / 2 != call.gate_number) {
        if (blockIdx.x != 0)
            continue;
        verdict = await_host(call);
        if (gridDim.x > 1)
            __threadfence();
        *(volatile uint64 *)saved = verdict;
        break;
    }
    return verdict;
}

// All of a block's threads call this after begin(), and leave the kernel if it is false. The graph
// of a withdrawn batch still runs, but with no units, so that it reports no fault.
DEVICE bool passes_gate(const call_header &call)
{
    if (!call.gate || __syncthreads_or(threadIdx.x == 0 && await_verdict(call) % 2))
        return true;
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        call.stream->facts.units = 0;
        if (call.done)
            *(volatile uint32 *)call.done = call.sequence;
    }
    return false;
}
