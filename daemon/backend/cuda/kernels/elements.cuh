// elements.cuh: element types, and the operations that ir/ops.h defines on them.
//
// It includes none of the toolkit's headers, which need not be installed and are slow to compile.
#pragma once

// The compiler defines ARCH: 90 for compute capability 9.0, or less if a test asks for older paths.

#define DEVICE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned uint32;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;

// These three are only stored. They compute as what widen() gives.
struct float16 {
    uint16 bits;
};
struct bfloat16 {
    uint16 bits;
};
struct boolean {
    uint8 byte;
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_signed = T(-1) < T(0);

template <class To, class From> DEVICE To bits_as(From from)
{
    To to = {};
    memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <class T> DEVICE T widen(T x)
{
    return x;
}

DEVICE float widen(float16 x)
{
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

DEVICE float widen(bfloat16 x)
{
    return __uint_as_float(uint32(x.bits) << 16);
}

DEVICE bool widen(boolean x)
{
    return x.byte != 0;
}

template <class Stored> using Wide = decltype(widen(Stored{}));

template <class Stored> DEVICE Stored narrow(Wide<Stored> x)
{
    if constexpr (is_same<Stored, float16>) {
        float16 half;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
        return half;
    } else if constexpr (is_same<Stored, bfloat16>) {
        uint32 bits = __float_as_uint(x);
        return {uint16(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    } else {
        return Stored{x};
    }
}

template <class T> constexpr bool is_half = is_same<T, float16> || is_same<T, bfloat16>;

// Two neighbouring elements of a half type.
template <class T> DEVICE uint32 narrow_pair(float low, float high)
{
    uint32 pair;
    if constexpr (ARCH < 80)
        pair = narrow<T>(low).bits | uint32(narrow<T>(high).bits) << 16;
    else if constexpr (is_same<T, float16>)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <class Stored> DEVICE Wide<Stored> literal(uint64 bits)
{
    return widen(bits_as<Stored>(bits));
}

template <class Stored, class From> DEVICE Wide<Stored> op_cast(From x)
{
    using To = Wide<Stored>;
    if constexpr (is_same<To, bool>)
        return x != From(0);
    else if constexpr (is_float<To>)
        return widen(narrow<Stored>(To(x)));
    else if constexpr (is_float<From>)
        return x != x ? 0 : is_same<To, uint64> && x > 0 ? To(uint64(x)) : To(int64(x));
    else
        return To(x);
}

#define FLOAT_OP(name, function)               \
    template <class T> DEVICE T op_##name(T x) \
    {                                          \
        return function(x);                    \
    }
FLOAT_OP(floor, floor)
FLOAT_OP(ceil, ceil)
FLOAT_OP(round, rint)
FLOAT_OP(sqrt, sqrt)
FLOAT_OP(exp, exp)
FLOAT_OP(expm1, expm1)
FLOAT_OP(log, log)
FLOAT_OP(log1p, log1p)
FLOAT_OP(erf, erf)
FLOAT_OP(sin, sin)
FLOAT_OP(cos, cos)
FLOAT_OP(tan, tan)
FLOAT_OP(asin, asin)
FLOAT_OP(acos, acos)
FLOAT_OP(atan, atan)
FLOAT_OP(sinh, sinh)
FLOAT_OP(cosh, cosh)
FLOAT_OP(tanh, tanh)
FLOAT_OP(asinh, asinh)
FLOAT_OP(acosh, acosh)
FLOAT_OP(atanh, atanh)

// Integers compute as unsigned, where wrapping is defined.
#define BINARY_OP(name, Result, on_floats, on_integers)  \
    template <class T> DEVICE Result op_##name(T x, T y) \
    {                                                    \
        if constexpr (is_float<T>)                       \
            return on_floats;                            \
        else                                             \
            return Result(on_integers);                  \
    }
#define BY_MINUS_ONE (is_signed<T> && y == T(-1))
#define SHIFTS_OUT (uint64(y) >= 8 * sizeof(T))
BINARY_OP(add, T, x + y, uint64(x) + uint64(y))
BINARY_OP(sub, T, x - y, uint64(x) - uint64(y))
BINARY_OP(mul, T, x *y, uint64(x) * uint64(y))
BINARY_OP(div, T, x / y, y == 0 ? 0 : BY_MINUS_ONE ? 0 - uint64(x) : uint64(x / y))
BINARY_OP(rem, T, fmod(x, y), y == 0 || BY_MINUS_ONE ? 0 : x % y)
BINARY_OP(max, T, x > y || x != x ? x : y, x > y ? x : y)
BINARY_OP(min, T, x < y || x != x ? x : y, x < y ? x : y)
BINARY_OP(and, T, x, x &y)
BINARY_OP(or, T, x, x | y)
BINARY_OP(xor, T, x, x ^ y)
BINARY_OP(shl, T, x, SHIFTS_OUT ? 0 : uint64(x) << y)
BINARY_OP(shr, T, x, SHIFTS_OUT ? 0 : bits_as<uint64>(x) >> y)
BINARY_OP(eq, bool, x == y, x == y)
BINARY_OP(lt, bool, x < y, x < y)
BINARY_OP(le, bool, x <= y, x <= y)

template <class T> DEVICE uint64 integer_power(T base, T exponent)
{
    if (is_signed<T> && exponent < T(0))
        return base == T(1) || base == T(-1) ? uint64(exponent & 1 ? base : T(1)) : 0;
    uint64 power = 1;
    for (uint64 square = uint64(base), rest = uint64(exponent); rest; rest >>= 1, square *= square)
        power *= rest & 1 ? square : 1;
    return power;
}
BINARY_OP(pow, T, y == T(2) ? x * x : pow(x, y), integer_power(x, y))

template <class T> DEVICE T op_neg(T x)
{
    if constexpr (is_float<T>)
        return -x;
    else
        return op_sub(T(0), x);
}

template <class T> DEVICE T op_abs(T x)
{
    if constexpr (is_float<T>)
        return fabs(x);
    else
        return is_signed<T> && x < T(0) ? op_neg(x) : x;
}

template <class T> DEVICE T op_relu(T x)
{
    return is_signed<T> && x < T(0) ? T(0) : x;
}

#if ARCH >= 80
DEVICE float op_max(float x, float y)
{
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}

DEVICE float op_min(float x, float y)
{
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}

DEVICE float op_relu(float x)
{
    return op_max(x, 0.0f);
}
#endif

template <class T> DEVICE T op_not(T x)
{
    if constexpr (is_same<T, bool>)
        return !x;
    else
        return T(~x);
}

template <class T> DEVICE T op_sigmoid(T x)
{
    return T(1) / (T(1) + exp(-x));
}

template <class T> DEVICE T op_where(bool condition, T x, T y)
{
    return condition ? x : y;
}

// What a scatter without a reduction does.
template <class T> DEVICE T op_none(T, T update)
{
    return update;
}
