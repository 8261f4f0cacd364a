#include "common/digest.h"

#include <string.h>

#include "common/macros.h"
#include "common/splitmix.h"

void digest_add_word(struct digest *d, uint64_t word)
{
    uint64_t mixed = splitmix(d->low + word + SPLITMIX_STEP);
    d->low = d->high ^ mixed;
    d->high = splitmix(mixed ^ ~word);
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
