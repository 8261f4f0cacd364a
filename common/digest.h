/* digest.h: a 128-bit name for some content. Accidental collisions are negligible; it is not
 * cryptographic. A zeroed struct is the digest of nothing.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct digest {
    uint64_t low, high;
};

void digest_add_word(struct digest *d, uint64_t word);
void digest_add(struct digest *d, const void *data, size_t bytes);

/* Orders two digests, as tsearch() and qsort() want. */
int digest_compare(const void *a, const void *b);

static inline bool digest_equal(struct digest a, struct digest b)
{
    return a.low == b.low && a.high == b.high;
}
