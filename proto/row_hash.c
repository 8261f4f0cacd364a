#include "proto/row_hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t row_hash_add(uint64_t hash, const void *part, size_t bytes)
{
    return XXH3_64bits_withSeed(part, bytes, hash);
}
