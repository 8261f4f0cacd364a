/* row_hash.h: the number by which a result cache finds a row. The library and the daemon compute
 * the same one. It is only a hint, since a hit also compares the inputs.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Starting from 0, add the row's part of each input, in the model's order. */
uint64_t row_hash_add(uint64_t hash, const void *part, size_t bytes);
