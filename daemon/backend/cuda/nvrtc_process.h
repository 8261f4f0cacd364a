/* nvrtc_process.h: runs NVRTC in a process of its own, lib/gpud/gpud-nvrtc. Within one process its
 * front end takes one program at a time, which would leave most cores idle.
 *
 * Thread: any.
 */
#pragma once

#include <stdint.h>

#include "ir/watch.h"

/* The program's standard input is a file of strings, each with its NUL: the source; the options;
 * an empty one; and each header's name and text. Its standard output is this, and then `bytes` of
 * a cubin or, if `has_failed`, of a message. */
struct nvrtc_reply {
    uint64_t has_failed, bytes;
};

/* The headers are those of cubin.h. The caller frees `*cubin`. `watch` may be NULL. */
gpud_status nvrtc_process_run(const char *source, const char *const *options, size_t option_count,
                              const struct compile_watch *watch, void **cubin, size_t *bytes,
                              gpud_error *err);
