/* inputs.h: makes the inputs of a call, from files or at random.
 *
 * Both functions fill an empty list in the model's order. Free it even after a failure.
 */
#pragma once

#include "cli/files/tensors.h"
#include "ir/signature.h"

/* Each word is FILE or NAME=FILE. Tensors with no name go to the inputs that are left, in order. */
gpud_status inputs_read(const struct signature *model, char *const *words, size_t word_count,
                        struct tensors *inputs, gpud_error *err);

/* Floats are standard normal, and other types 0 or 1. The same arguments give the same numbers. A
 * model of fixed shapes gets `rows` calls stacked. */
gpud_status inputs_make_up(const struct signature *model, int64_t rows, struct tensors *inputs,
                           gpud_error *err);

/* Goes before a model's refusal of made-up inputs. */
#define RANDOM_INPUTS_ADVICE "random inputs do not suit this model, so name files of real ones"
