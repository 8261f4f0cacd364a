// frame.cuh: how a generated kernel starts, finds its work, reports faults and ends.
#pragma once

#include "call.h"
#include "elements.cuh"

template <int POINTERS> struct Call {
    call_header header;
#ifdef MIXED
    weight_table weights;
    unit_pointer pointers[POINTERS];
#else
    void *pointers[POINTERS];
#endif
};

DEVICE uint32 quotient(uint32 x, const divisor &d)
{
    return (__umulhi(x, d.multiplier) + x) >> d.shift;
}

// Divides x, and returns the remainder.
DEVICE uint32 peel(uint32 &x, const divisor &d)
{
    uint32 whole = x;
    x = quotient(x, d);
    return whole - x * d.value;
}

DEVICE uint32 modulo(uint32 x, const divisor &d)
{
    return peel(x, d);
}

DEVICE divisor divisor_at(const int *numbers)
{
    return {uint32(numbers[0]), uint32(numbers[1]), uint32(numbers[2])};
}

DEVICE uint32 shared_address(const void *at)
{
    return uint32(__cvta_generic_to_shared(at));
}

DEVICE uint64 clock_ns()
{
    uint64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// These two read with __ldcg(). Given a plain choice between an argument and global memory, the
// compiler reads through one pointer, and takes the argument's address for a global one.
DEVICE int64 turn_of(const call_header &call)
{
    return call.turn_counter ? __ldcg(call.turn_counter) : call.turn;
}

DEVICE batch_facts facts_of(const call_header &call)
{
    if (call.role != ROLE_IN_GRAPH)
        return call.facts;
    const batch_facts *saved = &call.stream->facts;
    return {__ldcg(&saved->seed), (const uint64 *)__ldcg((const uint64 *)&saved->unit_seeds),
            __ldcg(&saved->time_left_ns), (uint32 *)__ldcg((const uint64 *)&saved->faults),
            __ldcg(&saved->units)};
}

// The units that need work. A kernel with a block for each tile need not ask, since its other
// blocks leave in ENTER(). The count does not change while a graph runs, so L1 may hold it. A
// withdrawn batch has none, but some block must still wait for the kernel before.
DEVICE uint32 units_of(const call_header &call)
{
    return call.trims ? max(__ldg(&call.stream->facts.units), 1u) : call.facts.units;
}

DEVICE bool is_beyond_batch(const call_header &call)
{
    const block_order &order = call.order;
    return order.tile_items && uint64(quotient(blockIdx.x, order.tile_blocks)) * order.tile_items >=
                                   units_of(call) * order.unit_items;
}

// Every kernel starts with ENTER(), which declares `call`. In a mixed batch, where each unit has
// its own weights, blockIdx.y is the unit, and `call` describes a batch of that unit alone.
#ifdef MIXED
struct UnitCall {
    call_header header;
    void *const *pointers;
    bool is_idle; // The unit only fills a graph's bucket.
};

template <int POINTERS> DEVICE UnitCall unit_call(const Call<POINTERS> &batch)
{
    __shared__ void *pointers[POINTERS];
    const uint32 unit = blockIdx.y;
    const batch_facts facts = facts_of(batch.header);
    for (uint32 i = threadIdx.x; i < POINTERS; i += blockDim.x) {
        const unit_pointer &p = batch.pointers[i];
        const uint64 *table = (const uint64 *)batch.weights.addresses + unit * batch.weights.count;
        pointers[i] =
            (void *)(p.start + (p.weight < 0 ? unit * p.stride : __ldcg(table + p.weight)));
    }
    __syncthreads();
    call_header header = batch.header;
    header.facts = {facts.seed + unit, facts.unit_seeds ? facts.unit_seeds + unit : nullptr,
                    facts.time_left_ns, facts.faults + unit, 1};
    header.upcoming_bytes = 0;
    header.role = ROLE_PLAIN;
    // If the compiler knows that one of a struct's pointers is to shared memory, it may take the
    // header's for such too.
    void *const *opaque = pointers;
    asm("" : "+l"(opaque));
    return {header, opaque, unit >= facts.units};
}

#define ENTER(batch)                        \
    const UnitCall call = unit_call(batch); \
    if (call.is_idle)                       \
    return
#else
#define ENTER(batch)                  \
    const auto &call = batch;         \
    if (is_beyond_batch(call.header)) \
    return
#endif

// The units that only fill a graph's bucket hold stale data, and their faults mean nothing.
DEVICE void report_fault(const call_header &call, uint32 unit, uint32 fault)
{
    const batch_facts facts = facts_of(call);
    if (unit >= facts.units)
        return;
    // An overflow outranks the bad indices that it may have caused.
    volatile uint32 *at = facts.faults + unit;
    if (!call.overflow_fault || fault == call.overflow_fault || *at != call.overflow_fault)
        *at = fault;
}

// What a thread has met so far, to be reported once. It notices numbers that are not finite at
// the cost of one instruction for each, or for a pair.
struct Faults {
    uint32 bad_index = 0; // The fault of a gather.
    uint32 bits = 0;      // A float, or a pair of float16, that turns from zero to NaN.

    __device__ __forceinline__ void add_pair(uint32 pair)
    {
        // Volatile, or all the pairs might be kept until the report.
        asm volatile("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(bits) : "r"(pair), "r"(0));
    }

    __device__ __forceinline__ void add(float x)
    {
        bits = __float_as_uint(fmaf(x, 0, __uint_as_float(bits)));
    }

    __device__ __forceinline__ void report(const call_header &call, uint32 unit) const
    {
        const uint32 fault =
            bits & 0x40004000 && call.overflow_fault ? call.overflow_fault : bad_index;
        if (fault)
            report_fault(call, unit, fault);
    }
};

// The kernel may have started before the one ahead of it ended, which hides its launch.
DEVICE void begin(const call_header &call)
{
#if ARCH >= 90
    if (call.upcoming_bytes && threadIdx.x == 0) {
        constexpr uint32 PIECE = 8192;
        for (uint32 at = blockIdx.x * PIECE; blockIdx.x < 128 && at < call.upcoming_bytes;
             at += min(gridDim.x, 128u) * PIECE)
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(call.upcoming + at),
                         "r"(min(PIECE, call.upcoming_bytes - at)));
    }
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    if (call.role == ROLE_SAVES_FACTS && blockIdx.x == 0 && threadIdx.x == 0) {
        call.stream->facts = call.facts;
        call.stream->started_ns = clock_ns();
    }
}

// `blocks` blocks call this. The last of them tells the host, after all their writes.
DEVICE void end(const call_header &call, uint32 blocks)
{
    if (!call.done)
        return;
    __syncthreads();
    if (threadIdx.x != 0)
        return;
#ifdef MIXED
    blocks *= gridDim.y;
#endif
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
    Index all = units_of(call) * THREADS, index = Index(block) * BLOCK_THREADS + threadIdx.x;
    uint32 blocks = uint32((all + BLOCK_THREADS - 1) / BLOCK_THREADS);
    if (block < blocks && index < all)
        work(uint32(index / THREADS), index % THREADS);
    block -= blocks;
}
