/* splitmix.h: the parts of SplitMix64. Stored fingerprints depend on them, and the CUDA kernels
 * have a copy that must draw the same numbers.
 */
#pragma once

#include <stdint.h>

/* What the generator adds to its state for each number. */
#define SPLITMIX_STEP UINT64_C(0x9e3779b97f4a7c15)

/* A bijection in which every input bit reaches every output bit. */
static inline uint64_t splitmix(uint64_t x)
{
    x = (x ^ (x >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ (x >> 27)) * UINT64_C(0x94d049bb133111eb);
    return x ^ (x >> 31);
}
