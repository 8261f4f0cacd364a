/* verify.h: checks the invariants of the IR. Builds with assertions do so after every pass. */
#pragma once

#include "ir/graph.h"
#include "ir/step.h"

/* Each returns the first invariant that is broken, or NULL. */
const char *graph_verify(const struct walk *walk);
const char *program_verify(const struct program *program);
