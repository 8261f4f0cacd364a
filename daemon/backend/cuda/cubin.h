/* cubin.h: compiles generated source with NVRTC. It needs no GPU. Thread: any. */
#pragma once

#include "backend/cuda/cache.h"
#include "ir/watch.h"

/* Architectures are 90 for compute capability 9.0. The code is for `arch`, and uses no more than
 * `source_arch` has. The caller frees `*cubin`. `watch` may be NULL. */
gpud_status cubin_compile(const char *source, int arch, int source_arch, struct cache *cache,
                          const struct compile_watch *watch, void **cubin, gpud_error *err);

/* Refuses a GPU that this NVRTC does not know, and names the remedy. */
gpud_status cubin_check_arch(int arch, gpud_error *err);

struct digest kernel_files_digest(void);

/* The files in kernels/, which the build embeds. */
extern const int kernel_file_count;
extern const char *const kernel_file_names[], *const kernel_file_texts[];
