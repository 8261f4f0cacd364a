/* plan.h: the compiler's work, for --plan and --after. */
#pragma once

#include <jansson.h>

#include "cli/files/tensors.h"
#include "cli/plan_device.h"
#include "compiler/compiler.h"

struct plan_question {
    enum plan_device device; /* For CUDA, the plan is an H100's. */
    enum precision precision;
    bool wants_steps;
    const char *after; /* The pass whose graph is wanted, or NULL. */
};

/* Gives an object with the fields "graph" and "plan", as far as they are wanted. Inputs are in the
 * model's order; without them (NULL), sizes are made up. */
gpud_status plan_explain(const struct source *source, const struct tensors *inputs,
                         const struct plan_question *question, json_t **fields, gpud_error *err);

/* Prints those fields of a report, if it has them. */
void plan_print_explanation(const json_t *report);
