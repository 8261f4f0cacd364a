/* passes.h: runs the passes for one attempt at a plan, with the row axes already chosen. */
#pragma once

#include "compiler/compiler.h"

/* `row_axes` has an axis or -1 for each input; NULL makes the whole request the unit, for `reason`.
 * `*keyed` tells whether an input's values were used, even if the attempt failed. */
gpud_status run_passes(const struct source *source, const struct target *target,
                       const struct argument *arguments, const int *row_axes, const char *reason,
                       struct plan **out, bool *keyed, gpud_error *err);
