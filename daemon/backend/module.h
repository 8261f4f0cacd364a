/* module.h: how the daemon finds the CUDA backend.
 *
 * It is a module that is loaded at start, so that one build runs with or without NVIDIA's
 * libraries. It is built with the daemon, and has no stable interface.
 */
#pragma once

#include "backend/backend.h"
#include "common/log.h"

/* Relative to the folder that holds the executable. */
#define CUDA_MODULE_PATH "../lib/gpud/cuda.so"
#define CUDA_MODULE_ENTRY "gpud_cuda_open"

/* `device` is a number, a UUID, or empty for the first GPU. The module has a log of its own. */
typedef gpud_status cuda_open_function(const char *device, const struct backend_options *options,
                                       enum log_level log_level, struct backend **out,
                                       gpud_error *err);

GPUD_API cuda_open_function gpud_cuda_open;
