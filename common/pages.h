/* pages.h: makes large blocks of new memory cheaper to fill. A fault for each small page takes
 * longer than copying into it. Both functions are only hints to the kernel.
 */
#pragma once

#include <stddef.h>

/* For a block that will be written from its start, as far as the data goes. */
void pages_prefer_huge(void *memory, size_t bytes);

/* For a block that is about to be written whole. */
void pages_prefault(void *memory, size_t bytes);
