/* results.h: prints the outputs of a call. */
#pragma once

#include "cli/files/spool.h"

struct results {
    const char *model;
    uint64_t version;
    struct spools outputs; /* From spools_extend(). */
};

/* Without values, it prints only each output's type and shape. */
gpud_status results_print(const struct results *results, bool json, bool with_values,
                          gpud_error *err);
