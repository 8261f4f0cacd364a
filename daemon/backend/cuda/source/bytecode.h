/* bytecode.h: turns a fused kernel into the data that kernels/interpreter.cuh runs. */
#pragma once

#include "backend/cuda/kernels/quick.h"
#include "backend/cuda/source/writer.h"

struct value_type value_type_of(gpud_dtype dtype);

/* Both fill a zeroed `out`, and add its pointers to the launch's. They return false if the kernel
 * is too large for the interpreter. */
bool bytecode_of_kernel(struct writer *w, const struct kernel *kernel, struct generated *launch,
                        struct bytecode *out);
bool bytecode_of_score(struct writer *w, const struct attention *attention,
                       struct generated *launch, struct bytecode *out);
