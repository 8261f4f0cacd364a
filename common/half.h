/* half.h: converts the 16-bit float types. Narrowing rounds to the nearest, ties to even.
 *
 * Every weight of a swap passes through these, so they have no branches and loops of them
 * vectorise.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

union float_bits {
    float value;
    uint32_t bits;
};

static inline uint32_t select_bits(bool condition, uint32_t if_so, uint32_t if_not)
{
    uint32_t mask = -(uint32_t)condition;
    return (if_so & mask) | (if_not & ~mask);
}

static inline float float16_to_float(uint16_t half)
{
    uint32_t magnitude = half & 0x7fffU;
    uint32_t small = (union float_bits){(float)(int32_t)magnitude * 0x1p-24F}.bits;
    uint32_t bits = select_bits(magnitude < 0x400U, small, (magnitude << 13) + (112U << 23));
    bits |= select_bits(magnitude >= 0x7c00U, 0x7f800000U, 0);
    return (union float_bits){.bits = bits | (uint32_t)(half & 0x8000U) << 16}.value;
}

static inline uint16_t float16_from_float(float value)
{
    uint32_t bits = (union float_bits){value}.bits, magnitude = bits & 0x7fffffffU;
    /* The sum's last bit is worth 2^-24, so the adder rounds a subnormal. */
    union float_bits sum = {(union float_bits){.bits = magnitude}.value + 0.5F};
    uint32_t half = (magnitude - (112U << 23) + 0xfffU + ((magnitude >> 13) & 1)) >> 13;
    half = select_bits(magnitude < 0x38800000U, sum.bits - 0x3f000000U, half); /* Below 2^-14. */
    half = select_bits(magnitude >= 0x477ff000U, 0x7c00U, half);               /* From 65520. */
    half = select_bits(magnitude > 0x7f800000U, 0x7e00U, half);                /* NaN. */
    return (uint16_t)(half | ((bits >> 16) & 0x8000U));
}

static inline float bfloat16_to_float(uint16_t half)
{
    return (union float_bits){.bits = (uint32_t)half << 16}.value;
}

static inline uint16_t bfloat16_from_float(float value)
{
    uint32_t bits = (union float_bits){value}.bits;
    bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
    return (uint16_t)(select_bits(is_nan, bits | 0x400000U, bits + 0x7fffU + ((bits >> 16) & 1)) >>
                      16);
}
