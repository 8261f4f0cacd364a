// approximate.cuh: float32 functions on the special function units, for plans in 16 bits.
//
// The `quick_` ones are good to about 1e-6. The `rough_` ones are good to about 5e-4, and are for
// results that are then rounded to 16 bits.
#pragma once

#include "elements.cuh"

#define APPROXIMATION(name, instruction)       \
    DEVICE float name(float x)                 \
    {                                          \
        asm(instruction " %0, %0;" : "+f"(x)); \
        return x;                              \
    }
APPROXIMATION(quick_exp2, "ex2.approx.ftz.f32")
APPROXIMATION(quick_log2, "lg2.approx.ftz.f32")
APPROXIMATION(quick_reciprocal, "rcp.approx.ftz.f32")
APPROXIMATION(rough_sqrt, "sqrt.approx.f32")
APPROXIMATION(rough_tanh, "tanh.approx.f32")

constexpr float LOG2_E = 1.44269504f;

DEVICE float quick_exp(float x)
{
    return quick_exp2(x * LOG2_E);
}

DEVICE float quick_sigmoid(float x)
{
    return quick_reciprocal(1 + quick_exp2(x * -LOG2_E));
}

DEVICE float quick_tanh(float x)
{
    float far = fmaf(quick_reciprocal(1 + quick_exp2(x * (2 * LOG2_E))), -2, 1);
    return fabsf(x) < 0.06f ? fmaf(x * x, x * (-1.0f / 3), x) : far;
}

DEVICE float rough_expm1(float x)
{
    return fabsf(x) < 0x1p-10f ? x : quick_exp(x) - 1;
}

DEVICE float rough_log1p(float x)
{
    return fabsf(x) < 0x1p-10f ? x : quick_log2(1 + x) * (1 / LOG2_E);
}

// Of x times a constant, in the form that GELU's tanh approximation uses.
DEVICE float rough_erf(float x, float by = 1)
{
    return rough_tanh(x * fmaf(x * x, 0.10091743f * by * by * by, 1.12837917f * by));
}

DEVICE float rough_div(float x, float y)
{
    return x * quick_reciprocal(y);
}

DEVICE float within_one_turn(float x)
{
    float turns = fmaf(x, 0.159154943f, 0x1.8p23f) - 0x1.8p23f;
    return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, x));
}

DEVICE float rough_sin(float x)
{
    return fabsf(x) < 0x1p-6f ? x : __sinf(within_one_turn(x));
}

DEVICE float rough_cos(float x)
{
    return __cosf(within_one_turn(x));
}
