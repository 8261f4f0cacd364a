// values.cuh: elements whose type, and operations whose choice, are known only at run time.
//
// The source that includes it defines MAPS(X), with X(number, name, operands, applies) for the
// operations of ir/ops.h other than a cast and a choice, and MAP_name for all their numbers. It
// may leave some out, and float64 too by its HAS_FLOAT64, to compile sooner.
#pragma once

#include "instructions.cuh"
#include "quick.h"

// A value is kept in 64 bits, as quick.h describes.
typedef uint64 Value;

DEVICE bool computes_as_float(value_type type)
{
    return type.kind <= VALUE_BFLOAT16;
}

// From an element's bytes, whatever lies above them.
DEVICE Value value_of(value_type type, uint64 bits)
{
    const int spare = 64 - 8 * type.bytes;
    bits <<= spare;
    bits = type.kind == VALUE_SIGNED ? uint64(int64(bits) >> spare) : bits >> spare;
    return type.kind == VALUE_FLOAT16    ? bits_as<Value>(literal<float16>(bits))
           : type.kind == VALUE_BFLOAT16 ? bits << 16
           : type.kind == VALUE_BOOL     ? bits != 0
                                         : bits;
}

DEVICE uint64 bits_of(value_type type, Value x)
{
    return type.kind == VALUE_FLOAT16    ? narrow<float16>(bits_as<float>(x)).bits
           : type.kind == VALUE_BFLOAT16 ? narrow<bfloat16>(bits_as<float>(x)).bits
                                         : x;
}

DEVICE Value load_value(value_type type, const void *array, int64 i)
{
    return value_of(type, type.bytes == 1   ? static_cast<const uint8 *>(array)[i]
                          : type.bytes == 2 ? static_cast<const uint16 *>(array)[i]
                          : type.bytes == 4 ? static_cast<const uint32 *>(array)[i]
                                            : static_cast<const uint64 *>(array)[i]);
}

DEVICE void store_value(value_type type, void *array, int64 i, Value x)
{
    store_bits(array, i, type.bytes, bits_of(type, x));
}

// Gives work() a zero of the type that `type` computes as. Integers compute in 64 bits.
template <class Work> DEVICE auto with_type(value_type type, Work work)
{
    return computes_as_float(type)                     ? work(float())
           : HAS_FLOAT64 && type.kind == VALUE_FLOAT64 ? work(double())
           : type.kind == VALUE_SIGNED                 ? work(int64())
                                                       : work(uint64());
}

// An integer result wraps to its type's width.
DEVICE Value wrap(value_type type, Value x)
{
    return type.kind < VALUE_SIGNED ? x : value_of(type, x);
}

template <class From> DEVICE Value cast_value(value_type to, From x)
{
    if (computes_as_float(to))
        return value_of(to, bits_of(to, bits_as<Value>(float(x))));
    if (to.kind == VALUE_FLOAT64)
        return bits_as<Value>(double(x));
    if (to.kind == VALUE_BOOL)
        return op_cast<boolean>(x);
    return to.kind == VALUE_UNSIGNED && to.bytes == 8 ? op_cast<uint64>(x)
                                                      : wrap(to, op_cast<int64>(x));
}

enum MapClass {
    ON_ANY,
    ON_NUMBERS,
    ON_FLOATS,
    ON_BITS,
    COMPARES
};

// Inlined in the interpreter's loop, it takes much longer to compile.
template <class T> static __device__ __noinline__ Value apply_as(int op, T x, T y)
{
#define OPERANDS_1 x
#define OPERANDS_2 x, y
#define X(number, name, operands, applies)                            \
    case number:                                                      \
        if constexpr (applies != (is_float<T> ? ON_BITS : ON_FLOATS)) \
            return bits_as<Value>(op_##name(OPERANDS_##operands));    \
        break;
    switch (op) {
        MAPS(X)
    }
#undef X
    return 0;
}

// `type` is the operands'.
DEVICE Value apply(int op, value_type type, Value x, Value y)
{
    const int width = 8 * type.bytes;
    if (op == MAP_not && type.kind == VALUE_BOOL)
        return !x;
    if (op == MAP_shr)
        x = x << (64 - width) >> (64 - width);
    return wrap(type, with_type(type, [&](auto zero) {
                    return apply_as(op, bits_as<decltype(zero)>(x), bits_as<decltype(zero)>(y));
                }));
}

// As apply(), for the few operations of scatters and scans.
DEVICE Value combine(int op, value_type type, Value x, Value y)
{
    return wrap(type, with_type(type, [&](auto zero) {
                    const auto a = bits_as<decltype(zero)>(x), b = bits_as<decltype(zero)>(y);
                    return bits_as<Value>(op == MAP_add   ? op_add(a, b)
                                          : op == MAP_mul ? op_mul(a, b)
                                          : op == MAP_max ? op_max(a, b)
                                          : op == MAP_min ? op_min(a, b)
                                                          : b);
                }));
}

// The graph's grid suits any batch, so threads, warps or blocks take the batch's items in turn.
#define FOR_ITEMS(item, count, threads_each)                                                \
    for (uint64 item = (uint64(blockIdx.x) * BLOCK_THREADS + threadIdx.x) / (threads_each), \
                items = (count), apart = gridDim.x * (BLOCK_THREADS / (threads_each));      \
         item < items; item += apart)
