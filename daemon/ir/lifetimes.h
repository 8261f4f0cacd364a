/* lifetimes.h: when each buffer is in use, and offsets at which live buffers never overlap. */
#pragma once

#include "ir/step.h"

/* Times are step numbers from 1, and 0 means unused. Steps that run together have the number of
 * their first. */
struct lifetime {
    size_t first, last;
    size_t bytes, offset;
};

/* Fills in the times of each of the program's buffers, in a zeroed array, as far as these steps use
 * it. Regions count as one step only if `regions_are_claimed`. */
void lifetimes_find(const struct step *steps, size_t count, bool regions_are_claimed,
                    struct lifetime *lives);

/* Gives an offset to each that is used and has bytes: the first gap that holds it. Returns the
 * bytes that they span, or SIZE_MAX if out of memory. */
size_t lifetimes_pack(struct lifetime *lives, size_t count);
