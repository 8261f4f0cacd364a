#include "common/uncached_copy.h"

#include <string.h>

#include "common/macros.h"
#include "common/thread.h"

#ifdef __SSE2__
#include <emmintrin.h>

/* The processor's own prefetching stops at the end of each page. */
#define PREFETCH_BYTES (2 * KIB)

void uncached_copy(void *to, const void *from, size_t bytes)
{
    char *out = to;
    const char *in = from;
    if (bytes < LEAST_UNCACHED_BYTES) {
        memcpy(to, from, bytes);
        return;
    }
    size_t done = -(uintptr_t)to % CACHE_LINE;
    memcpy(out, in, done);
    for (; done + CACHE_LINE <= bytes; done += CACHE_LINE) {
        __builtin_prefetch(in + min_size(done + PREFETCH_BYTES, bytes), 0, 2);
        for (size_t i = done; i < done + CACHE_LINE; i += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(out + i), _mm_loadu_si128((const __m128i *)(in + i)));
    }
    memcpy(out + done, in + done, bytes - done);
    _mm_sfence(); /* No other fence orders these stores. */
}
#else
void uncached_copy(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
}
#endif

void uncached_write(struct uncached_writer *writer, const void *from, int fill, size_t bytes)
{
    for (size_t done = 0, part; done < bytes; done += part) {
        if (writer->used == sizeof writer->waiting)
            uncached_flush(writer);
        part = min_size(bytes - done, sizeof writer->waiting - writer->used);
        if (from)
            memcpy(writer->waiting + writer->used, (const char *)from + done, part);
        else
            memset(writer->waiting + writer->used, fill, part);
        writer->used += part;
    }
}

void uncached_flush(struct uncached_writer *writer)
{
    uncached_copy(writer->to, writer->waiting, writer->used);
    writer->to += writer->used;
    writer->used = 0;
}
