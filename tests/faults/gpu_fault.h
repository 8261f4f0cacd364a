/* gpu_fault.h: makes a real GPU fail. Thread: the device thread. */
#pragma once

#include "backend/backend.h"
#include "common/error.h"

#ifdef GPUD_HAS_CUDA
/* Puts a kernel on the stream that traps or, if it `sticks`, spins for 20 s. */
gpud_status gpu_fault(struct backend *backend, int stream, bool sticks, gpud_error *err);
#else
#define gpu_fault(backend, stream, sticks, err) error_set(err, GPUD_UNSUPPORTED, "no CUDA")
#endif
