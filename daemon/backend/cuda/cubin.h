/* cubin.h: compiles generated source with NVRTC. It needs no GPU. Thread: any. */
#pragma once

#include "backend/cuda/cache.h"
#include "common/error.h"

/* `arch` is 90 for compute capability 9.0. The caller frees `*cubin`. */
gpud_status cubin_compile(const char *source, int arch, struct cache *cache, void **cubin,
                          gpud_error *err);

/* The files in kernels/, which the build embeds. */
extern const int kernel_file_count;
extern const char *const kernel_file_names[], *const kernel_file_texts[];
