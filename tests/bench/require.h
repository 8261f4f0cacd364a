/* require.h: for callers that end their process at the first failure. Thread: any. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpud/gpud.h"

static inline void require(bool holds, const char *complaint)
{
    if (holds)
        return;
    fprintf(stderr, "%s: %s\n", program_invocation_short_name, complaint);
    _Exit(1);
}

static inline void check(gpud_status status, const gpud_error *err)
{
    require(status == GPUD_OK, err->message);
}

static inline void *zeros(size_t bytes)
{
    void *memory = calloc(1, bytes + 1);
    require(memory != NULL, "out of memory");
    return memory;
}
