/* evaluate.h: compiles and runs a model inside this process, on the CPU. */
#pragma once

#include "cli/files/tensors.h"
#include "compiler/compiler.h"

/* Inputs are in the model's order. With none (NULL), this is compile_trial(). */
gpud_status evaluate_plan(const struct source *source, enum precision precision,
                          const struct tensors *inputs, struct plan **plan, bool *guessed,
                          gpud_error *err);

/* Fills an empty list, which is to be freed even after a failure. Sampling operators draw the same
 * numbers at every precision. */
gpud_status evaluate(const struct source *source, enum precision precision,
                     const struct tensors *inputs, struct tensors *outputs, gpud_error *err);

/* Can calls of other sizes than the exact plan's share a padded one? If not, `err` says why. */
gpud_status evaluate_padding(const struct source *source, const struct plan *exact,
                             gpud_error *err);
