/* memfd.h: memory that two processes can share. Thread: any. */
#pragma once

#include "common/error.h"

size_t whole_pages(size_t bytes);

/* A zeroed memfd whose size, rounded up to whole pages, is sealed. */
gpud_status memfd_make(const char *name, size_t bytes, int *memfd, gpud_error *err);

/* Maps it for reading and writing. With -1, maps private zeroed memory. Free with munmap(). */
gpud_status memfd_map(int memfd, size_t bytes, void **memory, gpud_error *err);
