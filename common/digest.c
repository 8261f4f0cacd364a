#include "common/digest.h"

#include <string.h>

#include "common/macros.h"

/* A bijection in which every input bit reaches every output bit. */
static uint64_t scramble(uint64_t x)
{
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

void digest_add_word(struct digest *d, uint64_t word)
{
    uint64_t mixed = scramble(d->low + word + 0x9e3779b97f4a7c15U);
    d->low = d->high ^ mixed;
    d->high = scramble(mixed ^ ~word);
}

void digest_add(struct digest *d, const void *data, size_t bytes)
{
    digest_add_word(d, bytes);
    for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)data + at, min_size(sizeof word, bytes - at));
        digest_add_word(d, word);
    }
}

int digest_compare(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct digest));
}
