// instructions.cuh: what the instructions of a fused kernel do. A thread computes V iterations at
// once, so every value is an array.
#pragma once

#include "approximate.cuh"
#include "frame.cuh"
#include "teams.cuh"

#define EACH UNROLL for (int v = 0; v < V; v++)

template <class T, int V> struct alignas(V * sizeof(T) < 16 ? V * sizeof(T) : 16) Packet {
    T elements[V];
};

template <int V, class T> DEVICE Packet<T, V> read_packet(const T *at, bool inside)
{
    // Whole words, or the compiler would read element by element.
    using Words = Packet<uint32, (V * sizeof(T) + 3) / 4>;
    if constexpr (V * sizeof(T) >= 4)
        return bits_as<Packet<T, V>>(inside ? *reinterpret_cast<const Words *>(at) : Words{});
    else
        return inside ? *reinterpret_cast<const Packet<T, V> *>(at) : Packet<T, V>{};
}

template <int WHOLE, int V, class T>
DEVICE void set_part(Packet<T, WHOLE> &packet, int first, const Packet<T, V> &part)
{
    EACH packet.elements[first + v] = part.elements[v];
}

template <int V, class T> DEVICE void unpack(Wide<T> (&values)[V], const Packet<T, V> &packet)
{
    EACH values[v] = widen(packet.elements[v]);
}

template <int V> DEVICE void check_range(Faults &check, const Packet<float16, V> &packet)
{
    const auto pairs = bits_as<Packet<uint32, (V + 1) / 2>>(packet);
    UNROLL for (uint32 pair : pairs.elements) check.add_pair(pair);
}

template <int V, class T> DEVICE void load_packet(Wide<T> (&values)[V], const T *at, bool inside)
{
    unpack(values, read_packet<V>(at, inside));
}

template <int V, class T> DEVICE void store_packet(T *at, const Wide<T> (&values)[V])
{
    if constexpr (is_half<T> && V % 2 == 0) {
        Packet<uint32, V / 2> pairs;
        UNROLL for (int i = 0; i < V / 2; i++) pairs.elements[i] =
            narrow_pair<T>(values[2 * i], values[2 * i + 1]);
        *reinterpret_cast<Packet<uint32, V / 2> *>(at) = pairs;
    } else {
        Packet<T, V> packet;
        EACH packet.elements[v] = narrow<T>(values[v]);
        *reinterpret_cast<Packet<T, V> *>(at) = packet;
    }
}

// Keeps the values in registers as memory would, or zeros.
template <int V, class T>
DEVICE void hold(Packet<T, V> &held, const Wide<T> (&values)[V], bool inside)
{
    if constexpr (is_half<T> && V % 2 == 0) {
        Packet<uint32, V / 2> pairs;
        UNROLL for (int i = 0; i < V / 2; i++) pairs.elements[i] =
            inside ? narrow_pair<T>(values[2 * i], values[2 * i + 1]) : 0;
        held = bits_as<Packet<T, V>>(pairs);
    } else {
        EACH held.elements[v] = inside ? narrow<T>(values[v]) : T{};
    }
}

template <class T> DEVICE T read(const T *at, bool inside)
{
    return inside ? *at : T{};
}

template <class T> DEVICE Wide<T> load(const T *at, bool inside)
{
    return inside ? widen(*at) : Wide<T>(0);
}

template <class T> DEVICE void store(T *at, Wide<T> value)
{
    *at = narrow<T>(value);
}

DEVICE void add_atomically(float *at, const float (&x)[4])
{
    if constexpr (ARCH >= 90)
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(at), "f"(x[0]),
                     "f"(x[1]), "f"(x[2]), "f"(x[3])
                     : "memory");
    else
        UNROLL for (int i = 0; i < 4; i++) atomicAdd(at + i, x[i]);
}

// For an array whose elements' size is known only at run time.
DEVICE void store_bits(void *array, int64 i, int bytes, uint64 bits)
{
    if (bytes == 1)
        static_cast<uint8 *>(array)[i] = bits;
    else if (bytes == 2)
        static_cast<uint16 *>(array)[i] = bits;
    else if (bytes == 4)
        static_cast<uint32 *>(array)[i] = bits;
    else
        static_cast<uint64 *>(array)[i] = bits;
}

template <class T> DEVICE T load_or_zero(const void *at, bool inside)
{
    return inside ? *static_cast<const T *>(at) : T{};
}

// Reads 16 bytes of a weight here, although they are used much later.
DEVICE uint4 fetch_early(const void *at)
{
    uint4 x;
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "l"(at));
    return x;
}

// Keeps the compiler from moving the packets' loads down to their first use.
template <class T, int V, int COUNT> DEVICE void load_here(Packet<T, V> (&packets)[COUNT])
{
    using Words = Packet<uint32, (V * sizeof(T) + 3) / 4>;
    UNROLL for (Packet<T, V> &packet : packets)
    {
        Words words = bits_as<Words>(packet);
        UNROLL for (uint32 &word : words.elements) asm volatile("" : "+r"(word));
        packet = bits_as<Packet<T, V>>(words);
    }
}

DEVICE float dot(float4 x, float4 y, float sum)
{
    return fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, fmaf(x.x, y.x, sum))));
}

// Counts a negative index from the end. False, with the fault reported, if it is out of range.
DEVICE bool resolve_index(const call_header &call, uint32 unit, uint32 fault, int64 &index,
                          int64 size)
{
    index += index < 0 ? size : 0;
    if (uint64(index) >= uint64(size))
        report_fault(call, unit, fault);
    return uint64(index) < uint64(size);
}

// V neighbours that one index chooses.
template <int V, class T>
DEVICE Packet<T, V> gather(Faults &check, uint32 fault, int64 index, int64 size, int64 stride,
                           const T *at, bool inside)
{
    index += index < 0 ? size : 0;
    bool valid = uint64(index) < uint64(size);
    check.bad_index = inside && !valid ? fault : check.bad_index;
    return read_packet<V>(at + (valid ? index * stride : 0), inside && valid);
}

DEVICE uint64 scramble(uint64 x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

DEVICE float draw_uniform(const call_header &call, uint32 unit, uint64 draw, uint64 index)
{
    const batch_facts facts = facts_of(call);
    bool has_own = facts.unit_seeds && unit < facts.units;
    uint64 stream = scramble(scramble(has_own ? __ldg(facts.unit_seeds + unit) : facts.seed) +
                             (draw << 32 | (has_own ? 0 : unit)));
    return (float(scramble(stream + index * 0x9e3779b97f4a7c15) >> 41) + 0.5f) * 0x1p-23f;
}
