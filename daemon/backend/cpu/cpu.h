/* cpu.h: the CPU backend. It serves where there is no GPU, folds constants, and is the reference
 * for other backends.
 */
#pragma once

#include "backend/backend.h"

gpud_status cpu_backend_open(enum precision precision, struct backend **out, gpud_error *err);

/* Runs a program once, on the calling thread, with memory that it allocates and frees itself,
 * up to a limit. All addresses are the host's, and need only be aligned for their types.
 * Thread: any. */
gpud_status cpu_run_program(const struct program *program, void *const *weights,
                            const struct launch *launch, gpud_error *err);
