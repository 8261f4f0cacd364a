#include "common/pages.h"

#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/macros.h"

#define HUGE_PAGE_BYTES (2 * MIB)

/* Advice on huge pages splits a mapping, and a process may have only so many. */
#define LEAST_HUGE_BYTES (8 * MIB)
#define LEAST_PREFAULTED_BYTES (256 * KIB)

/* Linux has it from 5.14 on, and older kernels refuse it. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

static void advise_whole_pages(char *memory, size_t bytes, size_t page_bytes, int advice)
{
    const size_t skipped = align_up((uintptr_t)memory, page_bytes) - (uintptr_t)memory;
    madvise(memory + skipped, (bytes - skipped) / page_bytes * page_bytes, advice);
}

void pages_prefer_huge(void *memory, size_t bytes)
{
    if (bytes >= LEAST_HUGE_BYTES)
        advise_whole_pages(memory, bytes, HUGE_PAGE_BYTES, MADV_HUGEPAGE);
}

void pages_prefault(void *memory, size_t bytes)
{
    pages_prefer_huge(memory, bytes);
    if (bytes >= LEAST_PREFAULTED_BYTES)
        advise_whole_pages(memory, bytes, (size_t)getpagesize(), MADV_POPULATE_WRITE);
}
